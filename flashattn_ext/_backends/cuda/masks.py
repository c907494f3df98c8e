"""Gives attn_mask and attn_bias the four axes that the C library takes, and a bias a fast layout.

The kernels read a bias of any strides. They are much faster if they load it in tiles, which needs
16-bit values in contiguous rows that start at multiples of 16 bytes. Rows of 49 or 197 keys do not,
so such a bias is copied once into padded rows.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._core.masks import unexpanded, with_four_axes
from ..._core.problem import Problem

ROW_ALIGNMENT = 8  # 16-bit values in 16 bytes

MAX_COPY_BYTES = 2**30
# A view whose elements overlap, such as a Toeplitz matrix, is there to save memory. It is copied
# only if it is small.
MAX_OVERLAPPING_COPY_BYTES = 2**24

Allocate = Callable[[Sequence[int], torch.dtype, torch.device], Tensor]


def for_kernels(problem: Problem, allocate: Allocate | None) -> Problem:
    """Without `allocate`, a copy is only laid out, in untouched CPU memory, as a plan needs."""
    mask, bias = problem.attn_mask, problem.attn_bias
    if mask is not None:
        mask = with_four_axes(unexpanded(mask))
    if bias is not None:
        bias = _aligned(with_four_axes(bias), allocate)
    return problem._replace(attn_mask=mask, attn_bias=bias)


def _aligned(bias: Tensor, allocate: Allocate | None) -> Tensor:
    if bias.itemsize != 2 or _is_aligned(bias):
        return bias
    stored = unexpanded(bias)
    *rows, keys = stored.shape
    shape = torch.Size((*rows, keys + -keys % ROW_ALIGNMENT))
    limit = MAX_COPY_BYTES if stored.numel() <= _span(stored) else MAX_OVERLAPPING_COPY_BYTES
    if keys == 1 or not 0 < shape.numel() * bias.itemsize <= limit:
        return bias
    if allocate is None:
        copy = torch.empty(shape, dtype=bias.dtype, device="cpu")[..., :keys]
    else:
        copy = allocate(shape, bias.dtype, bias.device)[..., :keys].copy_(stored)
    return copy if stored is bias else copy.expand(bias.shape)


def _is_aligned(bias: Tensor) -> bool:
    *strides, key_stride = bias.stride()
    if key_stride != 1 or bias.data_ptr() % (ROW_ALIGNMENT * bias.itemsize):
        return False
    axes = zip(bias.shape, strides, strict=False)
    return all(size == 1 or stride % ROW_ALIGNMENT == 0 for size, stride in axes)


def _span(tensor: Tensor) -> int:
    """How many elements of its storage lie from the tensor's first to its last."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in axes)
