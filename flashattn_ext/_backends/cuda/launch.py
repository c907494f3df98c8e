"""Calls the kernels: supplies the memory, the device and the stream, and layouts they can address.

The kernels move 16 bytes at a time. A tensor that does not allow that, by its address, strides or
head size, goes through an aligned copy. Zeros pad the head size, and add nothing to any product.
A KV cache is never copied.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import overlap
from ..._core.families import Family
from ..._core.masks import with_four_axes
from ..._core.problem import E4M3, OPTIONAL_DIFFERENTIABLE, Append, Problem, Quantized, Rotation
from ..._core.validate import validate, validate_append
from . import extension, index_errors, masks

VECTOR_BYTES = 16


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """All memory that a kernel writes comes from here. The kernels write every element."""
    return torch.empty(size=shape, dtype=dtype, device=device)  # 2 us slower without `size=`


def forward(
    problem: Problem, family: Family, out: Tensor | None, with_lse: bool, new: Append | None = None
) -> tuple[Tensor, Tensor | None]:
    binding = extension.load()
    index_errors.raise_if_set()
    if out is not None or new is not None:
        _check_written(problem, out, new)
    device = problem.q.device
    if problem.fp8:
        validate(problem)
        offsets = allocate(problem.lse_shape, torch.float32, device)
        quantized = _quantize_padded(problem, family, Rotation(), offsets)
        aligned = problem.on_quantized(quantized, offsets)
    else:
        aligned = _with_aligned_inputs(problem)
    if out is None:
        out = allocate(problem.out_shape, problem.out_dtype, device)
        target = out if aligned is problem else _writable(out, aligned.v.shape[-1])
    else:
        target = _writable(out, aligned.v.shape[-1])
        torch.autograd.graph.increment_version(out)
    lse = allocate(problem.lse_shape, torch.float32, device) if with_lse else None
    try:
        if new is not None:
            aligned = _append(aligned, family, new, target)
        _launch(binding.forward, device, aligned, family, target, lse)
    except ValueError:
        if problem.kv_cache:
            _validate(problem, new)  # the C library has other names for a cache's arguments
        raise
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
    others: dict[str, Tensor],
    grads_are_new: bool,
) -> None:
    """Overwrites `grads`, which are dq, dk and dv, and `others`, the other gradients by name."""
    binding = extension.load()
    device = problem.q.device
    aligned = _with_aligned_inputs(problem)
    # A new tensor with the head size of an aligned input is aligned too.
    targets = grads if grads_are_new and aligned is problem else [_writable(x) for x in grads]
    if problem.needs_dbias:
        others = others | {"attn_bias": with_four_axes(others["attn_bias"])}
    _launch(
        binding.backward, device, aligned, family, _readable(out), lse, _readable(dout), dlse,
        (*targets, *map(others.get, OPTIONAL_DIFFERENTIABLE)), is_deterministic(problem),
    )  # fmt: skip
    for grad, target in zip(grads, targets, strict=True):
        if target is not grad:
            _copy_back(grad, target)


def check_gradient_buffers(
    problem: Problem,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    buffers: Sequence[Tensor | None],
) -> None:
    if extension.load().overlaps(tuple(buffers), (*problem, out, lse, dout, dlse)):
        overlap.check_backward(problem, out, lse, dout, dlse, buffers)


def quantize(problem: Problem, family: Family, rotation: Rotation) -> Quantized:
    """`problem` must have passed `validate_quantize`. The results lose any padding again."""
    index_errors.raise_if_set()
    q, k, v, q_descale, k_descale, v_descale = _quantize_padded(problem, family, rotation)
    d, dv = problem.q.shape[-1], problem.v.shape[-1]
    q, k, v = (x.contiguous() for x in (q[..., :d], k[..., :d], v[..., :dv]))
    return q, k, v, q_descale, k_descale, v_descale


def pack_mask(mask: Tensor, blocks: Tensor, patterns: Tensor | None) -> None:
    with torch.cuda.device(mask.device):
        stream = torch._C._cuda_getCurrentRawStream(mask.device.index)
        extension.load().pack_mask(mask, blocks, patterns, stream)


def is_deterministic(problem: Problem) -> bool:
    return problem.deterministic or torch.are_deterministic_algorithms_enabled()


def padded_head_dim(tensor: Tensor) -> int:
    head_dim = tensor.shape[-1]
    return head_dim + -head_dim % _vector_elems(tensor)


def _check_written(problem: Problem, out: Tensor | None, new: Append | None) -> None:
    """Refuses an `out` or a KV cache that overlaps another argument.

    The C library has such a check, but it never sees a tensor that goes through an aligned copy,
    and it would see `out` only after the append has written to the cache.
    """
    overlaps = extension.load().overlaps
    if new is None:
        found = overlaps((out,), problem)
    else:
        found = overlaps((out, problem.k, problem.v), (problem.q, *problem[3:], *new))
    if found:
        overlap.check_forward(problem, out, new)


def _quantize_padded(
    problem: Problem, family: Family, rotation: Rotation, score_offsets: Tensor | None = None
) -> Quantized:
    """Pads the head sizes to 16. Takes the keys' mean off if given `score_offsets` to write."""
    run, device = extension.load().quantize, problem.q.device
    q, k, v = (
        allocate((*x.shape[:-1], x.shape[-1] + -x.shape[-1] % VECTOR_BYTES), E4M3, device)
        for x in (problem.q, problem.k, problem.v)
    )
    q_descale, k_descale, v_descale = (
        allocate(problem.descale_shape(name), torch.float32, device) for name in "qkv"
    )
    results = q, k, v, q_descale, k_descale, v_descale
    channels = rotation.channels(problem.q.shape[-1])
    aligned = _with_aligned_inputs(problem)
    _launch(run, device, aligned, family, (*results, score_offsets), channels, rotation.seed)
    return results


