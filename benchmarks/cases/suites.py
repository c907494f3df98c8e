"""The cases of each suite, with the rates that were recorded for the peers.

peers.csv was measured on H200s (700 W; torch 2.11, CUDA 13.0): FlashAttention-2, cuDNN 9.19,
the memory-efficient kernel and compiled FlexAttention as torch ships them, FlashAttention-3
(August 2026), FlashAttention-4 (4.0.0b36), FlashInfer 0.7.8 and FlashMLA. An empty field means that
the peer was not run on that case.
"""

import csv
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

from . import held_out
from .problem import Bias, Cache, Mask, Problem, decode_problem, ragged_lengths

# The headline figure is the geometric mean over these suites. The command line calls them "board".
MAIN_SUITES = ("forward", "train", "models", "models-train", "deterministic", "fp8", "decode")
HELD_OUT_SUITE = "off-board"
# The further suites are timed in the same way, but stay out of the headline figure.
MASK_SUITES = ("masks", "biases")
# In the results, the key "serving" belongs to the report of that name.
SERVING_SUITE = "serving-suite"
# Those of peers.csv. The command line calls them "recorded".
RECORDED_SUITES = (*MAIN_SUITES, *MASK_SUITES, "wide", "mla", "small", "uneven", SERVING_SUITE)
SUITES = (*RECORDED_SUITES, "quantize", HELD_OUT_SUITE)
RANDOM_REPORT = "random"
RANDOM_SHAPE_COUNT = 200
RANDOM_WORST_COUNT = 10  # so many are timed again in full, and so many are listed
# The peers that a run can time. FlashInfer and FlashMLA count only through the recorded "best".
# FlexAttention is timed only on request, since it takes minutes to compile.
DEFAULT_PEERS = ("cudnn", "fa2", "fa3", "fa4", "efficient")
PEERS = (*DEFAULT_PEERS, "flex")
PEERS_FILE = Path(__file__).parents[1] / "peers.csv"
RECORDED_ON = "H200"

# As in the FlashAttention papers, batch x length and heads x head_dim are the same in every case of
# the forward and train suites.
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

SERVING_PAGE_SIZE = 16
# As when the peers were recorded, a serving case rotates over copies of its cache that hold this
# many bytes together.
SERVING_ROTATED_BYTES = 256_000_000
SERVING_MOST_COPIES = 16

MLA_HEAD_DIM, MLA_LATENT_DIM, MLA_PAGE_SIZE = 576, 512, 64


@dataclass(frozen=True)
class Case:
    """One row of a suite's table."""

    suite: str
    name: str
    problem: Problem
    recorded: dict[str, float]  # the rate of each peer that was run, and of the "best"
    unit: str = "TFLOP/s"  # or GB/s, for a case that is bound by memory bandwidth


def unit_of(suite: str) -> str:
    return " or ".join(sorted({case.unit for case in _all_cases(suite)}))


def load_cases(suite: str, pattern: str = "") -> list[Case]:
    """The suite's cases whose "<suite> <name>" contains a match of the regular expression."""
    return [case for case in _all_cases(suite) if re.search(pattern, f"{suite} {case.name}")]


def _all_cases(suite: str) -> list[Case]:
    if suite == HELD_OUT_SUITE:
        return [Case(suite, name, problem, {}) for name, problem in held_out.problems().items()]
    if suite == "quantize":
        return [
            replace(case, suite=suite, problem=replace(case.problem, fp8="quantize"))
            for case in load_cases("forward", "d128 n16384")
        ]
    with PEERS_FILE.open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["suite"] == suite.removesuffix("-suite")]
    return [
        Case(
            suite,
            row["case"],
            _problem(suite, row["case"]),
            {peer: float(row[peer]) for peer in (*PEERS, "best") if row[peer]},
            row["unit"],
        )
        for row in rows
    ]


def _problem(suite: str, name: str) -> Problem:
    if suite == "decode":
        return _decode_problem(name)
    if suite in MASK_SUITES:
        return _mask_problem(suite, name)
    if suite == SERVING_SUITE:
        return _serving_problem(name)
    if suite in ("wide", "small"):
        return _model_layer_problem(name)
    if suite == "mla":
        return _sparse_problem(name) if name.startswith("sparse") else _mla_problem(name)
    if suite == "uneven":
        return _uneven_problem(name)
    return replace(
        MODELS.get(name) or _grid_problem(name),
        backward=suite in ("train", "models-train", "deterministic"),
        deterministic=suite == "deterministic",
        fp8="inputs" if suite == "fp8" else None,
    )


