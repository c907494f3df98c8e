"""The report random: seeded random shapes, against the best backend of SDPA.

Every shape is timed in short bursts. The worst are then timed again by the suites' method.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ..measure.measurement import Measurement, Outcomes, Workload
from ..measure.sdpa_backends import SDPA_BACKENDS
from ..report import scoring
from ..report.results import Results, Row
from . import random_shapes
from .candidates import Candidates
from .problem import as_sdpa_takes_it
from .suites import RANDOM_REPORT, RANDOM_WORST_COUNT

# A short burst can misjudge a kernel by a fifth, so a backend this close may yet be the best.
CONTENDER_MARGIN = 1.25


def random_report(candidates: Candidates) -> Iterator[Measurement]:
    backends = [SDPA_BACKENDS[peer.name] for peer in candidates.peers if peer.name in SDPA_BACKENDS]
    for index, problem in enumerate(random_shapes.draw(candidates.seed, candidates.shape_count)):
        name = f"#{index} {random_shapes.describe(problem)}"
        ours = [replace(each, explained=True) for each in candidates.workloads(problem)]
        theirs = as_sdpa_takes_it(problem)
        sdpa = [Workload(each, theirs, ours[0].dtype) for each in backends if each.supports(theirs)]
        rows = partial(_rows, {"shape": name, "seed": candidates.seed, "in_full": False})
        yield Measurement(
            RANDOM_REPORT, name, [*ours, *sdpa], rows, bursts="short", may_fail=SDPA_BACKENDS
        )


def worst_again(measurements: Sequence[Measurement], results: Results) -> Iterator[Measurement]:
    """The shapes with the lowest ratios so far, to be timed in full against their best backends."""
    by_name = {each.name: each for each in measurements if each.section == RANDOM_REPORT}
    for row in filter(scoring.ratio_to_sdpa, scoring.random_rows(results)[:RANDOM_WORST_COUNT]):
        limit_ms = CONTENDER_MARGIN * min(row["sdpa_ms"].values())
        names = {row["kernels"], *(name for name, ms in row["sdpa_ms"].items() if ms <= limit_ms)}
        first = by_name[row["shape"]]
        yield replace(
            first,
            workloads=[each for each in first.workloads if each.implementation.name in names],
            rows=partial(_rows, {"shape": row["shape"], "seed": row["seed"], "in_full": True}),
            bursts="full",
        )


def _rows(labels: Row, outcomes: Outcomes) -> list[Row]:
    """A row for each of our kernel families, with the times and the errors of the backends."""
    by_name = {workload.implementation.name: outcome for workload, outcome in outcomes.items()}
    sdpa = {name: by_name.pop(name) for name in SDPA_BACKENDS if name in by_name}
    backends = {
        "sdpa_ms": {name: outcome.ms for name, outcome in sdpa.items() if outcome.ms},
        "sdpa_errors": {name: outcome.error for name, outcome in sdpa.items() if outcome.error},
    }
    return [
        labels | {"kernels": name, "plan": outcome.plan, "ms": outcome.ms} | backends
        for name, outcome in by_name.items()
    ]
