"""Calls the kernels: supplies the memory, and layouts that they can address.

The kernels move 16 bytes at a time. A tensor that does not allow that, by its address, strides or
head size, goes through an aligned copy. Zeros pad the head size, and add nothing to any product.
A KV cache is never copied.

Few calls need a copy, and Python is slow to find that out. So a call first goes to the C library as
it is. That library checks everything before it launches anything, and refuses what is not aligned.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core import overlap
from ..._core.families import Family
from ..._core.masks import with_four_axes
from ..._core.problem import (
    E4M3,
    Append,
    Problem,
    Quantized,
    Rotation,
    Write,
)
from ..._core.validate import validate, validate_append, validate_write
from . import extension, index_errors, masks
from .index_errors import address as error_word

VECTOR_BYTES = 16
MAX_MERGE_PARTS = 16  # FAE_MAX_MERGE_PARTS

# The binding allocates the workspace and the results of a usual call with this function, as does
# Inductor's compiled code. It takes sizes, strides and a dtype, and goes straight to the caching
# allocator of the current GPU, past torch's argument parser and dispatcher.
empty_strided = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """All other memory that a kernel writes comes from here. The kernels write every element."""
    return torch.empty(size=shape, dtype=dtype, device=device)  # 2 us slower without `size=`


def forward(
    problem: Problem, family: Family, out: Tensor | None, with_lse: bool, new: Append | None = None
) -> tuple[Tensor, Tensor | None]:
    index_errors.raise_if_set()
    if out is not None or new is not None:
        _check_written(problem, out, new)
    if out is not None:
        torch.autograd.graph.increment_version(out)
    if problem.attn_mask is not None or problem.attn_bias is not None:
        problem = masks.for_kernels(problem, allocate)
    if not problem.fp8:
        try:
            return _forward_as_given(problem, family, out, with_lse, new)
        except ValueError:
            pass  # a fault is raised again below, with Python's message
    return _prepare_and_forward(problem, family, out, with_lse, new)


def _forward_as_given(
    problem: Problem, family: Family, out: Tensor | None, with_lse: bool, new: Append | None
) -> tuple[Tensor, Tensor | None]:
    binding = extension.load()
    if new is None:
        return binding.forward(problem, family, out, with_lse, error_word, empty_strided)  # type: ignore[no-any-return]
    torch.autograd.graph.increment_version((problem.k, problem.v))
    return binding.append_and_forward(  # type: ignore[no-any-return]
        problem, family, out, with_lse,
        *new, problem.is_masked, problem.cu_seqlens_k_new, error_word, empty_strided,
    )  # fmt: skip


def _prepare_and_forward(
    problem: Problem, family: Family, out: Tensor | None, with_lse: bool, new: Append | None
) -> tuple[Tensor, Tensor | None]:
    """First quantises and makes aligned copies, as far as the call needs that."""
    device = problem.q.device
    if problem.fp8:
        validate(problem)
        offsets = allocate(problem.lse_shape, torch.float32, device)
        quantized = _quantize_padded(problem, family, Rotation(), offsets)
        aligned = problem.on_quantized(quantized, offsets)
    else:
        aligned = _with_aligned_inputs(problem)
    if new is not None and not (_is_aligned(new.k) and _is_aligned(new.v)):
        _validate(problem, new)
        new = new._replace(k=_readable(new.k), v=_readable(new.v))
    if out is None:
        out = allocate(problem.out_shape, problem.out_dtype, device)
        target = out if aligned is problem else _writable(out, aligned.v.shape[-1])
    else:
        target = _writable(out, aligned.v.shape[-1])
    try:
        _, lse = _forward_as_given(aligned, family, target, with_lse, new)
    except ValueError:
        if problem.kv_cache or problem.qv is not None:
            _validate(problem, new)  # the C library has other names for these calls' arguments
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
    others: dict[str, Tensor],
    grads: Sequence[Tensor] | None = None,
) -> list[Tensor]:
    """Returns dq, dk and dv, in `grads` if given. Overwrites `others`, the other gradients."""
    if problem.attn_mask is not None or problem.attn_bias is not None:
        problem = masks.for_kernels(problem, allocate)
    if problem.needs_dbias:
        others = others | {"attn_bias": with_four_axes(others["attn_bias"])}

    run = extension.load().backward
    rest = dlse, others, is_deterministic(problem), error_word, empty_strided
    try:
        return list(run(problem, family, out, lse, dout, grads, *rest))
    except ValueError:
        pass  # a fault is raised again below
    aligned = _with_aligned_inputs(problem)
    grads = grads or [allocate(x.shape, x.dtype, x.device) for x in problem[:3]]
    targets = [_writable(grad) for grad in grads]
    run(aligned, family, _readable(out), lse, _readable(dout), targets, *rest)
    for grad, target in zip(grads, targets, strict=True):
        if target is not grad:
            _copy_back(grad, target)
    return list(grads)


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
    extension.load().pack_mask(mask, blocks, patterns)


def write_slots(write: Write) -> None:
    index_errors.raise_if_set()
    torch.autograd.graph.increment_version((write.k_cache, write.v_cache))
    try:
        extension.load().write_kv(*write, error_word)
    except ValueError:
        # A usual call is checked only by the C library, which saves host time. This one has a
        # fault, which gets Python's message, or needs aligned copies of k and v.
        validate_write(write)
        overlap.check_write(write)
        _check_caches_are_aligned({"k_cache": write.k_cache, "v_cache": write.v_cache})
        if _is_aligned(write.k) and _is_aligned(write.v):
            raise
        k = _readable(write.k)
        # Caches that overlap need a v that is some channels of k, and so of its copy.
        first = write.v.storage_offset() - write.k.storage_offset()
        shares = extension.load().overlaps((write.k_cache,), (write.v_cache,))
        v = k[..., first : first + write.v.shape[-1]] if shares else _readable(write.v)
        extension.load().write_kv(k, v, *write[2:], error_word)


def merge(
    outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor | None
) -> tuple[Tensor, Tensor]:
    if out is None:
        out = allocate(outs[0].shape, outs[0].dtype, outs[0].device)
    else:
        torch.autograd.graph.increment_version(out)
    target = _writable(out)
    lse = _merge_aligned([_readable(part) for part in outs], lses, target)
    if target is not out:
        _copy_back(out, target)
    return out, lse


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
    written = (*results, score_offsets)
    run(aligned, family, written, channels, rotation.seed, error_word, empty_strided)
    return results


def _merge_aligned(outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor) -> Tensor:
    """Returns the lse. Too many parts for one launch are first merged in groups, into float32."""
    if len(outs) > MAX_MERGE_PARTS:
        groups = [slice(i, i + MAX_MERGE_PARTS) for i in range(0, len(outs), MAX_MERGE_PARTS)]
        merged = [allocate(out.shape, torch.float32, out.device) for _ in groups]
        lses = [_merge_aligned(outs[g], lses[g], x) for g, x in zip(groups, merged, strict=True)]
        return _merge_aligned(merged, lses, out)
    lse = allocate(lses[0].shape, torch.float32, out.device)
    extension.load().merge(outs, lses, out, lse)
    return lse


def _validate(problem: Problem, new: Append | None) -> None:
    validate(problem)
    if new is not None:
        validate_append(problem, new)


def _with_aligned_inputs(problem: Problem) -> Problem:
    q, k, v, qv = problem.q, problem.k, problem.v, problem.qv
    if _is_aligned(q) and _is_aligned(k) and _is_aligned(v) and (qv is None or _is_aligned(qv)):
        return problem
    validate(problem)  # padding would hide a mismatch of head sizes from the C library
    if problem.kv_cache or problem.indices is not None:
        _check_caches_are_aligned(dict(zip(problem.kv_names, (k, v), strict=False)))
    k, v = _readable(k), _readable(v)
    q, qv = _readable(q, k.shape[-1]), None if qv is None else _readable(qv, v.shape[-1])
    return problem._replace(q=q, k=k, v=v, qv=qv, softmax_scale=problem.scale)


def _check_caches_are_aligned(caches: dict[str, Tensor]) -> None:
    for name, cache in caches.items():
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
