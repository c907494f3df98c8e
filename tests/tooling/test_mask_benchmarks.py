"""The benchmarks of masks and biases, shrunk, and on a scripted clock."""

import time
from dataclasses import replace

import pytest
import torch
from support.benchmarks import METHOD, ONCE, ScriptedTimer, errors
from torch.nn.attention.flex_attention import flex_attention

from benchmarks.cases import mask_rules
from benchmarks.cases.candidates import Candidates, case_measurement
from benchmarks.cases.inputs import make_inputs
from benchmarks.cases.problem import Bias, Mask, Problem
from benchmarks.cases.suites import MASK_SUITES, load_cases
from benchmarks.measure import masks, reference, run
from benchmarks.measure.implementations import (
    CUDNN,
    EFFICIENT,
    FA2,
    FLEX,
    SDPA,
    Implementation,
    ours,
)
from benchmarks.measure.measurement import Workload, measure
from benchmarks.measure.timing import EagerTimer
from benchmarks.report import scoring, tables

LENGTH = 256
TINY = Problem((LENGTH,) * 2, 2, 2, 32, backward=True)
KINDS = (
    "causal",
    "documents",
    "prefix",
    "sink-window",
    "neighbours",
    "blocks",
    "padding",
    "random",
)
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small_rules(monkeypatch):
    """With the real sizes, most of the masks would keep everything of so short a sequence."""
    sizes = {
        "DOCUMENT_LENGTHS": (8, 100),
        "PREFIX": 50,
        "WINDOW": 40,
        "IMAGE_WIDTH": 16,
        "RADIUS": 2,
    }
    for name, size in sizes.items():
        monkeypatch.setattr(mask_rules, name, size)
    monkeypatch.setattr(reference, "SCORES_PER_CHUNK", 100 * LENGTH)


@pytest.fixture
def run_shrunk(monkeypatch, tmp_path):
    """Runs the real plan of some sections, and shrinks each problem only as it is measured."""

    def shrunk(workload):
        lengths = tuple(min(length, LENGTH) for length in workload.problem.lengths[:2])
        return workload.vary(lengths=lengths, heads=2, kv_heads=2)

    def measure_shrunk(workloads, timer, method):
        outcomes = measure(map(shrunk, workloads), timer, method)
        return {workload: outcomes[shrunk(workload)] for workload in workloads}

    def run_sections(sections, peers=(), family="tiled", timers=None, method=METHOD):
        candidates = Candidates([ours(family)], peers, ["bf16"])
        timers = timers or dict.fromkeys(("gpu", "eager"), ScriptedTimer())
        results = run.empty_results("", candidates, method)
        run.run(run.plan(sections, "", candidates), timers, method, results, tmp_path / "out.json")
        assert results["failures"] == []
        return results

    monkeypatch.setattr(run, "measure", measure_shrunk)
    return run_sections


def test_every_recorded_case_has_a_problem():
    assert [len(load_cases(suite)) for suite in MASK_SUITES] == [14, 10]
    (padding,) = load_cases("masks", "forward padding")
    assert padding.problem == Problem((2048,) * 16, 16, 16, 64, mask=Mask("padding", "tensor"))
    (full,) = load_cases("biases", "train full")
    assert full.problem == Problem((4096,) * 2, 16, 16, 128, bias=Bias(True), backward=True)


@pytest.mark.parametrize("peer", [CUDNN, EFFICIENT, FLEX, FA2], ids=lambda each: each.name)
def test_peers_run_live_where_they_were_recorded(peer):
    for case in (case for suite in (*MASK_SUITES, "uneven") for case in load_cases(suite)):
        workloads = case_measurement(case, Candidates([], [peer], ["bf16"])).workloads
        assert bool(workloads) == (peer.name in case.recorded), case.name


def test_flex_is_timed_only_on_request():
    assert FLEX not in run.make_candidates([], None, "bf16").peers
    assert run.make_candidates([], ["flex", "efficient"], "bf16").peers == [FLEX, EFFICIENT]


@pytest.mark.parametrize("kind", KINDS)
def test_work_counts_the_pairs_that_a_mask_keeps(kind):
    rule = make_inputs(replace(TINY, mask=Mask(kind)), torch.bfloat16, CPU).mask
    kept = rule.dense().expand(2, 2, LENGTH, LENGTH)
    assert 0 < rule.kept_share < 1
    assert rule.kept_share == kept.sum().item() / kept.numel()
    assert kept.any(-1).all()  # on an empty row, the peers and the reference would give NaN


def test_every_case_runs_and_is_rated_by_its_visible_pairs(run_shrunk):
    # cuDNN has no CPU backend, so SDPA's default stands in for it.
    results = run_shrunk(MASK_SUITES, [replace(SDPA, name="cudnn", supports=EFFICIENT.supports)])
    rates = {row["cell"]: row["tflops"] for row in results["sections"]["masks"]}
    # The two sequences keep a quarter and all of their keys.
    rate = 4 * 16 * 16 * 2048**2 * 64 * (5 / 8) / 10e-3 / 1e12
    expected = pytest.approx({"tiled": rate, "cudnn": rate})
    assert rates["forward padding 16x2048 16 d64"] == expected
    assert "train triangle 384x384 4 d32" in tables.render(results)


def test_every_comparison_of_the_report_runs(run_shrunk):
    results = run_shrunk(["mask-costs"])
    rows = {row["comparison"]: row for row in results["sections"]["mask-costs"]}
    assert len(rows) == 23
    causal = rows["backward d64: causal by from_ranges / causal=True"]
    assert scoring.cost_ratio(causal) == pytest.approx(1, abs=0.01)
    assert "from_blocks / its forward call" in tables.render(results)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    "option", [{"mask": Mask("documents")}, {"bias": Bias()}, {"bias": Bias(per_sequence=True)}]
)
def test_flex_passes_the_check(monkeypatch, option):
    monkeypatch.setattr(masks, "_compiled_flex", lambda: flex_attention)
    problem = replace(TINY, backward=False, **option)
    assert errors([FLEX], problem, ScriptedTimer(), torch.float32) == [None]


@pytest.mark.parametrize(("timed", "name"), [("all", "out"), ("backward", "dq"), ("mask", "out")])
def test_a_call_without_its_mask_fails_the_check(timed, name):
    def bind(problem, inputs):
        return SDPA.bind(problem, replace(inputs, mask=None))

    problem = replace(TINY, mask=Mask("documents", "ranges"))
    workload = Workload(Implementation("unmasked", bind), problem, torch.float32, timed=timed)
    [outcome] = measure([workload], ScriptedTimer(), ONCE).values()
    assert f"{name} has relative error" in outcome.error


def test_a_wrong_dbias_fails_the_check():
    def bind(problem, inputs):
        return SDPA.bind(problem, replace(inputs, bias=2 * inputs.bias - inputs.bias.detach()))

    problem = replace(TINY, bias=Bias())
    wrong, right = errors([Implementation("doubled", bind), SDPA], problem, ScriptedTimer())
    assert "dbias has relative error" in wrong
    assert right is None


def test_the_eager_clock_waits_for_the_device(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: now.__setitem__(0, now[0] + 0.008))
    assert EagerTimer(torch.device("cuda")).time_ms(lambda: None, 1, 4) == pytest.approx(2)


@pytest.mark.gpu
def test_graphs_of_masks_and_biases_pass_the_check(run_shrunk):
    with run.open_timers() as timers:
        results = run_shrunk([*MASK_SUITES, "mask-costs"], [EFFICIENT], None, timers, ONCE)
    assert all(scoring.live_rates(results, "masks", "ours"))
