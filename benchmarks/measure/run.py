"""Plans the measurements of a run, runs them, and saves the results."""

import platform
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import date
from pathlib import Path

import torch
from tqdm import tqdm

import flashattn_ext

from ..cases.candidates import Candidates, case_measurement
from ..cases.random_report import worst_again
from ..cases.reports import MODEL_REPORTS, REPORTS
from ..cases.suites import (
    DEFAULT_PEERS,
    RANDOM_REPORT,
    RANDOM_WORST_COUNT,
    RECORDED_ON,
    SUITES,
    load_cases,
)
from ..report.results import Results, Row, save
from .bandwidth import copy_rate
from .implementations import Implementation, ours, peer
from .measurement import Clock, Measurement, Outcome, measure, recording_failure
from .timing import EagerTimer, GraphTimer, HostTimer, Method, Timer


def make_candidates(families: Sequence[str], peers: Sequence[str] | None, dtype: str) -> Candidates:
    """With peers=None, every default peer that can be imported takes part."""
    live: list[Implementation] = []
    for name in DEFAULT_PEERS if peers is None else peers:
        try:
            live.append(peer(name))
        except Exception as error:  # a broken build of a peer can raise anything on import
            if peers is not None or not isinstance(error, ModuleNotFoundError):
                print(f"{name} is left out, as it cannot be imported: {error}", file=sys.stderr)
    dtypes = ["bf16", "fp16"] if dtype == "both" else [dtype]
    return Candidates([ours(family) for family in families] or [ours()], live, dtypes)


def plan(sections: Sequence[str], case_pattern: str, candidates: Candidates) -> list[Measurement]:
    measurements: list[Measurement] = []
    for section in sections:
        if section in SUITES:
            measurements += [
                case_measurement(case, candidates) for case in load_cases(section, case_pattern)
            ]
        elif section in MODEL_REPORTS:
            cases = MODEL_REPORTS[section](candidates)
            measurements += [x for x in cases if re.search(case_pattern, f"{section} {x.name}")]
        else:
            measurements += REPORTS[section](candidates)
    return measurements


def report_method(method: Method) -> Method:
    """Reports mostly compare variants of one kernel, for which shorter bursts do."""
    return Method(min(method.warm_ms, 100), min(method.timed_ms, 50), method.rounds)


def method_of(measurement: Measurement, method: Method) -> Method:
    bursts = measurement.bursts or ("full" if measurement.section in SUITES else "medium")
    if bursts == "short":
        return Method(min(method.warm_ms, 2), min(method.timed_ms, 3), method.rounds)
    return method if bursts == "full" else report_method(method)


def timed_seconds(measurements: Sequence[Measurement], method: Method) -> float:
    """How long the bursts will take. Set-up and checks come on top."""
    total_ms = 0.0
    for measurement in measurements:
        used = method_of(measurement, method)
        sides = 2 if measurement.own_rows else len(measurement.workloads)
        total_ms += sides * used.rounds * (used.warm_ms + used.timed_ms)
    # The worst random shapes are timed again, mostly against one backend.
    again = min(RANDOM_WORST_COUNT, sum(each.section == RANDOM_REPORT for each in measurements))
    total_ms += again * 2 * method.rounds * (method.warm_ms + method.timed_ms)
    return total_ms / 1e3


def empty_results(command: str, candidates: Candidates, method: Method) -> Results:
    return Results(
        command=command,
        date=date.today().isoformat(),
        machine={
            "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
            "cpu_threads": torch.get_num_threads(),
            "python": platform.python_version(),
            "torch": torch.__version__,
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
            "flashattn_ext": flashattn_ext.__version__,
        },
        method=asdict(method),
        report_method=asdict(report_method(method)),
        dtypes=list(candidates.dtypes),
        ours=list(candidates.ours()),
        live_peers=[each.name for each in candidates.peers],
        recorded_on=RECORDED_ON,
        copy_gb_per_s=None,
        complete=False,
        sections={},
        failures=[],
    )


@contextmanager
def open_timers() -> Iterator[dict[Clock, Timer]]:
    """The clocks that this machine has. With a GPU, a side stream is current meanwhile."""
    timers: dict[Clock, Timer] = {"cpu": HostTimer(torch.device("cpu"))}
    if not torch.cuda.is_available():
        yield timers
        return
    gpu = torch.device("cuda", torch.cuda.current_device())
    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        yield timers | {"gpu": GraphTimer(gpu), "eager": EagerTimer(gpu), "host": HostTimer(gpu)}


def run(
    measurements: Sequence[Measurement],
    timers: dict[Clock, Timer],
    method: Method,
    results: Results,
    path: Path,
) -> None:
    """Fills `results`, and saves them after each measurement in case the run is cut off."""
    progress = tqdm(measurements, unit="measurement", leave=False, disable=None)  # on a TTY only
    for measurement in progress:
        progress.set_postfix_str(f"{measurement.section} {measurement.name}")
        _run_one(measurement, timers[measurement.clock], method, results, path)
    for measurement in worst_again(measurements, results):
        _run_one(measurement, timers[measurement.clock], method, results, path)
    results["complete"] = True
    save(results, path)


def _run_one(
    measurement: Measurement, timer: Timer, method: Method, results: Results, path: Path
) -> None:
    title = f"{measurement.section} {measurement.name}"
    try:
        if measurement.section == "decode" and "decode" not in results["sections"]:
            _measure_copy(timer, method, results)
        outcomes = measure(measurement.workloads, timer, method_of(measurement, method))
        own_rows = _own_rows(measurement, timer, method_of(measurement, method), results)
    except Exception as error:
        results["failures"].append(f"{title} ended the run: {error}")
        save(results, path)
        raise
    rows = measurement.rows(outcomes) + own_rows
    results["sections"].setdefault(measurement.section, []).extend(rows)
    results["failures"] += [
        f"{title}, {workload.implementation.name}, {workload.dtype}: {outcome.error}"
        for workload, outcome in outcomes.items()
        if outcome.error and workload.implementation.name not in measurement.may_fail
    ]
    save(results, path)


def _own_rows(
    measurement: Measurement, timer: Timer, method: Method, results: Results
) -> list[Row]:
    if measurement.own_rows is None:
        return []
    outcome = Outcome()
    with recording_failure(outcome, timer.device):
        return measurement.own_rows(timer, method)
    results["failures"].append(f"{measurement.section} {measurement.name}: {outcome.error}")
    return []


def _measure_copy(timer: Timer, method: Method, results: Results) -> None:
    try:
        results["copy_gb_per_s"] = copy_rate(timer, method)
    except RuntimeError as error:
        results["failures"].append(f"copy bandwidth: {error}")
