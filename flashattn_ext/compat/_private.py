"""FlashAttention's private passes, on which context-parallel libraries build their own autograd.

Some callers inspect these signatures and others pass by position, so names and order both count.
`zero_tensors` asks for what we always do: rows that are in no sequence are written as zeros.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import attention_backward, attention_forward
from .._backends import tiled
from .._core.describe import describe

# out, lse, the signed probabilities (empty unless asked for with dropout), and rng_state
Forward = tuple[Tensor, Tensor, Tensor, Tensor]


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Forward:
    return forward(
        (q, k, v),
        return_softmax,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=(window_size_left, window_size_right),
        softcap=softcap,
        alibi_slopes=alibi_slopes,
    )


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> Forward:
    refuse_leftpad(leftpad_k)
    return forward(
        (q, k, v),
        return_softmax,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=(window_size_left, window_size_right),
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        block_table=block_table,
        seqused_k=seqused_k,
    )


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:
    attention_backward(
        dout,
        q,
        k,
        v,
        out,
        softmax_lse,
        dq=dq,
        dk=dk,
        dv=dv,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=(window_size_left, window_size_right),
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        rng_state=rng_state if dropout_p else None,
    )


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> None:
    attention_backward(
        dout,
        q,
        k,
        v,
        out,
        softmax_lse,
        dq=dq,
        dk=dk,
        dv=dv,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=(window_size_left, window_size_right),
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        rng_state=rng_state if dropout_p else None,
    )


def refuse_leftpad(leftpad_k: Tensor | None) -> None:
    if leftpad_k is not None:
        raise NotImplementedError(
            "leftpad_k is given, but flashattn_ext has no left padding for packed keys. "
            "Add the padding to cu_seqlens_k, and give the lengths in seqused_k."
        )


def forward(
    qkv: tuple[Tensor, Tensor, Tensor],
    return_softmax: bool,
    out: Tensor | None = None,
    **options: Any,
) -> Forward:
    out, lse, rng_state = attention_forward(*qkv, out=out, **options)
    if rng_state is None:  # callers save it for backward, so it must be a tensor
        return out, lse, out.new_empty(0), out.new_empty(2, dtype=torch.int64)
    probs = _probs(qkv, lse, rng_state, options) if return_softmax else out.new_empty(0)
    return out, lse, probs, rng_state


def _probs(
    qkv: tuple[Tensor, Tensor, Tensor], lse: Tensor, rng_state: Tensor, options: dict[str, Any]
) -> Tensor:
    lengths = {"seqused_k": options.pop("seqused_k", None)}
    _, problem = describe(qkv, lengths, rng_state=rng_state, return_attn_probs=True, **options)
    with torch.no_grad():
        return tiled.probs(problem, lse)


_PASSES: tuple[Callable[..., Any], ...] = (
    _flash_attn_forward,
    _flash_attn_varlen_forward,
    _flash_attn_backward,
    _flash_attn_varlen_backward,
)
# In FlashAttention the `_wrapped` names are the same calls, as ops that torch.compile can trace.
FUNCTIONS = {prefix + run.__name__: run for run in _PASSES for prefix in ("", "_wrapped")}
