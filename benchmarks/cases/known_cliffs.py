"""The report known-cliffs: calls that are easily made slow, each beside one that does as much."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ..measure.implementations import CUDNN, FA2, Call
from ..measure.measurement import Measurement, Workload
from ..measure.other_calls import bind_add, bind_append, bind_merge, bind_with_lse
from .candidates import Candidates
from .comparisons import Comparison, comparison_measurement
from .inputs import Inputs
from .problem import Cache, Problem
from .serving_reports import PAGE_SIZE, PREFILL, Pairs, paged, pairs_measurement

SECTION = "known-cliffs"
LONG_CONTEXT = 131072
MANY_DECODES = Problem((1,) * 4096, 32, 8, 128, cache=Cache((64,) * 4096, 64))
E4M3_PREFILL = Problem((4096,) * 8, 16, 16, 128, causal=True, fp8="inputs")
MERGED = Problem((8192,), 32, 32, 128, cross_keys=256)
HOST_TRAINING = Problem((128,), 8, 8, 64, backward=True)
HOST_DECODE = Problem((1,), 8, 8, 64, cache=Cache((128,), 128))


def known_cliffs(candidates: Candidates) -> Iterator[Measurement]:
    for name, pair in _pairs_of_problems().items():
        yield pairs_measurement(SECTION, name, candidates, {name: pair})
    for comparison in _other_calls(candidates):
        yield comparison_measurement(SECTION, comparison.name, [comparison])
    for comparison in _host_times(candidates):
        yield comparison_measurement(SECTION, comparison.name, [comparison], "host")


def _pairs_of_problems() -> Pairs:
    chunk, prompt = (64, LONG_CONTEXT), (1024, 1024)
    fresh = Problem((690,), 8, 1, 128, causal=True)
    wide_table = replace(fresh, cache=Cache(fresh.lengths, LONG_CONTEXT, PAGE_SIZE))
    tight_table = replace(fresh, cache=Cache(fresh.lengths, fresh.lengths[0], PAGE_SIZE))
    drafts = Problem(
        (32,) * 16, 64, 8, 128, causal=True, cache=Cache((8192,) * 16, 8192, PAGE_SIZE)
    )
    prefill = paged(PREFILL, PAGE_SIZE)
    windowed = Problem((65536,), 8, 1, 64, causal=True, window=128, backward=True)
    return {
        f"1x64x{LONG_CONTEXT} + 1x1024x1024 8/1 / apart": (
            _paged_batch(chunk, prompt),
            [_paged_batch(chunk), _paged_batch(prompt)],
        ),
        f"1x690x690 8/1 in {LONG_CONTEXT} slots / tight": (wide_table, [tight_table]),
        "16x32x8192 64/8 / 33 queries": (drafts, [replace(drafts, lengths=(33,) * 16)]),
        f"prefill: page1 / page{PAGE_SIZE}": (paged(PREFILL, 1), [prefill]),
        "prefill: e4m3 cache / 16-bit": (replace(prefill, fp8="cache"), [prefill]),
        "train 1x65536x65536 8/1 d64 window 128: sinks / none": (
            replace(windowed, sinks=True),
            [windowed],
        ),
    }


def _paged_batch(*sequences: tuple[int, int]) -> Problem:
    """Each sequence is given as its queries and keys."""
    lengths, keys = zip(*sequences, strict=True)
    cache = Cache(keys, max(keys), PAGE_SIZE)
    return Problem(lengths, 8, 1, 128, packed=True, causal=True, cache=cache)


def _other_calls(candidates: Candidates) -> Iterator[Comparison]:
    for ours in candidates.workloads(MANY_DECODES):
        yield Comparison("4096x1x64 32/8 / cudnn", ours, [replace(ours, implementation=CUDNN)])
    for ours in candidates.workloads(E4M3_PREFILL):
        yield Comparison("e4m3 inputs: with lse / without", _calling(ours, bind_with_lse), [ours])
    for ours in candidates.workloads(MERGED):
        merge, add = _calling(ours, bind_merge), _calling(ours, bind_add)
        yield Comparison("merge_attention of two (8192, 32, 128) / add", merge, [add])


def _host_times(candidates: Candidates) -> Iterator[Comparison]:
    for ours in candidates.workloads(HOST_TRAINING):
        fa2 = replace(ours, implementation=FA2)
        yield Comparison("host time of forward and backward / fa2", ours, [fa2])
    for ours in candidates.workloads(HOST_DECODE):
        yield Comparison("host time of decode: append / none", _calling(ours, bind_append), [ours])


def _calling(workload: Workload, bind: Callable[[Problem, Inputs], Call]) -> Workload:
    """Another call on the same inputs, with the same kernel family."""
    return replace(workload, implementation=replace(workload.implementation, bind=bind))
