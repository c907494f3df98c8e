"""The handles of `enable`, and their counts."""

from collections import Counter
from collections.abc import Callable

import torch


class Handle:
    """Keeps SDPA on our kernels until `remove`, or the end of its `with` block.

    Attributes:
        served: How many calls we have served since `enable`.
        passed_on: How many have stayed with torch, by reason.

    A compiled call counts each time that torch traces it, and not when the compiled code runs.
    """

    def __init__(self, release: Callable[["Handle"], None]) -> None:
        self.served = 0
        self.passed_on: Counter[str] = Counter()
        self._release = release

    def remove(self) -> None:
        """Gives SDPA back to torch, once no other handle is active. The counts stay."""
        self._release(self)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"Handle(served={self.served}, passed_on={dict(self.passed_on)})"


active: list[Handle] = []


def count(reason: str | None) -> None:
    """Counts a call that is passed on for `reason`, or with None one that is served."""
    if torch.compiler.is_dynamo_compiling():
        return  # Dynamo would guard on the counts, and so compile again at every call
    for handle in tuple(active):
        if reason is None:
            handle.served += 1
        else:
            handle.passed_on[reason] += 1
