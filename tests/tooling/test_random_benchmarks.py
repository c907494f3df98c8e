"""The report on random shapes, with its bounds shrunk, and on a scripted clock."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support.benchmarks import METHOD, ScriptedTimer, errors

from benchmarks.__main__ import main
from benchmarks.cases import random_shapes
from benchmarks.cases.candidates import Candidates
from benchmarks.cases.problem import Cache, Problem, as_sdpa_takes_it
from benchmarks.measure import run
from benchmarks.measure.implementations import CUDNN, EFFICIENT, FA2, Implementation, ours
from benchmarks.measure.measurement import Outcome
from benchmarks.measure.sdpa_backends import SDPA_BACKENDS
from benchmarks.report import scoring, tables
from benchmarks.report.results import load

LOWER_RIGHT = Problem((24, 24), 2, 2, 64, cross_keys=(90, 90), causal=True, backward=True)
RAGGED = replace(LOWER_RIGHT, lengths=(24, 9), cross_keys=(90, 40), packed=True)


def attend(q, k, v, starts_q, starts_k, causal):
    """What torch's two operators compute. They have no CPU kernels."""
    if starts_q is not None:
        parts = [
            x.tensor_split(starts[1:-1].tolist(), dim=-3)
            for x, starts in ((q, starts_q), (k, starts_k), (v, starts_k))
        ]
        return torch.cat([attend(*qkv, None, None, causal) for qkv in zip(*parts, strict=True)], -3)
    queries, keys = q.shape[-3], k.shape[-3]
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if causal else keys)
    q, k, v = (x.transpose(-2, -3) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(-2, -3)


@pytest.fixture
def cpu_backends(monkeypatch):
    def flash(q, k, v, starts_q, starts_k, max_q, max_k, dropout_p, causal, debug, **window):
        assert starts_k is None or (max_q, max_k) == (starts_q.diff().max(), starts_k.diff().max())
        return [attend(q, k, v, starts_q, starts_k, causal)]

    def efficient(q, k, v, *, cu_seqlens_q, cu_seqlens_k, custom_mask_type, **others):
        assert q.dim() == 4
        return [attend(q, k, v, cu_seqlens_q, cu_seqlens_k, custom_mask_type == 2)]

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash)
    monkeypatch.setattr(torch.ops.aten, "_efficient_attention_forward", efficient)
    for name, backend in list(SDPA_BACKENDS.items()):
        monkeypatch.setitem(SDPA_BACKENDS, name, replace(backend, context=nullcontext))


@pytest.fixture
def run_random(monkeypatch, tmp_path):
    monkeypatch.setattr(random_shapes, "MOST_FLOPS", 2e7)
    monkeypatch.setattr(random_shapes, "MOST_BYTES", 2**19)

    def run_report(count, family=None):
        candidates = Candidates(
            [family or ours("tiled")], [CUDNN, FA2, EFFICIENT], ["bf16"], 3, count
        )
        path, results = tmp_path / "results.json", run.empty_results("", candidates, METHOD)
        run.run(
            run.plan(["random"], "", candidates), {"gpu": ScriptedTimer()}, METHOD, results, path
        )
        return load(path)

    return run_report


def test_a_seed_fixes_the_shapes():
    assert random_shapes.draw(1, 30)[:20] == random_shapes.draw(1, 20) != random_shapes.draw(2, 20)


