"""A report row that sets one entry against a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .race import Clock, Entry, Heat, Outcomes
from .results import Row


@dataclass(frozen=True)
class Comparison:
    name: str
    subject: Entry
    baseline: Sequence[Entry]  # their costs add up
    unit: Literal["ms", "MiB"] = "ms"

    def row(self, outcomes: Outcomes) -> Row:
        baseline_flops = sum(entry.problem.flops for entry in self.baseline)
        return {
            "comparison": self.name,
            "kernels": self.subject.contestant.name,
            "unit": self.unit,
            "subject": self._cost([self.subject], outcomes),
            "baseline": self._cost(self.baseline, outcomes),
            "work_ratio": self.subject.problem.flops / baseline_flops if self.unit == "ms" else 1,
        }

    def _cost(self, entries: Sequence[Entry], outcomes: Outcomes) -> float | None:
        parts = [outcomes[entry] for entry in entries]
        if any(part.error for part in parts):
            return None
        if self.unit == "MiB":
            return sum(part.peak_bytes or 0 for part in parts) / 2**20
        return sum(part.ms or 0 for part in parts)


def comparison_heat(
    section: str, name: str, comparisons: Sequence[Comparison], clock: Clock = "gpu"
) -> Heat:
    """An entry that several comparisons share is timed once."""
    entries = [entry for each in comparisons for entry in (*each.baseline, each.subject)]
    return Heat(
        section,
        name,
        list(dict.fromkeys(entries)),
        lambda outcomes: [each.row(outcomes) for each in comparisons],
        clock,
    )
