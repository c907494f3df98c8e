"""Kernels that hold SMs on another stream, as communication does when training overlaps it."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

# The time limit ends it even if the process that should stop it has failed.
_SOURCE = """
extern "C" __global__ void spin(volatile int* stop) {
  for (long long const end = clock64() + (1ll << 34); !*stop && clock64() < end;) {}
}
"""


class Neighbour(NamedTuple):
    blocks: int
    threads: int

    @contextmanager
    def running(self) -> Iterator[None]:
        """Nothing inside may wait for the whole GPU, only for its own stream."""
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
