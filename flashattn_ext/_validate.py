"""The shapes and dtypes that a Problem may have.

The C library makes the same checks of the calls that reach it unchanged. These serve the tiled
path, tracing, and calls whose tensors are copied or padded on their way to the kernels.
"""

import torch
from torch import Tensor

from ._problem import Problem, accumulator_dtype

MAX_HEAD_DIM = 256
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def validate(problem: Problem) -> None:
    _check_dtypes(problem)
    _check_shapes(problem)
    _check_index_tensors(problem)
    _check_head_tensors(problem)


def _check_dtypes(problem: Problem) -> None:
    dtype = problem.q.dtype
    if dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"q has dtype {dtype}. Pass float16 or bfloat16; on CPU, float32 and float64 work too."
        )
    for name, tensor in (("k", problem.k), ("v", problem.v)):
        if tensor.dtype != dtype:
            raise ValueError(
                f"{name} has dtype {tensor.dtype}, but q has {dtype}. Give q, k and v one dtype."
            )


def _check_shapes(problem: Problem) -> None:
    q, k, v = problem.q, problem.k, problem.v
    dense = problem.cu_seqlens_q is None
    layout = "(batch, seqlen, heads, head_dim)" if dense else "(total_tokens, heads, head_dim)"
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.ndim != (4 if dense else 3):
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}. Pass it as {layout}.")
        if not 1 <= tensor.shape[-1] <= MAX_HEAD_DIM:
            raise ValueError(
                f"{name} has head size {tensor.shape[-1]}. Pass a head size from 1 to "
                f"{MAX_HEAD_DIM}, and check that the layout is {layout}."
            )
    if dense and k.shape[0] != q.shape[0]:
        raise ValueError(
            f"k has batch size {k.shape[0]}, but q has {q.shape[0]}. Give them the same; "
            "k.expand(...) shares keys between sequences without a copy."
        )
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"k has head size {k.shape[-1]}, but q has {q.shape[-1]}. Give them the same."
        )
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"v has shape {tuple(v.shape)}, but k has {tuple(k.shape)}. "
            "Give them the same sizes, apart from the head size."
        )
    heads_q, heads_kv = q.shape[-2], k.shape[-2]
    if heads_q % heads_kv != 0 if heads_kv > 0 else heads_q > 0:
        raise ValueError(
            f"k has {heads_kv} heads, which does not divide the {heads_q} heads of q. Give k and v "
            f"a head count that divides it, and check that the layout is {layout}."
        )


def _check_index_tensors(problem: Problem) -> None:
    offsets = problem.cu_seqlens_q
    if offsets is not None and (offsets.ndim != 1 or offsets.shape[0] == 0):
        raise ValueError(
            f"cu_seqlens_q has shape {tuple(offsets.shape)}. Pass offsets of shape (batch + 1,)."
        )
    batch = problem.batch
    _check("cu_seqlens_q", offsets, torch.int32, (batch + 1,))
    _check("cu_seqlens_k", problem.cu_seqlens_k, torch.int32, (batch + 1,))
    _check("seqused_q", problem.seqused_q, torch.int32, (batch,))
    _check("seqused_k", problem.seqused_k, torch.int32, (batch,))
    _check("rng_state", problem.rng_state, torch.int64, (2,))


def _check_head_tensors(problem: Problem) -> None:
    heads = problem.q.shape[-2]
    _check("sinks", problem.sinks, accumulator_dtype(problem.q.dtype), (heads,))
    _check("alibi_slopes", problem.alibi_slopes, torch.float32, (heads,), (problem.batch, heads))


def _check(name: str, tensor: Tensor | None, dtype: torch.dtype, *shapes: tuple[int, ...]) -> None:
    if tensor is None:
        return
    if tensor.dtype != dtype:
        raise ValueError(f"{name} has dtype {tensor.dtype}. Convert it with {name}.to({dtype}).")
    if not any(tensor.ndim == len(shape) and tensor.shape == shape for shape in shapes):
        expected = " or ".join(str(shape) for shape in shapes)
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}. This call needs {expected}.")