@pytest.mark.parametrize("seed", range(3))
def test_the_shapes_are_bounded_and_cover_what_models_send(seed):
    problems = random_shapes.draw(seed, 200)
    assert max(problem.flops for problem in problems) <= random_shapes.MOST_FLOPS
    assert max(problem.kv_bytes for problem in problems) <= random_shapes.MOST_BYTES
    kinds = {(bool(each.cache), each.packed, each.backward, each.causal) for each in problems}
    assert len(kinds) == 10  # a cache is causal and forward only
    assert {32, 64, 128, 256} <= {problem.head_dim for problem in problems}
    assert {1, 3, 7, 64} <= {problem.heads // problem.kv_heads for problem in problems}
    keys = [length for problem in problems for length in problem.key_lengths]
    assert min(keys) == 1 and 65536 < max(keys) <= 131072


def test_sdpa_gets_the_same_work_without_pages_or_padding():
    for problem in random_shapes.draw(0, 200):
        theirs = as_sdpa_takes_it(problem)
        assert (theirs.flops, theirs.kv_bytes) == (problem.flops, problem.kv_bytes)
        assert (theirs.cache, theirs.packed) == (None, problem.is_ragged)


def test_a_shape_is_named_by_its_layout_and_lengths():
    paged = replace(RAGGED, cross_keys=None, backward=False, cache=Cache((90, 40), 90, 16))
    assert random_shapes.describe(paged) == "paged16 2x9..24x40..90 2/2 d64 causal"
    assert random_shapes.describe(LOWER_RIGHT) == "dense 2x24x90 2/2 d64 causal train"


def backend_errors(problem, timer):
    backends = [each for each in SDPA_BACKENDS.values() if each.supports(problem)]
    return errors(backends, problem, timer)


def test_each_backend_is_given_ragged_batches_and_masks_aligned_bottom_right(cpu_backends):
    assert backend_errors(LOWER_RIGHT, ScriptedTimer()) == [None] * 3
    assert backend_errors(RAGGED, ScriptedTimer()) == [None] * 2


@pytest.mark.gpu
def test_the_operators_under_sdpa_pass_the_check_in_a_graph():
    backends = [SDPA_BACKENDS["fa2"], SDPA_BACKENDS["efficient"]]
    with run.open_timers() as timers:
        for problem in (LOWER_RIGHT, RAGGED):
            assert errors([ours(), *backends], problem, timers["gpu"]) == [None] * 3


def test_every_shape_is_checked_and_names_its_kernels(cpu_backends, run_random):
    results = run_random(24)
    assert results["complete"] and results["failures"] == []
    rows = results["sections"]["random"]
    assert [row["in_full"] for row in rows] == [False] * 24 + [True] * 10
    for row in rows:
        assert row["sdpa_errors"] == {} and scoring.ratio_to_sdpa(row) == 1
        backward = " + tiled_backward" if row["shape"].endswith("train") else ""
        assert row["plan"] == "tiled_forward" + backward
    assert "Seed 3" in tables.render(results) and "24 of 24 shapes" in tables.render(results)


def test_the_worst_are_timed_again_in_full_against_the_best_backend(run_random, monkeypatch):
    calls = []

    def measure(workloads, timer, method):
        """Each shape is slower than the last, and timed in full they all take 1000 ms."""
        calls.append((method, {each.implementation.name for each in workloads}))
        times = {"tiled": 1000 if method == METHOD else len(calls), "fa2": 2, "efficient": 3}
        return {
            each: Outcome([times[name]]) if name in times else Outcome(error="No available kernel")
            for each in workloads
            for name in [each.implementation.name]
        }

    monkeypatch.setattr(run, "measure", measure)
    results = run_random(15)
    assert all(method.warm_ms + method.timed_ms <= 5 for method, _ in calls[:15])
    assert calls[15:] == [(METHOD, {"tiled", "fa2"})] * 10
    _, *listed = tables.random_table(results)
    assert {line[0].split()[0] for line in listed} == {f"#{index}" for index in range(5, 15)}
    assert {tuple(line[2:]) for line in listed} == {("1000000.0", "fa2", "2000.0", "0.00", "full")}
    assert results["failures"] == []
    assert "Backend cudnn ran 0 and failed on" in tables.random_note(results)


def test_a_wrong_result_of_ours_is_a_failure_and_has_no_ratio(cpu_backends, run_random):
    def bind(problem, inputs):
        call = ours().bind(problem, inputs)
        return call._replace(attend=lambda q, k, v: 2 * call.attend(q, k, v))

    results = run_random(3, Implementation("doubled", bind))
    assert len(results["failures"]) == 3
    assert "0 of 3 shapes" in tables.render(results)


def test_the_seed_and_count_come_from_the_command_line(monkeypatch, capsys):
    draw = random_shapes.draw
    monkeypatch.setattr(random_shapes, "draw", lambda seed, count: draw(0, seed + count))
    assert main(["random", "--seed=4", "--count=3", "--peers=fa2", "--dry-run"]) == 0
    assert capsys.readouterr().err.startswith("7 measurements")
