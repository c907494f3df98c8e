"""The benchmarks of caches, FP8 and held-out shapes, shrunk, and on a scripted clock."""

import sys
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support.benchmarks import METHOD, ONCE, ScriptedTimer, errors

import flashattn_ext
from benchmarks.__main__ import main
from benchmarks.cases import known_cliffs, reports
from benchmarks.cases.candidates import Candidates, case_measurement
from benchmarks.cases.inputs import make_inputs
from benchmarks.cases.problem import Cache, Problem
from benchmarks.cases.suites import MAIN_SUITES, load_cases
from benchmarks.measure import bandwidth, run
from benchmarks.measure.implementations import CUDNN, FA2, SDPA, Implementation, ours, peer
from benchmarks.measure.neighbours import Neighbour
from benchmarks.report import scoring, tables

DECODE = Problem((1, 1, 1), 4, 2, 64, cache=Cache((70, 5, 33), 70, page_size=16, copies=3))
CONTIGUOUS = replace(DECODE, cache=Cache((70, 70, 70), 70, copies=2))
PREFILL = Problem((130, 130), 4, 2, 128, causal=True)
VARIANTS = {
    "paged": DECODE,
    "contiguous": CONTIGUOUS,
    "mixed": replace(DECODE, lengths=(40, 1, 1), packed=True, causal=True),
    "invariant": replace(DECODE, batch_invariant=True),
    "e4m3 cache": replace(CONTIGUOUS, fp8="cache"),
    "e4m3 inputs": replace(PREFILL, fp8="inputs"),
    "quantize": replace(PREFILL, fp8="quantize"),
}
# cuDNN has no CPU backend, so SDPA's default stands in for it.
CANDIDATES = Candidates(
    [ours("tiled")], [replace(SDPA, name="cudnn", supports=CUDNN.supports)], ["bf16"]
)


def shrunk(problem):
    """The same kind of call, with at most 3 sequences of about 64 tokens."""

    def shorter(*lengths):
        return tuple(min(length, 32 + length.bit_length()) for length in lengths[:3])

    if cache := problem.cache:
        [capacity] = shorter(cache.capacity)
        cache = Cache(shorter(*cache.keys), capacity, cache.page_size, min(cache.copies, 2))
    cross_keys = problem.cross_keys and shorter(*problem.key_lengths)
    lengths = shorter(*problem.lengths)
    return replace(
        problem, lengths=lengths, cross_keys=cross_keys, heads=4, kv_heads=2, cache=cache
    )


@pytest.fixture
def run_shrunk(monkeypatch, tmp_path):
    """Runs the real plan of some sections, and shrinks each problem only as it is measured."""
    measure = run.measure

    def measure_shrunk(workloads, timer, method):
        small = {
            workload: replace(workload, problem=shrunk(workload.problem)) for workload in workloads
        }
        outcomes = measure(small.values(), timer, method)
        return {workload: outcomes[small[workload]] for workload in workloads}

    def run_sections(sections, cases="", candidates=CANDIDATES):
        results = run.empty_results("", candidates, METHOD)
        measurements = run.plan(sections, cases, candidates)
        timers = dict.fromkeys(("gpu", "host"), ScriptedTimer())
        run.run(measurements, timers, METHOD, results, tmp_path / "results.json")
        return results

    monkeypatch.setattr(run, "measure", measure_shrunk)
    monkeypatch.setattr(bandwidth, "COPY_BYTES", 4000)
    return run_sections


def test_the_decode_cases_and_their_rotation():
    problems = {case.name: case.problem for case in load_cases("decode")}
    assert problems["16x4096 page16"].cache == Cache((4096,) * 16, 4096, 16, copies=1)
    assert problems["32x32768 skewed page0"].cache == Cache((32768,) + (1024,) * 31, 32768)
    assert problems["1x1024 page0"].kv_bytes == 2 * 1024 * 8 * 128 * 2
    assert [problem.calls_per_step for problem in problems.values()][::2] == [64, 8, 1, 1, 1, 1]


@pytest.mark.parametrize("implementation", [CUDNN, FA2], ids=lambda each: each.name)
def test_peers_run_live_where_they_were_recorded(implementation):
    for case in (*load_cases("decode"), *load_cases("fp8"), *load_cases("serving-suite")):
        assert implementation.supports(case.problem) == (implementation.name in case.recorded), (
            case.name
        )


def test_held_out_shapes_are_in_no_main_suite_and_suit_cudnn():
    in_main_suites = {case.problem for suite in MAIN_SUITES for case in load_cases(suite)}
    problems = {case.problem for case in load_cases("off-board")}
    assert len(problems - in_main_suites) == 30
    assert all(map(CUDNN.supports, problems))


def test_work_of_queries_at_the_end_of_a_cache():
    problem = Problem((3, 1), 1, 1, 1, packed=True, causal=True, cache=Cache((10, 7), 16))
    assert problem.flops == 4 * (8 + 9 + 10 + 7)
    assert replace(problem, fp8="cache").kv_bytes == problem.kv_bytes / 2 == 2 * 17


