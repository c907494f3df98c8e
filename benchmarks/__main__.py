"""Times flashattn_ext against its peers: cuDNN, FlashAttention 2, 3 and 4, and FlexAttention.

  python -m benchmarks [SECTION ...] [options]     measure; forward if no section is named
  python -m benchmarks table FILE [--markdown]     print a results file
  python -m benchmarks plot FILE [--out PNG]       draw a results file

A section is a suite, a report, or one of the groups "board", "recorded" and "reports".

A suite compares our rate with the peers' on a list of shapes, its cases.
  forward, train, models, models-train, deterministic, fp8, decode
               the main suites; "board" stands for all seven
  masks        attn_mask: documents, prefix LM, block-sparse, padding and others
  biases       attn_bias, in training with its gradient
  wide         heads of 512, forward and in training
  mla          absorbed MLA over a paged cache, and sparse attention
  small        small heads and tiny sequences, forward and in training
  uneven       few queries over many keys, few KV heads, attention sinks and peaked scores
  serving-suite
               speculative decoding, chunked prefill and e4m3, over a paged cache
               "recorded" stands for all suites above, whose peers' rates are in peers.csv
  quantize     fp8=True, against the peers in 16 bits
  off-board    held-out shapes, for which no kernel was tuned

A report compares pairs of calls, such as with and without a feature.
  scaling, features, cliffs, cpu, shared-gpu, mask-costs, serving, invariance, fp8-gain,
  known-cliffs, random
               "reports" stands for all eleven. "serving" also runs serving-suite, and
               "random" sets seeded random shapes against the best backend of SDPA.
  whole-models a Llama and a video transformer, against SDPA; needs transformers and diffusers
  padded-row   a transformers layer with one padded row, against none; needs transformers

The exit status is 1 if any call failed or gave a wrong result. docs/benchmarks.md has the method.
"""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .cases.suites import (
    MAIN_SUITES,
    PEERS,
    RANDOM_REPORT,
    RANDOM_SHAPE_COUNT,
    RECORDED_SUITES,
    SERVING_SUITE,
    SUITES,
)
from .report import tables
from .report.results import Results, load

REPORT_NAMES = (
    "scaling",
    "features",
    "cliffs",
    "cpu",
    "shared-gpu",
    "mask-costs",
    "serving",
    "invariance",
    "fp8-gain",
    "known-cliffs",
    RANDOM_REPORT,
)
MODEL_REPORT_NAMES = ("whole-models", "padded-row")
GROUPS = {
    "board": MAIN_SUITES,
    "recorded": RECORDED_SUITES,
    "reports": REPORT_NAMES,
    "serving": (SERVING_SUITE, "serving"),
}
FAMILIES = ("sm100", "sm90", "sm80", "sm80-99k", "tiled")


def main(argv: Sequence[str]) -> int:
    if argv and argv[0] in ("table", "plot"):
        return show(argv[0], argv[1:])
    return run_sections(argv)


def run_sections(argv: Sequence[str]) -> int:
    parser = _measure_parser()
    args = parser.parse_intermixed_args(argv)
    sections = _expand_sections(parser, args.sections or ["forward"])
    if args.warm_ms < 0 or args.timed_ms <= 0 or args.rounds < 1:
        parser.error("--timed-ms and --rounds must be positive, and --warm-ms not negative")
    if args.count < 1:
        parser.error(f"--count is {args.count}, but it must be positive")

    # Imported late, so that --help, table and plot do not wait for torch.
    from .measure import run
    from .measure.timing import Method

    method = Method(args.warm_ms, args.timed_ms, args.rounds)
    candidates = run.make_candidates(args.kernels, args.peers, args.dtype)
    candidates = candidates._replace(seed=args.seed, shape_count=args.count)
    measurements = run.plan(sections, args.cells.pattern, candidates)
    if not measurements:
        parser.error(f"--cells {args.cells.pattern!r} matches no case of {', '.join(sections)}")
    seconds = run.timed_seconds(measurements, method)
    print(
        f"{len(measurements)} measurements: {seconds:.0f} s of timing, plus set-up.",
        file=sys.stderr,
    )
    if args.dry_run:
        return 0

    with run.open_timers() as timers:
        if needs_gpu := [each.section for each in measurements if each.clock not in timers]:
            parser.error(
                f"{needs_gpu[0]} needs a CUDA GPU, and torch finds none. Only cpu runs here"
            )
        results = run.empty_results(f"python -m benchmarks {shlex.join(argv)}", candidates, method)
        try:
            run.run(measurements, timers, method, results, args.out)
        finally:
            print(tables.render(results), flush=True)
    print(f"Wrote {args.out}", file=sys.stderr)
    if not args.no_plot:
        _plot(results, args.out.with_suffix(".png"))
    return 1 if results["failures"] else 0


