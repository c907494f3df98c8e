"""Combines attention results over disjoint sets of keys, as split-KV and ring attention need."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.overlap import Arguments, check_overlap
from .._core.problem import accumulator_dtype
from .._core.validate import FLOAT_DTYPES, check_like, check_tensor
from .._pytorch.route import merge


def merge_attention(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The attention over all the keys, from that of the same queries over each part of them.

    Differentiable in `outs` and `lses`. A row whose lse is -inf in some part takes nothing from
    that part, not even NaN. If it is -inf in all, the row has out 0 and lse -inf.

    On the GPU one kernel merges up to 16 parts. It sums in float32, and out is rounded once.

    Args:
        outs: One result per part, each (B, Nq, H, dv) or each (Tq, H, dv), of one float dtype.
        lses: Their lse, each (B, H, Nq) or each (H, Tq), in float32 (float64 for float64 outs).
        out: Write the result here; it may be one of `outs`, but must not otherwise overlap them.
            Not under autograd.

    Returns:
        (out, lse), shaped and typed as one part.
    """
    _check_parts(outs, lses)
    if out is not None:
        _check_out(out, outs, lses)
    return merge(outs, lses, out)


def _check_parts(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, (list, tuple)):
            raise ValueError(f"{name} is of type {type(parts).__name__}. Pass a list of tensors.")
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(
            f"outs has {len(outs)} parts and lses has {len(lses)}. "
            "Pass at least one part, and one lse for each."
        )
    first = outs[0]
    check_tensor("outs[0]", first, None)
    if first.ndim not in (3, 4) or first.dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"outs[0] has shape {tuple(first.shape)} and dtype {first.dtype}. Pass floating-point "
            "parts of shape (batch, seqlen, heads, head_dim) or (total_tokens, heads, head_dim)."
        )
    *batch, tokens, heads, _ = first.shape
    lse_shape, lse_dtype = (*batch, heads, tokens), accumulator_dtype(first.dtype)
    for index, (part, lse) in enumerate(zip(outs, lses, strict=True)):
        check_like(f"outs[{index}]", part, first.shape, first.dtype, first.device)
        check_like(f"lses[{index}]", lse, lse_shape, lse_dtype, first.device)


def _check_out(out: Tensor, outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    check_like("out", out, outs[0].shape, outs[0].dtype, outs[0].device)
    if torch.is_grad_enabled() and any(x.requires_grad for x in (out, *outs, *lses)):
        raise ValueError(
            "out is given, but a tensor of this call requires grad. "
            "Leave out as None, or call under torch.no_grad()."
        )
    named_outs: Arguments = {f"outs[{index}]": part for index, part in enumerate(outs)}
    named_lses: Arguments = {f"lses[{index}]": lse for index, lse in enumerate(lses)}
    check_overlap({"out": out}, named_outs | named_lses, replaceable=list(named_outs))