def test_pages_are_shuffled_and_each_copy_has_its_own_memory():
    inputs = make_inputs(DECODE, torch.bfloat16, torch.device("cpu"))
    table = inputs.cache.block_table
    assert table.flatten().tolist() != sorted(table.flatten().tolist())
    assert len({tensor.data_ptr() for copy in inputs.cache.copies for tensor in copy}) == 6
    for k, v in inputs.cache.copies:
        assert torch.equal(k[table].flatten(1, 2), inputs.k)
        assert torch.equal(v[table].flatten(1, 2), inputs.v)


@pytest.mark.parametrize("variant", VARIANTS)
def test_our_results_pass_the_check(variant):
    assert errors([ours("tiled")], VARIANTS[variant], ScriptedTimer()) == [None]


@pytest.mark.parametrize("variant", ["paged", "contiguous", "mixed", "invariant"])
def test_the_kernels_pass_the_check(simulated_gpu, variant):
    assert errors([ours("sm90")], VARIANTS[variant], ScriptedTimer()) == [None]


@pytest.mark.parametrize("variant", ["paged", "mixed", "e4m3 cache"])
def test_a_call_that_drops_keys_fails_the_check(variant):
    def bind(problem, inputs):
        cache = replace(inputs.cache, lengths=inputs.cache.lengths - 2)
        return ours().bind(problem, replace(inputs, cache=cache))

    [error] = errors([Implementation("short", bind)], VARIANTS[variant], ScriptedTimer())
    assert "out has relative error" in error


@pytest.mark.parametrize("variant", ["e4m3 inputs", "quantize"])
def test_a_call_without_its_mask_fails_the_wider_check_of_fp8(variant):
    def bind(problem, inputs):
        return ours().bind(replace(problem, causal=False), inputs)

    [error] = errors([Implementation("unmasked", bind)], VARIANTS[variant], ScriptedTimer())
    assert "out has relative error" in error


def test_flash_packages_are_given_the_cache_by_their_own_names(monkeypatch):
    def fa3(q, k, v, *, cache_seqlens, page_table, causal, window_size):
        return flashattn_ext.flash_attn_with_kvcache(
            q, k, v, cache_seqlens=cache_seqlens, block_table=page_table, causal=causal
        )

    def fa4(q, k, v, *, seqused_k, **options):
        return fa3(q, k, v, cache_seqlens=seqused_k, **options), None

    package = SimpleNamespace(flash_attn_with_kvcache=fa3, flash_attn_varlen_func=fa4)
    for name in ("flash_attn_interface", "flash_attn.cute"):
        monkeypatch.setitem(sys.modules, name, package)
    assert errors([peer("fa3"), peer("fa4")], DECODE, ScriptedTimer()) == [None, None]


def test_decode_counts_bytes_per_call_and_its_share_of_a_copy(run_shrunk, tmp_path):
    results = run_shrunk(["decode"])
    assert results["failures"] == []
    assert results["copy_gb_per_s"] == pytest.approx(2 * 4000 / 10e-3 / 1e9)
    # A replay of 10 ms holds a call on each of the 2 copies that `shrunk` leaves.
    rate = 4 * 2**20 / 5e-3 / 1e9
    first = results["sections"]["decode"][0]
    assert first["gb_per_s"] == pytest.approx({"tiled": rate, "cudnn": rate})
    share = scoring.shares_of_copy(results, "tiled")[0]
    assert share == pytest.approx(rate / results["copy_gb_per_s"])
    for expected in ("GB/s. Machine factor", "MB read", "tiled/copy"):
        assert expected in tables.render(results)

    plot = pytest.importorskip("benchmarks.report.plot")
    assert plot.draw(results, tmp_path / "decode.png")


def test_every_fp8_and_held_out_case_runs(run_shrunk):
    results = run_shrunk(["forward", "fp8", "off-board"], "^(?!forward d(64|256))")
    assert results["failures"] == []
    assert [len(rows) for rows in results["sections"].values()] == [8, 8, 30]
    assert not any(scoring.live_rates(results, "fp8", "cudnn"))
    for expected in ("in the main suites: tiled 1.00", "tiled ran 16 of these 16 cases"):
        assert expected in tables.render(results)


def test_every_uneven_case_runs(run_shrunk):
    results = run_shrunk(["uneven"])
    assert results["failures"] == []
    assert scoring.ratios_to_live(results, "uneven", "tiled", "cudnn") == [
        None if case.problem.deterministic else 1 for case in load_cases("uneven")
    ]
    assert "d128 causal sink" in tables.render(results)


