"""Seeded random problems, over the range of what models send.

Lengths and batch sizes are log-uniform, so that each octave gets as many draws as the next.
"""

import random
from dataclasses import replace

from .problem import Cache, Problem

# A value that is listed twice is drawn twice as often.
HEAD_DIMS = (32, 40, 64, 64, 64, 72, 80, 96, 128, 128, 128, 128, 128, 160, 192, 256, 256)
GROUP_SIZES = (1, 1, 1, 1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 32, 64)
KV_HEADS = (1, 1, 2, 2, 4, 4, 8, 8, 8, 12, 16, 20, 32)
PAGE_SIZES = (1, 16, 16, 16, 32, 64, 128, 256)
MOST_HEADS = 128
MOST_SEQUENCES = 256
MOST_KEYS = 131072
MOST_SELF_ATTENTION_TOKENS = 32768
MOST_QUERIES = 4096  # where they are not as many as the keys
MOST_DRAFT_TOKENS = 16
RAGGED_SPREAD = 16  # in a ragged batch, the longest sequence has up to this many times the shortest
# With one key, dq and dk are zero, and a relative error says nothing about them.
FEWEST_TRAINING_TOKENS = 8
# These two keep a call to a few milliseconds on a data-centre GPU.
MOST_FLOPS = 1e12
MOST_BYTES = 2**30

Sequences = list[tuple[int, int]]  # the queries and keys of each


def draw(seed: int, count: int) -> list[Problem]:
    """Dense, packed and paged problems in turn. A larger count extends the list of a smaller."""
    rng = random.Random(seed)
    return [_problem(rng, ("dense", "packed", "paged")[index % 3]) for index in range(count)]


def describe(problem: Problem) -> str:
    """Such as "paged16 8x1..90x300..4000 32/8 d128 causal": batch x queries x keys, and heads."""

    def span(lengths: tuple[int, ...]) -> str:
        low, high = min(lengths), max(lengths)
        return str(low) if low == high else f"{low}..{high}"

    layout = "packed" if problem.packed else "dense"
    words = [
        f"paged{problem.cache.page_size}" if problem.cache else layout,
        f"{len(problem.lengths)}x{span(problem.lengths)}x{span(problem.key_lengths)}",
        f"{problem.heads}/{problem.kv_heads} d{problem.head_dim}",
        "causal" if problem.causal else "full",
    ]
    return " ".join([*words, "train"] if problem.backward else words)


def is_affordable(problem: Problem) -> bool:
    # Below head size 64 the softmax sets the time, rather than the matmuls.
    flops = problem.flops * max(1, 64 / problem.head_dim)
    keys = sum(problem.key_lengths)
    if problem.cache:
        keys = len(problem.lengths) * problem.cache.capacity
    # SDPA's flash backend writes dk and dv for every query head before it sums each group.
    key_heads = problem.heads if problem.backward else problem.kv_heads
    rows = 2 * (sum(problem.lengths) * problem.heads + keys * key_heads)
    return flops <= MOST_FLOPS and rows * problem.head_dim * 2 <= MOST_BYTES


def _problem(rng: random.Random, layout: str) -> Problem:
    """Halves the batch until the call is affordable, and draws again if one sequence is not."""
    while True:
        base = _heads_and_options(rng, layout)
        batch = _log_uniform(rng, 1, MOST_SEQUENCES)
        sequences = _cached(rng, batch) if layout == "paged" else _uncached(rng, batch, base)
        page_size = rng.choice(PAGE_SIZES) if layout == "paged" else 0
        while sequences:
            problem = _with_sequences(base, sequences, page_size)
            if is_affordable(problem):
                return problem
            sequences = sequences[: len(sequences) // 2]


def _heads_and_options(rng: random.Random, layout: str) -> Problem:
    group = rng.choice(GROUP_SIZES)
    kv_heads = rng.choice([each for each in KV_HEADS if each * group <= MOST_HEADS])
    return Problem(
        (),
        group * kv_heads,
        kv_heads,
        rng.choice(HEAD_DIMS),
        packed=layout == "packed",
        causal=layout == "paged" or rng.random() < 0.5,
        backward=layout != "paged" and rng.random() < 0.5,
    )


def _uncached(rng: random.Random, batch: int, base: Problem) -> Sequences:
    """Self-attention in three draws of five, and otherwise queries and keys of unrelated counts."""
    fewest = FEWEST_TRAINING_TOKENS if base.backward else 1

    def lengths(low: int, high: int) -> list[int]:
        longest = _log_uniform(rng, low, high)
        return _ragged(rng, batch, fewest, longest) if base.packed else [longest] * batch

    if rng.random() < 0.6:
        return [(length, length) for length in lengths(16, MOST_SELF_ATTENTION_TOKENS)]
    pairs = zip(lengths(fewest, MOST_QUERIES), lengths(fewest, MOST_KEYS), strict=True)
    return [(queries, max(keys, queries) if base.causal else keys) for queries, keys in pairs]


def _cached(rng: random.Random, batch: int) -> Sequences:
    """A step of decode, of speculative decoding, of chunked prefill, or a chunk among decodes."""
    chunk = _log_uniform(rng, MOST_DRAFT_TOKENS + 1, MOST_QUERIES)
    drafts = rng.randint(2, MOST_DRAFT_TOKENS)
    lengths = rng.choice(
        [[1] * batch, [drafts] * batch, [chunk] * batch, [chunk] + [1] * (batch - 1)]
    )
    # Half of the contexts are long, because that is where serving spends its time.
    longest = _log_uniform(rng, rng.choice([1, 1024]), MOST_KEYS)
    contexts = _ragged(rng, batch, 1, longest) if rng.random() < 0.5 else [longest] * batch
    return [(queries, max(keys, queries)) for queries, keys in zip(lengths, contexts, strict=True)]


def _with_sequences(base: Problem, sequences: Sequences, page_size: int) -> Problem:
    lengths, keys = zip(*sequences, strict=True)
    if not page_size:
        return replace(base, lengths=lengths, cross_keys=keys)
    cache = Cache(keys, max(keys), page_size)
    return replace(base, lengths=lengths, packed=len(set(lengths)) > 1, cache=cache)


def _ragged(rng: random.Random, batch: int, fewest: int, longest: int) -> list[int]:
    shortest = max(fewest, longest // RAGGED_SPREAD)
    return [_log_uniform(rng, shortest, longest) for _ in range(batch)]


def _log_uniform(rng: random.Random, low: int, high: int) -> int:
    return round(low * (high / low) ** rng.random())
