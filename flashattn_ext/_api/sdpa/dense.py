"""Runs a Call on `flash_attn_func`, which has one batch axis and aligns `causal` bottom right.

The tensors here are (batch, heads, tokens, channels), and views of the caller's where possible.
"""

import math

import torch
from torch import Tensor

from ..._core.masks import with_four_axes
from ..._core.problem import UNBOUNDED
from ..._pytorch import ops
from ..dense import flash_attn_func
from .arguments import Call, Shape


def attend(call: Call) -> Tensor:
    q, k, v = with_one_batch_axis(call)
    mask = None if call.mask is None else _mask_with_one_batch_axis(call.mask, call.leading[:-1])
    queries, keys = q.shape[2], k.shape[2]
    if call.top_left and keys > queries:  # no query sees the later keys, and the rest is square
        k, v = k[:, :, :queries], v[:, :, :queries]
        mask = None if mask is None else mask[..., :queries]
    # torch's fused kernels follow query's layout, and its math backend, which takes the calls
    # without four axes, is contiguous. Callers rely on that when they view the result.
    is_heads_first = len(call.leading) != 2 or q.stride(1) > q.stride(2)
    if is_heads_first and q.shape[1] > 1 and queries > 1:
        out = _attend_heads_first(call, q, k, v, mask)
    else:
        out = _attend(call, q, k, v, mask)
    return out if len(call.leading) == 2 else out.view(*call.leading, *out.shape[2:])


def with_one_batch_axis(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """query, key and value, broadcast. Grouped heads stay grouped, and so does a single KV head."""
    q, k, v = call.query, call.key, call.value
    batch, heads = call.leading[:-1], call.leading[-1] if call.leading else 1
    heads_k, heads_v = (x.shape[-3] if x.ndim > 2 else 1 for x in (k, v))
    heads_kv = heads_k
    if heads_k != heads_v:
        heads_kv = heads_k * heads_v if heads_k == 1 or heads_v == 1 else heads
    return (
        _broadcast(q, batch, heads),
        _broadcast(k, batch, heads_kv),
        _broadcast(v, batch, heads_kv),
    )


def _broadcast(x: Tensor, batch: Shape, heads: int) -> Tensor:
    if x.ndim == 4 and len(batch) == 1 and x.shape[0] == batch[0] and x.shape[1] == heads:
        return x
    if x.ndim > 2 and x.shape[-3] != 1 and x.shape[-3] != heads:
        x = x.repeat_interleave(heads // x.shape[-3], -3)  # key and value are grouped differently
    last = (heads, *x.shape[-2:])
    return x.expand(*batch, *last).reshape(math.prod(batch), *last)


def _mask_with_one_batch_axis(mask: Tensor, batch: Shape) -> Tensor:
    """A mask that varies along only some of several batch axes is copied along the others."""
    if mask.ndim < 4 or len(batch) == 1:
        return with_four_axes(mask)
    if math.prod(mask.shape[:-3]) != 1:
        mask = mask.expand(*batch, *mask.shape[-3:])
    return mask.flatten(0, -4)


def _attend_heads_first(call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """A contiguous result. `flash_attn_func` puts tokens first, so the last resort is a copy."""
    shape = (*q.shape[:3], v.shape[3])
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    if _takes_out(tensors):
        return _attend(call, q, k, v, mask, q.new_empty(shape).transpose(1, 2))
    is_shared = mask is not None and mask.shape[0] == 1 and mask.shape[1] == 1
    joining = tensors[:3] if is_shared else tensors
    # The dropout mask depends on the numbers of the sequence and the head. It must be the same when
    # checkpointing repeats, with a gradient, a call that took the branch above.
    if call.dropout_p == 0 and all(_heads_join_batch(x, q) for x in joining):
        q, k, v = (x.flatten(0, 1).unsqueeze(1) for x in (q, k, v))
        mask = None if mask is None else mask.flatten(0, 1).unsqueeze(1)
        return _attend(call, q, k, v, mask).view(shape)
    return _attend(call, q, k, v, mask).contiguous()


def _takes_out(tensors: tuple[Tensor, ...]) -> bool:
    return not (
        ops.is_traced(tensors)
        or torch._C._are_functorch_transforms_active()
        or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
    )


def _heads_join_batch(x: Tensor, q: Tensor) -> bool:
    """Whether a view of x can make each of q's heads a sequence of its own."""
    if hasattr(x, "__tensor_flatten__"):  # a DTensor may be sharded along the heads
        return False
    if x.shape[0] != q.shape[0] or x.shape[1] != q.shape[1]:
        return False
    return x.shape[0] == 1 or x.stride(0) == x.shape[1] * x.stride(1)


def _attend(
    call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor | None = None
) -> Tensor:
    right = UNBOUNDED
    if call.bottom_right:
        right = 0
    elif call.top_left:  # query i sits at key i + Nk - Nq, and must see up to key i
        right = q.shape[2] - k.shape[2]
    is_bool = mask is not None and mask.dtype == torch.bool
    result: Tensor = flash_attn_func(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        call.dropout_p,
        call.scale,
        window_size=(UNBOUNDED, right),
        out=out,
        attn_mask=mask if is_bool else None,
        attn_bias=None if is_bool else mask,
    )
    return result.transpose(1, 2)
