"""The rows of a report: each compares one workload with a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..measure.measurement import Clock, Measurement, Outcomes, Workload
from ..report.results import Row


@dataclass(frozen=True)
class Comparison:
    """The time or peak memory of `subject`, against that of the `baseline` workloads together."""

    name: str
    subject: Workload
    baseline: Sequence[Workload]
    unit: Literal["ms", "MiB"] = "ms"

    def row(self, outcomes: Outcomes) -> Row:
        """`work_ratio` lets the tables compare time per FLOP where the two sides differ in work."""
        flops, *baseline_flops = (
            workload.problem.flops * outcomes[workload].kept_share
            for workload in (self.subject, *self.baseline)
        )
        return {
            "comparison": self.name,
            "kernels": self.subject.implementation.name,
            "unit": self.unit,
            "subject": self._cost([self.subject], outcomes),
            "baseline": self._cost(self.baseline, outcomes),
            "work_ratio": flops / sum(baseline_flops) if self.unit == "ms" else 1,
        }

    def _cost(self, workloads: Sequence[Workload], outcomes: Outcomes) -> float | None:
        parts = [outcomes[workload] for workload in workloads]
        if any(part.error for part in parts):
            return None
        if self.unit == "MiB":
            return sum(part.peak_bytes or 0 for part in parts) / 2**20
        return sum(part.ms or 0 for part in parts)


def comparison_measurement(
    section: str, name: str, comparisons: Sequence[Comparison], clock: Clock = "gpu"
) -> Measurement:
    """Times all sides of the comparisons together, and a workload that several share only once."""
    workloads = [workload for each in comparisons for workload in (*each.baseline, each.subject)]
    return Measurement(
        section,
        name,
        list(dict.fromkeys(workloads)),
        lambda outcomes: [each.row(outcomes) for each in comparisons],
        clock,
    )
