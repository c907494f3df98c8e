"""Plans the heats of the board: one for each cell."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from .cells import Cell, unit_of
from .contestants import Contestant
from .problem import Problem
from .race import Entry, Heat, Outcomes
from .results import Row

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Lineup(NamedTuple):
    families: Sequence[Contestant]  # this library, once for each kernel family
    peers: Sequence[Contestant]
    dtypes: Sequence[str]  # peers run in the first only

    def ours(self) -> dict[str, tuple[Contestant, str]]:
        """Each family in each dtype, by its name in the results."""
        return {
            family.name if dtype == self.dtypes[0] else f"{family.name} {dtype}": (family, dtype)
            for family in self.families
            for dtype in self.dtypes
        }

    def entries(self, problem: Problem) -> list[Entry]:
        """Each family, in the first dtype."""
        return [Entry(family, problem, DTYPES[self.dtypes[0]]) for family in self.families]


def cell_heat(cell: Cell, lineup: Lineup) -> Heat:
    entries = {
        name: Entry(family, cell.problem, DTYPES[dtype])
        for name, (family, dtype) in lineup.ours().items()
    }
    theirs = replace(cell.problem, fp8=None) if cell.problem.fp8 == "quantize" else cell.problem
    for peer in lineup.peers:
        if peer.supports(theirs):
            entries[peer.name] = Entry(peer, theirs, DTYPES[lineup.dtypes[0]])
    return Heat(cell.suite, cell.name, list(entries.values()), partial(_rows, cell, entries))


def _rows(cell: Cell, entries: dict[str, Entry], outcomes: Outcomes) -> list[Row]:
    row: Row = {"cell": cell.name}
    if unit_of(cell.suite) == "GB/s":
        key, rate_at_1_ms = "gb_per_s", cell.problem.kv_bytes / 1e6
        row["kv_bytes"] = cell.problem.kv_bytes
    else:
        key, rate_at_1_ms = "tflops", cell.problem.flops / 1e9
    rates, rounds_ms = {}, {}
    for name, entry in entries.items():
        ms = outcomes[entry].ms
        rates[name] = rate_at_1_ms / ms if ms else None
        rounds_ms[name] = [round(each, 6) for each in outcomes[entry].rounds_ms]
    return [row | {key: rates, "rounds_ms": rounds_ms, "recorded": cell.recorded}]
