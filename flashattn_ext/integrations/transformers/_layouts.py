"""The ways to express a mask through our functions. Each takes and returns (B, N, H, d).

A layout is made once per forward pass, and every layer runs it without waiting for the GPU.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import flash_attn_func, flash_attn_varlen_func
from ._rule import Window


@dataclass(frozen=True)
class Unpadded:
    """Every key counts, and the last query sits at the last key."""

    window: Window

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return flash_attn_func(q, k, v, **_window_options(self.window), **options)


@dataclass(frozen=True)
class Packed:
    """Documents end to end. The offsets count tokens through the whole batch, row after row."""

    window: Window
    offsets_q: Tensor
    offsets_k: Tensor
    key_count: int | None = None  # per row; a static cache has more slots than that

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        cu_q, cu_k = (x.to(q.device, torch.int32) for x in (self.offsets_q, self.offsets_k))
        if self.key_count is not None and self.key_count < k.shape[1]:
            k, v = k[:, : self.key_count], v[:, : self.key_count]
        rows = q.shape[:2]
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        out = flash_attn_varlen_func(q, k, v, cu_q, cu_k, **_window_options(self.window), **options)
        return out.unflatten(0, rows)


@dataclass(frozen=True)
class Tail:
    """The queries after a row's last real key: its padding on the right.

    They see real keys, and some models read their outputs. They need a call of their own, since
    the kernels put a row's last query at its last key.
    """

    window: Window
    rows: Tensor  # (B, n): their indices in q
    is_query: Tensor  # bool (B, n): False where `rows` only fills the shape
    seqused_q: Tensor

    def add_to(self, out: Tensor, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        options |= _window_options(self.window)
        rows, is_query = self.rows.to(q.device), self.is_query.to(q.device)
        seqused_q = self.seqused_q.to(q.device)
        tail = flash_attn_func(_gather(q, rows), k, v, seqused_q=seqused_q, **options)
        tail = tail.where(is_query[:, :, None, None], 0)
        return out.scatter_add(1, rows[:, :, None, None].expand_as(tail), tail)


@dataclass(frozen=True)
class Padded:
    """Each row's real keys move to its front, and the kernels are told how many there are."""

    window: Window
    key_order: Tensor | None  # (B, n), or None if they are at the front already
    seqused_k: Tensor
    seqused_q: Tensor | None = None  # leaves out the queries of `tail`
    tail: Tail | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if self.key_order is not None:
            k, v = _gather(k, self.key_order), _gather(v, self.key_order)
        options["seqused_k"] = self.seqused_k.to(q.device)
        seqused_q = None if self.seqused_q is None else self.seqused_q.to(q.device)
        window = _window_options(self.window)
        out = flash_attn_func(q, k, v, seqused_q=seqused_q, **window, **options)
        return out if self.tail is None else self.tail.add_to(out, q, k, v, **options)


@dataclass(frozen=True)
class Segment:
    """Neighbouring queries of one row, which a single window over its real keys describes."""

    query_count: int
    keys: slice  # counts real keys only
    window: Window


@dataclass(frozen=True)
class Segmented:
    """Rows with padding in their middle, which counts towards a window. One call per segment."""

    key_order: Tensor
    rows: list[list[Segment]]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        k, v = _gather(k, self.key_order), _gather(v, self.key_order)
        rows = zip(self.rows, q.split(1), k.split(1), v.split(1), strict=True)
        return torch.cat([_attend_segments(*row, **options) for row in rows])


Layout = Unpadded | Packed | Padded | Segmented


def _attend_segments(
    segments: list[Segment], q: Tensor, k: Tensor, v: Tensor, **options: Any
) -> Tensor:
    queries = q.split([segment.query_count for segment in segments], dim=1)
    outs = [
        Unpadded(segment.window).attend(part, k[:, segment.keys], v[:, segment.keys], **options)
        for segment, part in zip(segments, queries, strict=True)
    ]
    return torch.cat(outs, dim=1)


def _gather(x: Tensor, tokens: Tensor) -> Tensor:
    return x.gather(1, tokens.to(x.device)[:, :, None, None].expand(-1, -1, *x.shape[2:]))


def _window_options(window: Window) -> dict[str, Any]:
    return {"causal": window.right == 0, "window_size": (window.left, window.right)}
