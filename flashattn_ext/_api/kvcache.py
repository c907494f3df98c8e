"""Attention for inference, over a KV cache that holds the keys and values of earlier tokens.

Prefill attends with a prompt's many queries, and decode with one or a few. A cache has a row for
each sequence, or is paged: `block_table` then lists each sequence's pages in a shared pool.
"""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from .._core import scalars
from .._core.describe import autocast, describe, no_channels
from .._core.options import spell_out_options
from .._core.problem import UNUSED_ROW, Append, CacheOptions, Problem, Write
from .._core.scalars import MaxSeqlen, WindowSize
from .._core.validate import check_tensor
from .._pytorch.route import append_and_attend, attend, write_slots

CacheSeqlens = int | Tensor | None


@spell_out_options
def flash_attn_with_kvcache(
    q: Tensor | None,
    k_cache: Tensor | None,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: CacheSeqlens = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    return_lse: bool = False,
    out: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: MaxSeqlen = None,
    max_seqlen_k: MaxSeqlen = None,
    tree_mask: Tensor | None = None,
    key_ranges: Tensor | None = None,
    **options: Unpack[CacheOptions],
) -> Any:
    """Writes k and v to a KV cache in place, if they are given, and attends to that cache.

    Forward only. Slots outside a sequence, and table entries that no query sees, may hold anything.
    The cache is never copied, so on the GPU its last stride is 1 and all else is aligned to 16
    bytes. The arguments that are not listed here are those of `flash_attn_func`.

    Args:
        q: (B, Nq, H, d), or with `cu_seqlens_q` (Tq, H, d).
        k_cache: (rows, slots, Hk, d), or with `block_table` (pages, page_size, Hk, d). q's dtype or
            float8_e4m3fn.
        v_cache: As k_cache, with head size dv.
        k: New keys, (B, Nnew, Hk, d) or with `cu_seqlens_k_new` (Tnew, Hk, d), which take the slots
            from `cache_seqlens` on. For an e4m3 cache they are divided by `k_descale`, and
            saturate. A sequence with as many new keys as queries appends only its first
            `seqused_q`.
        v: Their values, with head size dv.
        rotary_cos: (positions, r / 2), float32 or k's dtype, for any even r up to d. Rotates
            the first r channels of k and q, from position `cache_seqlens` on. Without a mask,
            every query takes that first position. Needs k and v.
        rotary_sin: As rotary_cos.
        cache_seqlens: An int, or int32 (B,): the slot where each sequence ends before this call.
            None means that the cache is full. -1 marks an unused row, which gets out 0 and writes
            nothing. It is not changed.
        cache_batch_idx: int32 (B,): each sequence's row of the caches, or with pages of
            `block_table`. By default row b.
        cache_leftpad: int32 (B,): each sequence's first slot.
        block_table: int32 (B, max_pages): each sequence's pages, in order. With `cache_batch_idx`
            it may have any number of rows.
        rotary_interleaved: Pair the channels (2m, 2m + 1), rather than (m, m + r / 2).
        return_softmax_lse: Another name for `return_lse`.
        cu_seqlens_q: int32 (B + 1,): the queries are varlen, as in `flash_attn_varlen_func`, so
            one batch can mix prefill and decode. Such a call needs `cache_seqlens`.
        cu_seqlens_k_new: int32 (B + 1,): the offsets of packed k and v, whether q is packed or
            not. Without k and v it is ignored.
        max_seqlen_q: As in `flash_attn_varlen_func`.
        max_seqlen_k: The same for the keys.
        tree_mask: bool (B, Nq, Nq), with Nq up to 64, for a tree of speculative tokens. Of the last
            Nq keys, query i keeps only those that its row marks. A sequence of fewer queries uses
            the top left corner. Packed queries may have any Nq, and a longer sequence has no tree.
        key_ranges: int32 (B, Nq, 2), or packed (Tq, 2). A query also sees the keys from its first
            value up to its second, even if `causal` or the window's right side would hide them.
            Keys count from the sequence's first, and any values are safe.
        seqused_k: Another name for `cache_seqlens`.

    Returns:
        out, of shape (B, Nq, H, dv). Where asked for, also lse, of shape (B, H, Nq). With
        `cu_seqlens_q` they are (Tq, H, dv) and (H, Tq).
    """
    queries = options.get("qv") if q is None else q
    check_tensor("q", queries, None)
    assert queries is not None
    if k_cache is None and k is None and v is not None:
        k = no_channels("v", v)
    appends = not (k is None and v is None and rotary_cos is None and rotary_sin is None)
    options["seqused_k"] = cache_ends(
        queries, cache_seqlens, options.get("seqused_k"), cu_seqlens_q
    )
    inputs, problem = describe(
        (q, k_cache, v_cache),
        {**options, "num_splits": num_splits},
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        kv_cache=True,
        block_table=block_table,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        cu_seqlens_k_new=cu_seqlens_k_new if appends else None,
        tree_mask=tree_mask,
        key_ranges=key_ranges,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
    )
    return_lse = return_lse or return_softmax_lse
    if not appends:
        return attend(inputs, problem, out, return_lse, return_attn_probs=False)
    new = _describe_append(problem, k, v, rotary_cos, rotary_sin, rotary_interleaved)
    return append_and_attend(problem, new, out, return_lse)


