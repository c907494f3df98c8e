"""The benchmarks' bookkeeping, on tiny problems and a scripted clock: nothing here is timed."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from support.benchmarks import METHOD, ScriptedTimer, errors

from benchmarks.__main__ import REPORT_NAMES, main
from benchmarks.cases import reports
from benchmarks.cases.candidates import Candidates, case_measurement
from benchmarks.cases.problem import Problem
from benchmarks.cases.suites import MAIN_SUITES, Case, load_cases
from benchmarks.measure import run
from benchmarks.measure.implementations import CUDNN, FA2, NAIVE, SDPA, Call, Implementation, ours
from benchmarks.measure.measurement import Workload, measure
from benchmarks.measure.neighbours import NEIGHBOURS
from benchmarks.measure.timing import Method
from benchmarks.report import scoring, tables
from benchmarks.report.results import load

TINY = Problem((130, 130), heads=4, kv_heads=2, head_dim=64, causal=True, backward=True)
VARIANTS = {
    "causal": TINY,
    "forward": replace(TINY, causal=False, backward=False),
    "cross": replace(TINY, causal=False, cross_keys=77),
    "window": replace(TINY, window=20),
    "packed": replace(TINY, lengths=(5, 140, 17), packed=True, max_seqlen=1000),
    "packed cross": replace(TINY, lengths=(5, 40), cross_keys=(70, 41), packed=True),
    "scores": replace(TINY, softcap=2.0, alibi=True, sinks=True),
    "dropout": replace(TINY, dropout=0.1),
    "transposed": replace(TINY, transposed=True, deterministic=True),
    "dominant": replace(TINY, first_key_lead=20.0, backward=False),
    "peaked": replace(TINY, query_gain=3.0),
}


def altered(change):
    """An implementation whose right result goes through `change`."""

    def bind(problem, inputs):
        attend = SDPA.bind(problem, inputs).attend
        return Call(lambda q, k, v: change(attend(q, k, v)), heads_first=True)

    return Implementation("altered", bind)


def suite_results(gpu, **sections):
    """Results from rows of (our rate, cuDNN's rate, its recorded rate, the recorded best)."""
    results = run.empty_results("", Candidates([ours()], [CUDNN], ["bf16"]), METHOD)
    results["machine"]["gpu"] = gpu
    for suite, rows in sections.items():
        results["sections"][suite] = [
            {
                "cell": f"case {index}",
                "tflops": {"ours": our_rate, "cudnn": cudnn},
                "recorded": {"cudnn": recorded_cudnn, "best": best},
            }
            for index, (our_rate, cudnn, recorded_cudnn, best) in enumerate(rows)
        ]
    return results


@pytest.fixture
def tiny_reports(monkeypatch):
    monkeypatch.setattr(reports, "BASE", Problem((16, 16), 2, 2, 32))
    monkeypatch.setattr(reports, "CPU_PROBLEM", Problem((64,), 2, 2, 32))
    monkeypatch.setattr(reports, "SCALING_LENGTHS", (32, 64))
    monkeypatch.setattr(reports, "SHORT_SEQUENCES", 3)


def test_every_recorded_case_has_a_problem():
    assert [len(load_cases(suite)) for suite in MAIN_SUITES] == [24, 24, 8, 8, 4, 8, 12]
    (case,) = load_cases("train", "^train d128 n4096 causal")
    assert case.problem == Problem((4096,) * 8, 16, 16, 128, causal=True, backward=True)
    assert all(each.problem.deterministic for each in load_cases("deterministic"))
    assert [sum(each.problem.lengths) for each in load_cases("models", "ragged")] == [32768] * 2


@pytest.mark.parametrize("window", [None, 1, 7, 500])
def test_work_counts_visible_pairs(window):
    problem = Problem((5, 40), 3, 1, 8, packed=True, causal=True, window=window)
    pairs = sum(min(i + 1, window or length) for length in (5, 40) for i in range(length))
    assert problem.flops == 4 * 3 * 8 * pairs
    assert replace(problem, backward=True).flops == 3.5 * problem.flops


def test_work_of_cross_attention():
    assert Problem((10, 10), 3, 3, 8, cross_keys=7).flops == 4 * 3 * 8 * 140


@pytest.mark.parametrize("variant", VARIANTS)
def test_our_results_pass_the_check(variant):
    assert errors([ours("tiled")], VARIANTS[variant], ScriptedTimer()) == [None]


def test_peers_pass_the_check():
    problem = replace(TINY, kv_heads=TINY.heads)
    assert errors([SDPA, FA2, NAIVE], problem, ScriptedTimer()) == [None] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda out: out.index_fill(2, torch.tensor([129]), 0), "out has relative error"),
        (lambda out: out.index_fill(1, torch.tensor([1]), torch.nan), "out is not finite"),
        (lambda out: 2 * out - out.detach(), "dq has relative error"),
        (lambda out: out.no_such_method(), "AttributeError"),
    ],
)
def test_a_bad_workload_gets_no_time_and_the_rest_go_on(change, message):
    workloads = [Workload(each, TINY, torch.float32) for each in (altered(change), SDPA)]
    bad, good = measure(workloads, ScriptedTimer(), METHOD).values()
    assert message in bad.error
    assert bad.ms is None
    assert good.ms == 10


