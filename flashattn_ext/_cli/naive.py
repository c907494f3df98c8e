"""Attention as it is usually written, to measure ours against."""

import math

import torch
from torch import Tensor


def naive_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    softcap: float = 0.0,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
) -> Tensor:
    """Holds the whole score matrix, in the inputs' dtype. Every query must see a key."""
    scores = naive_scores(q, k, causal, softcap, attn_mask, attn_bias)
    return (scores.softmax(-1) @ _by_query_head(v, q)).transpose(1, 2)


def naive_scores(
    q: Tensor,
    k: Tensor,
    causal: bool = False,
    softcap: float = 0.0,
    attn_mask: Tensor | None = None,
    attn_bias: Tensor | None = None,
) -> Tensor:
    scores = q.transpose(1, 2) @ _by_query_head(k, q).mT * q.shape[-1] ** -0.5
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if attn_bias is not None:
        scores = (scores + attn_bias).to(scores.dtype)
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf)
    if causal:
        rows, keys = scores.shape[-2:]
        future = torch.ones(rows, keys, dtype=torch.bool, device=q.device).triu(keys - rows + 1)
        scores = scores.masked_fill(future, -math.inf)
    return scores


def _by_query_head(x: Tensor, q: Tensor) -> Tensor:
    """k or v as (batch, q's heads, keys, channels)."""
    group = q.shape[2] // x.shape[2]
    return (x.repeat_interleave(group, 2) if group > 1 else x).transpose(1, 2)


def max_error(result: Tensor, exact: Tensor) -> float:
    return (result.double() - exact).abs().max().item()


def allowed_error(naive: Tensor, exact: Tensor) -> float:
    """Twice the error of naive attention in the same dtype, and one rounding of the result."""
    rounding = torch.finfo(naive.dtype).eps * exact.abs().max().item()
    return 2 * max_error(naive, exact) + rounding + (1e-5 if naive.dtype == torch.float32 else 1e-4)
