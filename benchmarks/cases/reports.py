"""The reports on dense and varlen calls, and the list of all reports.

Each report is a function that plans its measurements. Nothing is allocated or timed here.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from ..measure.implementations import FA2, NAIVE, SDPA, ours
from ..measure.measurement import Measurement, Outcomes, Workload
from ..measure.neighbours import NEIGHBOURS
from ..report.results import Row
from .candidates import Candidates
from .comparisons import Comparison, comparison_measurement
from .known_cliffs import known_cliffs
from .mask_reports import mask_costs
from .padded_row import padded_row
from .problem import Problem
from .random_report import random_report
from .serving_reports import SERVING_REPORTS
from .suites import MAIN_SUITES, RANDOM_REPORT, load_cases
from .whole_models import whole_models

SCALING_LENGTHS = (1024, 2048, 4096, 8192, 16384)
SHORT_SEQUENCES = 1000
BASE = Problem((4096,) * 8, 16, 16, 128)
HOST_PROBLEM = Problem((128,), 8, 8, 64)
CPU_PROBLEM = Problem((4096,), 8, 8, 64)


def scaling(candidates: Candidates) -> Iterator[Measurement]:
    """Time and peak memory against naive attention, as the sequence grows."""
    for length in SCALING_LENGTHS:
        problem = replace(BASE, lengths=(length,), causal=True)
        workloads = candidates.workloads(problem)
        naive = replace(workloads[0], implementation=NAIVE)
        rows = partial(_scaling_rows, workloads, naive)
        yield Measurement("scaling", f"n{length}", [*workloads, naive], rows)


def features(candidates: Candidates) -> Iterator[Measurement]:
    """What softcap, ALiBi and sinks cost, and our dropout against FlashAttention-2's."""
    for mask in ("full", "causal"):
        comparisons = []
        for plain in candidates.workloads(replace(BASE, causal=mask == "causal")):
            dropout = plain.vary(dropout=0.1, backward=True)
            comparisons += [
                Comparison(f"{mask}: softcap / plain", plain.vary(softcap=30.0), [plain]),
                Comparison(f"{mask}: ALiBi / plain", plain.vary(alibi=True), [plain]),
                Comparison(f"{mask}: sinks / plain", plain.vary(sinks=True), [plain]),
                Comparison(
                    f"{mask}: dominant first key / plain",
                    plain.vary(first_key_lead=20.0),
                    [plain],
                ),
                Comparison(
                    f"{mask}: train with dropout 0.1 / fa2",
                    dropout,
                    [replace(dropout, implementation=FA2)],
                ),
            ]
        yield comparison_measurement("features", mask, comparisons)


def cliffs(candidates: Candidates) -> Iterator[Measurement]:
    """Small changes of input that have made attention kernels much slower."""
    for step in ("forward", "train"):
        for base in candidates.workloads(replace(BASE, backward=step == "train")):
            comparisons = [replace(each, name=f"{step}: {each.name}") for each in _gpu_cliffs(base)]
            yield comparison_measurement("cliffs", step, comparisons)

    host_times = [
        Comparison("host time at n128 / fa2", workload, [replace(workload, implementation=FA2)])
        for workload in candidates.workloads(HOST_PROBLEM)
    ]
    yield comparison_measurement("cliffs", "host time", host_times, "host")

    tiled = Workload(ours("tiled"), CPU_PROBLEM, torch.float32)
    denormals = Comparison("CPU: inputs x8 (denormals) / x1", tiled.vary(amplitude=8.0), [tiled])
    yield comparison_measurement("cliffs", "denormals", [denormals], "cpu")


def cpu(candidates: Candidates) -> Iterator[Measurement]:
    """The tiled path against torch's SDPA."""
    for mask in ("full", "causal"):
        tiled = Workload(
            ours("tiled"), replace(CPU_PROBLEM, causal=mask == "causal"), torch.float32
        )
        comparison = Comparison(
            f"{mask}: tiled / sdpa", tiled, [replace(tiled, implementation=SDPA)]
        )
        yield comparison_measurement("cpu", mask, [comparison], "cpu")