@pytest.mark.parametrize(("ms", "counts"), [(10, (30, 15)), (1000, (0, 1))])
def test_rounds_alternate_and_bursts_fit_their_time(ms, counts):
    timer = ScriptedTimer(ms)
    measure([Workload(each, TINY, torch.float32) for each in (SDPA, FA2)], timer, METHOD)
    first, second = (burst[0] for burst in timer.bursts[:2])
    assert timer.bursts[2:] == [(each, *counts) for each in (first, second, second, first)]


def test_machine_factor_scales_the_recorded_best():
    rows = [(100, 50, 100, 200), (100, 200, 100, 200), (100, 800, 100, 200), (100, None, None, 50)]
    h200 = suite_results("NVIDIA H200", forward=rows)
    assert scoring.ratios_to_best(h200, "forward", "ours") == pytest.approx([0.25, 0.25, 0.25, 1])
    h100 = suite_results("NVIDIA H100 80GB HBM3", forward=rows)
    assert scoring.ratios_to_best(h100, "forward", "ours") == pytest.approx([1, 0.25, 0.0625, 1])


def test_a_suite_without_cudnn_takes_the_forward_factor_or_says_that_it_has_none():
    deterministic = [(100, None, None, 200)]
    both = suite_results("H200", forward=[(1, 50, 100, 1)], deterministic=deterministic)
    assert scoring.ratios_to_best(both, "deterministic", "ours") == pytest.approx([1])
    alone = suite_results("H200", deterministic=deterministic)
    assert scoring.ratios_to_best(alone, "deterministic", "ours") == pytest.approx([0.5])
    assert "unscaled" in tables.render(alone)


