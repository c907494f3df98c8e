"""Which family of kernels a call goes to.

A family is the set of kernels written for one GPU architecture: sm80 (Ampere and later), sm80-99k
(the same with smaller tiles, for GPUs with 99 KB of shared memory), sm90 (Hopper) or sm100
(Blackwell). The tiled path, which is PyTorch operations, counts as one more. The environment
variable FLASHATTN_EXT_KERNELS forces a family. A forced family does without the kernels for short
sequences, and the value `short` forces those.
"""

import contextlib
import os
from collections.abc import Iterator
from enum import IntEnum

from torch import Tensor

VARIABLE = "FLASHATTN_EXT_KERNELS"


class Family(IntEnum):
    """The values from 0 up are those of the C API's `fae_kernels`."""

    TILED = -1
    AUTO = 0  # the C library chooses, by compute capability, but never SM100: see sm100_gate.py
    SM80 = 1
    SM80_99K = 2
    SM90 = 3
    SM100 = 4
    SHORT = 5  # as AUTO, with the kernels for short sequences in every call that they can serve

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")


_BY_LABEL = {"": Family.AUTO} | {family.label: family for family in Family}

# os.environ takes a microsecond to find that a variable is unset, and every call asks. This is the
# dict behind it.
_ENVIRONMENT: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
_KEY = os.fsencode(VARIABLE)


def requested_family() -> Family:
    if _KEY not in _ENVIRONMENT:
        return Family.AUTO
    label = os.environ.get(VARIABLE, "")
    family = _BY_LABEL.get(label)
    if family is not None:
        return family
    raise ValueError(
        f"{VARIABLE} is {label!r}. Set it to sm80, sm80-99k, sm90, sm100, short or tiled, or "
        "unset it."
    )


@contextlib.contextmanager
def forced_family(family: Family) -> Iterator[None]:
    """Sets the variable, which affects every thread. Only the command line may do that."""
    before = os.environ.get(VARIABLE, "")
    os.environ[VARIABLE] = family.label
    try:
        yield
    finally:
        os.environ[VARIABLE] = before


def family_for(q: Tensor) -> Family:
    """The requested family on a GPU, which may be AUTO, and always the tiled path on the CPU."""
    family = requested_family()
    if q.is_cuda or family is Family.TILED:
        return family
    if q.is_cpu:
        return Family.TILED
    raise NotImplementedError(
        f"q is on {q.device}, for which flashattn_ext has no kernels. Move the tensors to a CUDA "
        f"device or the CPU, or set {VARIABLE}=tiled to run the PyTorch implementation there."
    )
