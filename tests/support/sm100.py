"""What the tests of the sm100 kernel share."""

import math
import re
import time
from pathlib import Path

import pytest
import simulator
import torch

from flashattn_ext._cli import sm100_trial

PROJECT = Path(__file__).parents[2]
SOURCES = PROJECT / "csrc" / "kernels" / "sm100"

_WAIT = re.compile(r"\.wait_(full|empty)\(|hw::(wait|fence)_\w+")


def lines_of(pattern):
    """'file:line', as FAE_MODEL_DROP takes it -> the text, for each such line of the kernel."""
    return {
        f"{path.name}:{number}": line.strip()
        for path in sorted(SOURCES.rglob("*.cuh"))
        for number, line in enumerate(path.read_text().splitlines(), start=1)
        if re.search(pattern, line.partition("//")[0])
    }


def waits_and_fences():
    return lines_of(_WAIT)


def skip_unless_modelled(family):
    if not family.simulator and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs the model of tcgen05, on a Hopper GPU or in the simulator")


def sm_count(family):
    gpu = family.simulator
    return gpu.sm_count if gpu else torch.cuda.get_device_properties().multi_processor_count


def climb(call, powers_of_two):
    """Makes the scores rise by this much with every 128 keys, as they are walked: backwards."""
    blocks = torch.arange(call.k.shape[-3], device=call.k.device) // 128
    call.q[..., 0] = 16
    step = powers_of_two * math.log(2) * call.q.shape[-1] ** 0.5 / 16
    call.k[..., 0] = -step * blocks[:, None]
    return call


def simulated_trial(cases, seconds):
    """The child of the first-use check, with the simulator for a GPU."""
    gpu = simulator.Gpu(sm_count=1, capability=100)
    gpu.install(pytest.MonkeyPatch())
    try:
        raise SystemExit(
            sm100_trial.run(sm100_trial.CASES[:cases], torch.device("cpu"), 1, seconds)
        )
    except simulator.Fault as fault:
        while "deadlock" in str(fault):  # a GPU would not notice
            time.sleep(1)
        raise
