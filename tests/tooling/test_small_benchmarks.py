"""The suite of small heads and tiny sequences, and the summary of all recorded suites."""

from benchmarks.cases.problem import Problem
from benchmarks.cases.suites import RECORDED_SUITES, load_cases
from benchmarks.measure import run
from benchmarks.measure.implementations import EFFICIENT
from benchmarks.measure.timing import Method
from benchmarks.report import tables


def test_the_names_give_the_work():
    small = {case.name: case.problem for case in load_cases("small")}
    assert len(small) == 12
    windows = Problem((49,) * 4096, 6, 6, 32, backward=True)
    assert small["train window 4096x49 6/6 d32 full"] == windows


def test_the_efficient_kernel_is_a_peer_where_it_was_the_best():
    for case in load_cases("small"):
        was_best = case.recorded["efficient"] == case.recorded["best"]
        assert EFFICIENT.supports(case.problem) == was_best


def test_the_summary_covers_every_recorded_case_and_names_the_worst():
    results = run.empty_results("", run.make_candidates(["tiled"], [], "bf16"), Method(1, 1, 1))
    for suite in RECORDED_SUITES:
        results["sections"][suite] = [
            {"cell": x.name, "recorded": x.recorded, "tflops": {"tiled": 2 * x.recorded["best"]}}
            for x in load_cases(suite)
        ]
    results["sections"]["small"][0]["tflops"]["tiled"] /= 4
    assert tables.render(results).endswith(
        "Suites with recorded peers: tiled ran 159 of these 159 cases, at 1.98 of the best peer by "
        "geometric mean, and 0.50 in the worst (small forward bert 64x512 12/12 d32 full)."
    )
