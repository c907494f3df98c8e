"""Reads a mask function of transformers, which says whether query i sees key j.

Such a function is a tree of closures from `transformers.masking_utils`. Each closure is known by
the function that made it, and holds its settings in the variables that it captured.
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ._errors import unsupported

MaskFunction = Callable[..., Any]


@dataclass(frozen=True)
class Window:
    """Query i sees the keys i - left <= j <= i + right. None is no bound; causal is right = 0."""

    left: int | None = None
    right: int | None = None

    @property
    def is_unbounded(self) -> bool:
        return self.left is None and self.right is None


@dataclass(frozen=True)
class Rule:
    """A query sees the keys that are in its window, in its chunk and in its document."""

    window: Window
    chunk_size: int | None = None
    document_ids: tuple[Tensor, ...] = ()  # each (B, N); two tokens must agree in all of them


def read_rule(function: MaskFunction) -> Rule:
    maker, captured = _open(function)
    match maker:
        case "bidirectional_mask_function":
            return Rule(Window())
        case "causal_mask_function":
            return Rule(Window(right=0))
        case "sliding_window_overlay":  # its size counts the query's own key
            return Rule(Window(left=checked_window_size(captured["sliding_window"], least=1) - 1))
        case "sliding_window_bidirectional_overlay":
            reach = checked_window_size(captured["sliding_window"], least=0)
            return Rule(Window(reach, reach))
        case "chunked_overlay":
            return Rule(Window(), chunk_size=captured["chunk_size"])
        case "packed_sequence_mask_function":
            return Rule(Window(), document_ids=(captured["packed_sequence_mask"],))
        case "remap_positions_for_packed_sequence":
            # Positions rise by one within a document, so windows are the same as by index.
            rule = read_rule(captured["mask_function"])
            if rule.chunk_size is not None:
                check_one_chunk(rule, int(captured["position_ids"].max()) + 1)
            return rule
        case "and_masks":
            return _intersection([read_rule(part) for part in captured["mask_functions"]])
        case "or_masks":
            return _union(captured["mask_functions"])
    raise unsupported(
        f"The mask's rule includes {maker}, from an and_mask_function or or_mask_function, "
        "but faext has no arbitrary masks"
    )


def check_one_chunk(rule: Rule, tokens: int) -> None:
    if rule.chunk_size is not None and tokens > rule.chunk_size:
        raise unsupported(
            f"attention_chunk_size is {rule.chunk_size} and there are {tokens} tokens, "
            "but faext serves only the first chunk"
        )


def _open(function: MaskFunction) -> tuple[str, dict[str, Any]]:
    """The name of what made the function, and the variables that it captured."""
    if not inspect.isfunction(function):
        return repr(function), {}
    if function.__module__ != "transformers.masking_utils":
        return f"{function.__module__}.{function.__qualname__}", {}
    values = (cell.cell_contents for cell in function.__closure__ or ())
    captured = dict(zip(function.__code__.co_freevars, values, strict=True))
    return function.__qualname__.split(".")[0], captured


def checked_window_size(size: int, least: int) -> int:
    if size < least:
        raise ValueError(f"sliding_window is {size}. Set it to at least {least}, or to None.")
    return int(size)


def _intersection(rules: list[Rule]) -> Rule:
    return Rule(
        Window(_least(r.window.left for r in rules), _least(r.window.right for r in rules)),
        _least(rule.chunk_size for rule in rules),
        tuple(ids for rule in rules for ids in rule.document_ids),
    )


def _least(bounds: Iterable[int | None]) -> int | None:
    return min((bound for bound in bounds if bound is not None), default=None)


def _union(functions: Iterable[MaskFunction]) -> Rule:
    """Models that take images add an overlay for them even to plain text, where it adds no key."""
    rules = []
    for function in functions:
        maker, captured = _open(function)
        if maker != "blockwise_overlay":
            rules.append(read_rule(function))
        elif (captured["block_sequence_ids"] >= 0).any():
            raise unsupported(
                "block_sequence_ids marks blocks of tokens that attend both ways, such as images, "
                "but faext has no arbitrary masks"
            )
    if len(rules) != 1:
        raise unsupported("The model gives an or_mask_function, but faext has no arbitrary masks")
    return rules[0]
