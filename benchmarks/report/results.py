"""The results file. It holds raw figures only, and `scoring` computes every ratio from them."""

import json
from pathlib import Path
from typing import Any, TypedDict

# One line of a table. In a suite's rows, the key "cell" holds the name of the case.
Row = dict[str, Any]


class Results(TypedDict):
    command: str
    date: str
    machine: dict[str, Any]
    method: dict[str, float]
    report_method: dict[str, float]
    dtypes: list[str]
    ours: list[str]  # the names under which this library was timed
    live_peers: list[str]  # the peers that were timed in this run
    recorded_on: str  # the GPU of the recorded peer figures
    copy_gb_per_s: float | None  # measured if the decode suite is run
    complete: bool  # false if the run was cut off
    sections: dict[str, list[Row]]  # by suite or report
    failures: list[str]


def save(results: Results, path: Path) -> None:
    """Replaces the file in one step, so that a run which is cut off leaves valid JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


def load(path: Path) -> Results:
    return json.loads(path.read_text())
