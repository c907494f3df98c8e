"""Noisy neighbours: kernels that hold SMs on another stream, as overlapped NCCL calls do."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

# The limit of 2^34 cycles, about ten seconds, ends the kernel even if the host never sets `stop`.
_SOURCE = """
extern "C" __global__ void spin(volatile int* stop) {
  for (long long const end = clock64() + (1ll << 34); !*stop && clock64() < end;) {}
}
"""


class Neighbour(NamedTuple):
    """The launch shape of a kernel that does nothing but spin."""

    blocks: int
    threads: int

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keeps the kernel spinning on a high-priority stream until the `with` block ends.

        The block may wait for its own stream, but not for the whole device: that would wait for the
        spinning kernel too.
        """
        stop = torch.zeros(1, dtype=torch.int32, device="cuda")
        torch.cuda.synchronize()
        _spin()(
            grid=(self.blocks, 1, 1),
            block=(self.threads, 1, 1),
            args=[stop],
            stream=torch.cuda.Stream(priority=-1),
        )
        try:
            yield
        finally:
            stop.fill_(1)
            torch.cuda.synchronize()


# On an idle GPU, each block gets an SM of its own.
NEIGHBOURS = {"one warp": Neighbour(1, 32), "8 SMs": Neighbour(8, 512)}


@functools.cache
def _spin() -> Any:
    return torch.cuda._compile_kernel(_SOURCE, "spin")
