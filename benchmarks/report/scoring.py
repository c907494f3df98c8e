"""Turns raw rates into ratios against the peers.

Most peers are hard to install, so their rates are recorded in peers.csv. Two GPUs of one model
differ by a few percent, so the recorded rates are scaled by a machine factor. cuDNN supplies that
factor, because it ships with torch and can be timed "live", in the same run as our kernels.
"""

import math
from collections.abc import Iterable
from statistics import geometric_mean
from typing import NamedTuple

from ..cases.suites import HELD_OUT_SUITE, MAIN_SUITES, RANDOM_REPORT, RECORDED_SUITES
from .results import Results, Row


class MachineFactor(NamedTuple):
    """This machine's speed, divided by that of the machine on which the peers were recorded."""

    value: float
    source: str


def machine_factor(results: Results, suite: str) -> MachineFactor:
    """cuDNN's rate now over its recorded rate; a suite without cuDNN takes the forward suite's."""
    for source in (suite, "forward"):
        factor = geomean(_cudnn_factor(row) for row in results["sections"].get(source, []))
        if factor:
            return MachineFactor(factor, f"from live cuDNN on the {source} suite")
    return MachineFactor(1.0, "unscaled: cuDNN was not timed on this suite or on forward")


def scales_each_case(results: Results) -> bool:
    """An H100's slower memory hurts some cases more than others, so each takes its own factor."""
    return "H100" in (results["machine"]["gpu"] or "")


def best_peer_rates(results: Results, suite: str) -> list[float]:
    """Each case's recorded best, scaled to this machine."""
    suite_factor = machine_factor(results, suite).value
    rates = []
    for row in results["sections"][suite]:
        own_factor = _cudnn_factor(row) if scales_each_case(results) else None
        rates.append(row["recorded"]["best"] * (own_factor or suite_factor))
    return rates


def live_rates(results: Results, suite: str, name: str) -> list[float | None]:
    return [_rates(row).get(name) for row in results["sections"][suite]]


def ratios_to_best(results: Results, suite: str, name: str) -> list[float | None]:
    return list(map(divide, live_rates(results, suite, name), best_peer_rates(results, suite)))


def ratios_to_live(results: Results, suite: str, name: str, other: str) -> list[float | None]:
    return list(map(divide, live_rates(results, suite, name), live_rates(results, suite, other)))


def shares_of_copy(results: Results, name: str) -> list[float | None]:
    return [divide(rate, results["copy_gb_per_s"]) for rate in live_rates(results, "decode", name)]


def main_suites(results: Results) -> list[str]:
    return [suite for suite in results["sections"] if suite in MAIN_SUITES]


def recorded_suites(results: Results) -> list[str]:
    return [suite for suite in results["sections"] if suite in RECORDED_SUITES]


def ratios_by_case(results: Results, suites: Iterable[str], name: str) -> dict[str, float | None]:
    """The ratio to the best peer of each "<suite> <case>"."""
    return {
        f"{suite} {row['cell']}": ratio
        for suite in suites
        for row, ratio in zip(
            results["sections"][suite], ratios_to_best(results, suite, name), strict=True
        )
    }


def held_out_share(results: Results, name: str) -> float | None:
    """Our ratio to cuDNN on the held-out shapes, divided by that in this run's main suites."""
    in_main_suites = (
        ratio
        for suite in main_suites(results)
        for ratio in ratios_to_live(results, suite, name, "cudnn")
    )
    return divide(
        geomean(ratios_to_live(results, HELD_OUT_SUITE, name, "cudnn")), geomean(in_main_suites)
    )


def cost_ratio(row: Row) -> float | None:
    """A comparison's subject over its baseline; for times, per useful FLOP."""
    return divide(divide(row["subject"], row["baseline"]), row["work_ratio"])


def best_backend(row: Row) -> str | None:
    """The fastest backend of SDPA that gave a right result for a random shape."""
    times = row["sdpa_ms"]
    return min(times, key=times.get, default=None)


def ratio_to_sdpa(row: Row) -> float | None:
    """Our rate on a random shape, over that of the best backend."""
    return divide(row["sdpa_ms"].get(best_backend(row)), row["ms"])


def random_rows(results: Results) -> list[Row]:
    """The last timing of each random shape, the worst first and those without a ratio last."""
    rows = results["sections"].get(RANDOM_REPORT, [])
    latest = {(row["shape"], row["kernels"]): row for row in rows}
    return sorted(latest.values(), key=lambda row: ratio_to_sdpa(row) or math.inf)


def divide(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def geomean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return geometric_mean(known) if known else None


def minimum(values: Iterable[float | None]) -> float | None:
    return min((value for value in values if value), default=None)


def _cudnn_factor(row: Row) -> float | None:
    return divide(_rates(row).get("cudnn"), row["recorded"].get("cudnn"))


def _rates(row: Row) -> dict[str, float | None]:
    return row["tflops"] if "tflops" in row else row["gb_per_s"]
