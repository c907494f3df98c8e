"""How a call is timed: as a CUDA graph between events, or eagerly by the host's clock."""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

# One replay of a short call is mostly launch latency, so calibration lasts at least this long.
CALIBRATION_MS = 2.0

# A step makes the calls of one repetition and returns their results. A replay repeats a step.
Step = Callable[[], Sequence[Tensor]]
Replay = Callable[[], object]


@dataclass(frozen=True)
class Method:
    """Each round runs every workload for warm_ms untimed, then for timed_ms under the clock.

    Data-centre GPUs are power-limited, and a short burst inherits the clock rate that the previous
    kernel left. The long warm-up lets the clock settle at the rate that this workload sustains.
    """

    warm_ms: float
    timed_ms: float
    rounds: int


class Timer(Protocol):
    device: torch.device

    def prepare(self, step: Step) -> tuple[Replay, Sequence[Tensor]]:
        """Returns the function to time, and the results of running it once."""

    def time_ms(self, replay: Replay, warm_count: int, timed_count: int) -> float:
        """The mean time of the timed replays."""


class HostTimer:
    """Times eager calls without waiting for the device: on a GPU, that is their host cost."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def prepare(self, step: Step) -> tuple[Replay, Sequence[Tensor]]:
        return step, step()

    def time_ms(self, replay: Replay, warm_count: int, timed_count: int) -> float:
        _repeat(replay, warm_count)
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        begin = time.perf_counter()
        _repeat(replay, timed_count)
        return (time.perf_counter() - begin) * 1e3 / timed_count


class EagerTimer(HostTimer):
    """Times eager calls until the device has finished them, so the slower of the two counts."""

    def time_ms(self, replay: Replay, warm_count: int, timed_count: int) -> float:
        host_ms = super().time_ms(replay, warm_count, timed_count)
        begin = time.perf_counter()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return host_ms + (time.perf_counter() - begin) * 1e3 / timed_count


class GraphTimer:
    """Times replays of a CUDA graph.

    It captures on the current stream, which must not be the default one. Doing all the work on one
    side stream also keeps autograd, which ties each leaf to a stream, inside the capture.
    `torch.cuda.graph` is avoided because it empties the allocator's cache on every capture.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._kept_graphs: list[torch.cuda.CUDAGraph] = []
        self._open_pool()

    def prepare(self, step: Step) -> tuple[Replay, Sequence[Tensor]]:
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # collecting an old graph during a capture would break the capture
        try:
            graph.capture_begin(pool=self._pool)
            try:
                results = step()
            finally:
                graph.capture_end()
        except Exception:
            # After a broken capture the allocator still refers to this graph and its pool, and the
            # random generator stays in capture mode until another capture has ended.
            self._kept_graphs.append(graph)
            self._open_pool()
            raise
        finally:
            gc.enable()
        for result in results:
            result.fill_(torch.nan)  # the pool may still hold another workload's right answer
        graph.replay()
        return graph.replay, results

    def time_ms(self, replay: Replay, warm_count: int, timed_count: int) -> float:
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        _repeat(replay, warm_count)
        begin.record()
        _repeat(replay, timed_count)
        end.record()
        end.synchronize()
        return begin.elapsed_time(end) / timed_count

    def _open_pool(self) -> None:
        """All graphs share one memory pool. It lives only while a graph uses it, hence `anchor`."""
        anchor = torch.cuda.CUDAGraph()
        anchor.capture_begin()
        torch.zeros(1, device=self.device)
        anchor.capture_end()
        self._kept_graphs.append(anchor)
        self._pool = anchor.pool()


def estimate_ms(timer: Timer, replay: Replay) -> float:
    """A rough time of one replay, to size the bursts by."""
    ms = timer.time_ms(replay, 0, 1)
    return ms if ms >= CALIBRATION_MS else timer.time_ms(replay, 1, round(CALIBRATION_MS / ms))


def burst_ms(timer: Timer, replay: Replay, method: Method, estimate: float) -> float:
    """The time of one replay, from one round of the method."""
    timed_count = max(1, round(method.timed_ms / estimate))
    return timer.time_ms(replay, round(method.warm_ms / estimate), timed_count)


def _repeat(replay: Replay, count: int) -> None:
    for _ in range(count):
        replay()
