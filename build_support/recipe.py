"""Which file is compiled with which flags."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from build_support import codegen
from build_support.ninja import Unit
from build_support.table import Kernel, read_table
from build_support.targets import Targets
from build_support.toolchain import CudaToolkit

# NDEBUG matters for speed: one assert() in a kernel makes ptxas serialise its WGMMAs.
_SHARED_FLAGS = ["-std=c++20", "-O3", "-DNDEBUG"]
_LIBRARY_FLAGS = ["-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden"]
_NVCC_FLAGS = [
    "--use_fast_math",
    "--expt-relaxed-constexpr",
    "-Xptxas=-v",
    "-Xfatbin=-compress-all",
]

# Parsing a file's headers takes as long as compiling one or two kernels. More kernels in a file
# would save little on two cores, and leave cores idle on sixteen.
KERNELS_PER_FILE = 12


@dataclass(frozen=True)
class Recipe:
    csrc: Path
    generated: Path
    cuda: CudaToolkit
    cutlass: Path
    targets: Targets
    host_compiler: list[str]
    binding_flags: list[str]

    def units(self, kernels: Sequence[Kernel]) -> list[Unit]:
        """Writes the generated sources. The slowest units come first, so that none runs alone."""
        units = []
        for group in self._files_of(kernels):
            row = group[0].row
            source = self._generate(f"{group[0].name}.cu", codegen.row_source(group))
            units.append(self._device_unit(source, self.targets.kernel_gencode(row)))
        for source in self._find("kernels/**/*.cu"):
            units.append(self._device_unit(source, self.targets.common_gencode()))
        for source in self._find("python/*.cpp"):
            units.append(self._host_unit(source, self.binding_flags))
        table = read_table(self.csrc / "kernel_table.txt")
        listing = codegen.list_source(table, kernels, self.targets.capabilities)
        for source in (*self._find("**/*.cpp"), self._generate("kernel_list.cpp", listing)):
            if source.parent.name != "python":
                units.append(self._host_unit(source, []))
        return units

    def _files_of(self, kernels: Sequence[Kernel]) -> list[list[Kernel]]:
        """Divides the kernels into files, each of which has one header and one set of targets."""
        alike = defaultdict(list)
        for kernel in kernels:
            gencode = tuple(self.targets.kernel_gencode(kernel.row))
            alike[codegen.header_of(kernel), gencode].append(kernel)
        return [
            group[first : first + KERNELS_PER_FILE]
            for group in alike.values()
            for first in range(0, len(group), KERNELS_PER_FILE)
        ]

    def _device_unit(self, source: Path, gencode: list[str]) -> Unit:
        # `gencode` may name an include folder, which must be searched before csrc.
        command = [str(self.cuda.nvcc), *gencode, *self._shared_flags(), *_NVCC_FLAGS]
        command.append(f"-Xcompiler={','.join(self._library_flags())}")
        if "CXX" in os.environ:
            command.append(f"-ccbin={self.host_compiler[-1]}")
        if _debug():
            command.append("-lineinfo")
        command += shlex.split(os.environ.get("FLASHATTN_EXT_NVCC_FLAGS", ""))
        return self._unit(source, command)

    def _host_unit(self, source: Path, flags: list[str]) -> Unit:
        command = [*self.host_compiler, *self._shared_flags(), *self._library_flags(), "-Wall"]
        return self._unit(source, command + system_includes(self.cuda.include_dirs) + flags)

    def _unit(self, source: Path, command: list[str]) -> Unit:
        is_generated = source.parent == self.generated
        return Unit(source, command, root=self.generated.parent if is_generated else self.csrc)

    def _library_flags(self) -> list[str]:
        # objcopy cannot make a "unique" symbol local for the static library. Only g++ emits them.
        is_clang = "clang" in Path(self.host_compiler[-1]).name
        return _LIBRARY_FLAGS if is_clang else [*_LIBRARY_FLAGS, "-fno-gnu-unique"]

    def _shared_flags(self) -> list[str]:
        return [
            *_SHARED_FLAGS,
            *(["-DFAE_DEBUG"] if _debug() else []),
            f"-I{self.csrc}",
            f"-I{self.csrc / 'include'}",
            *system_includes([self.cutlass]),
        ]

    def _find(self, pattern: str) -> list[Path]:
        return sorted(self.csrc.glob(pattern))

    def _generate(self, name: str, text: str) -> Path:
        return codegen.write_if_changed(self.generated / name, text)


def system_includes(folders: Iterable[str | Path]) -> list[str]:
    """Other people's headers, whose warnings are not ours to fix."""
    # Naming /usr/include moves it forward in the search, which breaks libstdc++'s #include_next.
    named = (str(folder) for folder in folders if str(folder) != "/usr/include")
    return [word for folder in named for word in ("-isystem", folder)]


def _debug() -> bool:
    return os.environ.get("FLASHATTN_EXT_DEBUG", "") not in ("", "0")
