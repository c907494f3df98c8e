"""The build_ext command."""

import json
import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

from setuptools import Extension
from torch.utils import cpp_extension

from build_support import linking, ninja, toolchain
from build_support.errors import NoCudaError
from build_support.jobs import job_count
from build_support.recipe import Recipe, system_includes
from build_support.table import matching, read_table
from build_support.targets import choose_targets, dotted

PROJECT = Path(__file__).resolve().parents[1]
PACKAGE = "flashattn_ext"
BUILD_INFO = "_build_info.json"
PTXAS_REPORT = "_ptxas_report.txt"


class BuildKernels(cpp_extension.BuildExtension):
    """torch's command, with flags for each file, and a CPU-only outcome in place of a failure."""

    extensions: list[Extension]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        toolchain.put_ninja_on_path()
        super().__init__(*args, **kwargs)
        self._shipped: list[str] = []

    def run(self) -> None:
        # setuptools turns `inplace` off while it builds, and copies only the module afterwards.
        self._destinations = [Path(self.build_lib, PACKAGE)]
        if self.inplace:
            self._destinations.append(PROJECT / PACKAGE)
        try:
            self._cuda = toolchain.find_cuda()
            arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
            self._targets = choose_targets(arch_list, self._cuda.capabilities)
        except NoCudaError as reason:
            self._leave_out_kernels(str(reason))
        else:
            super().run()
            self._write_build_info("", self._cuda.version, self._targets.capabilities)

    def build_extension(self, ext: Extension) -> None:
        folder = self._work_folder()
        table = read_table(PROJECT / "csrc" / "kernel_table.txt")
        chosen = matching(table, os.environ.get("FLASHATTN_EXT_ROWS", ""))
        kernels = [kernel for kernel in chosen if self._targets.need(kernel)]
        recipe = self._recipe(ext, folder)
        units = recipe.units(kernels)
        module = Path(self.get_ext_fullpath(ext.name))
        jobs = job_count()
        _say(
            f"building {len(kernels)} of {len(table)} kernels for compute capability "
            f"{dotted(self._targets.capabilities)} with nvcc {self._cuda.version}, {jobs} at a time"
        )
        ninja.write(folder, units, linking.products(recipe, units, module.name))
        ninja.run(folder, jobs)
        module.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(folder / module.name), str(module))
        for name, source in linking.library_files(folder).items():
            for destination in self._make_room_for(name):
                shutil.copy2(source, destination)
        self._ship(PTXAS_REPORT, ninja.ptxas_report(folder, units))

    def get_outputs(self) -> list[str]:
        """A strict editable install takes only the files that are listed here."""
        return [
            *super().get_outputs(),
            *(str(Path(self.build_lib, PACKAGE, name)) for name in self._shipped),
        ]

    def _work_folder(self) -> Path:
        # An editable install is given a throwaway folder, and would compile everything each time.
        if self.editable_mode:
            name = f"temp.{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
            return PROJECT / "build" / name
        return Path(self.build_temp).resolve()

    def _recipe(self, ext: Extension, folder: Path) -> Recipe:
        # torch supplies the headers of pybind11 and DLPack, and no library.
        headers = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
        return Recipe(
            csrc=PROJECT / "csrc",
            generated=folder / "generated",
            cuda=self._cuda,
            cutlass=toolchain.find_cutlass(PROJECT),
            targets=self._targets,
            host_compiler=shlex.split(cpp_extension.get_cxx_compiler()),
            binding_flags=[*system_includes(headers), *ext.extra_compile_args],
        )

    def _leave_out_kernels(self, reason: str) -> None:
        _say(f"installing WITHOUT the CUDA kernels; only CPU tensors will work. {reason}.")
        self.extensions = []
        # What an earlier build left would be installed beside a record that denies it.
        for folder in self._destinations:
            library = (folder / name for name in linking.library_files(self._work_folder()))
            for stale in (*folder.glob("_C.*.so"), *library, folder / PTXAS_REPORT):
                stale.unlink(missing_ok=True)
        self._write_build_info(reason, nvcc="", capabilities=[])

    def _write_build_info(self, reason: str, nvcc: str, capabilities: list[int]) -> None:
        info = {"cuda": not reason, "reason": reason, "nvcc": nvcc, "capabilities": capabilities}
        self._ship(BUILD_INFO, json.dumps(info) + "\n")

    def _ship(self, name: str, text: str) -> None:
        for destination in self._make_room_for(name):
            destination.write_text(text, encoding="utf-8")

    def _make_room_for(self, name: str) -> list[Path]:
        """Where a file of the package goes. Writing over a library would crash those who run it."""
        self._shipped.append(name)
        paths = [folder / name for folder in self._destinations]
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
        return paths


def _say(message: str) -> None:
    print(f"{PACKAGE}: {message}", file=sys.stderr, flush=True)
