"""The reports on KV caches and FP8: serving, invariance and fp8-gain."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ..measure.measurement import Measurement
from .candidates import Candidates
from .comparisons import Comparison, comparison_measurement
from .problem import Cache, Problem, decode_problem

# The name of a comparison -> its subject, and the baselines whose times add up.
Pairs = dict[str, tuple[Problem, list[Problem]]]

PAGE_SIZE = 16
DECODE_SHAPES = ((1, 8192), (16, 4096), (128, 2048))  # sequences, keys
PREFILL = Problem((4096,) * 4, 32, 8, 128, causal=True)
DECODES_BESIDE_PREFILL = 63
LONG_CONTEXT = 65536
SHORT_CONTEXT = 128
LONG_PREFILL = Problem((16384,) * 2, 16, 16, 128)


def serving(candidates: Candidates) -> Iterator[Measurement]:
    """What pages and mixed batches cost, and the shapes at which decode might become slow."""
    for name, keys in _decode_shapes().items():
        pages = {
            f"decode {name}: page{size} / contiguous": (
                decode_problem(keys, size),
                [decode_problem(keys)],
            )
            for size in (PAGE_SIZE, 1)
        }
        yield pairs_measurement("serving", f"decode {name}", candidates, pages)
    prefill = {
        f"prefill: page{size} / dense": (paged(PREFILL, size), [PREFILL])
        for size in (PAGE_SIZE, 16 * PAGE_SIZE)
    }
    yield pairs_measurement("serving", "prefill", candidates, prefill)
    yield pairs_measurement("serving", "mixed", candidates, _mixed_batch())
    yield pairs_measurement("serving", "cliffs", candidates, _decode_cliffs())


def invariance(candidates: Candidates) -> Iterator[Measurement]:
    """What batch_invariant=True costs."""
    problems = {"prefill dense": PREFILL, f"prefill page{PAGE_SIZE}": paged(PREFILL, PAGE_SIZE)}
    for name, keys in _decode_shapes().items():
        problems[f"decode {name}"] = decode_problem(keys, PAGE_SIZE)
    for name, problem in problems.items():
        pair = replace(problem, batch_invariant=True), [problem]
        yield pairs_measurement("invariance", name, candidates, {f"{name}: invariant / not": pair})


def fp8_gain(candidates: Candidates) -> Iterator[Measurement]:
    """FP8 against our own 16-bit kernels."""
    for mask in ("full", "causal"):
        plain = replace(LONG_PREFILL, causal=mask == "causal")
        pair = replace(plain, fp8="quantize"), [plain]
        name = f"n{plain.lengths[0]} {mask}"
        yield pairs_measurement("fp8-gain", name, candidates, {f"{name}: fp8=True / 16-bit": pair})
    for name, keys in _decode_shapes().items():
        pair = decode_problem(keys, fp8="cache"), [decode_problem(keys)]
        yield pairs_measurement(
            "fp8-gain", name, candidates, {f"decode {name}: e4m3 cache / 16-bit": pair}
        )


SERVING_REPORTS: dict[str, Callable[[Candidates], Iterator[Measurement]]] = {
    "serving": serving,
    "invariance": invariance,
    "fp8-gain": fp8_gain,
}


def _decode_shapes() -> dict[str, tuple[int, ...]]:
    return {f"{batch}x{keys}": (keys,) * batch for batch, keys in DECODE_SHAPES}


def paged(problem: Problem, page_size: int) -> Problem:
    """The problem as an engine poses it: packed queries, and keys already in a paged cache."""
    cache = Cache(problem.lengths, max(problem.lengths), page_size)
    return replace(problem, packed=True, cache=cache)


def _mixed_batch() -> Pairs:
    """One call for a prefill and many decodes, against a call for each of the two kinds."""
    length, count = PREFILL.lengths[0], DECODES_BESIDE_PREFILL
    prefill = paged(replace(PREFILL, lengths=(length,)), PAGE_SIZE)
    decodes = replace(
        PREFILL, lengths=(1,) * count, cache=Cache((length,) * count, length, PAGE_SIZE)
    )
    cache = Cache((length,) * (1 + count), length, PAGE_SIZE)
    together = replace(prefill, lengths=prefill.lengths + decodes.lengths, cache=cache)
    return {f"prefill {length} + {count} decodes / apart": (together, [prefill, decodes])}


def _decode_cliffs() -> Pairs:
    """One sequence must fill the GPU by split-KV, and unused capacity must cost nothing."""

    def short_context(capacity: int) -> Problem:
        # Both sides get 16 copies. With different counts, the cost of launching the graph would be
        # spread over fewer calls on one side.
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


def pairs_measurement(section: str, name: str, candidates: Candidates, pairs: Pairs) -> Measurement:
    comparisons = []
    for title, (subject, baselines) in pairs.items():
        for workload in candidates.workloads(subject):
            baseline = [replace(workload, problem=problem) for problem in baselines]
            comparisons.append(Comparison(title, workload, baseline))
    return comparison_measurement(section, name, comparisons)
