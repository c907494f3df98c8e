"""Quantises the inputs of attention to e4m3."""

import numbers

import torch
from torch import Tensor

from .. import _backends
from .._core import scalars
from .._core.describe import describe
from .._core.problem import Quantized, Rotation
from .._core.scalars import MaxSeqlen
from .._pytorch import ops
from .._pytorch.autograd import check_no_tangents

MAX_SEED = 2**63 - 1


def quantize_fp8(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: MaxSeqlen = None,
    max_seqlen_k: MaxSeqlen = None,
    hadamard: bool = True,
    seed: int = 0,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> Quantized:
    """q, k and v in float8_e4m3fn, with a descale for each head and block of `FP8_BLOCK` tokens.

    Blocks count from each sequence's start. A block's largest finite value is stored as 448; NaN
    and infinity are stored as NaN. Tokens in no sequence, or past `seqused_*`, are not read, and
    are stored as 0. On the GPU this is one kernel, which never synchronises. Not under autograd.

    Args:
        q: As for `flash_attn_func`, or with `cu_seqlens_q` as for `flash_attn_varlen_func`, whose
            offsets and `seqused_*` these are too. float16 or bfloat16; on CPU also float32.
        max_seqlen_q: With varlen, an int that is at least the longest length. It sets the number
            of descales. With None or a tensor, they cover all of q for each sequence.
        max_seqlen_k: The same for k and v.
        hadamard: First multiply the channels of q and k by one orthogonal matrix: random signs,
            then a normalised Hadamard transform. That keeps the scores, and spreads outliers.
        seed: Fixes the signs. Queries and keys that are to meet need the same seed.

    Returns:
        (q, k, v, q_descale, k_descale, v_descale), all contiguous. The descales are float32, of
        shape (B, the tensor's heads, blocks).
    """
    seed = scalars.number("seed", seed)
    if not isinstance(seed, (int, numbers.Integral)) or not 0 <= seed <= MAX_SEED:
        raise ValueError(f"seed is {seed!r}. Pass an int from 0 to 2**63 - 1.")
    rotation = Rotation(scalars.flag("hadamard", hadamard), int(seed))
    inputs, problem = describe(
        (q, k, v),
        {"seqused_q": seqused_q, "seqused_k": seqused_k},
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        # Left unread on every device, so that the results have the same shapes on all.
        max_seqlen_q=scalars.max_seqlen("max_seqlen_q", max_seqlen_q, needed=False),
        max_seqlen_k=scalars.max_seqlen("max_seqlen_k", max_seqlen_k, needed=False),
    )
    check_no_tangents(problem)
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        raise NotImplementedError(
            "q, k or v requires grad, but quantize_fp8 has no gradient. Call it under "
            "torch.no_grad(), or train on 16-bit q, k and v."
        )
    if ops.is_traced(problem):
        return ops.quantize(*rotation, *ops.arguments(inputs, problem))  # type: ignore[no-any-return]
    return _backends.quantize(problem, rotation)
