"""Lets the sm100 kernels earn their place on the user's GPU, since they have run on none of ours.

The first call on a Blackwell GPU compares them with the sm80 kernels. That happens in a child
process with a time limit, so a fault in them costs speed, and never a wrong result or a hang.

verdict.py   runs the child, and remembers what it found
trial.py     the child
"""

import threading
import warnings

import torch

from .. import _extension
from .._families import VARIABLE, Family
from . import verdict

_CAPABILITIES = (100, 103)

_by_device = {-1: Family.AUTO}  # -1 is the CPU, where the tests simulate a GPU
_deciding = threading.Lock()


def automatic_family(device_index: int) -> Family:
    """SM100 once it has passed on this device, and otherwise AUTO. Queues no work on the GPU."""
    family = _by_device.get(device_index)
    if family is None:
        with _deciding:
            if device_index not in _by_device:
                _decide(device_index)
        family = _by_device[device_index]
    return family


def is_candidate(capability: int) -> bool:
    """Whether such a GPU gets the sm100 kernels if they pass."""
    if capability not in _CAPABILITIES:
        return False
    return any(name.startswith("sm100_") for name in _extension.load().kernel_names())


def _decide(device_index: int) -> None:
    gpu = torch.cuda.get_device_properties(device_index)
    found = None
    if is_candidate(10 * gpu.major + gpu.minor):
        found = verdict.remembered_or_new(device_index, gpu.name)
    _by_device[device_index] = Family.SM100 if found and found.passed else Family.AUTO
    if found and not found.passed:
        warnings.warn(
            f"flashattn_ext will use its slower sm80 kernels on {gpu.name}, because the check of "
            f"the sm100 kernels {found.summary}. Please run `python -m flashattn_ext blackwell`, "
            f"which checks again and writes a report. {VARIABLE}=sm80 skips the check.",
            RuntimeWarning,
            stacklevel=2,
        )
