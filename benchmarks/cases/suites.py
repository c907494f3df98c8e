"""The cells of the board, with the figures recorded for the peers.

peers.csv was measured in one run on an H200 (700 W; torch 2.11, CUDA 13.0): FlashAttention-2 and
cuDNN 9.19 as torch's SDPA ships them, FlashAttention-3 (August 2026), FlashAttention-4
(4.0.0b36) and FlashInfer 0.7.8. An empty field means that the peer was not run on that cell.
"""

import csv
import re
from dataclasses import dataclass, replace
from pathlib import Path

from . import off_board
from .problem import Problem, decode_problem, ragged_lengths

BOARD = ("forward", "train", "models", "models-train", "deterministic", "fp8", "decode")
# Timed as the board is. quantize sets fp8=True against the peers' 16-bit figures.
SUITES = (*BOARD, "quantize", "off-board", "uneven")
PEERS = ("cudnn", "fa2", "fa3", "fa4")
RECORDED_ON = "H200"

TOKENS = 32768
MODEL_WIDTH = 2048
SKEW = 32  # the first sequence of a skewed batch is this many times as long as the rest

MODELS = {
    "gqa 1x8192 32/8 d128 causal": Problem((8192,), 32, 8, 128, causal=True),
    "gqa 1x1024 32/8 d128 causal": Problem((1024,), 32, 8, 128, causal=True),
    "window1024 1x16384 32/8 d128": Problem((16384,), 32, 8, 128, causal=True, window=1024),
    "video 1x32760 12 d128 full": Problem((32760,), 12, 12, 128),
    "vit 128x197 12 d64 full": Problem((197,) * 128, 12, 12, 64),
    "cross 8x4096x77 20 d64 full": Problem((4096,) * 8, 20, 20, 64, cross_keys=77),
    "ragged 64..8192 32/8 d128": Problem(
        ragged_lengths(64, 8192, TOKENS), 32, 8, 128, packed=True, causal=True
    ),
    "ragged 16..512 32/8 d128": Problem(
        ragged_lengths(16, 512, TOKENS), 32, 8, 128, packed=True, causal=True
    ),
}

# Scores as trained models have them, and not as standard normal inputs do.
_LONG_CAUSAL = Problem((4096,) * 8, 16, 16, 128, causal=True)
UNEVEN = {
    "8x4096x4096 16/16 d128 causal sink": replace(_LONG_CAUSAL, first_key_lead=7.0),
    "8x4096x4096 16/16 d128 causal peaked": replace(_LONG_CAUSAL, query_gain=3.0),
    "8x4096x4096 32/32 d64 peaked": Problem((4096,) * 8, 32, 32, 64, query_gain=3.0),
}


@dataclass(frozen=True)
class Cell:
    suite: str
    name: str
    problem: Problem
    recorded: dict[str, float]  # the rate of each peer that was run, and of the "best"


def unit_of(suite: str) -> str:
    return "GB/s" if suite == "decode" else "TFLOP/s"


def load_cells(suite: str, pattern: str = "") -> list[Cell]:
    """The suite's cells in whose "<suite> <name>" the regular expression finds a match."""
    return [cell for cell in _all_cells(suite) if re.search(pattern, f"{suite} {cell.name}")]


def _all_cells(suite: str) -> list[Cell]:
    if suite == "off-board":
        return [Cell(suite, name, problem, {}) for name, problem in off_board.problems().items()]
    if suite == "quantize":
        return [
            replace(cell, suite=suite, problem=replace(cell.problem, fp8="quantize"))
            for cell in load_cells("forward", "d128 n16384")
        ]
    with Path(__file__).with_name("peers.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["suite"] == suite]
    return [
        Cell(
            suite,
            row["cell"],
            _problem(suite, row["cell"]),
            {peer: float(row[peer]) for peer in (*PEERS, "best") if row[peer]},
        )
        for row in rows
    ]


def _problem(suite: str, name: str) -> Problem:
    if suite == "decode":
        return _decode_problem(name)
    return replace(
        (MODELS | UNEVEN).get(name) or _grid_problem(name),
        backward=suite in ("train", "models-train", "deterministic"),
        deterministic=suite == "deterministic",
        fp8="inputs" if suite == "fp8" else None,
    )


def _decode_problem(name: str) -> Problem:
    """Read a name such as "32x32768 skewed page16"."""
    shape, *skewed, page = name.split()
    batch, keys = map(int, shape.split("x"))
    others = (keys // SKEW if skewed else keys,) * (batch - 1)
    return decode_problem((keys, *others), int(page.removeprefix("page")))


def _grid_problem(name: str) -> Problem:
    """Read a name such as "d128 n4096 causal". Tokens and model width are the same in all."""
    d, n, mask = name.split()
    head_dim, length = int(d.removeprefix("d")), int(n.removeprefix("n"))
    heads = MODEL_WIDTH // head_dim
    return Problem((length,) * (TOKENS // length), heads, heads, head_dim, causal=mask == "causal")
