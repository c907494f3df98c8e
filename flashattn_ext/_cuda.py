"""Calls the kernels: supplies the memory, the device and the stream, and layouts they can address.

The kernels move 16 bytes at a time. A tensor that does not allow that, by its address, strides or
head size, goes through an aligned copy. Zeros pad the head size, and add nothing to any product.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _error_word, _extension
from ._families import Family
from ._problem import Problem
from ._validate import validate

VECTOR_BYTES = 16
VECTOR_ELEMS = 8


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """All memory that a kernel writes comes from here. The kernels write every element."""
    return torch.empty(size=shape, dtype=dtype, device=device)  # 2 us slower without `size=`


def forward(
    problem: Problem, family: Family, out: Tensor | None, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    extension = _extension.load()
    _error_word.raise_if_set()
    q, v = problem.q, problem.v
    device = q.device
    aligned = _with_aligned_inputs(problem)
    if out is None:
        out = allocate(problem.out_shape, q.dtype, device)
        target = out if aligned.v is v else _writable(out)
    else:
        target = _writable(out)
        torch.autograd.graph.increment_version(out)
    lse = allocate(problem.lse_shape, torch.float32, device) if with_lse else None
    _launch(extension.forward, device, aligned, family, target, lse)
    if target is not out:
        _copy_back(out, target)
    return out, lse


def backward(
    problem: Problem,
    family: Family,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    grads: Sequence[Tensor],
) -> Tensor | None:
    """Overwrites `grads`, which are dq, dk and dv, and returns the gradient of the sinks."""
    extension = _extension.load()
    device, sinks = problem.q.device, problem.sinks
    aligned = _with_aligned_inputs(problem)
    targets = [_writable(grad) for grad in grads]
    dsinks = None if sinks is None else allocate(sinks.shape, torch.float32, device)
    _launch(
        extension.backward, device, aligned, family,
        _readable(out), lse, _readable(dout), dlse, *targets, dsinks, is_deterministic(problem),
    )  # fmt: skip
    for grad, target in zip(grads, targets, strict=True):
        if target is not grad:
            _copy_back(grad, target)
    return dsinks


def is_deterministic(problem: Problem) -> bool:
    return problem.deterministic or torch.are_deterministic_algorithms_enabled()


def padded_shape(tensor: Tensor) -> tuple[int, ...]:
    *outer, head_dim = tensor.shape
    return (*outer, head_dim + -head_dim % VECTOR_ELEMS)


def _launch(
    run: Callable[..., None], device: torch.device, problem: Problem, family: Family, *tensors: Any
) -> None:
    index = device.index
    has_indices = not (problem.cu_seqlens_q is problem.seqused_q is problem.seqused_k is None)
    # torch.cuda.device and torch.cuda.current_stream would add microseconds to every call.
    previous = torch.cuda._exchange_device(index)
    try:
        run(
            problem,
            family,
            *tensors,
            _error_word.address(index) if has_indices else 0,
            lambda size: allocate((size,), torch.uint8, device),
            torch._C._cuda_getCurrentRawStream(index),
        )
    finally:
        if previous != index:
            torch.cuda._maybe_exchange_device(previous)


def _with_aligned_inputs(problem: Problem) -> Problem:
    q, k, v = problem.q, problem.k, problem.v
    if _is_aligned(q) and _is_aligned(k) and _is_aligned(v):
        return problem
    validate(problem)  # padding would hide a mismatch of head sizes from the C library
    return problem._replace(
        q=_readable(q), k=_readable(k), v=_readable(v), softmax_scale=problem.scale
    )


def _is_aligned(tensor: Tensor) -> bool:
    shape, strides = tensor.shape, tensor.stride()
    if len(shape) < 3 or strides[-1] != 1 or tensor.data_ptr() % VECTOR_BYTES:
        return False
    if (shape[-1] | strides[0] | strides[-3] | strides[-2]) % VECTOR_ELEMS == 0:
        return True
    return shape[-1] % VECTOR_ELEMS == 0 and all(
        size == 1 or stride % VECTOR_ELEMS == 0
        for size, stride in zip(shape[:-1], strides, strict=False)
    )


def _writable(tensor: Tensor) -> Tensor:
    if _is_aligned(tensor):
        return tensor
    return allocate(padded_shape(tensor), tensor.dtype, tensor.device)


def _readable(tensor: Tensor) -> Tensor:
    copy = _writable(tensor)
    if copy is not tensor:
        head_dim = tensor.shape[-1]
        copy[..., :head_dim] = tensor
        copy[..., head_dim:].zero_()
    return copy


def _copy_back(tensor: Tensor, target: Tensor) -> None:
    tensor.copy_(target[..., : tensor.shape[-1]])
