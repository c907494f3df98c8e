"""The command line: `python -m flashattn_ext [info | check | blackwell]`."""

import argparse
import sys
from pathlib import Path

from ._cli import blackwell, check, compare, info


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m flashattn_ext",
        description="Without a command: runs causal attention on the best device, and prints its "
        "error against float64, its time and its peak memory, beside naive attention and SDPA.",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    parser.add_argument("--seqlen", type=positive, help="default: 4096 on a GPU, 2048 on a CPU")
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("info", help="print the build, the GPUs and the kernels that each gets")
    commands.add_parser("check", help="test every kernel that this GPU can run against float64")
    commands.add_parser(
        "blackwell", help="test and time the sm100 kernels, and write a report to send us"
    ).add_argument("--report", type=Path, default="blackwell_report.txt", help="a new file")
    args = parser.parse_args()
    try:
        if args.command == "info":
            return info.run()
        device = info.choose_device(args.device)
        if args.command == "blackwell":
            return blackwell.run(device, args.report)
        return check.run(device) if args.command == "check" else compare.run(device, args.seqlen)
    except (ValueError, NotImplementedError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
