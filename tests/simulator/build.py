"""The project's sources, compiled to PTX and linked against the simulator in place of CUDA."""

import ctypes
import dataclasses
import functools
import importlib.util
import os
import re
import shlex
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from build_support import toolchain
from build_support.errors import BuildError, NoCudaError
from build_support.jobs import job_count
from build_support.ninja import Unit
from build_support.recipe import Recipe, system_includes
from build_support.table import Kernel, matching, read_table
from build_support.targets import ALL_FAMILIES, HOPPER, Targets
from flashattn_ext._backends.cuda import extension
from simulator import cache

HERE = Path(__file__).resolve().parent
CSRC = cache.PROJECT / "csrc"
COMPILER = shlex.split(os.environ.get("CXX", "c++"))

_SHARED = [*COMPILER, "-shared", "-Wl,-Bsymbolic"]
_TO_PTX = ["-Xfatbin=-compress=false", "-lineinfo"]
# Two variants of a kernel in one process must not share their static variables.
_NO_UNIQUE_SYMBOLS = "-fno-gnu-unique"

# Stands for a kernel's launcher until that is first called. Its arguments are two pointers.
_LAZY_LAUNCHER = """
extern "C" int {symbol}(void* params, void* stream) {{
  void* const launch = simulator_find_launcher("{build}", "{kernel}", "{symbol}");
  return launch ? reinterpret_cast<int (*)(void*, void*)>(launch)(params, stream) : 999;
}}
"""
_FIND_LAUNCHER = (
    'extern "C" void* (*simulator_find_launcher)(char const*, char const*, char const*);'
)


@functools.cache
def _cuda() -> toolchain.CudaToolkit:
    return toolchain.find_cuda()


@functools.cache
def is_available() -> bool:
    """Whether this machine has nvcc and CUTLASS."""
    try:
        _cuda()
        toolchain.find_cutlass(cache.PROJECT)
    except (BuildError, NoCudaError):
        return False
    return True


@functools.cache
def runtime() -> Path:
    """The simulator itself, as a shared library with the CUDA runtime's functions."""
    command = [*COMPILER, "-std=c++20", "-fPIC", "-fwrapv", "-fno-strict-aliasing", "-Wall"]
    command += ["-fno-semantic-interposition", "-fno-math-errno", "-fno-trapping-math", f"-I{HERE}"]
    command += system_includes(_cuda().include_dirs)
    if " avx2" in Path("/proc/cpuinfo").read_text():
        command += ["-mavx2", "-mfma", "-mbmi"]
    levels = {"ptx": "-O1", "runtime": "-O0", "machine": "-O3", "instructions": "-O3"}
    units = [Unit(path, [*command, levels[path.parent.name]]) for path in HERE.glob("*/*.cpp")]
    objects = sorted(_compile_all(units, HERE))
    # With a version on its symbols, a real runtime that torch has loaded cannot take their place.
    versions = cache.write_source("versions.map", "SIMULATOR { global: *; };\n")
    return cache.link("libsimulator.so", [*_SHARED, f"-Wl,--version-script={versions}", *objects])


