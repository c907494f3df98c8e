"""How fast this device copies memory. Decode is memory-bound, so this is about its limit."""

from collections.abc import Callable

import torch
from torch import Tensor

from .timing import Method, Timer, burst_ms, estimate_ms

COPY_BYTES = 2**30


def copy_rate(timer: Timer, method: Method) -> float:
    """In GB/s, reads and writes together: the faster of the driver's copy and a copying kernel."""
    source = torch.rand(COPY_BYTES // 4, device=timer.device)
    target = torch.empty_like(source)

    def time_ms(copy: Callable[[], Tensor]) -> float:
        replay, _ = timer.prepare(lambda: [copy()])
        if not torch.equal(target, source):
            raise RuntimeError("the copy that measures bandwidth gave a wrong result")
        estimate = estimate_ms(timer, replay)
        bursts = [burst_ms(timer, replay, method, estimate) for _ in range(method.rounds)]
        return sum(bursts) / len(bursts)

    # The source is not negative, so abs copies it. This first call loads the kernel, which CUDA
    # cannot do during a graph capture.
    torch.abs(source, out=target)
    best_ms = min(
        time_ms(lambda: target.copy_(source)), time_ms(lambda: torch.abs(source, out=target))
    )
    return 2 * COPY_BYTES / best_ms / 1e6
