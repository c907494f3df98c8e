"""Questions about a tensor's values, which a compiled, exported or captured call cannot ask."""

import torch
from torch import Tensor


def is_tracing() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def can_read(tensor: Tensor) -> bool:
    if is_tracing():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def surely(facts: Tensor) -> bool:
    """Whether all are known to hold. Reading them waits for the GPU."""
    return can_read(facts) and bool(facts.all())


def require(facts: Tensor, error: type[Exception], message: str) -> None:
    """Where they cannot be read, the device checks them when the graph runs."""
    if not can_read(facts):
        torch._assert_async(facts.all(), message)
    elif not facts.all():
        raise error(message)