@dataclasses.dataclass(frozen=True)
class Build:
    """The library from a folder like csrc/, with extra flags such as -DNAME for every file."""

    csrc: Path = CSRC
    flags: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        variables = [os.environ.get(f"FLASHATTN_EXT_{name}") for name in ("DEBUG", "NVCC_FLAGS")]
        return cache.digest(self, variables)

    @functools.cached_property
    def kernels(self) -> list[Kernel]:
        return read_table(self.csrc / "kernel_table.txt")

    @functools.cached_property
    def module(self) -> Any:
        """What flashattn_ext._C would be. It holds no main kernel: see `load_kernel`."""
        units = [unit for unit in self._units(self.kernels) if not self._is_row(unit)]
        objects = _compile_all(units, self.csrc)
        launchers = self._lazy_launchers(objects)
        path = cache.link("_C.so", [*_SHARED, *objects, launchers, runtime()])
        spec = importlib.util.spec_from_file_location(f"simulated_{self.key}._C", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        extension.initialize(module)
        return module

    def load_kernel(self, name: str) -> ctypes.CDLL:
        units = self._units([kernel for kernel in self.kernels if kernel.name == name])
        objects = _compile_all([unit for unit in units if self._is_row(unit)], self.csrc)
        inputs = [*objects, self.module.__file__, runtime()]
        return ctypes.CDLL(str(cache.link(f"{name}.so", [*_SHARED, *inputs])))

    def library(self, kernels: str) -> Path:
        """The C library, with the kernels whose names match a regular expression."""
        chosen = matching(self.kernels, kernels)
        rows = [unit for kernel in chosen for unit in self._units([kernel]) if self._is_row(unit)]
        rest = [u for u in self._units(chosen) if not self._is_row(u) and not u.binds_python]
        objects = _compile_all(rows + rest, self.csrc)
        return cache.link("libflashattn_ext.so", [*_SHARED, *objects, runtime()])

    def _units(self, kernels: Sequence[Kernel]) -> list[Unit]:
        headers = [Path(torch.__file__).parent / "include", sysconfig.get_path("include")]
        with tempfile.TemporaryDirectory() as generated:
            recipe = Recipe(
                csrc=self.csrc,
                generated=Path(generated),
                cuda=_cuda(),
                cutlass=toolchain.find_cutlass(cache.PROJECT),
                targets=Targets(ALL_FAMILIES, models_sm100=True),
                host_compiler=COMPILER,
                binding_flags=system_includes(headers),
            )
            return [self._simulated(unit) for unit in recipe.units(kernels)]

    def _simulated(self, unit: Unit) -> Unit:
        source = unit.source
        if not source.is_relative_to(self.csrc):
            source = cache.write_source(source.name, source.read_text())
        replaced = (
            "-gencode",
            "-Xfatbin",
            "-Xptxas",
            "-lineinfo",
            "-Xcompiler=-f",
            "-fvisib",
            "-O",
        )
        command = [word for word in unit.command if not word.startswith(replaced)]
        if unit.on_device:
            command += [
                _ptx_target(unit.command),
                *_TO_PTX,
                f"-Xcompiler=-fPIC,{_NO_UNIQUE_SYMBOLS}",
            ]
        else:
            command.append("-fvisibility=hidden" if unit.binds_python else _NO_UNIQUE_SYMBOLS)
        return Unit(source, [*command, *(() if unit.binds_python else self.flags)])

    def _is_row(self, unit: Unit) -> bool:
        return unit.on_device and not unit.source.is_relative_to(self.csrc)

    def _lazy_launchers(self, objects: Sequence[Path]) -> Path:
        wanted = cache.run(["nm", "--undefined-only", *objects])
        text = _FIND_LAUNCHER
        for kernel in self.kernels:
            name = f"launch_{kernel.name}"
            (symbol,) = set(re.findall(rf"\w+{len(name)}{name}\w+", wanted))
            text += _LAZY_LAUNCHER.format(symbol=symbol, build=self.key, kernel=kernel.name)
        source = cache.write_source("launchers.cpp", text)
        return cache.compile_object(source, [*COMPILER, "-fPIC"], self.csrc)


def load_cuda_source(source: Path, *flags: str) -> ctypes.CDLL:
    """A .cu file for sm_90a, whose `extern "C"` functions launch its kernels. See `Gpu.call`."""
    command = [str(_cuda().nvcc), "-std=c++20", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC"]
    command += [*flags, f"-I{CSRC}", f"-I{CSRC / 'include'}", _ptx_target([]), *_TO_PTX]
    command += system_includes([toolchain.find_cutlass(cache.PROJECT)])
    compiled = cache.compile_object(source, command, cache.PROJECT)
    return ctypes.CDLL(str(cache.link(f"{source.stem}.so", [*_SHARED, compiled, runtime()])))


def _ptx_target(command: Sequence[str]) -> str:
    """The newest of a command's targets that Hopper runs, or else Hopper's own."""
    targets = re.findall(r"arch=compute_((\d+)\w?)", " ".join(command))
    newest = max((name for name, number in targets if int(number) <= HOPPER), default="90a")
    return f"-gencode=arch=compute_{newest},code=compute_{newest}"


def _compile_all(units: Sequence[Unit], root: Path) -> list[Path]:
    with ThreadPoolExecutor(job_count()) as pool:
        jobs = [pool.submit(cache.compile_object, u.source, u.command, root) for u in units]
        return [job.result() for job in jobs]
