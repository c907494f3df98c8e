"""Plans the heats of the board: one for each cell."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from .cells import Cell
from .contestants import Contestant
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


def cell_heat(cell: Cell, lineup: Lineup) -> Heat:
    peers = {
        peer.name: (peer, lineup.dtypes[0]) for peer in lineup.peers if peer.supports(cell.problem)
    }
    entries = {
        name: Entry(contestant, cell.problem, DTYPES[dtype])
        for name, (contestant, dtype) in (lineup.ours() | peers).items()
    }
    return Heat(cell.suite, cell.name, list(entries.values()), partial(_rows, cell, entries))


def _rows(cell: Cell, entries: dict[str, Entry], outcomes: Outcomes) -> list[Row]:
    rates, rounds_ms = {}, {}
    for name, entry in entries.items():
        ms = outcomes[entry].ms
        rates[name] = cell.problem.flops / ms / 1e9 if ms else None
        rounds_ms[name] = [round(each, 5) for each in outcomes[entry].rounds_ms]
    return [{"cell": cell.name, "tflops": rates, "rounds_ms": rounds_ms, "recorded": cell.recorded}]
