"""The implementations that take part in a run, and the measurement of a suite's case."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from ..measure.implementations import Implementation
from ..measure.measurement import Measurement, Outcomes, Workload
from ..measure.sdpa_backends import SDPA_BACKENDS
from ..report.results import Row
from .problem import Problem, as_sdpa_takes_it
from .suites import RANDOM_SHAPE_COUNT, Case

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Candidates(NamedTuple):
    """The implementations and dtypes that the command line chose."""

    families: Sequence[Implementation]  # this library, once for each kernel family
    peers: Sequence[Implementation]
    dtypes: Sequence[str]  # the peers and the reports use only the first
    seed: int = 0  # of the random shapes
    shape_count: int = RANDOM_SHAPE_COUNT

    def ours(self) -> dict[str, tuple[Implementation, str]]:
        """Each kernel family in each dtype, keyed by the name that it has in the results."""
        return {
            family.name if dtype == self.dtypes[0] else f"{family.name} {dtype}": (family, dtype)
            for family in self.families
            for dtype in self.dtypes
        }

    def workloads(self, problem: Problem) -> list[Workload]:
        """A workload for each kernel family, in the first dtype."""
        return [Workload(family, problem, DTYPES[self.dtypes[0]]) for family in self.families]


def case_measurement(case: Case, candidates: Candidates) -> Measurement:
    """Our kernels and every peer that supports the case, timed side by side."""
    workloads = {
        name: Workload(family, case.problem, DTYPES[dtype])
        for name, (family, dtype) in candidates.ours().items()
    }
    for peer in candidates.peers:
        theirs = _peer_problem(case.problem, peer)
        if peer.supports(theirs):
            workloads[peer.name] = Workload(peer, theirs, DTYPES[candidates.dtypes[0]])
    return Measurement(
        case.suite, case.name, list(workloads.values()), partial(_rows, case, workloads)
    )


def _peer_problem(problem: Problem, peer: Implementation) -> Problem:
    if problem.fp8 == "quantize":
        # No peer quantises inside its call, so fp8=True is compared with their 16-bit kernels.
        return replace(problem, fp8=None)
    if peer.name in SDPA_BACKENDS and problem.packed and not problem.is_ragged:
        return as_sdpa_takes_it(problem)
    return problem


def _rows(case: Case, workloads: dict[str, Workload], outcomes: Outcomes) -> list[Row]:
    """The one row of a case: each workload's rate, in the case's unit, and its raw times."""
    row: Row = {"cell": case.name}
    if case.unit == "GB/s":
        key, rate_at_1_ms = "gb_per_s", case.problem.kv_bytes / 1e6
        row["kv_bytes"] = case.problem.kv_bytes
    else:
        key, rate_at_1_ms = "tflops", case.problem.flops / 1e9
    rates, rounds_ms = {}, {}
    for name, workload in workloads.items():
        outcome = outcomes[workload]
        rates[name] = rate_at_1_ms * outcome.kept_share / outcome.ms if outcome.ms else None
        rounds_ms[name] = [round(each, 6) for each in outcome.rounds_ms]
    return [row | {key: rates, "rounds_ms": rounds_ms, "recorded": case.recorded}]
