"""The binding of the C library, built from csrc/python."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ._core.problem import Problem

# The compute capability (major * 10 + minor) and the multiprocessors; None is the current device.
_Gpu: TypeAlias = tuple[int, int] | None
# fae_plan's kernels, kernel, tile_q, tile_kv, splits, workspace_bytes and dbias_kernel.
_Plan: TypeAlias = tuple[int, str, int, int, int, int, str | None]
# From the index of a GPU to the address where its kernels report a bad index, or 0 for none.
_ErrorWord: TypeAlias = Callable[[int], int]
# Allocates on the current device, from sizes, strides and a dtype.
_EmptyStrided: TypeAlias = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]

def use_tensor_type(tensor_type: type[Tensor], /) -> None: ...

# The name and role of each field of Problem, in order.
def use_problem_fields(fields: list[tuple[str, str]], /) -> None: ...
def forward(
    problem: Problem,
    kernels: int,
    out: Tensor | None,
    with_lse: bool,
    error_word: _ErrorWord,
    empty_strided: _EmptyStrided,
    /,
) -> tuple[Tensor, Tensor | None]: ...
def append_and_forward(
    problem: Problem,
    kernels: int,
    out: Tensor | None,
    with_lse: bool,
    k: Tensor,
    v: Tensor,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    rotary_interleaved: bool,
    q_advances: bool,
    cu_seqlens_k_new: Tensor | None,
    error_word: _ErrorWord,
    empty_strided: _EmptyStrided,
    /,
) -> tuple[Tensor, Tensor | None]: ...
def write_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    error_word: _ErrorWord,
    /,
) -> None: ...
def merge(outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor, /) -> None: ...
def backward(
    problem: Problem,
    kernels: int,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    gradients: Sequence[Tensor] | None,  # dq, dk and dv
    dlse: Tensor | None,
    other_gradients: dict[str, Tensor],  # by the name of their field
    deterministic: bool,
    error_word: _ErrorWord,
    empty_strided: _EmptyStrided,
    /,
) -> Sequence[Tensor]: ...
def quantize(
    problem: Problem,
    kernels: int,
    results: tuple[Tensor | None, ...],
    hadamard_channels: int,
    seed: int,
    error_word: _ErrorWord,
    empty_strided: _EmptyStrided,
    /,
) -> None: ...
def pack_mask(mask: Tensor, blocks: Tensor, patterns: Tensor | None, /) -> None: ...
def overlaps(results: tuple[object, ...], inputs: tuple[object, ...], /) -> bool: ...
def plan_forward(problem: Problem, kernels: int, gpu: _Gpu, /) -> _Plan: ...
def plan_backward(problem: Problem, kernels: int, deterministic: bool, gpu: _Gpu, /) -> _Plan: ...
def kernel_names() -> list[str]: ...
def index_error_message(error: int, /) -> str: ...
def version() -> int: ...
