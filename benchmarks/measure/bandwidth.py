"""How fast this device copies memory, which is the yardstick of decode."""

from collections.abc import Callable

import torch
from torch import Tensor

from .timing import Method, Timer, burst_ms, estimate_ms

COPY_BYTES = 2**30


def copy_rate(timer: Timer, method: Method) -> float:
    """GB/s, read and written together. The faster counts, of the driver's copy and a kernel's."""
    source = torch.rand(COPY_BYTES // 4, device=timer.device)
    target = torch.empty_like(source)

    def time_ms(copy: Callable[[], Tensor]) -> float:
        replay, _ = timer.prepare(lambda: [copy()])
        if not torch.equal(target, source):
            raise RuntimeError("the copy that measures bandwidth gave a wrong result")
        estimate = estimate_ms(timer, replay)
        bursts = [burst_ms(timer, replay, method, estimate) for _ in range(method.rounds)]
        return sum(bursts) / len(bursts)

    torch.abs(source, out=target)  # loads the kernel, which cannot happen during a capture
    best_ms = min(
        time_ms(lambda: target.copy_(source)), time_ms(lambda: torch.abs(source, out=target))
    )
    return 2 * COPY_BYTES / best_ms / 1e6
