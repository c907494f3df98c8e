"""Reads a mask function of transformers, which says whether query i sees key j.

Such a function is a tree of closures from `transformers.masking_utils`. Each closure is known by
the function that made it, and holds its settings in the variables that it captured.
"""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ._documents import merged, steps
from ._tracing import surely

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
class Chunks:
    size: int
    origins: Tensor  # (B,): where each row's first chunk begins


@dataclass(frozen=True)
class Rule:
    """A query sees the keys that are in its window, in its chunk and in its document."""

    window: Window
    chunks: Chunks | None = None
    documents: Tensor | None = None
    # The function does more than that, so only evaluating it gives the mask.
    has_overlay: bool = False


def read_plain_rule(function: MaskFunction) -> Rule | None:
    """For the two functions that are no closures. Dynamo cannot look into the others."""
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

    if function is causal_mask_function:
        return Rule(Window(right=0))
    return Rule(Window()) if function is bidirectional_mask_function else None


def read_rule(function: MaskFunction) -> Rule:
    maker, captured = _open(function)
    match maker:
        case "sliding_window_overlay":  # its size counts the query's own key
            return Rule(Window(left=checked_window_size(captured["sliding_window"], least=1) - 1))
        case "sliding_window_bidirectional_overlay":
            reach = checked_window_size(captured["sliding_window"], least=0)
            return Rule(Window(reach, reach))
        case "chunked_overlay":
            return Rule(Window(), Chunks(captured["chunk_size"], captured["left_padding"]))
        case "packed_sequence_mask_function":
            # With numbers out of order, a document may be in several pieces.
            if surely(steps(captured["packed_sequence_mask"]) >= 0):
                return Rule(Window(), documents=captured["packed_sequence_mask"])
        case "remap_positions_for_packed_sequence":
            return _by_position(read_rule(captured["mask_function"]), captured["position_ids"])
        case "and_masks":
            return _intersection([read_rule(part) for part in captured["mask_functions"]])
        case "or_masks" if captured["mask_functions"]:
            base, *overlays = captured["mask_functions"]
            rule = read_rule(base)
            return rule if all(map(_adds_no_key, overlays)) else replace(rule, has_overlay=True)
    return read_plain_rule(function) or Rule(Window(), has_overlay=True)


def _open(function: MaskFunction) -> tuple[str | None, dict[str, Any]]:
    """The name of what made the function in transformers, and the variables that it captured."""
    if not inspect.isfunction(function) or function.__module__ != "transformers.masking_utils":
        return None, {}
    values = (cell.cell_contents for cell in function.__closure__ or ())
    captured = dict(zip(function.__code__.co_freevars, values, strict=True))
    return function.__qualname__.split(".")[0], captured


def checked_window_size(size: int, least: int) -> int:
    if size < least:
        raise ValueError(f"sliding_window is {size}. Set it to at least {least}, or to None.")
    return int(size)


def _by_position(rule: Rule, position_ids: Tensor) -> Rule:
    """Positions rise by one within a document, so windows are the same as by index.

    Chunks begin anew in each document, so they count as documents themselves.
    """
    if rule.documents is not None:
        return Rule(rule.window, has_overlay=True)
    if rule.chunks is None:
        return rule
    chunk = (position_ids - rule.chunks.origins[:, None]) // rule.chunks.size
    return replace(rule, chunks=None, documents=(steps(chunk) != 0).cumsum(1))


def _intersection(rules: list[Rule]) -> Rule:
    chunks = [rule.chunks for rule in rules if rule.chunks is not None]
    return Rule(
        Window(_least(r.window.left for r in rules), _least(r.window.right for r in rules)),
        chunks[0] if chunks else None,
        merged(*(rule.documents for rule in rules)),
        len(chunks) > 1 or any(rule.has_overlay for rule in rules),
    )


def _least(bounds: Iterable[int | None]) -> int | None:
    return min((bound for bound in bounds if bound is not None), default=None)


def _adds_no_key(overlay: MaskFunction) -> bool:
    """Models that take images add an overlay for them even to plain text."""
    maker, captured = _open(overlay)
    return maker == "blockwise_overlay" and surely(captured["block_sequence_ids"] < 0)
