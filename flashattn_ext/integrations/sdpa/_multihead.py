"""Stands in for `aten::_native_multi_head_attention`, which is torch's fast path for inference.

nn.MultiheadAttention and nn.TransformerEncoderLayer call that op in place of SDPA where they need
no gradient. Turning the fast path off would be simpler, but would change their results at padded
tokens, and refuse nested tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from ... import flash_attn_qkvpacked_func, flash_attn_varlen_qkvpacked_func
from ..._core.masks import unexpanded
from . import _reasons
from ._handle import count

KEY_PADDING = 1  # the mask_type of a mask of shape (batch, keys)


def self_attention(
    original: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    if need_weights:
        reason: str | None = "need_weights"
    elif key is not query or value is not query or not _is_valid(query, embed_dim, heads, mask):
        reason = _reasons.INVALID
    else:
        reason = _reasons.for_kernels(query, embed_dim // heads, embed_dim // heads)
    count(reason)
    if reason is not None:
        return original(
            query, key, value, embed_dim, heads, qkv_weight, qkv_bias, proj_weight, proj_bias,
            mask, need_weights, average_attn_weights, mask_type,
        )  # fmt: skip

    if query.is_nested:
        query = query.contiguous()
    tokens = query.values().view(-1, embed_dim) if query.is_nested else query
    qkv = linear(tokens, qkv_weight, qkv_bias).unflatten(-1, (3, heads, embed_dim // heads))
    if query.is_nested:
        out = flash_attn_varlen_qkvpacked_func(qkv, _offsets(query), None)
    else:
        out = flash_attn_qkvpacked_func(qkv, attn_mask=_kept(mask, mask_type))
    out = linear(out.flatten(-2), proj_weight, proj_bias)
    return _nested_like(query, out) if query.is_nested else out, None


def _is_valid(query: Tensor, embed_dim: int, heads: int, mask: Tensor | None) -> bool:
    if query.ndim != 3 or query.size(2) != embed_dim or heads <= 0 or embed_dim % heads != 0:
        return False
    return mask is None or (not query.is_nested and mask.ndim in (2, 4))


def _kept(mask: Tensor | None, mask_type: int | None) -> Tensor | None:
    """The op hides a key wherever its mask is not zero, even if the mask is of floats."""
    if mask is None:
        return None
    kept = unexpanded(mask) == 0
    return kept[:, None, None] if mask.ndim == 2 and mask_type == KEY_PADDING else kept


def _offsets(nested: Tensor) -> Tensor:
    """A strided nested tensor keeps its sizes on the CPU."""
    ends = nested._nested_tensor_size()[:, 0].cumsum(0, dtype=torch.int32)
    return pad(ends, (1, 0)).to(nested.device, non_blocking=True)


def _nested_like(nested: Tensor, tokens: Tensor) -> Tensor:
    return torch._nested_view_from_buffer(
        tokens.flatten(),
        nested._nested_tensor_size(),
        nested._nested_tensor_strides(),
        nested._nested_tensor_storage_offsets(),
    )