@pytest.mark.filterwarnings("ignore::UserWarning")  # SDPA says why it refuses a backend
def test_a_whole_run_is_saved_printed_and_drawn(tmp_path, tiny_reports, capsys):
    candidates = Candidates([ours("tiled")], [CUDNN, FA2], ["bf16", "fp16"])
    measurements = [case_measurement(Case("train", "tiny", TINY, {"best": 1.0}), candidates)]
    assert tuple(reports.REPORTS) == REPORT_NAMES
    names = ["scaling", "features", "cliffs", "cpu"]
    measurements += run.plan(names, "", candidates)
    path = tmp_path / "results.json"
    timers = dict.fromkeys(("gpu", "host", "cpu"), ScriptedTimer())
    run.run(measurements, timers, METHOD, run.empty_results("", candidates, METHOD), path)
    assert capsys.readouterr().err == ""  # no progress bar without a terminal

    results = load(path)
    assert results["complete"]
    assert list(results["sections"]) == ["train", *names]
    # On the CPU, torch has no cuDNN attention and no FA2 with dropout.
    assert {failure.split(", ")[1] for failure in results["failures"]} == {"cudnn", "fa2"}
    rate = pytest.approx(TINY.flops / 10e-3 / 1e12, rel=1e-3)
    rates = results["sections"]["train"][0]["tflops"]
    assert rates == {"tiled": rate, "tiled fp16": rate, "cudnn": None, "fa2": rate}

    assert main(["table", str(path), "--markdown"]) == 0
    printed = capsys.readouterr().out
    for expected in ("| geometric mean |", "tiled/fa2", "tiled fp16/bf16", "d72 / d80", "Failed:"):
        assert expected in printed

    pytest.importorskip("matplotlib")
    assert main(["plot", str(path)]) == 0
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_a_call_is_timed_beside_each_neighbour():
    measurements = {
        each.name: each for each in run.plan(["shared-gpu"], "", Candidates([ours()], [], ["bf16"]))
    }
    workloads = measurements["forward d64 n512 full"].workloads
    assert [workload.neighbour for workload in workloads] == [None, *NEIGHBOURS.values()]
    with run.open_timers() as timers:
        outcomes = measure(workloads, timers["gpu"], Method(warm_ms=0, timed_ms=1, rounds=1))
    assert [outcome.error for outcome in outcomes.values()] == [None] * 3


def test_a_run_that_is_cut_off_keeps_its_figures(tmp_path):
    def interrupt(out):
        raise KeyboardInterrupt

    candidates = Candidates([SDPA], [], ["bf16"])
    measurement = partial(case_measurement, Case("train", "tiny", TINY, {"best": 1.0}))
    measurements = [
        measurement(candidates),
        measurement(candidates._replace(peers=[altered(interrupt)])),
    ]
    path = tmp_path / "results.json"
    with pytest.raises(KeyboardInterrupt):
        run.run(
            measurements,
            {"gpu": ScriptedTimer()},
            METHOD,
            run.empty_results("", candidates, METHOD),
            path,
        )
    assert len(load(path)["sections"]["train"]) == 1
    assert "cut off" in tables.render(load(path))


def test_a_results_file_of_version_0_1_0_opens(capsys):
    """That version wrote the file, on a scripted clock, for a case or two of each kind of table."""
    assert main(["table", str(Path(__file__).with_name("results_0.1.0.json"))]) == 0
    printed = capsys.readouterr().out
    for expected in ("d64 n512 full", "MB read", "Held-out shapes", "speed-up", "tiled / sdpa"):
        assert expected in printed


def test_the_cpu_report_from_the_command_line(tmp_path, tiny_reports, capsys):
    path = tmp_path / "cpu.json"
    assert main(["cpu", "--warm-ms=0", "--timed-ms=1", "--peers=", f"--out={path}"]) == 0
    assert "tiled / sdpa" in capsys.readouterr().out
    assert json.loads(path.read_text())["live_peers"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["backward"], "backward is no suite or report"),
        (["--peers", "fa1"], "'fa1' is not one of"),
        (["--cells", "("], "no regular expression"),
        (["--cells", "d96"], "matches no case"),
        (["--rounds", "0"], "must be positive"),
        (["random", "--count", "0"], "--count is 0"),
        (["table", "missing.json"], "cannot read missing.json"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_graphs_pass_the_check_even_after_a_failed_capture():
    def fail_in_capture(out):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("not under capture")
        return out

    with run.open_timers() as timers:
        (error,) = errors([altered(fail_in_capture)], TINY, timers["gpu"])
        assert "not under capture" in error
        for name, problem in VARIANTS.items():
            assert errors([ours()], problem, timers["gpu"]) == [None], name
        for name in ("causal", "window", "packed", "dropout"):
            assert errors([FA2], VARIANTS[name], timers["gpu"]) == [None], name