def shared_gpu(candidates: Candidates) -> Iterator[Measurement]:
    """Every case of the main suites, alone and while a kernel on another stream holds some SMs."""
    for case in (case for suite in MAIN_SUITES for case in load_cases(suite)):
        name = f"{case.suite} {case.name}"
        comparisons = [
            Comparison(f"{name}: beside {what} / alone", replace(alone, neighbour=other), [alone])
            for alone in candidates.workloads(case.problem)
            for what, other in NEIGHBOURS.items()
        ]
        yield comparison_measurement("shared-gpu", name, comparisons)


REPORTS: dict[str, Callable[[Candidates], Iterator[Measurement]]] = {
    report.__name__.replace("_", "-"): report
    for report in (scaling, features, cliffs, cpu, shared_gpu, mask_costs)
} | SERVING_REPORTS
REPORTS |= {"known-cliffs": known_cliffs, RANDOM_REPORT: random_report}
# These need transformers, and one case needs diffusers.
MODEL_REPORTS = {"whole-models": whole_models, "padded-row": padded_row}


def bytes_moved(problem: Problem, element_bytes: int) -> tuple[int, int]:
    """The GPU memory traffic of fused and of naive attention, counted rather than measured.

    Both read q, k and v and write out. Naive attention also passes over the scores eight times:
    once for each matmul, and twice each for the scale, the mask and the softmax.
    """
    (length,) = problem.lengths
    qkv_and_out = 4 * length * problem.heads * problem.head_dim * element_bytes
    lse = length * problem.heads * 4
    scores = length * length * problem.heads * element_bytes
    return qkv_and_out + lse, qkv_and_out + 8 * scores


def _gpu_cliffs(base: Workload) -> Iterator[Comparison]:
    lengths = base.problem.lengths
    length = lengths[0]
    odd = base.vary(lengths=(length + 1,) * len(lengths))
    yield Comparison(f"n{length + 1} / n{length}", odd, [base])
    yield Comparison("d72 / d80", base.vary(head_dim=72), [base.vary(head_dim=80)])
    yield Comparison("transposed / contiguous", base.vary(transposed=True), [base])
    yield Comparison("causal / full", base.vary(causal=True), [base])
    yield Comparison("window 1024 / full", base.vary(causal=True, window=1024), [base])
    if base.problem.backward:
        yield Comparison("deterministic / not", base.vary(deterministic=True), [base])

    packed = base.vary(packed=True)
    loose = packed.vary(max_seqlen=16 * length)
    yield Comparison("varlen / dense", packed, [base])
    yield Comparison("max_seqlen x16 / tight", loose, [packed])
    yield Comparison("memory, max_seqlen x16 / tight", loose, [packed], "MiB")

    long, short = (2 * length,), (8,) * SHORT_SEQUENCES
    mixed = packed.vary(lengths=long + short)
    apart = [packed.vary(lengths=long), packed.vary(lengths=short)]
    yield Comparison(f"{long[0]} + {len(short)}x8 / apart", mixed, apart)
    yield Comparison(f"memory, {long[0]} + {len(short)}x8 / apart", mixed, apart, "MiB")
    half = packed.vary(lengths=(length,))
    yield Comparison(f"memory, n{long[0]} / twice n{length}", apart[0], [half, half], "MiB")


def _scaling_rows(workloads: Sequence[Workload], naive: Workload, outcomes: Outcomes) -> list[Row]:
    def figures(workload: Workload, moved_bytes: int) -> Row:
        outcome = outcomes[workload]
        return {"ms": outcome.ms, "peak_bytes": outcome.peak_bytes, "moved_bytes": moved_bytes}

    fused_bytes, naive_bytes = bytes_moved(naive.problem, naive.dtype.itemsize)
    return [
        {
            "length": workload.problem.lengths[0],
            "kernels": workload.implementation.name,
            "ours": figures(workload, fused_bytes),
            "naive": figures(naive, naive_bytes),
        }
        for workload in workloads
    ]
