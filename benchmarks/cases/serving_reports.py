"""Plans the heats of the reports on KV caches and FP8: serving, invariance and fp8-gain."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from .board import Lineup
from .comparisons import Comparison, comparison_heat
from .problem import Cache, Problem, decode_problem
from .race import Heat

# Subject and baselines, by the name of their comparison.
Pairs = dict[str, tuple[Problem, list[Problem]]]

PAGE_SIZE = 16
DECODE_SHAPES = ((1, 8192), (16, 4096), (128, 2048))  # sequences, keys
PREFILL = Problem((4096,) * 4, 32, 8, 128, causal=True)
DECODES_BESIDE_PREFILL = 63
LONG_CONTEXT = 65536
SHORT_CONTEXT = 128
LONG_PREFILL = Problem((16384,) * 2, 16, 16, 128)


def serving(lineup: Lineup) -> Iterator[Heat]:
    """What pages and mixed batches cost, and the cliffs of decode."""
    for name, keys in _decode_shapes().items():
        pages = {
            f"decode {name}: page{size} / contiguous": (
                decode_problem(keys, size),
                [decode_problem(keys)],
            )
            for size in (PAGE_SIZE, 1)
        }
        yield _heat("serving", f"decode {name}", lineup, pages)
    prefill = {
        f"prefill: page{size} / dense": (_paged(PREFILL, size), [PREFILL])
        for size in (PAGE_SIZE, 16 * PAGE_SIZE)
    }
    yield _heat("serving", "prefill", lineup, prefill)
    yield _heat("serving", "mixed", lineup, _mixed_batch())
    yield _heat("serving", "cliffs", lineup, _decode_cliffs())


def invariance(lineup: Lineup) -> Iterator[Heat]:
    """What batch_invariant=True costs."""
    problems = {"prefill dense": PREFILL, f"prefill page{PAGE_SIZE}": _paged(PREFILL, PAGE_SIZE)}
    for name, keys in _decode_shapes().items():
        problems[f"decode {name}"] = decode_problem(keys, PAGE_SIZE)
    for name, problem in problems.items():
        pair = replace(problem, batch_invariant=True), [problem]
        yield _heat("invariance", name, lineup, {f"{name}: invariant / not": pair})


def fp8_gain(lineup: Lineup) -> Iterator[Heat]:
    """FP8 against our own 16-bit kernels."""
    for mask in ("full", "causal"):
        plain = replace(LONG_PREFILL, causal=mask == "causal")
        pair = replace(plain, fp8="quantize"), [plain]
        name = f"n{plain.lengths[0]} {mask}"
        yield _heat("fp8-gain", name, lineup, {f"{name}: fp8=True / 16-bit": pair})
    for name, keys in _decode_shapes().items():
        pair = decode_problem(keys, fp8="cache"), [decode_problem(keys)]
        yield _heat("fp8-gain", name, lineup, {f"decode {name}: e4m3 cache / 16-bit": pair})


SERVING_REPORTS: dict[str, Callable[[Lineup], Iterator[Heat]]] = {
    "serving": serving,
    "invariance": invariance,
    "fp8-gain": fp8_gain,
}


def _decode_shapes() -> dict[str, tuple[int, ...]]:
    return {f"{batch}x{keys}": (keys,) * batch for batch, keys in DECODE_SHAPES}


def _paged(problem: Problem, page_size: int) -> Problem:
    """As an engine calls it: packed queries, and keys that are in the cache already."""
    cache = Cache(problem.lengths, max(problem.lengths), page_size)
    return replace(problem, packed=True, cache=cache)


def _mixed_batch() -> Pairs:
    length, count = PREFILL.lengths[0], DECODES_BESIDE_PREFILL
    prefill = _paged(replace(PREFILL, lengths=(length,)), PAGE_SIZE)
    decodes = replace(
        PREFILL, lengths=(1,) * count, cache=Cache((length,) * count, length, PAGE_SIZE)
    )
    cache = Cache((length,) * (1 + count), length, PAGE_SIZE)
    together = replace(prefill, lengths=prefill.lengths + decodes.lengths, cache=cache)
    return {f"prefill {length} + {count} decodes / apart": (together, [prefill, decodes])}


def _decode_cliffs() -> Pairs:
    def short_context(capacity: int) -> Problem:
        # As many copies of each, or the launch of the graph would weigh more on one.
        cache = Cache((SHORT_CONTEXT,), capacity, copies=16)
        return replace(decode_problem(cache.keys), cache=cache)

    return {
        f"decode 1x{LONG_CONTEXT} / 16x{LONG_CONTEXT}": (
            decode_problem((LONG_CONTEXT,)),
            [decode_problem((LONG_CONTEXT,) * 16)],
        ),
        f"decode {SHORT_CONTEXT} keys in {LONG_CONTEXT} slots / tight": (
            short_context(LONG_CONTEXT),
            [short_context(SHORT_CONTEXT)],
        ),
    }


def _heat(section: str, name: str, lineup: Lineup, pairs: Pairs) -> Heat:
    comparisons = []
    for title, (subject, baselines) in pairs.items():
        for entry in lineup.entries(subject):
            baseline = [replace(entry, problem=problem) for problem in baselines]
            comparisons.append(Comparison(title, entry, baseline))
    return comparison_heat(section, name, comparisons)
