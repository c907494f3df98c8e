"""Runs a Problem on real tensors: the CUDA kernels or the tiled path. No autograd, no tracing."""

from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from .._core import overlap
from .._core.families import Family, family_for
from .._core.masks import blocks_in
from .._core.problem import Append, Gradients, Inputs, Problem, Quantized, Rotation, Write, unpack
from .._core.validate import validate, validate_append, validate_quantize, validate_write
from . import tiled
from .cuda import launch
from .cuda.sm100_gate import automatic_family


def forward(
    problem: Problem, out: Tensor | None = None, with_lse: bool = True, new: Append | None = None
) -> tuple[Tensor, Tensor | None]:
    """Returns out and lse. The lse may be None unless `with_lse` is set.

    out is contiguous unless it was given. Any `new` tokens are first written to the KV cache, and
    are attended to.
    """
    family = family_for(problem.q)
    if family is Family.AUTO:
        family = automatic_family(problem.q.get_device())
    if family is not Family.TILED:
        return launch.forward(problem, family, out, with_lse, new)
    validate(problem)
    overlap.check_forward(problem, out, new)
    if new is not None:
        validate_append(problem, new)
        problem = tiled.append(problem, new)
    out_dtype = problem.out_dtype
    if problem.fp8:
        centred, offsets = tiled.take_key_mean_off(problem)
        problem = problem.on_quantized(tiled.quantize(centred, Rotation()), offsets)
    if problem.indices is None:
        result, lse = tiled.forward(problem, out_dtype)
    else:
        result, lse = tiled.sparse_forward(problem)
    return result if out is None else out.copy_(result), lse


def write_slots(write: Write) -> None:
    if family_for(write.k) is not Family.TILED:
        launch.write_slots(write)
        return
    validate_write(write)
    overlap.check_write(write)
    tiled.write_slots(write)


def has_merge_kernel(part: Tensor) -> bool:
    if not (part.is_cuda or part.is_cpu) or part.dtype is torch.float64 or part.numel() == 0:
        return False
    return family_for(part) is not Family.TILED


def merge(
    outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The arguments must have been checked. The results are contiguous, unless `out` is given."""
    if has_merge_kernel(outs[0]):
        return launch.merge(outs, lses, out)
    result, lse = tiled.merge(outs, lses)
    return result if out is None else out.copy_(result), lse.contiguous()


def quantize(problem: Problem, rotation: Rotation) -> Quantized:
    validate_quantize(problem)
    family = family_for(problem.q)
    if family is Family.TILED:
        return tiled.quantize(problem, rotation)
    return launch.quantize(problem, family, rotation)


def backward(
    inputs: Inputs,
    problem: Problem,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    buffers: Sequence[Tensor | None] = (),
) -> Gradients:
    """`buffers` is empty, or has dq, dk, dv and dbias. Each gets its gradient unless it is None."""
    family = family_for(problem.q)
    others = {}
    for name, tensor in problem.optional_differentiable.items():
        buffer = buffers[3] if buffers and name == "attn_bias" else None
        if buffer is None:
            buffer = launch.allocate(tensor.shape, tensor.dtype, tensor.device)
        others[name] = buffer
    if family is not Family.TILED and len(inputs) == 3 and not buffers:
        return launch.backward(problem, family, out, lse, dout, dlse, others), others
    grads = [
        launch.allocate(tensor.shape, tensor.dtype, tensor.device) if buffer is None else buffer
        for tensor, buffer in zip_longest(inputs, buffers[:3])
    ]
    if family is Family.TILED:
        validate(problem)
        overlap.check_backward(problem, out, lse, dout, dlse, buffers)
        tiled.backward(problem, out, lse, dout, dlse, unpack(grads), others)
    else:
        if buffers:
            launch.check_gradient_buffers(problem, out, lse, dout, dlse, buffers)
        launch.backward(problem, family, out, lse, dout, dlse, others, unpack(grads))
    return grads, others


def pack_mask(mask: Tensor, patterns: Tensor | None = None) -> Tensor:
    """The blocks of a bool mask of four axes. `patterns` gets each block's bits, if it is given."""
    shape = (*mask.shape[:2], blocks_in(mask.shape[2]), blocks_in(mask.shape[3]))
    blocks = launch.allocate(shape, torch.int32, mask.device)
    if blocks.numel() > 0:
        # Inside torch.func.grad even a new tensor is a wrapper, with no address for a kernel.
        is_wrapped = torch._C._are_functorch_transforms_active()
        backend = tiled if is_wrapped or family_for(mask) is Family.TILED else launch
        backend.pack_mask(mask, blocks, patterns)
    return blocks
