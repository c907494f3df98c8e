"""Plans the heats of the reports beside the board: scaling, features, cliffs, cpu, shared-gpu."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from .board import Lineup
from .cells import BOARD, load_cells
from .comparisons import Comparison, comparison_heat
from .contestants import FA2, NAIVE, SDPA, ours
from .neighbours import NEIGHBOURS
from .problem import Problem
from .race import Entry, Heat, Outcomes
from .results import Row
from .serving_reports import SERVING_REPORTS

SCALING_LENGTHS = (1024, 2048, 4096, 8192, 16384)
SHORT_SEQUENCES = 1000
BASE = Problem((4096,) * 8, 16, 16, 128)
HOST_PROBLEM = Problem((128,), 8, 8, 64)
CPU_PROBLEM = Problem((4096,), 8, 8, 64)


def scaling(lineup: Lineup) -> Iterator[Heat]:
    """Time and peak memory against naive attention, as the sequence grows."""
    for length in SCALING_LENGTHS:
        problem = replace(BASE, lengths=(length,), causal=True)
        entries = lineup.entries(problem)
        naive = replace(entries[0], contestant=NAIVE)
        rows = partial(_scaling_rows, entries, naive)
        yield Heat("scaling", f"n{length}", [*entries, naive], rows)


def features(lineup: Lineup) -> Iterator[Heat]:
    """What each score change costs, and dropout against FlashAttention-2's."""
    for mask in ("full", "causal"):
        comparisons = []
        for plain in lineup.entries(replace(BASE, causal=mask == "causal")):
            dropout = _vary(plain, dropout=0.1, backward=True)
            comparisons += [
                Comparison(f"{mask}: softcap / plain", _vary(plain, softcap=30.0), [plain]),
                Comparison(f"{mask}: ALiBi / plain", _vary(plain, alibi=True), [plain]),
                Comparison(f"{mask}: sinks / plain", _vary(plain, sinks=True), [plain]),
                Comparison(
                    f"{mask}: dominant first key / plain",
                    _vary(plain, first_key_lead=20.0),
                    [plain],
                ),
                Comparison(
                    f"{mask}: train with dropout 0.1 / fa2",
                    dropout,
                    [replace(dropout, contestant=FA2)],
                ),
            ]
        yield comparison_heat("features", mask, comparisons)


def cliffs(lineup: Lineup) -> Iterator[Heat]:
    """Small changes of input that have made attention kernels much slower."""
    for step in ("forward", "train"):
        for base in lineup.entries(replace(BASE, backward=step == "train")):
            comparisons = [replace(each, name=f"{step}: {each.name}") for each in _gpu_cliffs(base)]
            yield comparison_heat("cliffs", step, comparisons)

    host_times = [
        Comparison("host time at n128 / fa2", entry, [replace(entry, contestant=FA2)])
        for entry in lineup.entries(HOST_PROBLEM)
    ]
    yield comparison_heat("cliffs", "host time", host_times, "host")

    tiled = Entry(ours("tiled"), CPU_PROBLEM, torch.float32)
    denormals = Comparison("CPU: inputs x8 (denormals) / x1", _vary(tiled, amplitude=8.0), [tiled])
    yield comparison_heat("cliffs", "denormals", [denormals], "cpu")


def cpu(lineup: Lineup) -> Iterator[Heat]:
    """The tiled path against torch's SDPA."""
    for mask in ("full", "causal"):
        tiled = Entry(ours("tiled"), replace(CPU_PROBLEM, causal=mask == "causal"), torch.float32)
        comparison = Comparison(f"{mask}: tiled / sdpa", tiled, [replace(tiled, contestant=SDPA)])
        yield comparison_heat("cpu", mask, [comparison], "cpu")


def shared_gpu(lineup: Lineup) -> Iterator[Heat]:
    """Every cell of the board, beside a kernel on another stream."""
    for cell in (cell for suite in BOARD for cell in load_cells(suite)):
        name = f"{cell.suite} {cell.name}"
        comparisons = [
            Comparison(f"{name}: beside {what} / alone", replace(alone, neighbour=other), [alone])
            for alone in lineup.entries(cell.problem)
            for what, other in NEIGHBOURS.items()
        ]
        yield comparison_heat("shared-gpu", name, comparisons)


REPORTS: dict[str, Callable[[Lineup], Iterator[Heat]]] = {
    report.__name__.replace("_", "-"): report
    for report in (scaling, features, cliffs, cpu, shared_gpu)
} | SERVING_REPORTS


def bytes_moved(problem: Problem, element_bytes: int) -> tuple[int, int]:
    """GPU memory traffic of fused and of naive attention, by the count that `tables` states."""
    (length,) = problem.lengths
    qkv_and_out = 4 * length * problem.heads * problem.head_dim * element_bytes
    lse = length * problem.heads * 4
    scores = length * length * problem.heads * element_bytes
    return qkv_and_out + lse, qkv_and_out + 8 * scores


def _gpu_cliffs(base: Entry) -> Iterator[Comparison]:
    lengths = base.problem.lengths
    length = lengths[0]
    odd = _vary(base, lengths=(length + 1,) * len(lengths))
    yield Comparison(f"n{length + 1} / n{length}", odd, [base])
    yield Comparison("d72 / d80", _vary(base, head_dim=72), [_vary(base, head_dim=80)])
    yield Comparison("transposed / contiguous", _vary(base, transposed=True), [base])
    yield Comparison("causal / full", _vary(base, causal=True), [base])
    yield Comparison("window 1024 / full", _vary(base, causal=True, window=1024), [base])
    if base.problem.backward:
        yield Comparison("deterministic / not", _vary(base, deterministic=True), [base])

    packed = _vary(base, packed=True)
    loose = _vary(packed, max_seqlen=16 * length)
    yield Comparison("varlen / dense", packed, [base])
    yield Comparison("max_seqlen x16 / tight", loose, [packed])
    yield Comparison("memory, max_seqlen x16 / tight", loose, [packed], "MiB")

    long, short = (2 * length,), (8,) * SHORT_SEQUENCES
    mixed = _vary(packed, lengths=long + short)
    apart = [_vary(packed, lengths=long), _vary(packed, lengths=short)]
    yield Comparison(f"{long[0]} + {len(short)}x8 / apart", mixed, apart)
    yield Comparison(f"memory, {long[0]} + {len(short)}x8 / apart", mixed, apart, "MiB")
    half = _vary(packed, lengths=(length,))
    yield Comparison(f"memory, n{long[0]} / twice n{length}", apart[0], [half, half], "MiB")


def _scaling_rows(entries: Sequence[Entry], naive: Entry, outcomes: Outcomes) -> list[Row]:
    def figures(entry: Entry, moved_bytes: int) -> Row:
        outcome = outcomes[entry]
        return {"ms": outcome.ms, "peak_bytes": outcome.peak_bytes, "moved_bytes": moved_bytes}

    fused_bytes, naive_bytes = bytes_moved(naive.problem, naive.dtype.itemsize)
    return [
        {
            "length": entry.problem.lengths[0],
            "kernels": entry.contestant.name,
            "ours": figures(entry, fused_bytes),
            "naive": figures(naive, naive_bytes),
        }
        for entry in entries
    ]


def _vary(entry: Entry, **changes: Any) -> Entry:
    return replace(entry, problem=replace(entry.problem, **changes))
