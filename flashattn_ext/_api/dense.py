"""Attention over a batch of sequences that are padded to one length."""

from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from .._core.describe import describe
from .._core.options import spell_out_options
from .._core.problem import Options
from .._core.scalars import WindowSize
from .._masks.arguments import AttnMask, with_mask_and_bias
from .._pytorch.route import attend


@spell_out_options
def flash_attn_func(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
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
    attn_mask: AttnMask = None,
    attn_bias: Tensor | None = None,
    **options: Unpack[Options],
) -> Any:
    """Exact attention, softmax(q k^T * softmax_scale) v, in memory linear in the lengths.

    Query i sits at key position p = i + Nk - Nq, so the last query meets the last key. Its score
    for key j is scaled, capped, biased and masked, in that order. A row that sees no key has out 0,
    lse -inf and gradients 0. Differentiable in q, k, v, sinks and attn_bias, once.

    Any strides work. On the GPU nothing is copied if the last stride is 1 and all else is aligned
    to 16 bytes; the call runs on the current stream of q's device and never synchronises.

    Args:
        q: (B, Nq, H, d), with d at most 512. float16 or bfloat16; on CPU also float32 or float64.
            Forward only, it may be float8_e4m3fn if k and v are, and out is then bfloat16.
        k: (B, Nk, Hk, d). Hk divides H, and query head h reads KV head h // (H / Hk): with Hk < H
            this is grouped-query attention (GQA), and with Hk = 1 multi-query (MQA). k and v have
            q's dtype or, forward only, float8_e4m3fn.
        v: (B, Nk, Hk, dv), with dv at most 512. Absorbed MLA has d = 576 and dv = 512, and is
            forward only. If its v is `k[..., :512]`, each row is read once.
        dropout_p: The fraction of attention weights to drop, by torch's generator for q's device.
            Pass 0.0 when evaluating.
        softmax_scale: None means d ** -0.5, or with `qv` (d + dv) ** -0.5.
        causal: Keep only the keys j <= p.
        window_size: (left, right) keeps the keys p - left <= j <= p + right. -1 or None is no
            bound.
        softcap: If c > 0, a score s becomes c * tanh(s / c).
        alibi_slopes: float32 (H,) or (B, H). Subtracts slope * |p - j| from each score.
        deterministic: Make backward repeat bit for bit, as torch's deterministic mode also does.
            Forward always repeats.
        return_attn_probs: Return (out, lse, probs), for testing dropout. probs is empty without
            dropout; otherwise it is the (B, H, Nq, Nk) weights, with the sign bit set on dropped
            ones. That takes quadratic memory, and may synchronise.
        return_lse: Return (out, lse).
        out: Write the result here and return it. It may be q itself, but must not otherwise overlap
            an input. Not under autograd.
        attn_mask: Which keys each query sees, besides what the other options hide. A bool tensor
            that broadcasts to (B, H, Nq, Nk), where True keeps a key; or a `BlockMask`, which is
            prepared once for many calls. Its indices are those of q and k, from 0. Empty tiles are
            skipped. FlexAttention's BlockMask is converted at each call, which synchronises, or in
            a compiled or captured call takes a byte for each score; `BlockMask.from_flex` saves
            that. Not with e4m3 inputs, `fp8` or `batch_invariant`.
        attn_bias: q's dtype, which is faster, or float32, which autocast leaves alone. It
            broadcasts to (B, H, Nq, Nk), and is added to the scores after softcap and ALiBi,
            unscaled. -inf, or the dtype's lowest value, hides a key. Its gradient has its own
            shape, so leave a broadcast axis at size 1 rather than expand it. Not with e4m3 inputs,
            `fp8` or `batch_invariant`.
        sinks: (H,), float32 or q's dtype. Adds exp(sink) to each row's softmax denominator.
        seqused_q: int32 (B,). Only the first n queries of each sequence count, and n is its Nq.
        seqused_k: The same for the keys.
        attention_chunk: If c > 0, keep only the keys with j // c == p // c.
        q_descale: float32. An e4m3 q stands for its stored values times this; None is 1. One
            element; or (B, Hk); or (B, H, ceil(Nq / FP8_BLOCK)), by blocks of tokens from each
            sequence's start. Ignored unless q is e4m3.
        k_descale: The same for k, with blocks of shape (B, Hk, ceil(Nk / FP8_BLOCK)).
        v_descale: The same for v.
        fp8: Forward only: apply `quantize_fp8` to q, k and v, and attend in e4m3. out keeps q's
            dtype. Not with dropout, descales, `batch_invariant` or a KV cache.
        num_splits: Split-KV gives a call with few queries more parallel work, by dividing each
            sequence's keys among thread blocks. This bounds the splits; 0 leaves the choice to us.
        batch_invariant: On one GPU model and build, make the bits of a row of out depend only on
            its query and its keys, not on the rest of the batch. On CPU it promises nothing.
        qv: (B, Nq, H, dv), in q's dtype: absorbed MLA with the latent channels apart. Adds qv . v
            to each product q . k, before the scale. d is then at most 64, and q and k may both be
            None. Forward only, and not with e4m3 q or `fp8`.

    Returns:
        out, of shape (B, Nq, H, dv). Where asked for, also lse: the natural log of each row's
        softmax denominator before dropout, (B, H, Nq), float32 (float64 for float64 inputs) and
        differentiable.

    Raises:
        ValueError: An argument is wrong. For values inside GPU tensors, see `check_errors`.
        NotImplementedError: The call is valid, but this GPU, build or version cannot run it.
    """
    inputs, problem = describe(
        (q, k, v),
        options,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
    )
    problem = with_mask_and_bias(problem, attn_mask, attn_bias)
    return attend(inputs, problem, out, return_lse, return_attn_probs)


@spell_out_options
def flash_attn_qkvpacked_func(
    qkv: Tensor,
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
    attn_mask: AttnMask = None,
    attn_bias: Tensor | None = None,
    **options: Unpack[Options],
) -> Any:
    """`flash_attn_func` on q, k and v stacked in one tensor, `qkv` of shape (B, N, 3, H, d).

    Backward writes straight into one gradient of that shape, which saves concatenating three.
    """
    inputs, problem = describe(
        (qkv,),
        options,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
    )
    problem = with_mask_and_bias(problem, attn_mask, attn_bias)
    return attend(inputs, problem, out, return_lse, return_attn_probs)


@spell_out_options
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
    attn_mask: AttnMask = None,
    attn_bias: Tensor | None = None,
    **options: Unpack[Options],
) -> Any:
    """`flash_attn_func` on k and v stacked in one tensor, `kv` of shape (B, Nk, 2, Hk, d).

    Backward writes straight into one gradient of that shape, which saves concatenating two.
    """
    inputs, problem = describe(
        (q, kv),
        options,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
    )
    problem = with_mask_and_bias(problem, attn_mask, attn_bias)
    return attend(inputs, problem, out, return_lse, return_attn_probs)
