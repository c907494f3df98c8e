"""The calls that SGLang's FlashAttention backend makes. This module does not import SGLang.

Both functions ignore `ver`, `scheduler_metadata`, `pack_gqa` and `sm_margin`, which tune SGLang's
own kernels. A keyword that is not listed, such as `qv` for absorbed MLA, raises NotImplementedError
unless it is None or False. `batch_invariant` is ours; SGLang's deterministic mode turns it on.
"""

from typing import Any

from torch import Tensor

import flashattn_ext

from ..._core.scalars import MaxSeqlen, WindowSize
from .._engines import is_switched_on, refuse

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache"]

_TUNING = ("ver", "scheduler_metadata", "pack_gqa", "sm_margin")
# SGLang sets this from --enable-deterministic-inference. The num_splits=1 that it then passes is no
# sign of that mode, since a layer may set its own num_splits.
_DETERMINISTIC = "SGLANG_ENABLE_DETERMINISTIC_INFERENCE"


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = True,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: MaxSeqlen = None,
    max_seqlen_k: MaxSeqlen = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int | None = None,
    softcap: float = 0.0,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    **others: Any,
) -> Any:
    """`flashattn_ext.flash_attn_with_kvcache` under SGLang's names.

    SGLang writes the cache itself and passes no k and v. `cache_seqlens` then counts the new
    tokens, and `cu_seqlens_k_new` is ignored.
    """
    _refuse_all_but_tuning(others)
    if cu_seqlens_q is None:
        max_seqlen_q = max_seqlen_k = None  # they bound varlen sequences only
    return flashattn_ext.flash_attn_with_kvcache(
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
        num_splits=num_splits,
        return_lse=return_softmax_lse,
        out=out,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        sinks=sinks,
        attention_chunk=attention_chunk or 0,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        batch_invariant=batch_invariant or is_switched_on(_DETERMINISTIC),
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: MaxSeqlen = None,
    max_seqlen_k: MaxSeqlen = None,
    *,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int | None = None,
    softcap: float = 0.0,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    batch_invariant: bool = False,
    **others: Any,
) -> Any:
    """`flashattn_ext.flash_attn_varlen_func` under SGLang's names."""
    _refuse_all_but_tuning(others)
    return flashattn_ext.flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        block_table=page_table,
        return_lse=return_softmax_lse,
        out=out,
        sinks=sinks,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        attention_chunk=attention_chunk or 0,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        num_splits=num_splits,
        batch_invariant=batch_invariant or is_switched_on(_DETERMINISTIC),
    )


def _refuse_all_but_tuning(options: dict[str, Any]) -> None:
    if options:
        refuse(**{name: value for name, value in options.items() if name not in _TUNING})
