"""`blackwell`: tests the sm100 kernels on this GPU, times them, and writes a report."""

import contextlib
import io
import itertools
import sys
import traceback
from functools import partial
from pathlib import Path
from typing import TextIO

import torch

from .. import explain, flash_attn_func
from .._backends.cuda import sm100_gate
from .._core.families import Family, forced_family
from .._core.problem import E4M3
from . import check, info
from .compare import median_seconds, sdpa

HEAD_DIMS = ((64, 64), (128, 128), (192, 128))
SEQLENS = (1024, 4096, 16384)
TOKENS = 32768
HEADS = 16


def run(device: torch.device, path: Path) -> int:
    _check_runs_sm100(device)
    with _create(path) as file, contextlib.redirect_stdout(_Both(sys.stdout, file)):
        try:
            status = _report(device)
        except RuntimeError:  # a CUDA error, which belongs in the report
            print(traceback.format_exc())
            status = 1
    print(f"\nThe report is in {path}. Please attach it to an issue, whether or not all passed.")
    return status


def _check_runs_sm100(device: torch.device) -> None:
    x = torch.empty(1, 1, 1, 64, dtype=torch.bfloat16, device=device)
    with forced_family(Family.SM100), contextlib.suppress(NotImplementedError):
        if explain(x, x, x).family == Family.SM100.label:
            return
    raise ValueError(
        f"The device is {info.describe_device(device)}, but this command is for a Blackwell GPU of "
        "compute capability 10.0 or 10.3, with a build for it by nvcc 12.9 or later. For any other "
        "device, run `python -m flashattn_ext check`."
    )


def _create(path: Path) -> TextIO:
    try:
        # By lines, so that a crash leaves all that came before it.
        return path.open("x", buffering=1, encoding="utf-8")
    except OSError as error:
        raise ValueError(
            f"--report is {path}, which cannot be created: {error.strerror}. Give another path."
        ) from None


def _report(device: torch.device) -> int:
    with forced_family(Family.SM100):
        info.run()
    print(f"Driver: {sm100_gate.driver_version()}")
    print("\nComparing with the sm80 kernels, in a child process")
    found = sm100_gate.new(device.index or 0, torch.cuda.get_device_properties(device).name)
    print(f"{found.output}\nThe check {found.summary}.\n")
    if not found.passed:
        return 1
    with forced_family(Family.SM100):
        status = check.run(device)
    _print_speeds(device)
    return status


def _print_speeds(device: torch.device) -> None:
    print(f"\nForward TFLOP/s, for {TOKENS} tokens and {HEADS} heads")
    columns = ("sm100 bf16", "sm100 e4m3", "sm80 bf16", "torch SDPA")
    print(f"{'head size':>9}{'seqlen':>8}{'causal':>8}" + "".join(f"{c:>12}" for c in columns))
    for (d, dv), seqlen, causal in itertools.product(HEAD_DIMS, SEQLENS, (False, True)):
        shape = (TOKENS // seqlen, seqlen, HEADS)
        q, k, v = (torch.randn(*shape, n, dtype=torch.bfloat16, device=device) for n in (d, d, dv))
        implementations = (
            (Family.SM100, partial(flash_attn_func, q, k, v)),
            (Family.SM100, partial(flash_attn_func, q.to(E4M3), k.to(E4M3), v.to(E4M3))),
            (Family.SM80, partial(flash_attn_func, q, k, v)),
            (Family.AUTO, partial(sdpa, q, k, v)),
        )
        flops = (1 if causal else 2) * TOKENS * seqlen * HEADS * (d + dv)
        line = f"{f'{d}/{dv}':>9}{seqlen:8}{causal!s:>8}"
        for family, attend in implementations:
            try:
                with forced_family(family):
                    seconds = median_seconds(partial(attend, causal=causal), device)
                line += f"{flops / seconds / 1e12:12.4g}"
            except torch.OutOfMemoryError:
                line += f"{'no memory':>12}"
        print(line)


class _Both(io.TextIOBase):
    """Writes to the terminal and to the report."""

    def __init__(self, *files: TextIO) -> None:
        self._files = files

    def write(self, text: str) -> int:
        for file in self._files:
            file.write(text)
        return len(text)
