"""FlashAttention 3's `flash_attn_interface`, whose arguments have another order than ours.

`pack_gqa`, `sm_margin` and `scheduler_metadata` tune its kernels, and are ignored. `s_aux` is our
`sinks`: transformers silently drops a model's sinks unless it finds that name in the signature.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import flashattn_ext

from .._core.describe import NO_WINDOW
from .._core.scalars import MaxSeqlen, WindowSize, window
from . import _rotary


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Returns out, or with `return_attn_probs` (out, lse)."""
    return flashattn_ext.flash_attn_func(
        q,
        k,
        v,
        softmax_scale=softmax_scale,
        causal=causal,
        qv=qv,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        num_splits=max(num_splits, 0),
        deterministic=deterministic,
        return_lse=return_attn_probs,
        sinks=s_aux,
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is (B, N, 3, H, d), or with `num_heads_q` (B, N, H + 2 * Hk, d)."""
    attend: Callable[..., Any] = flashattn_ext.flash_attn_qkvpacked_func
    inputs: tuple[Tensor, ...] = (qkv,)
    if qkv.ndim != 5:
        attend, inputs = flashattn_ext.flash_attn_func, _split_heads(qkv, num_heads_q)
    return attend(
        *inputs,
        softmax_scale=softmax_scale,
        causal=causal,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        deterministic=deterministic,
        return_lse=return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: MaxSeqlen,
    max_seqlen_k: MaxSeqlen,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    return flashattn_ext.flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        softmax_scale=softmax_scale,
        causal=causal,
        qv=qv,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        num_splits=max(num_splits, 0),
        deterministic=deterministic,
        return_lse=return_attn_probs,
        sinks=s_aux,
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: MaxSeqlen = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
    seqused_q: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """Returns out, or (out, lse) and two empty tensors in place of the split-KV partials."""
    if not (rotary_seqlens is None or k is None or rotary_cos is None or rotary_sin is None):
        # The append kernel turns a token by its slot, so other positions are applied before it.
        tables = (rotary_cos, rotary_sin, rotary_interleaved)
        is_masked = bool(causal or attention_chunk) or window(window_size) != NO_WINDOW
        q = _rotary.rotate(
            q, *tables, _rotary.positions(q, rotary_seqlens, cu_seqlens_q, is_masked)
        )
        k = _rotary.rotate(k, *tables, _rotary.positions(k, rotary_seqlens, cu_seqlens_k_new))
        rotary_cos = rotary_sin = None
    results = flashattn_ext.flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        k,
        v,
        rotary_cos,
        rotary_sin,
        cache_seqlens,
        cache_batch_idx,
        cache_leftpad,
        page_table,
        softmax_scale,
        causal,
        window_size,
        softcap,
        rotary_interleaved,
        num_splits=max(num_splits, 0),
        return_lse=return_softmax_lse,
        out=out,
        qv=qv,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new,
        max_seqlen_q=None if cu_seqlens_q is None else max_seqlen_q,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        attention_chunk=attention_chunk,
        sinks=s_aux,
        seqused_q=seqused_q,
    )
    return with_partials(*results) if return_softmax_lse else results


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """From (splits, B, N, H, dv) and (splits, B, N, H) to (B, N, H, dv) and (B, N, H)."""
    merged, lse = flashattn_ext.merge_attention(out_partial.unbind(), lse_partial.mT.unbind())
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *others: Any,
    **options: Any,
) -> Tensor:
    """An empty tensor, because each of our calls plans its own work on the GPU."""
    return cache_seqlens.new_empty(0)


def _split_heads(qkv: Tensor, heads: int | None) -> tuple[Tensor, ...]:
    if qkv.ndim != 4 or heads is None or qkv.shape[2] <= heads or (qkv.shape[2] - heads) % 2:
        raise ValueError(
            f"qkv has shape {tuple(qkv.shape)}, and num_heads_q is {heads}. Pass (batch, seqlen, "
            "3, heads, head_dim), or (batch, seqlen, num_heads_q + 2 * kv_heads, head_dim)."
        )
    kv_heads = (qkv.shape[2] - heads) // 2
    return qkv.split([heads, kv_heads, kv_heads], dim=2)


def with_partials(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return out, lse, lse.new_empty(0), lse.new_empty(0)


_FUNCTIONS: tuple[Callable[..., Any], ...] = (
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    flash_attn_combine,
    get_scheduler_metadata,
)
FUNCTIONS = {function.__name__: function for function in _FUNCTIONS}
