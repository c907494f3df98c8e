"""The call that vLLM's FlashAttention backend makes. This module does not import vLLM."""

from typing import Any

from torch import Tensor

import flashattn_ext

from ..._core.scalars import MaxSeqlen, WindowSize
from .._engines import is_switched_on, refuse

__all__ = ["flash_attn_varlen_func"]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor,
    max_seqlen_q: MaxSeqlen = None,
    max_seqlen_k: MaxSeqlen = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    s_aux: Tensor | None = None,
    batch_invariant: bool = False,
    scheduler_metadata: Any = None,
    fa_version: int | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    **unsupported: Any,
) -> Any:
    """`flashattn_ext.flash_attn_varlen_func` under vLLM's names. `s_aux` is `sinks`.

    `scheduler_metadata` and `fa_version` are ignored. `batch_invariant` is ours, and is also on
    whenever VLLM_BATCH_INVARIANT is.

    Raises:
        NotImplementedError: `cp_world_size` is above 1, or a keyword that is not listed, such as
            `q_v` or `mask_mod`, is neither None nor False.
    """
    if unsupported or cp_world_size > 1:
        refuse(cp_world_size=bool(cp_world_size > 1), **unsupported)
    return flashattn_ext.flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        block_table=block_table,
        return_lse=return_softmax_lse,
        out=out,
        sinks=s_aux,
        seqused_k=seqused_k,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        num_splits=num_splits,
        batch_invariant=batch_invariant or is_switched_on("VLLM_BATCH_INVARIANT"),
    )
