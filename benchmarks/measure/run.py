"""Runs the planned heats, and saves the results after each one."""

import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from datetime import date
from pathlib import Path

import torch

import flashattn_ext

from .bandwidth import copy_rate
from .board import Lineup, cell_heat
from .cells import PEERS, RECORDED_ON, SUITES, load_cells
from .contestants import Contestant, ours, peer
from .race import Clock, Heat, race
from .reports import REPORTS
from .results import Results, save
from .timing import GraphTimer, HostTimer, Method, Timer


def make_lineup(families: Sequence[str], peers: Sequence[str] | None, dtype: str) -> Lineup:
    """With peers=None, every peer that can be imported takes part."""
    live: list[Contestant] = []
    for name in PEERS if peers is None else peers:
        try:
            live.append(peer(name))
        except Exception as error:  # a broken build of a peer can raise anything on import
            if peers is not None or not isinstance(error, ModuleNotFoundError):
                print(f"{name} is left out, as it cannot be imported: {error}", file=sys.stderr)
    dtypes = ["bf16", "fp16"] if dtype == "both" else [dtype]
    return Lineup([ours(family) for family in families] or [ours()], live, dtypes)


def plan(sections: Sequence[str], cell_pattern: str, lineup: Lineup) -> list[Heat]:
    heats: list[Heat] = []
    for section in sections:
        if section in SUITES:
            heats += [cell_heat(cell, lineup) for cell in load_cells(section, cell_pattern)]
        else:
            heats += REPORTS[section](lineup)
    return heats


def report_method(method: Method) -> Method:
    """Reports mostly compare variants of one kernel, for which shorter bursts do."""
    return Method(min(method.warm_ms, 100), min(method.timed_ms, 50), method.rounds)


def timed_seconds(heats: Sequence[Heat], method: Method) -> float:
    """How long the bursts will take. Set-up and checks come on top."""
    total_ms = 0.0
    for heat in heats:
        used = _method_of(heat, method)
        total_ms += len(heat.entries) * used.rounds * (used.warm_ms + used.timed_ms)
    return total_ms / 1e3


def empty_results(command: str, lineup: Lineup, method: Method) -> Results:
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
        dtypes=list(lineup.dtypes),
        ours=list(lineup.ours()),
        live_peers=[each.name for each in lineup.peers],
        recorded_on=RECORDED_ON,
        copy_gb_per_s=None,
        complete=False,
        sections={},
        failures=[],
    )


@contextmanager
def open_timers() -> Iterator[dict[Clock, Timer]]:
    """The clocks that this machine has."""
    timers: dict[Clock, Timer] = {"cpu": HostTimer(torch.device("cpu"))}
    if not torch.cuda.is_available():
        yield timers
        return
    gpu = torch.device("cuda", torch.cuda.current_device())
    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        yield timers | {"gpu": GraphTimer(gpu), "host": HostTimer(gpu)}


def run(
    heats: Sequence[Heat], timers: dict[Clock, Timer], method: Method, results: Results, path: Path
) -> None:
    for heat in _with_progress_bar(heats):
        try:
            if heat.section == "decode" and "decode" not in results["sections"]:
                _measure_copy(timers[heat.clock], method, results)
            outcomes = race(heat.entries, timers[heat.clock], _method_of(heat, method))
        except Exception as error:
            results["failures"].append(f"{heat.section} {heat.name} ended the run: {error}")
            save(results, path)
            raise
        results["sections"].setdefault(heat.section, []).extend(heat.rows(outcomes))
        results["failures"] += [
            f"{heat.section} {heat.name}, {entry.contestant.name}, {entry.dtype}: {outcome.error}"
            for entry, outcome in outcomes.items()
            if outcome.error
        ]
        results["complete"] = heat is heats[-1]
        save(results, path)


def _measure_copy(timer: Timer, method: Method, results: Results) -> None:
    try:
        results["copy_gb_per_s"] = copy_rate(timer, method)
    except RuntimeError as error:
        results["failures"].append(f"copy bandwidth: {error}")


def _method_of(heat: Heat, method: Method) -> Method:
    return method if heat.section in SUITES else report_method(method)


def _with_progress_bar(heats: Sequence[Heat], width: int = 24) -> Iterator[Heat]:
    def show(line: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)

    for done, heat in enumerate(heats):
        bar = "#" * (width * done // len(heats))
        show(f"[{bar:{width}}] {done}/{len(heats)} {heat.section} {heat.name}")
        yield heat
    show("")
