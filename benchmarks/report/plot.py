"""Draws the results: a panel for each main suite, and two for the scaling report."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..cases.suites import MAIN_SUITES, unit_of
from . import scoring
from .results import Results, Row
from .tables import describe_run

OUR_COLOURS = ("#0b5fc4", "#14a38b", "#7a4fc9", "#62aef5")
PEER_COLOURS = {
    "cudnn": "#e0a23b",
    "fa2": "#b4b4b4",
    "fa3": "#d96b5f",
    "fa4": "#8c6d5a",
    "efficient": "#c79ac4",
    "flex": "#7fae4e",
}
PANEL_INCHES = (13, 3.0)


def draw(results: Results, path: Path, sections: Sequence[str] = ()) -> bool:
    """Draw the given sections, or all. Returns False if none of them has a plot."""
    shown = [
        section
        for section in sections or results["sections"]
        if section in results["sections"] and section in (*MAIN_SUITES, "scaling")
    ]
    if not shown:
        return False
    width, height = PANEL_INCHES
    figure = Figure(figsize=(width, height * len(shown) + 0.5), layout="constrained")
    grid = figure.add_gridspec(len(shown), 2, hspace=0.2 / len(shown))
    for index, section in enumerate(shown):
        if section == "scaling":
            rows = results["sections"][section]
            _draw_scaling(figure.add_subplot(grid[index, 0]), rows, "ms", 1, "time, ms")
            _draw_scaling(figure.add_subplot(grid[index, 1]), rows, "peak_bytes", 2**20, "peak MiB")
        else:
            _draw_suite(figure.add_subplot(grid[index, :]), results, section)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
        axes.set_axisbelow(True)
    figure.supxlabel(textwrap.fill(describe_run(results), 190), fontsize=8, color="dimgray")
    figure.savefig(path, dpi=110)
    return True


def _draw_suite(axes: Axes, results: Results, suite: str) -> None:
    rows = results["sections"][suite]
    colours = {name: OUR_COLOURS[i % len(OUR_COLOURS)] for i, name in enumerate(results["ours"])}
    colours |= {peer: PEER_COLOURS[peer] for peer in results["live_peers"]}
    names = [name for name in colours if any(scoring.live_rates(results, suite, name))]
    lefts = [case - 0.4 for case in range(len(rows))]
    for index, name in enumerate(names):
        width = 0.8 / len(names)
        axes.bar(
            [left + index * width for left in lefts],
            [rate or math.nan for rate in scoring.live_rates(results, suite, name)],
            width,
            align="edge",
            color=colours[name],
            label=name,
        )
    best = scoring.best_peer_rates(results, suite)
    axes.hlines(best, lefts, [left + 0.8 for left in lefts], "black", label="best peer, recorded")

    ours = results["ours"][0]
    ratio = scoring.geomean(scoring.ratios_to_best(results, suite, ours))
    summary = f": {ours} at {ratio:.2f} of the best peer" if ratio else ""
    axes.set_title(suite + summary, loc="left")
    labels = [textwrap.fill(row["cell"], max(6, 130 // len(rows))) for row in rows]
    axes.set_xticks(range(len(rows)), labels, fontsize=8)
    axes.set_xlim(-0.6, len(rows) - 0.4)
    axes.set_ylabel(unit_of(suite))
    axes.legend(
        loc="lower right", bbox_to_anchor=(1, 0.98), ncols=len(names) + 1, frameon=False, fontsize=9
    )


def _draw_scaling(axes: Axes, rows: Sequence[Row], key: str, unit: int, label: str) -> None:
    curves: dict[str, dict[int, float]] = {}
    for row in rows:
        for name, side in ((row["kernels"], row["ours"]), ("naive", row["naive"])):
            if side[key]:
                curves.setdefault(name, {})[row["length"]] = side[key] / unit
    for index, (name, curve) in enumerate(curves.items()):
        colour = "dimgray" if name == "naive" else OUR_COLOURS[index % len(OUR_COLOURS)]
        axes.loglog(list(curve), list(curve.values()), "o-", color=colour, label=name)
    lengths = sorted({row["length"] for row in rows})
    axes.set_xticks(lengths, [str(length) for length in lengths])
    axes.set_xticks([], minor=True)
    axes.set_xlabel("sequence length")
    axes.set_title(f"causal, 16 heads, d=128: {label}", loc="left")
    if curves:
        axes.legend(frameon=False)
