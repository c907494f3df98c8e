"""The binding of the C library, built from csrc/python. Addresses are integers; 0 is NULL."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torch import Tensor

from ._core.problem import Problem

# The compute capability (major * 10 + minor) and the multiprocessors; None is the current device.
_Gpu: TypeAlias = tuple[int, int] | None
# fae_plan's kernels, kernel, tile_q, tile_kv, splits, workspace_bytes and dbias_kernel.
_Plan: TypeAlias = tuple[int, str, int, int, int, int, str | None]

def use_tensor_type(tensor_type: type[Tensor], /) -> None: ...

# The name and role of each field of Problem, in order.
def use_problem_fields(fields: list[tuple[str, str]], /) -> None: ...
def forward(
    problem: Problem,
    kernels: int,
    out: Tensor,
    lse: Tensor | None,
    error_word: int,
    allocate_workspace: Callable[[int], Tensor],
    stream: int,
    /,
) -> None: ...
def append(
    problem: Problem,
    kernels: int,
    out: Tensor,
    k: Tensor,
    v: Tensor,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    rotary_interleaved: bool,
    q_advances: bool,
    cu_seqlens_k_new: Tensor | None,
    q_rotated: Tensor | None,
    seqused_k: Tensor,
    error_word: int,
    allocate_workspace: Callable[[int], Tensor],
    stream: int,
    /,
) -> None: ...
def write_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    error_word: int,
    stream: int,
    /,
) -> None: ...
def merge(
    outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor, lse: Tensor, stream: int, /
) -> None: ...
def backward(
    problem: Problem,
    kernels: int,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    gradients: tuple[Tensor | None, ...],  # one for each differentiable field, in order
    deterministic: bool,
    error_word: int,
    allocate_workspace: Callable[[int], Tensor],
    stream: int,
    /,
) -> None: ...
def quantize(
    problem: Problem,
    kernels: int,
    results: tuple[Tensor | None, ...],
    hadamard_channels: int,
    seed: int,
    error_word: int,
    allocate_workspace: Callable[[int], Tensor],
    stream: int,
    /,
) -> None: ...
def pack_mask(mask: Tensor, blocks: Tensor, patterns: Tensor | None, stream: int, /) -> None: ...
def overlaps(results: tuple[object, ...], inputs: tuple[object, ...], /) -> bool: ...
def plan_forward(problem: Problem, kernels: int, gpu: _Gpu, /) -> _Plan: ...
def plan_backward(problem: Problem, kernels: int, deterministic: bool, gpu: _Gpu, /) -> _Plan: ...
def kernel_names() -> list[str]: ...
def index_error_message(error: int, /) -> str: ...
def version() -> int: ...
