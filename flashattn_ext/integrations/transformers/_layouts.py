"""The ways to express a mask through our functions. Each takes and returns (B, N, H, d).

A layout is made once per forward pass, and every layer runs it without waiting for the GPU. Only
dense calls take a bias, so each layout can also give its `Dense` equivalent.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import BlockMask, flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ._documents import documents_of_offsets
from ._rule import Window

CACHE_ALIGNMENT = 8  # 16-bit values in 16 bytes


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
    """A few queries over padded keys, for the decode kernel, which takes no mask.

    Each row's last query sits at its last real key. If the real keys lie in one run, the kernel
    reads them in place. Otherwise they are copied to the front.
    """

    window: Window
    dense: Dense
    begins: Tensor  # int32 (B,)
    ends: Tensor
    key_order: Tensor | None = None  # (B, n): the keys to copy, which `begins` and `ends` count

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        if options["dropout_p"] > 0 or _needs_gradient(q, k, v, options["sinks"]):
            return self.dense.attend(q, k, v, **options)
        begins, ends, order = self.begins.to(q.device), self.ends.to(q.device), self.key_order
        if order is None and _is_aligned(k) and _is_aligned(v):
            del options["dropout_p"], options["deterministic"]
            options.update(_window_options(self.window), cache_leftpad=begins, cache_seqlens=ends)
            return flash_attn_with_kvcache(q, k, v, **options)
        if order is None:
            order = (begins[:, None] + torch.arange(k.shape[1], device=q.device)) % k.shape[1]
        k, v = _gather(k, order), _gather(v, order)
        return Dense(self.window, seqused_k=ends - begins).attend(q, k, v, **options)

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
        # A cache keeps each head's tokens together, so its rows would be copied to be joined.
        if rows > 1 and any(x.stride(0) != tokens * x.stride(1) for x in (q, k, v)):
            return self.dense.attend(q, k, v, **options)
        offsets, used = self.offsets.to(q.device), self.used.to(q.device)
        options.update(_window_options(self.window), seqused_q=used, seqused_k=used)
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        out = flash_attn_varlen_func(q, k, v, offsets, offsets, tokens, tokens, **options)
        return out.unflatten(0, (rows, tokens))

    def as_dense(self, q: Tensor, k: Tensor) -> Dense:
        return self.dense


Layout = Dense | Packed | Decode | LeftPadded


def hides_nothing(layout: Layout) -> bool:
    return isinstance(layout, Dense) and layout.is_plain and layout.window.is_unbounded


def ranges(window: Window, position: Tensor, begin: Tensor, end: Tensor, keys: int) -> Dense:
    """Each query sees the keys from `begin` to `end` that the window at its `position` holds."""
    if window.left is not None:
        begin = torch.maximum(begin, position - window.left)
    if window.right is not None:
        end = torch.minimum(end, position + window.right + 1)
    return Dense(Window(), BlockMask.from_ranges(begin.int(), end.int(), keys))


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _is_aligned(cache: Tensor) -> bool:
    """Whether `flash_attn_with_kvcache` takes it on a GPU."""
    *strides, last = cache.stride()
    offset = 0 if torch.compiler.is_compiling() else cache.storage_offset()
    return last == 1 and all(n % CACHE_ALIGNMENT == 0 for n in (*strides, cache.shape[-1], offset))


def _gather(x: Tensor, tokens: Tensor) -> Tensor:
    return x.gather(1, tokens.to(x.device)[:, :, None, None].expand(-1, -1, *x.shape[2:]))


def _window_options(window: Window) -> dict[str, Any]:
    if window.left is None and not window.right:  # the default window costs the least host time
        return {"causal": window.right == 0}
    return {"causal": window.right == 0, "window_size": (window.left, window.right)}