def _append(problem: Problem, family: Family, new: Append, out: Tensor) -> Problem:
    """Writes `new` to the cache, and returns the attention over the longer cache that remains."""
    q, device = problem.q, out.device
    if not (_is_aligned(new.k) and _is_aligned(new.v)):
        _validate(problem, new)
        new = new._replace(k=_readable(new.k), v=_readable(new.v))
    q_rotated = None if new.rotary_cos is None else allocate(q.shape, q.dtype, device)
    ends = allocate((problem.batch,), torch.int32, device)
    torch.autograd.graph.increment_version((problem.k, problem.v))
    _launch(
        extension.load().append, device, problem, family,
        out, *new, problem.is_masked, new.counts(problem), q_rotated, ends,
    )  # fmt: skip
    return problem._replace(q=q if q_rotated is None else q_rotated, seqused_k=ends)


def _validate(problem: Problem, new: Append | None) -> None:
    validate(problem)
    if new is not None:
        validate_append(problem, new)


def _launch(
    run: Callable[..., None], device: torch.device, problem: Problem, family: Family, *tensors: Any
) -> None:
    """Calls the binding on `device` and its current stream, with an allocator for the workspace."""
    index = device.index
    has_indices = problem.kv_cache or not (
        problem.cu_seqlens_q is problem.seqused_q is problem.seqused_k is None
    )
    # torch.cuda.device and torch.cuda.current_stream would add microseconds to every call.
    previous = torch.cuda._exchange_device(index)
    try:
        run(
            problem,
            family,
            *tensors,
            index_errors.address(index) if has_indices else 0,
            lambda size: allocate((size,), torch.uint8, device),
            torch._C._cuda_getCurrentRawStream(index),
        )
    finally:
        if previous != index:
            torch.cuda._maybe_exchange_device(previous)


def _with_aligned_inputs(problem: Problem) -> Problem:
    if problem.attn_mask is not None or problem.attn_bias is not None:
        problem = masks.for_kernels(problem, allocate)
    q, k, v = problem.q, problem.k, problem.v
    if _is_aligned(q) and _is_aligned(k) and _is_aligned(v):
        return problem
    validate(problem)  # padding would hide a mismatch of head sizes from the C library
    if problem.kv_cache:
        _check_cache_is_aligned(problem)
    k, v = _readable(k), _readable(v)
    return problem._replace(q=_readable(q, k.shape[-1]), k=k, v=v, softmax_scale=problem.scale)


def _check_cache_is_aligned(problem: Problem) -> None:
    for name, cache in zip(problem.kv_names, (problem.k, problem.v), strict=False):
        if not _is_aligned(cache) and cache.numel() > 0:
            raise ValueError(
                f"{name} has shape {tuple(cache.shape)}, strides {cache.stride()} and storage "
                f"offset {cache.storage_offset()}, and a cache is never copied. Give it a last "
                f"stride of 1, and make the head size, the other strides and the offset multiples "
                f"of {_vector_elems(cache)}."
            )


def _vector_elems(tensor: Tensor) -> int:
    return VECTOR_BYTES if tensor.dtype is E4M3 else VECTOR_BYTES // 2


def _is_aligned(tensor: Tensor) -> bool:
    shape, strides, elems = tensor.shape, tensor.stride(), _vector_elems(tensor)
    if len(shape) < 3 or strides[-1] != 1 or tensor.data_ptr() % VECTOR_BYTES:
        return False
    if (shape[-1] | strides[0] | strides[-3] | strides[-2]) % elems == 0:
        return True
    return shape[-1] % elems == 0 and all(
        size == 1 or stride % elems == 0 for size, stride in zip(shape[:-1], strides, strict=False)
    )


def _writable(tensor: Tensor, head_dim: int | None = None) -> Tensor:
    """`tensor` if the kernels can address it, and otherwise an aligned, uninitialised stand-in.

    `head_dim` is for q and out, which must be padded as far as k and v are.
    """
    if _is_aligned(tensor) and (head_dim is None or head_dim == tensor.shape[-1]):
        return tensor
    shape = (*tensor.shape[:-1], head_dim or padded_head_dim(tensor))
    return allocate(shape, tensor.dtype, tensor.device)


def _readable(tensor: Tensor, head_dim: int | None = None) -> Tensor:
    """`tensor` if the kernels can address it, and otherwise an aligned, zero-padded copy."""
    copy = _writable(tensor, head_dim)
    if copy is not tensor:
        copy[..., : tensor.shape[-1]] = tensor
        copy[..., tensor.shape[-1] :].zero_()
    return copy


def _copy_back(tensor: Tensor, target: Tensor) -> None:
    tensor.copy_(target[..., : tensor.shape[-1]])
