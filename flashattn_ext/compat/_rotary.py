"""FlashAttention's rotary embedding, in PyTorch operations. It computes in float32 or wider."""

import torch
from torch import Tensor

from .._core.problem import accumulator_dtype

Offsets = int | Tensor


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Offsets = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates the first r channels of each head by the token's position. Differentiable.

    Args:
        x: (B, N, H, d), or with `cu_seqlens` (T, H, d).
        cos: (positions, r / 2). A token at a position past its end is left as it is.
        sin: As cos.
        interleaved: Pair the channels (2m, 2m + 1), rather than (m, m + r / 2).
        inplace: Write the result to x, and return x.
        seqlen_offsets: An int, or (B,): the position of each sequence's first token.
        cu_seqlens: (B + 1,): the offsets of packed sequences.
        max_seqlen: Not needed.
    """
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"x has shape {tuple(x.shape)}. Pass (batch, seqlen, heads, head_dim), or with "
            "cu_seqlens (total_tokens, heads, head_dim)."
        )
    is_known = isinstance(seqlen_offsets, int) and cu_seqlens is None
    if is_known and (last := seqlen_offsets + x.shape[1] - 1) >= len(cos):
        raise ValueError(
            f"cos has {len(cos)} positions, but x reaches position {last}. Pass longer tables."
        )
    rotated = rotate(x, cos, sin, interleaved, positions(x, seqlen_offsets, cu_seqlens))
    return x.copy_(rotated) if inplace else rotated


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: Offsets = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`apply_rotary_emb`, unseen by autograd. `conjugate` turns the other way, as backward does."""
    sin = -sin if conjugate else sin
    # Callers expect a kernel, whose write autograd does not count. Nor does it count one to `data`.
    target = x.data if inplace else x.detach()
    with torch.no_grad():
        result = apply_rotary_emb(
            target, cos, sin, interleaved, inplace, seqlen_offsets, cu_seqlens
        )
    return x if inplace else result


def positions(
    x: Tensor, offsets: Offsets, cu_seqlens: Tensor | None, advance: bool = True
) -> Tensor:
    """Of x's tokens, (B or 1, N) or (T,). One that is in no sequence gets -1."""
    token = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return (token * advance)[None] + (offsets if isinstance(offsets, int) else offsets[:, None])
    sequence = torch.searchsorted(cu_seqlens[1:-1].contiguous(), token, right=True)
    first = offsets if isinstance(offsets, int) else offsets[sequence]
    position = (token - cu_seqlens[sequence]) * advance + first
    return position.where((cu_seqlens[0] <= token) & (token < cu_seqlens[-1]), -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, at: Tensor) -> Tensor:
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos has shape {tuple(cos.shape)} and sin has {tuple(sin.shape)}. Pass both as "
            f"(positions, r / 2), with r at most the head size of {x.shape[-1]}."
        )
    dtype, width = accumulator_dtype(x.dtype), 2 * cos.shape[1]
    in_table, rows = ((at >= 0) & (at < len(cos)))[..., None], at.clamp(0, len(cos) - 1)
    cos = cos[rows].to(dtype).where(in_table, 1).unsqueeze(-2)
    sin = sin[rows].to(dtype).where(in_table, 0).unsqueeze(-2)
    pair_axis = -1 if interleaved else -2
    pairs = x[..., :width].to(dtype).unflatten(-1, (-1, 2) if interleaved else (2, -1))
    a, b = pairs.unbind(pair_axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], pair_axis).flatten(-2).to(x.dtype)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


LAYERS = {"apply_rotary_emb": apply_rotary_emb, "apply_rotary_emb_func": apply_rotary_emb}
