"""Quantises q, k and v to e4m3 by blocks, with the kernel's arithmetic in the kernel's order."""

import math

import torch
from torch import Tensor

from ..._core.problem import E4M3, FP8_BLOCK, Problem, Quantized, Rotation
from .geometry import check_bound, locate
from .operands import E4M3_MAX, to_e4m3

# csrc/kernels/auxiliary/quantize.cu has the reason for this value.
MIN_DESCALE = 2.0**-48
UINT64 = 2**64 - 1


def quantize(problem: Problem, rotation: Rotation) -> Quantized:
    q, q_descale = _quantize(problem, "q", rotation)
    k, k_descale = _quantize(problem, "k", rotation)
    v, v_descale = _quantize(problem, "v", Rotation(hadamard=False))
    return q, k, v, q_descale, k_descale, v_descale


def _quantize(problem: Problem, name: str, rotation: Rotation) -> tuple[Tensor, Tensor]:
    x, side = getattr(problem, name), "q" if name == "q" else "k"
    offsets, extents = locate(
        side, x, getattr(problem, f"cu_seqlens_{side}"), getattr(problem, f"seqused_{side}")
    )
    check_bound(side, getattr(problem, f"max_seqlen_{side}"), extents)
    stored = x.new_zeros(x.shape, dtype=E4M3)
    descales = x.new_full(problem.descale_shape(name), MIN_DESCALE, dtype=torch.float32)
    for b, (_, length) in enumerate(extents):
        tokens = (b, slice(length)) if offsets is None else slice(offsets[b], offsets[b] + length)
        values = _rotate_(x[tokens].to(torch.float32, copy=True), rotation)
        # e4m3 has no infinity, and a finite stand-in would hide the overflow.
        values.masked_fill_(values.isinf(), math.nan)
        units = _descales_of(values)
        descales[b, :, : len(units)] = units.T
        scales = units.reciprocal().repeat_interleave(FP8_BLOCK, dim=0)[:length, :, None]
        stored[tokens] = to_e4m3(values.mul_(scales))
    return stored, descales


def _descales_of(values: Tensor) -> Tensor:
    """(blocks, heads), for one sequence of (tokens, heads, channels)."""
    sizes = values.abs().nan_to_num_(0).amax(-1)
    sizes = torch.nn.functional.pad(sizes, (0, 0, 0, -len(sizes) % FP8_BLOCK))
    largest = sizes.unflatten(0, (len(sizes) // FP8_BLOCK, FP8_BLOCK)).amax(1)
    return (largest * (1 / E4M3_MAX)).clamp_(min=MIN_DESCALE)


def _rotate_(x: Tensor, rotation: Rotation) -> Tensor:
    """Signs, then a normalised Hadamard transform of each run of channels.

    The runs are the powers of two that add up to the channels, longest first.
    """
    channels = rotation.channels(x.shape[-1])
    runs = [1 << (col ^ channels).bit_length() - 1 for col in range(channels)]
    factors = [_sign(rotation.seed, col) / math.sqrt(run) for col, run in enumerate(runs)]
    x[..., :channels] *= x.new_tensor(factors)
    distance = 1
    while pairs := channels // (2 * distance):
        low, high = x[..., : pairs * 2 * distance].unflatten(-1, (pairs, 2, distance)).unbind(-2)
        low[:], high[:] = low + high, low - high
        distance *= 2
    return x


def _sign(seed: int, channel: int) -> int:
    """By one bit of SplitMix64's outputs, as in csrc/api/quantize.cpp."""
    x = (seed + (channel // 64 + 1) * 0x9E3779B97F4A7C15) & UINT64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & UINT64
    x = (x ^ x >> 27) * 0x94D049BB133111EB & UINT64
    return -1 if (x ^ x >> 31) >> channel % 64 & 1 else 1
