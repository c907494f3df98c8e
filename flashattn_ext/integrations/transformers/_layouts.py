"""The ways to express a mask through our functions. Each takes and returns (B, N, H, d).

A layout is made once per forward pass, and every layer runs it without waiting for the GPU. Only
dense calls take a bias, so each layout can also give its `Dense` equivalent.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ... import BlockMask, flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ..._pytorch.ops import is_traced
from ._documents import documents_of_offsets
from ._pages import Tables, attend_to_slots, attend_to_slots_op, is_aligned
from ._right_padding import RightPadding, TwoCalls
from ._rule import Window
from ._tracing import is_tracing, surely


@dataclass(frozen=True)
class Dense:
    """A query sees what both the window and `mask` keep. The last one sits at the last used key."""

    window: Window
    mask: Tensor | BlockMask | None = None
    seqused_k: Tensor | None = None  # a static cache has more slots than keys

    @property
    def is_plain(self) -> bool:
        return self.mask is None and self.seqused_k is None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        mask = self.mask
        if mask is not None and isinstance(mask, Tensor | BlockMask) and mask.device != q.device:
            mask = mask.to(q.device)
        if self.seqused_k is not None:
            options["seqused_k"] = self.seqused_k.to(q.device)
        return flash_attn_func(q, k, v, attn_mask=mask, **_window_options(self.window), **options)

    def as_dense(self, q: Tensor, k: Tensor) -> "Dense":
        return self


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

    def as_dense(self, q: Tensor, k: Tensor) -> Dense:
        cu_q, cu_k = self.offsets_q.to(q.device), self.offsets_k.to(q.device)
        batch, queries = q.shape[:2]
        after = documents_of_offsets(cu_q, batch, queries).clamp(max=len(cu_q) - 1)
        row = torch.arange(batch, device=q.device)[:, None]
        row_begin = row * (self.key_count or k.shape[1])
        # Each document's last query sits at its last key.
        token = row * queries + torch.arange(queries, device=q.device)
        position = token + (cu_k - cu_q)[after] - row_begin
        begin, end = cu_k[after - 1] - row_begin, cu_k[after] - row_begin
        return ranges(self.window, position, begin, end, k.shape[1])


@dataclass(frozen=True)
class Decode:
    """A few queries over keys that lie in one run, for the decode kernel, which takes no mask.

    Each row's last query sits at its last real key.
    """

    window: Window
    dense: Dense
    begins: Tensor  # int32 (B,)
    ends: Tensor

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        if _trains(q, k, v, options):
            return self.dense.attend(q, k, v, **options)
        del options["dropout_p"], options["deterministic"]
        options.update(_window_options(self.window))
        begins, ends = self.begins.to(q.device), self.ends.to(q.device)
        if is_aligned(k) and is_aligned(v):
            options.update(cache_leftpad=begins, cache_seqlens=ends)
            return flash_attn_with_kvcache(q, k, v, **options)
        slots = begins[:, None] + torch.arange(k.shape[1], dtype=torch.int32, device=q.device)
        return attend_to_slots(q, k, v, slots, ends - begins, {}, **options)

    def as_dense(self, q: Tensor, k: Tensor) -> Dense:
        return self.dense


@dataclass(frozen=True)
class Paged:
    """As `Decode`, for real keys that may lie anywhere. The window is causal or unbounded."""

    window: Window
    dense: Dense
    slots: Tensor  # int32 (B, Nk): where each row's real keys lie, in order
    counts: Tensor  # int32 (B,): how many there are
    tables: Tables = field(default_factory=dict)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        if _trains(q, k, v, options):
            return self.dense.attend(q, k, v, **options)
        del options["dropout_p"], options["deterministic"]
        options["causal"] = self.window.right == 0
        slots, counts = self.slots.to(q.device), self.counts.to(q.device)
        if is_tracing():
            return attend_to_slots_op(q, k, v, slots, counts, **options)
        return attend_to_slots(q, k, v, slots, counts, self.tables, **options)

    def as_dense(self, q: Tensor, k: Tensor) -> Dense:
        return self.dense


@dataclass(frozen=True)
class LeftPadded:
    """Causal rows that begin with padding, as a varlen call, whose kernels follow no mask.

    Each row is two sequences: its padding, of which no token is used, and its real tokens.
    """

    window: Window
    dense: Dense
    offsets: Tensor  # int32 (2 * B + 1,)
    used: Tensor  # int32 (2 * B,)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        rows, tokens = q.shape[:2]
        if not _rows_adjoin(q, k, v):
            return self.dense.attend(q, k, v, **options)
        offsets, used = self.offsets.to(q.device), self.used.to(q.device)
        options.update(_window_options(self.window), seqused_q=used, seqused_k=used)
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        out = flash_attn_varlen_func(q, k, v, offsets, offsets, tokens, tokens, **options)
        return out.unflatten(0, (rows, tokens))

    def as_dense(self, q: Tensor, k: Tensor) -> Dense:
        return self.dense


@dataclass(frozen=True)
class RightPadded:
    """Causal rows that end in a little padding, as two calls whose kernels follow no mask."""

    window: Window
    dense: Dense
    padding: RightPadding

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        is_plain = not is_traced((q, k, v)) and options["dropout_p"] == 0
        if not (is_plain and _rows_adjoin(k, v) and q.device == self.padding.lengths.device):
            return self.dense.attend(q, k, v, **options)
        return TwoCalls.apply(q, k, v, options.pop("sinks"), self.padding, options)

    def as_dense(self, q: Tensor, k: Tensor) -> Dense:
        return self.dense


Layout = Dense | Packed | Decode | Paged | LeftPadded | RightPadded


def hides_nothing(layout: Layout) -> bool:
    """A paged layout is made without a look at the mask, so asking it waits for the GPU."""
    if isinstance(layout, Paged):
        return layout.window.is_unbounded and surely(layout.counts == layout.slots.shape[1])
    return isinstance(layout, Dense) and layout.is_plain and layout.window.is_unbounded


def ranges(window: Window, position: Tensor, begin: Tensor, end: Tensor, keys: int) -> Dense:
    """Each query sees the keys from `begin` to `end` that the window at its `position` holds."""
    if window.left is not None:
        begin = torch.maximum(begin, position - window.left)
    if window.right is not None:
        end = torch.minimum(end, position + window.right + 1)
    return Dense(Window(), BlockMask.from_ranges(begin.int(), end.int(), keys))


def _trains(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    """A call on a KV cache has neither dropout nor a gradient."""
    tensors = (q, k, v, options["sinks"])
    needs_gradient = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in tensors
    )
    return needs_gradient or options["dropout_p"] > 0


def _rows_adjoin(*tensors: Tensor) -> bool:
    """A cache keeps each head's tokens together, so its rows would be copied to be joined."""
    return all(x.shape[0] == 1 or x.stride(0) == x.shape[1] * x.stride(1) for x in tensors)


def _window_options(window: Window) -> dict[str, Any]:
    if window.left is None and not window.right:  # the default window costs the least host time
        return {"causal": window.right == 0}
    return {"causal": window.right == 0, "window_size": (window.left, window.right)}