def test_the_names_of_uneven_and_serving_cases_give_their_work():
    uneven = {case.name: case.problem for case in load_cases("uneven")}
    assert len(uneven) == 11
    packed = Problem((1,), 32, 8, 128, cross_keys=131072, packed=True)
    assert uneven["1x1x131072 32/8 d128 packed"] == packed
    deterministic = uneven["1x8192x8192 8/1 d128 causal train det"]
    assert deterministic.deterministic
    assert deterministic.flops == 4 * 8 * 128 * 8192 * 8193 / 2 * 3.5

    serving = {case.name: case.problem for case in load_cases("serving-suite")}
    assert serving["1x512x32768 32/8 d128"].flops == 4 * 32 * 128 * 512 * (32768 - 511 / 2)
    e4m3 = serving["16x1x4096 32/8 d128 e4m3"]
    assert e4m3.kv_bytes == 2 * 16 * 4096 * 8 * 128
    assert e4m3.cache == Cache((4096,) * 16, 4096, 16, copies=2)


def test_every_serving_case_runs_and_is_counted_in_its_own_unit(run_shrunk):
    results = run_shrunk(["serving-suite"])
    assert results["failures"] == []
    rows = results["sections"]["serving-suite"]
    assert ["gb_per_s" in row for row in rows] == [True] * 5 + [False] * 4 + [True, True, False]
    assert all(scoring.ratios_to_best(results, "serving-suite", "tiled"))
    assert "GB/s or TFLOP/s" in tables.render(results)


def test_serving_names_both_the_suite_and_the_report(capsys):
    assert main(["serving", "--peers=", "--dry-run"]) == 0
    assert capsys.readouterr().err.startswith(f"{12 + 6} measurements")


def test_every_known_cliff_runs(run_shrunk, monkeypatch):
    monkeypatch.setattr(known_cliffs, "CUDNN", SDPA)
    results = run_shrunk(["known-cliffs"])
    assert results["failures"] == []
    ratios = [scoring.cost_ratio(row) for row in results["sections"]["known-cliffs"]]
    assert ratios == pytest.approx([0.5, 1, 33 / 32, *[1] * 8], rel=1e-3)
    assert "merge_attention of two" in tables.render(results)


def test_shared_gpu_times_each_case_alone_and_beside_each_neighbour(run_shrunk, monkeypatch):
    spinning = []

    @contextmanager
    def running(neighbour):
        spinning.append(neighbour)
        yield
        spinning.pop()

    def time_ms(*_):
        return 10.0 + sum(neighbour.blocks for neighbour in spinning)

    monkeypatch.setattr(Neighbour, "running", running)
    monkeypatch.setattr(ScriptedTimer, "time_ms", time_ms)
    monkeypatch.setattr(reports, "MAIN_SUITES", ("deterministic", "fp8", "decode"))
    results = run_shrunk(["shared-gpu"])
    assert results["failures"] == []
    ratios = [scoring.cost_ratio(row) for row in results["sections"]["shared-gpu"]]
    assert ratios == pytest.approx([1.1, 1.8] * 24)
    assert "decode 1x1024 page0: beside 8 SMs / alone" in tables.render(results)


def test_every_comparison_of_serving_and_invariance_runs(run_shrunk):
    results = run_shrunk(["serving", "invariance"])
    assert results["failures"] == []
    rows = {row["comparison"]: row for rows in results["sections"].values() for row in rows}
    assert rows.pop("decode 1x65536 / 16x65536")["work_ratio"] == 1 / 16
    assert {row["work_ratio"] for row in rows.values()} == {1}
    assert scoring.cost_ratio(rows["prefill 4096 + 63 decodes / apart"]) == 0.5
    assert "decode 16x4096: page1 / contiguous" in tables.render(results)


def test_fp8_true_is_set_against_16_bit_calls(run_shrunk):
    results = run_shrunk(["quantize", "fp8-gain"])
    assert results["failures"] == []
    assert scoring.ratios_to_live(results, "quantize", "tiled", "cudnn") == [1, 1]
    assert "decode 16x4096: e4m3 cache / 16-bit" in tables.render(results)


def test_an_unsupported_case_is_reported_and_the_rest_are_kept(run_shrunk):
    def bind(problem, inputs):
        if problem.cache.page_size:
            raise NotImplementedError("no pages")
        return ours().bind(problem, inputs)

    results = run_shrunk(
        ["decode"], "16x4096|skewed", CANDIDATES._replace(families=[Implementation("some", bind)])
    )
    assert [bool(rate) for rate in scoring.live_rates(results, "decode", "some")] == [1, 0, 1, 0]
    assert tables.render(results).count("NotImplementedError: no pages") == 2


@pytest.mark.gpu
def test_graphs_of_caches_pass_the_check(tmp_path):
    candidates = Candidates([ours()], [FA2], ["bf16"])
    results = run.empty_results("", candidates, ONCE)
    with run.open_timers() as timers:
        for name, problem in VARIANTS.items():
            if problem.cache or torch.cuda.get_device_capability() == (9, 0):
                assert errors([ours()], problem, timers["gpu"]) == [None], name
        measurements = [
            case_measurement(case, candidates) for case in load_cases("decode", "1x1024")
        ]
        run.run(measurements, timers, ONCE, results, tmp_path / "results.json")
    assert results["failures"] == []
    assert results["copy_gb_per_s"] > 0
