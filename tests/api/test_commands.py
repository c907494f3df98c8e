"""`python -m flashattn_ext`, and its commands `info` and `check`."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flashattn_ext
from flashattn_ext import _backends
from flashattn_ext.__main__ import main
from flashattn_ext._backends.cuda import extension
from flashattn_ext._cli import check
from flashattn_ext._cli.cases import CacheCase, Fp8Case, TrainingCase
from flashattn_ext._core.families import Family

pytestmark = pytest.mark.unguarded


@pytest.fixture
def command(family, monkeypatch, capsys):
    """Runs the command line on the family's device. Returns its status and what it printed."""

    def run(*arguments):
        monkeypatch.setattr(
            sys, "argv", ["flashattn_ext", "--device", family.device.type, *arguments]
        )
        status = main()
        return status, "".join(capsys.readouterr())

    return run


def test_info_in_a_process_of_its_own():
    printed = subprocess.check_output(
        [sys.executable, "-m", "flashattn_ext", "info"],
        cwd=Path(flashattn_ext.__file__).parents[1],
        text=True,
    )
    assert f"flashattn_ext {flashattn_ext.__version__}" in printed
    assert f"torch {torch.__version__}" in printed
    assert "cpu: tiled kernels" in printed


def test_info_names_the_family(family, command):
    status, printed = command("info")
    assert status == 0
    assert re.search(f"^{family.device}.*: {family.name} kernels$", printed, re.MULTILINE), printed


def test_the_default_command_compares_three_ways(family, command):
    status, printed = command("--seqlen", "300")
    assert status == 0, printed
    for name in ("flashattn_ext", "torch SDPA", "naive"):
        assert re.search(rf"^{name}( +\d\S*){{4}}$", printed, re.MULTILINE), printed


def test_check_passes(family, command):
    status, printed = command("check")
    assert status == 0, printed
    assert re.search(r"^([1-9]\d*) of \1 kernels passed", printed, re.MULTILINE), printed


@pytest.mark.simulated(sm_count=132)
def test_check_has_a_call_for_every_kernel_that_hopper_runs(simulated_gpu, monkeypatch):
    """Only the plans are made."""
    monkeypatch.delenv("FLASHATTN_EXT_KERNELS", raising=False)
    reached = set()
    for case in list(check._cases(torch.device("cuda"))):
        monkeypatch.setenv("FLASHATTN_EXT_KERNELS", case.family.label)
        with contextlib.suppress(NotImplementedError):
            reached.update(case.kernels(torch.device("cpu")))
    names = extension.load().kernel_names()
    wanted = {name for name in names if not name.startswith("sm100")}
    assert wanted
    assert wanted <= reached


@pytest.mark.simulated
@pytest.mark.families("sm90")
def test_the_check_of_fp8_passes_with_room_to_spare(family):
    case = Fp8Case(Family.SM90, (128, 128), torch.bfloat16, softcap=0.0)
    of_out, of_lse = case.error_ratios(torch.device(family.device))
    assert 0.1 < of_out < 0.7
    assert 0 < of_lse < 0.2


@pytest.mark.parametrize(
    "case",
    [
        TrainingCase(
            Family.TILED, (32, 32), torch.float16, 0.0, 41, False, True, "float32", batch=4
        ),
        CacheCase(Family.TILED, (576, 512), torch.bfloat16, 0.0, (5, 2), 16, True, kv_heads=3),
    ],
    ids=["batch", "heads"],
)
def test_the_checks_of_larger_calls_pass(case):
    assert all(0 < ratio < 0.7 for ratio in case.error_ratios(torch.device("cpu")))


@pytest.mark.families("tiled")
@pytest.mark.parametrize("arguments", [("check",), ("--seqlen", "100")], ids=["check", "default"])
def test_a_wrong_result_fails_the_command(family, command, monkeypatch, arguments):
    forward = _backends.forward

    def slightly_wrong(*args, **kwargs):
        out, lse = forward(*args, **kwargs)
        return out + 0.01, lse

    monkeypatch.setattr(_backends, "forward", slightly_wrong)
    status, printed = command(*arguments)
    assert status == 1
    assert "FAILED" in printed
