"""Why a call stays with torch. Each function gives the reason that the handle counts, or None."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.backends import cuda

from ... import explain
from ..._core.families import Family, requested_family
from ..._core.problem import MAX_HEAD_DIM

INVALID = "invalid arguments"  # torch then raises its own error, if it agrees

# These stand for a plain tensor. Any other subclass, such as DTensor under context parallelism, may
# have its own rules for torch's attention ops. Names spare us the import of torch.distributed.
_PLAIN = ("Tensor", "Parameter", "FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor")


def for_types(tensors: Sequence[Tensor]) -> str | None:
    for tensor in tensors:
        if type(tensor).__name__ not in _PLAIN:
            return "tensor subclass"
        if tensor.is_nested or tensor.layout != torch.strided:
            return "tensor layout"
    return None


def for_kernels(query: Tensor, head_dim: int, head_dim_v: int) -> str | None:
    if query.is_cuda:
        if query.dtype not in (torch.float16, torch.bfloat16):
            return f"{query.dtype} on a GPU"
        if not _has_kernels(query.device.index):
            return "no kernels for this GPU"
    elif query.device.type != "cpu":
        return f"{query.device.type} device"
    if not (1 <= head_dim <= MAX_HEAD_DIM and 1 <= head_dim_v <= MAX_HEAD_DIM):
        return "head size"
    return None


def for_derivatives(tensors: Sequence[Tensor], dropout_p: float) -> str | None:
    """Choosing the math backend is how torch's users ask for second derivatives, which we lack.

    Dropout counts as training, because checkpointing may repeat the call with a gradient, and both
    calls must draw the same mask.
    """
    if torch._C._are_functorch_transforms_active():
        return "torch.func"
    if forward_ad._current_level >= 0:
        return "forward-mode derivative"
    if not _math_is_forced():
        return None
    trains = dropout_p > 0 or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
    return "training under SDPBackend.MATH" if trains else None


@torch.compiler.assume_constant_result
def _math_is_forced() -> bool:
    return cuda.math_sdp_enabled() and not (
        cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()
    )


@torch.compiler.assume_constant_result
def _has_kernels(device_index: int) -> bool:
    return _can_plan(device_index, requested_family())


@functools.cache
def _can_plan(device_index: int, family: Family) -> bool:
    """Asks in a new thread, because this one may be tracing, and would make only fake tensors."""
    capability = torch.cuda.get_device_capability(device_index)

    def plan() -> None:
        x = torch.empty(1, 256, 1, 64, dtype=torch.bfloat16, device="cpu")
        explain(x, x, x, compute_capability=capability)

    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(plan).result()
        except NotImplementedError:
            return False
    return True