def write_kvcache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> None:
    """Writes packed keys and values to the given slots of a KV cache, in place and in one launch.

    The caches are never copied, and must be aligned as for `flash_attn_with_kvcache`.

    Args:
        k: (T, Hk, d).
        v: (T, Hk, dv).
        k_cache: (pages, page_size, Hk, d), where slot s is row s % page_size of page
            s // page_size; or (slots, Hk, d). k's dtype or float8_e4m3fn.
        v_cache: As k_cache, with head size dv.
        slots: int32 or int64 (T,): where each token goes, with no slot twice. -1 skips a token.
            Any other value outside the cache is a bad index, and writes nothing.
        k_descale: float32, one element, (Hk,) or (1, Hk). For an e4m3 cache, k is divided by it,
            and saturates. Ignored if k has the cache's dtype.
        v_descale: The same for v.
    """
    check_tensor("k", k, None)
    device = k.device
    check_tensor("v", v, device)
    check_tensor("k_cache", k_cache, device)
    check_tensor("v_cache", v_cache, device)
    check_tensor("slots", slots, device)
    if torch._C._is_any_autocast_enabled() and k.dtype != k_cache.dtype:
        k, v = autocast((k, v))
    if k.dtype == k_cache.dtype:
        k_descale = v_descale = None  # engines send descales whatever the dtype
    if k_descale is not None:
        check_tensor("k_descale", k_descale, device)
    if v_descale is not None:
        check_tensor("v_descale", v_descale, device)
    write_slots(Write(k, v, k_cache, v_cache, slots, k_descale, v_descale))


def cache_ends(
    q: Tensor,
    cache_seqlens: CacheSeqlens,
    seqused_k: Tensor | None,
    cu_seqlens_q: Tensor | None,
) -> Tensor | None:
    """The slot where each sequence ends, from either argument, as a Problem's seqused_k."""
    if cache_seqlens is None:
        return seqused_k
    if seqused_k is not None:
        raise ValueError("cache_seqlens and seqused_k are both given, but mean the same. Pass one.")
    if isinstance(cache_seqlens, Tensor) and cache_seqlens.ndim > 0:
        check_tensor("cache_seqlens", cache_seqlens, q.device)
        return cache_seqlens
    expected = "a length, -1 for unused rows, or an int32 tensor of those"
    end = scalars.integer("cache_seqlens", cache_seqlens, UNUSED_ROW, expected)
    batch = q.shape[:1]
    if cu_seqlens_q is not None:
        check_tensor("cu_seqlens_q", cu_seqlens_q, q.device)
        batch = cu_seqlens_q[1:].shape
    return torch.full(batch, end, dtype=torch.int32, device=q.device)


def _describe_append(
    problem: Problem,
    k: Tensor | None,
    v: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    interleaved: bool,
) -> Append:
    if k is None or v is None:
        raise ValueError(
            f"{'k' if k is None else 'v'} is None, but appending and rotary need both k and v. "
            "Pass both, or leave k, v, rotary_cos and rotary_sin as None."
        )
    if problem.seqused_k is None:
        raise ValueError(
            "cache_seqlens is None, which means a full cache, but k and v are given. Pass the "
            "slot where each sequence ends."
        )
    device = problem.q.device
    check_tensor("k", k, device)
    check_tensor("v", v, device)
    if cos is not None or sin is not None:
        check_tensor("rotary_cos", cos, device)
        check_tensor("rotary_sin", sin, device)
        if problem.tree_mask is not None:
            raise ValueError(
                "rotary_cos is given with tree_mask, but it would turn each token by its slot, and "
                "not by its depth in the tree. Rotate q and k before the call."
            )
    if torch._C._is_any_autocast_enabled():
        k, v = autocast((k, v))
    if type(interleaved) is not bool:
        interleaved = scalars.flag("rotary_interleaved", interleaved)
    return Append(k, v, cos, sin, interleaved)
