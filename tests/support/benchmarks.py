"""A scripted clock, with which the benchmarks run their calls and checks but time nothing."""

import torch

from benchmarks.measure.measurement import Workload, measure
from benchmarks.measure.timing import HostTimer, Method

METHOD = Method(warm_ms=300, timed_ms=150, rounds=2)
ONCE = Method(warm_ms=0, timed_ms=0.01, rounds=1)


class ScriptedTimer(HostTimer):
    """Says that every replay takes `ms`, and notes what it was asked to time."""

    def __init__(self, ms=10.0):
        super().__init__(torch.device("cpu"))
        self.ms = ms
        self.bursts = []

    def time_ms(self, replay, warm_count, timed_count):
        self.bursts.append((replay, warm_count, timed_count))
        return self.ms


def errors(implementations, problem, timer, dtype=torch.bfloat16):
    outcomes = measure([Workload(each, problem, dtype) for each in implementations], timer, ONCE)
    return [outcome.error for outcome in outcomes.values()]
