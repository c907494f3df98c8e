"""Tables of the results, as plain text or as Markdown."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..cases.suites import (
    HELD_OUT_SUITE,
    MASK_SUITES,
    RANDOM_REPORT,
    RANDOM_WORST_COUNT,
    SERVING_SUITE,
    SUITES,
    unit_of,
)
from . import scoring
from .results import Results, Row

_MIXED_UNITS = (SERVING_SUITE, "mla")  # suites with cases in TFLOP/s and in GB/s

# The text above each report's table.
NOTES = {
    "scaling": (
        "Causal, batch 1, 16 heads, d=128. Naive is matmul, scale, masked_fill, softmax, matmul. "
        "Peak is the memory allocated beyond the inputs. Moved is a count, not a measurement: both "
        "read q, k and v and write out once; ours also writes the LSE, and L2 is taken to serve "
        "its re-reads of k and v; naive also passes over the N x N scores 8 times (each matmul "
        "once; scale, mask and softmax twice each)."
    ),
    "features": (
        "8 x 4096 tokens, 16 heads, d=128; forward unless marked train. Ratio is time over the "
        "baseline's: lower is better. Dropout results are checked only for being finite."
    ),
    "cliffs": (
        "8 x 4096 tokens, 16 heads, d=128, no mask, unless stated. Ratio is time per useful FLOP, "
        "or peak memory, over the baseline's: above 2 is a cliff."
    ),
    "shared-gpu": (
        "Every case of the main suites, while a kernel spins on another stream. Ratio is time over "
        "that on an idle GPU."
    ),
    "mask-costs": (
        "Causal is 4 x 8192 tokens with 16 heads. The other masks are those of the masks suite, "
        "and the bias is the case t5 4x2048. Masks are built eagerly, and Flex's builder is not "
        "compiled. Ratio is time per useful FLOP, or peak memory, over the baseline's."
    ),
    "serving": (
        "32 heads on 8 KV heads, d=128. Prefill is causal, 4 x 4096 tokens; pages are shuffled. "
        "Ratio is time per useful FLOP, and so for decode per byte, over the baseline's."
    ),
    "invariance": (
        "The shapes of the serving report, decode with pages of 16. Ratio is time with "
        "batch_invariant=True over time without."
    ),
    "fp8-gain": (
        "Prefill has 2 sequences and 16 heads, d=128, quantisation included. Decode is as in its "
        "suite, contiguous. Ratio is time over that of our 16-bit kernels: lower is better."
    ),
    "known-cliffs": (
        "Names give batch x queries x keys and query / KV heads; d=128 unless stated. Ratio is "
        "time per useful FLOP over the baseline's: lower is better."
    ),
    "whole-models": (
        "Random weights in the shapes of Llama 3.2 1B and, to denoise, Wan 2.1 1.3B. A training "
        "step includes AdamW, and generation includes prefill. Ratio is time over that with SDPA's "
        "default backend: lower is better."
    ),
    "padded-row": (
        "The attention function of a transformers layer, causal, 32 heads on 8 KV heads. One row "
        "has 5 tokens of padding. Ratio is time over that with an attention_mask of ones."
    ),
    "cpu": "(1, 4096, 8, 64) in fp32. Ratio is time over SDPA's: lower is better.",
}


class Column(NamedTuple):
    title: str
    values: Sequence[float | None]
    spec: str


def render(results: Results, markdown: bool = False) -> str:
    blocks = [describe_run(results)]
    for section, rows in results["sections"].items():
        if section in SUITES:
            note, table = _suite_note(results, section), _suite_table(results, section)
        elif section == RANDOM_REPORT:
            note, table = random_note(results), random_table(results)
        else:
            tabulate = _scaling_table if section == "scaling" else _comparison_table
            note, table = NOTES[section], tabulate(rows)
        blocks += [f"### {section}" if markdown else f"== {section}", note, _align(table, markdown)]
    main, recorded = scoring.main_suites(results), scoring.recorded_suites(results)
    if len(main) > 1:
        blocks += [f"Main suites: {_summary(results, main, name)}" for name in results["ours"]]
    if len(recorded) > max(len(main), 1):
        blocks += [
            f"Suites with recorded peers: {_summary(results, recorded, name)}"
            for name in results["ours"]
        ]
    if results["failures"]:
        blocks += ["Failed:", "\n".join(f"- {failure}" for failure in results["failures"])]
    return "\n\n".join(blocks)


def describe_run(results: Results) -> str:
    machine = results["machine"]
    sentences = [
        f"{machine['gpu'] or 'No GPU'}, {machine['cpu_threads']} CPU threads, "
        f"torch {machine['torch']}, {results['dtypes'][0]}, {results['date']}."
    ]
    if results["sections"].keys() & set(SUITES):
        sentences += [
            f"Suites: {_describe_method(results['method'])}.",
            f"Peers timed in this run: {', '.join(results['live_peers']) or 'none'}.",
            f"Best is the fastest peer as recorded on an {results['recorded_on']}, times the "
            "machine factor: cuDNN's rate now over its rate then.",
        ]
    if RANDOM_REPORT in results["sections"]:
        sentences.append(
            "Random shapes: bursts of a few ms, and then for the worst "
            f"{_describe_method(results['method'])}."
        )
    if results["sections"].keys() - {*SUITES, RANDOM_REPORT}:
        sentences.append(f"Reports: {_describe_method(results['report_method'])}.")
    if not results["complete"]:
        sentences.append("The run was cut off.")
    return " ".join(sentences)


def _describe_method(method: dict[str, float]) -> str:
    return "{rounds} x ({warm_ms:g} ms warm, {timed_ms:g} ms timed)".format(**method)


def _summary(results: Results, suites: Sequence[str], name: str) -> str:
    ratios = scoring.ratios_by_case(results, suites, name)
    known = {case: ratio for case, ratio in ratios.items() if ratio}
    worst = min(known, key=known.__getitem__, default="none")
    return (
        f"{name} ran {len(known)} of these {len(ratios)} cases, at "
        f"{_number(scoring.geomean(known.values()), '.2f')} of the best peer by geometric mean, "
        f"and {_number(known.get(worst), '.2f')} in the worst ({worst})."
    )


def _suite_note(results: Results, suite: str) -> str:
    if suite == HELD_OUT_SUITE:
        shares = (
            f"{name} {_number(scoring.held_out_share(results, name), '.2f')}"
            for name in results["ours"]
        )
        return (
            "Held-out shapes, in TFLOP/s. "
            f"Ratio to cuDNN here over that in the main suites: {', '.join(shares)}."
        )
    factor = scoring.machine_factor(results, suite)
    note = f"{unit_of(suite)}. Machine factor {factor.value:.3f} ({factor.source})."
    if suite == "decode":
        note += f" A copy moves {_number(results['copy_gb_per_s'], '.0f')} GB/s in this run."
    if suite in _MIXED_UNITS:
        note += " A case with a figure under MB read is in GB/s."
    if suite == "quantize":
        note += " Ours is fp8=True, quantisation included; the peers are 16-bit."
    if scoring.scales_each_case(results) and any(scoring.live_rates(results, suite, "cudnn")):
        note += " On this H100, a case with a cuDNN figure takes its own factor."
    return note


def _suite_columns(results: Results, suite: str) -> Iterator[Column]:
    peers = [
        peer for peer in results["live_peers"] if any(scoring.live_rates(results, suite, peer))
    ]
    rows = results["sections"][suite]
    has_best = all(row["recorded"] for row in rows)
    rate_spec = ".1f" if suite in (*MASK_SUITES, "small") else ".0f"  # some rates are under 10
    if any("kv_bytes" in row for row in rows):
        yield Column("MB read", [scoring.divide(row.get("kv_bytes"), 1e6) for row in rows], ".0f")
    for name in (*results["ours"], *peers):
        yield Column(name, scoring.live_rates(results, suite, name), rate_spec)
    if has_best:
        yield Column("best", scoring.best_peer_rates(results, suite), rate_spec)
    for name in results["ours"]:
        family, _, second_dtype = name.partition(" ")
        if second_dtype:
            title = f"{name}/{results['dtypes'][0]}"
            yield Column(title, scoring.ratios_to_live(results, suite, name, family), ".2f")
            continue
        if has_best:
            yield Column(f"{name}/best", scoring.ratios_to_best(results, suite, name), ".2f")
        if suite == "decode":
            yield Column(f"{name}/copy", scoring.shares_of_copy(results, name), ".2f")
        for peer in peers:
            ratios = scoring.ratios_to_live(results, suite, name, peer)
            yield Column(f"{name}/{peer}", ratios, ".2f")


def _suite_table(results: Results, suite: str) -> list[list[str]]:
    cases = [row["cell"] for row in results["sections"][suite]]
    columns = [["case", *cases, "geometric mean", "minimum"]]
    for title, values, spec in _suite_columns(results, suite):
        summary = scoring.geomean(values), scoring.minimum(values)
        if suite in _MIXED_UNITS and "/" not in title:
            summary = None, None  # rates in different units have no mean
        columns.append([title, *(_number(value, spec) for value in (*values, *summary))])
    return [list(line) for line in zip(*columns, strict=True)]


def random_note(results: Results) -> str:
    rows = scoring.random_rows(results)
    sentences = [f"Seed {rows[0]['seed']}. Ratio is our rate over that of SDPA's best backend."]
    for name in dict.fromkeys(row["kernels"] for row in rows):
        ratios = [scoring.ratio_to_sdpa(row) for row in rows if row["kernels"] == name]
        sentences.append(
            f"For {name}, {sum(map(bool, ratios))} of {len(ratios)} shapes have a ratio: "
            f"{_number(scoring.geomean(ratios), '.2f')} by geometric mean, and "
            f"{_number(scoring.minimum(ratios), '.2f')} in the worst."
        )
    first_timings = [row for row in results["sections"][RANDOM_REPORT] if not row["in_full"]]
    timed = {(name, row["shape"]) for row in first_timings for name in row["sdpa_ms"]}
    failed = {(name, row["shape"]) for row in first_timings for name in row["sdpa_errors"]}
    times, errors = (Counter(name for name, _ in each) for each in (timed, failed))
    sentences += [
        f"Backend {name} ran {times[name]} and failed on {errors[name]}."
        for name in sorted(times | errors)
    ]
    return " ".join(sentences)


def random_table(results: Results) -> list[list[str]]:
    table = [["shape", "kernels", "us", "best backend", "its us", "ratio", "bursts"]]
    for row in scoring.random_rows(results)[:RANDOM_WORST_COUNT]:
        best = scoring.best_backend(row)
        times = row["ms"], row["sdpa_ms"].get(best)
        ours, theirs = (_number(scoring.divide(ms, 1e-3), ".1f") for ms in times)
        ratio = _number(scoring.ratio_to_sdpa(row), ".2f")
        bursts = "full" if row["in_full"] else "short"
        table.append([row["shape"], row["plan"] or "-", ours, best or "-", theirs, ratio, bursts])
    return table


def _scaling_table(rows: Sequence[Row]) -> list[list[str]]:
    times = ["ms", "naive ms", "speed-up"]
    sizes = ["peak MiB", "naive peak MiB", "moved MiB", "naive moved MiB"]
    table = [["N", "kernels", *times, *sizes]]
    for row in rows:
        ours, naive = row["ours"], row["naive"]
        table.append(
            [
                str(row["length"]),
                row["kernels"],
                _number(ours["ms"], ".3f"),
                _number(naive["ms"], ".3f"),
                _number(scoring.divide(naive["ms"], ours["ms"]), ".1f"),
                *(
                    _number(scoring.divide(side[size], 2**20), ".0f")
                    for size in ("peak_bytes", "moved_bytes")
                    for side in (ours, naive)
                ),
            ]
        )
    return table


def _comparison_table(rows: Sequence[Row]) -> list[list[str]]:
    return [["subject / baseline", "kernels", "subject", "baseline", "unit", "ratio"]] + [
        [
            row["comparison"],
            row["kernels"],
            _number(row["subject"], ".4g"),
            _number(row["baseline"], ".4g"),
            row["unit"],
            _number(scoring.cost_ratio(row), ".2f"),
        ]
        for row in rows
    ]


def _number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def _align(table: list[list[str]], markdown: bool) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [[line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in table]
    if not markdown:
        return "\n".join("  ".join(line) for line in lines)
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