def show(command: str, argv: Sequence[str]) -> int:
    """Prints or draws a results file, as `command` is "table" or "plot"."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks {command}")
    parser.add_argument("file", type=Path, help="the JSON that a run wrote")
    if command == "table":
        parser.add_argument("--markdown", action="store_true")
    else:
        parser.add_argument("--out", type=Path, help="default: beside the JSON, as PNG")
        parser.add_argument("--sections", type=_names((*MAIN_SUITES, "scaling")), default=[])
    args = parser.parse_args(argv)
    try:
        results = load(args.file)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {args.file}: {error}")

    if command == "table":
        print(tables.render(results, args.markdown))
    elif not _plot(results, args.out or args.file.with_suffix(".png"), args.sections):
        parser.error("nothing was drawn. A plot needs matplotlib, and a suite or scaling results")
    return 0


def _plot(results: Results, path: Path, sections: Sequence[str] = ()) -> bool:
    try:
        from .report.plot import draw
    except ModuleNotFoundError as error:
        print(f"No plot: {error}. Run `pip install matplotlib`.", file=sys.stderr)
        return False
    if drawn := draw(results, path, sections):
        print(f"Wrote {path}", file=sys.stderr)
    return drawn


def _measure_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION")
    add(
        "--cells",
        type=_regex,
        default="",
        metavar="REGEX",
        help='of the suites, whole-models and padded-row, time only the cases whose "<section> '
        '<case>" this matches',
    )
    add(
        "--peers",
        type=_names(PEERS),
        help=f"the peers to time too, of {','.join(PEERS)}; '' for none (default: all that "
        "are installed, except flex, which takes minutes to compile)",
    )
    add(
        "--kernels",
        type=_names(FAMILIES),
        default=os.environ.get("FLASHATTN_EXT_KERNELS", ""),
        help=f"our kernels to time, of {','.join(FAMILIES)} (default: the library's choice)",
    )
    add(
        "--dtype",
        choices=("bf16", "fp16", "both"),
        default="bf16",
        help="both: the suites also time our kernels in fp16 (default: bf16)",
    )
    add("--seed", type=int, default=0, help="the seed of the random shapes (default: 0)")
    add(
        "--count",
        type=int,
        default=RANDOM_SHAPE_COUNT,
        help="how many random shapes to draw (default: %(default)s)",
    )
    add("--warm-ms", type=float, default=300, help="warm-up before each timing (default: 300)")
    add("--timed-ms", type=float, default=150, help="length of each timing (default: 150)")
    add("--rounds", type=int, default=2, help="timings of each call (default: 2)")
    add("--out", type=Path, default="build/benchmarks/results.json", help="default: %(default)s")
    add("--no-plot", action="store_true", help="do not draw a PNG beside the JSON")
    add("--dry-run", action="store_true", help="only say how long the timing would take")
    return parser


def _expand_sections(parser: argparse.ArgumentParser, names: Sequence[str]) -> list[str]:
    known = dict.fromkeys((*SUITES, *REPORT_NAMES, *MODEL_REPORT_NAMES, *GROUPS))
    for name in names:
        if name not in known:
            parser.error(f"{name} is no suite or report. Choose from {', '.join(known)}")
    return list(dict.fromkeys(each for name in names for each in GROUPS.get(name, [name])))


def _names(allowed: Sequence[str]) -> Callable[[str], list[str]]:
    """An argparse type for a comma-separated list, which may be empty."""

    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(filter(None, text.split(","))))
        for name in names:
            if name not in allowed:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(allowed)}")
        return names

    return parse


def _regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
