"""Variable-length (varlen) attention: sequences lie end to end, so no work goes to padding.

`cu_seqlens` are the cumulative lengths, which give each sequence's first token.
"""

from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from .._core.describe import check_offsets_given, describe
from .._core.options import spell_out_options
from .._core.problem import Options
from .._core.scalars import MaxSeqlen, WindowSize
from .._pytorch.route import attend


@spell_out_options
def flash_attn_varlen_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: MaxSeqlen = None,
    max_seqlen_k: MaxSeqlen = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    return_lse: bool = False,
    out: Tensor | None = None,
    tree_mask: Tensor | None = None,
    key_ranges: Tensor | None = None,
    **options: Unpack[Options],
) -> Any:
    """`flash_attn_func` on B sequences that are packed end to end, without padding.

    Each sequence attends to itself alone, and positions count from its own start. Tokens that are
    in no sequence have out 0, lse -inf and gradients 0. Sequences may be empty. The arguments that
    are not listed here are those of `flash_attn_func`.

    Args:
        q: (Tq, H, d).
        k: (Tk, Hk, d), or with `block_table` (pages, page_size, Hk, d).
        v: As k, with head size dv.
        cu_seqlens_q: int32 (B + 1,), on q's device. Sequence b has the queries from
            cu_seqlens_q[b] up to cu_seqlens_q[b + 1].
        cu_seqlens_k: The same for the keys. A paged call gives `seqused_k` in its place.
        max_seqlen_q: Any upper bound of the query lengths, or None. Only fp8=True relies on it. It
            is checked on CPU, and gives the shape of the probs of `return_attn_probs`. In a paged
            call, an int of 32 or less spares the launch of the prefill kernel.
        max_seqlen_k: The same for the keys. A tight int lets a call of short sequences take a
            faster kernel.
        block_table: int32 (B, max_pages): each sequence's pages, in order. Such a call is forward
            only. Slots outside a sequence, and entries that no query sees, may hold anything. A
            `seqused_k` of -1 then marks an unused row, which gets out 0.
        tree_mask: With `block_table`, as in `flash_attn_with_kvcache`.
        key_ranges: Likewise.

    Returns:
        out, of shape (Tq, H, dv). Where asked for, also lse, of shape (H, Tq), and probs, of shape
        (B, H, max_seqlen_q, max_seqlen_k).
    """
    check_offsets_given(cu_seqlens_q=cu_seqlens_q)
    inputs, problem = describe(
        (q, k, v),
        options,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        block_table=block_table,
        tree_mask=tree_mask,
        key_ranges=key_ranges,
        return_attn_probs=return_attn_probs,
    )
    return attend(inputs, problem, out, return_lse, return_attn_probs)


@spell_out_options
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: MaxSeqlen,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    return_lse: bool = False,
    out: Tensor | None = None,
    **options: Unpack[Options],
) -> Any:
    """`flash_attn_varlen_func` on q, k and v stacked in one tensor, `qkv` of shape (T, 3, H, d).

    `cu_seqlens` and `max_seqlen` serve both the queries and the keys. Backward writes straight into
    one gradient of qkv's shape.
    """
    check_offsets_given(cu_seqlens=cu_seqlens)
    inputs, problem = describe(
        (qkv,),
        options,
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=cu_seqlens,
        max_seqlen_q=max_seqlen,
        max_seqlen_k=max_seqlen,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
    )
    return attend(inputs, problem, out, return_lse, return_attn_probs)


@spell_out_options
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: MaxSeqlen,
    max_seqlen_k: MaxSeqlen,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    return_lse: bool = False,
    out: Tensor | None = None,
    **options: Unpack[Options],
) -> Any:
    """`flash_attn_varlen_func` on k and v stacked in one tensor, `kv` of shape (Tk, 2, Hk, d).

    Backward writes straight into one gradient of that shape.
    """
    check_offsets_given(cu_seqlens_q=cu_seqlens_q)
    inputs, problem = describe(
        (q, kv),
        options,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
    )
    return attend(inputs, problem, out, return_lse, return_attn_probs)
