"""Which GPUs to build for, and which machine code and kernels they need.

A compute capability is an int here: major * 10 + minor.
"""

import ctypes
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from build_support.errors import BuildError, NoCudaError
from build_support.table import Kernel, Row

OLDEST = 80
HOPPER = 90
BLACKWELL = 100
ALL_FAMILIES = (80, 90, 100, 120)

# The most shared memory that one CTA may use, in KB, for ranges of compute capabilities. Dispatch
# gets these figures through the generated code. Any other GPU is taken to have the least.
SMEM_KB = {range(80, 81): 163, range(87, 88): 163, range(90, 120): 227}
LEAST_SMEM_KB = 99

_NAMED = {
    "ampere": (80, 86),
    "ada": (89,),
    "hopper": (90,),
    "blackwell": (100, 120),
    "all": ALL_FAMILIES,
}
# Jetson's GPUs cannot run the machine code of their desktop relatives.
_JETSON = (87, 101)
# nvcc learnt of this GPU together with sm_100f, the machine code that serves all of 10.x.
_BLACKWELL_ULTRA = 103

MODEL_VARIABLE = "FLASHATTN_EXT_SM100_MODEL"
_MODEL_HEADERS = Path(__file__).resolve().parents[1] / "tests" / "sm100" / "model"
_HOPPER_GENCODE = "-gencode=arch=compute_90a,code=sm_90a"
# That folder has a kernels/sm100/tcgen05.cuh of its own, which hides the real one.
MODEL_FLAGS = ("-DFAE_TCGEN05_MODEL", f"-I{_MODEL_HEADERS}")


@dataclass(frozen=True)
class Targets:
    requested: tuple[int, ...]
    nvcc_knows_sm100f: bool = True
    models_sm100: bool = (
        False  # the sm100 kernels run on Hopper, with tcgen05 emulated by the tests
    )

    @property
    def capabilities(self) -> list[int]:
        """Those that get machine code."""
        return sorted({_served_by(capability) for capability in self.requested})

    def need(self, kernel: Kernel) -> bool:
        if kernel.row.arch == "sm90":
            return HOPPER in self.requested
        if kernel.row.arch == "sm100":
            return self.models_sm100 or (BLACKWELL in self.capabilities and self.nvcc_knows_sm100f)
        return kernel.row.numbers["smem_kb"] <= max(map(smem_kb, self.requested))

    def capabilities_of(self, arch: str) -> list[int]:
        if arch == "sm100":
            return [HOPPER if self.models_sm100 else BLACKWELL]
        return [HOPPER] if arch == "sm90" else self.capabilities

    def kernel_gencode(self, row: Row) -> list[str]:
        if row.arch == "sm90":
            return [_HOPPER_GENCODE]
        if row.arch == "sm100" and self.models_sm100:
            return [_HOPPER_GENCODE, *MODEL_FLAGS]
        if row.arch == "sm100":
            return ["-gencode=arch=compute_100f,code=sm_100f"]
        if row.pass_name in ("decode", "short", "short_backward") or row.e4m3_inputs:
            return self.common_gencode()
        return _gencode(OLDEST, self.capabilities)

    def common_gencode(self) -> list[str]:
        """For kernels that use griddepcontrol or e4m3 conversions, which compute_80 would hide."""
        before = [capability for capability in self.capabilities if capability < HOPPER]
        since = [capability for capability in self.capabilities if capability >= HOPPER]
        return _gencode(OLDEST, before) + _gencode(HOPPER, since)


def choose_targets(arch_list: str, nvcc_knows: Collection[int]) -> Targets:
    """Those of TORCH_CUDA_ARCH_LIST; or else the visible GPUs; or else every family."""
    requested = _choose_capabilities(arch_list, nvcc_knows)
    models_sm100 = os.environ.get(MODEL_VARIABLE, "") not in ("", "0")
    if models_sm100 and requested != (HOPPER,):
        raise BuildError(
            f"{MODEL_VARIABLE} is set, which is for tests on a Hopper GPU, but the build is for "
            f"compute capability {dotted(requested)}. Unset it, or set TORCH_CUDA_ARCH_LIST=9.0."
        )
    return Targets(requested, _BLACKWELL_ULTRA in nvcc_knows, models_sm100)


def _choose_capabilities(arch_list: str, nvcc_knows: Collection[int]) -> tuple[int, ...]:
    if asked := parse_arch_list(arch_list):
        origin = f"TORCH_CUDA_ARCH_LIST={arch_list!r} names"
    elif asked := visible_capabilities():
        origin = "This machine's GPUs have"
    else:
        return tuple(family for family in ALL_FAMILIES if family in nvcc_knows)

    # Container images list older GPUs too, for the sake of other packages.
    usable = sorted({capability for capability in asked if capability >= OLDEST})
    if not usable:
        raise NoCudaError(
            f"{origin} only compute capability {dotted(asked)}, and the kernels need 8.0 (Ampere) "
            "or newer. To build for such a GPU, name it, as in TORCH_CUDA_ARCH_LIST=9.0"
        )
    if unknown := [capability for capability in usable if _served_by(capability) not in nvcc_knows]:
        raise BuildError(
            f"{origin} compute capability {dotted(unknown)}, which this nvcc cannot compile for. "
            "Point CUDA_HOME at a newer CUDA toolkit, or set TORCH_CUDA_ARCH_LIST without it."
        )
    return tuple(usable)


def parse_arch_list(arch_list: str) -> list[int]:
    """Reads torch's syntax. Suffixes (9.0a, 10.0f, +PTX) are the kernels' choice, so they drop."""
    capabilities: list[int] = []
    for entry in re.findall(r"[^\s;,]+", arch_list):
        word = entry.lower().removesuffix("+ptx")
        if word in _NAMED:
            capabilities += _NAMED[word]
        elif match := re.fullmatch(r"([0-9]+)\.([0-9])[af]?", word):
            capabilities.append(int(match[1]) * 10 + int(match[2]))
        else:
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST={arch_list!r} holds {entry!r}, which is not a compute "
                "capability. Write it like '8.0;9.0', or unset it to build for the visible GPUs."
            )
    return capabilities


def visible_capabilities() -> list[int]:
    """Asks the driver, because a CPU build of torch sees no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return []
    capabilities = set()
    for ordinal in range(count.value):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
        capabilities.add(major.value * 10 + minor.value)
    return sorted(capabilities)


def dotted(capabilities: Iterable[int]) -> str:
    return ", ".join(f"{capability // 10}.{capability % 10}" for capability in capabilities)


def smem_kb(capability: int) -> int:
    return next((kb for gpus, kb in SMEM_KB.items() if capability in gpus), LEAST_SMEM_KB)


def _served_by(capability: int) -> int:
    """Machine code for X.0 also runs on X.1 and up."""
    return capability if capability in _JETSON else capability // 10 * 10


def _gencode(virtual: int, capabilities: list[int]) -> list[str]:
    """One flag for all of them, so that nvcc's front end, the slow part, runs once."""
    codes = ",".join(f"sm_{capability}" for capability in capabilities)
    return [f"-gencode=arch=compute_{virtual},code=[{codes}]"] if capabilities else []