def _decode_problem(name: str) -> Problem:
    """Reads a name such as "32x32768 skewed page16": sequences x keys, and the page size."""
    shape, *skewed, page = name.split()
    batch, keys = map(int, shape.split("x"))
    others = (keys // SKEW if skewed else keys,) * (batch - 1)
    return decode_problem((keys, *others), int(page.removeprefix("page")))


def _shape_and_words(name: str) -> tuple[Problem, list[str]]:
    """Reads a name such as "4x64x16384 32/8 d128 causal": batch x queries x keys, and the heads."""
    shape, head_counts, d, *words = name.split()
    batch, queries, keys = map(int, shape.split("x"))
    heads, kv_heads = map(int, head_counts.split("/"))
    head_dim = int(d.removeprefix("d"))
    return Problem((queries,) * batch, heads, kv_heads, head_dim, cross_keys=keys), words


def _serving_problem(name: str) -> Problem:
    """The queries are the last tokens of each sequence, and all keys are in a paged cache."""
    dense, words = _shape_and_words(name)
    return _paged(replace(dense, fp8="cache" if "e4m3" in words else None), SERVING_PAGE_SIZE)


def _paged(dense: Problem, page_size: int) -> Problem:
    copies = min(math.ceil(SERVING_ROTATED_BYTES / dense.kv_bytes), SERVING_MOST_COPIES)
    cache = Cache(dense.key_lengths, max(dense.key_lengths), page_size, copies)
    return replace(dense, causal=True, cross_keys=None, cache=cache)


def _mla_problem(name: str) -> Problem:
    """Reads a name such as "64x2x8192 128": batch x queries x keys, and the heads."""
    dense, _ = _shape_and_words(f"{name}/1 d{MLA_HEAD_DIM}")
    return _paged(replace(dense, latent_dim=MLA_LATENT_DIM), MLA_PAGE_SIZE)


def _sparse_problem(name: str) -> Problem:
    """Reads a name such as "sparse 128x131072 128 top2048": tokens x slots, and the heads."""
    _, shape, heads, top = name.split()
    tokens, slots = map(int, shape.split("x"))
    listed = int(top.removeprefix("top"))
    cache = Cache((listed,) * tokens, listed, pool=slots)
    return Problem(
        (1,) * tokens, int(heads), 1, MLA_HEAD_DIM, cache=cache, latent_dim=MLA_LATENT_DIM
    )


def _model_layer_problem(name: str) -> Problem:
    """Reads a name such as "train gemma 1x8192 16/2 d512 causal": batch x tokens, and the heads."""
    step, _, shape, rest = name.split(maxsplit=3)
    problem, words = _shape_and_words(f"{shape}x{shape.partition('x')[2]} {rest}")
    return replace(problem, cross_keys=None, causal="causal" in words, backward=step == "train")


def _uneven_problem(name: str) -> Problem:
    """Shapes with too few tiles to fill the GPU, and scores like those of trained models.

    Standard normal inputs spread a row's weight over all its keys. Trained models put most of it
    on the first key (a sink) or on a few (peaked), so the online softmax must rescale differently.
    """
    problem, words = _shape_and_words(name)
    return replace(
        problem,
        packed="packed" in words,
        causal="causal" in words,
        backward="train" in words,
        deterministic="det" in words,
        first_key_lead=7.0 if "sink" in words else 0.0,
        query_gain=3.0 if "peaked" in words else 1.0,
    )


def _mask_problem(suite: str, name: str) -> Problem:
    """Reads a name such as "train prefix 4x8192 16 d128": batch x tokens, heads and head size."""
    step, kind, shape, h, d = name.split()
    batch, length = map(int, shape.split("x"))
    heads, head_dim = int(h), int(d.removeprefix("d"))
    problem = Problem((length,) * batch, heads, heads, head_dim, backward=step == "train")
    if suite == "biases":
        return replace(problem, bias=Bias(per_sequence=kind == "full"))
    # A model has its padding as a bool tensor, which changes with every batch.
    return replace(problem, mask=Mask(kind, "tensor" if kind == "padding" else "mask_mod"))


def _grid_problem(name: str) -> Problem:
    """Reads a name such as "d128 n4096 causal": the head size, sequence length and mask."""
    d, n, mask = name.split()
    head_dim, length = int(d.removeprefix("d")), int(n.removeprefix("n"))
    heads = MODEL_WIDTH // head_dim
    return Problem((length,) * (TOKENS // length), heads, heads, head_dim, causal=mask == "causal")
