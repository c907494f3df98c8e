"""Installs from the sdist as a user would, and runs the result from outside the source tree.

Nothing is downloaded: these builds use the running environment's torch, setuptools and CUTLASS.
"""

import json
import os
import shutil
import site
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from build_support import toolchain
from build_support.errors import BuildError, NoCudaError
from build_support.table import read_table

pytestmark = [pytest.mark.install, pytest.mark.xdist_group("install")]

PROJECT = Path(__file__).resolve().parents[1]
ONE_KERNEL = read_table(PROJECT / "csrc" / "kernel_table.txt")[0].name
BUILD_PRODUCTS = shutil.ignore_patterns(
    ".*", "__pycache__", "*.egg-info", "build", "dist", "*.so", "_build_info.json", "_ptxas_*"
)

ATTENTION_ON_CPU = """
import torch
from flashattn_ext import flash_attn_func

q, k, v = torch.randn(3, 1, 70, 2, 32)
heads_first = [tensor.transpose(1, 2) for tensor in (q, k, v)]
expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
torch.testing.assert_close(flash_attn_func(q, k, v, causal=True), expected.transpose(1, 2))
"""


def run_python(*arguments, cwd, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("FLASHATTN_EXT_")}
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**inherited, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


@dataclass
class Install:
    site: Path
    log: str

    @classmethod
    def from_sdist(cls, sdist, target, **variables):
        offline = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"]
        command = ["-m", "pip", "install", "--verbose", *offline, "--target", target, sdist]
        return cls(target, run_python(*command, cwd=target.parent, **variables))

    @property
    def package(self):
        return self.site / "flashattn_ext"

    @property
    def build_info(self):
        return json.loads((self.package / "_build_info.json").read_text())

    def python(self, *arguments):
        """With -S, so that an editable install of the checkout cannot lend it a module."""
        path = os.pathsep.join(
            [str(self.site), *site.getsitepackages(), site.getusersitepackages()]
        )
        return run_python("-S", *arguments, cwd=self.site.parent, PYTHONPATH=path)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A clean copy, since setuptools reuses the file list of an earlier build."""
    copy = shutil.copytree(PROJECT, tmp_path_factory.mktemp("source") / "it", ignore=BUILD_PRODUCTS)
    for built in ("include", "lib"):
        shutil.rmtree(copy / "flashattn_ext" / built, ignore_errors=True)
    return copy


@pytest.fixture(scope="module")
def sdist(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    script = f"from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})"
    run_python("-c", script, cwd=source)
    [archive] = folder.glob("*.tar.gz")
    return archive


@pytest.fixture(scope="module")
def without_nvcc(sdist, tmp_path_factory):
    empty = tmp_path_factory.mktemp("no_toolkit")
    return Install.from_sdist(sdist, tmp_path_factory.mktemp("cpu"), CUDA_HOME=str(empty))


@pytest.fixture(scope="module")
def with_one_kernel(sdist, tmp_path_factory):
    try:
        toolchain.find_cuda()
        toolchain.find_cutlass(PROJECT)
    except (NoCudaError, BuildError) as reason:
        pytest.skip(str(reason))
    site = tmp_path_factory.mktemp("cuda")
    return Install.from_sdist(
        sdist, site, FLASHATTN_EXT_ROWS=ONE_KERNEL, TORCH_CUDA_ARCH_LIST="9.0"
    )


def test_sdist_holds_every_source(source, sdist):
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    folders = ("build_support", "csrc", "flashattn_ext", "tests", "third_party")
    files = (path for folder in folders for path in (source / folder).rglob("*") if path.is_file())
    wanted = {str(path.relative_to(source)) for path in files if path.suffix != ".pyc"}
    assert not (wanted | {"LICENSE", "setup.py", "pyproject.toml"}) - packed


def test_install_without_nvcc_says_so(without_nvcc):
    assert "WITHOUT the CUDA kernels" in without_nvcc.log
    info = without_nvcc.build_info
    assert (info["cuda"], info["nvcc"], info["capabilities"]) == (False, "", [])
    assert "nvcc was not found" in info["reason"]
    assert "nvcc was not found" in without_nvcc.python("-m", "flashattn_ext", "info")


def test_install_without_nvcc_runs_on_cpu(without_nvcc):
    location = ATTENTION_ON_CPU + "import flashattn_ext; print(flashattn_ext.__file__)"
    assert str(without_nvcc.package) in without_nvcc.python("-c", location)


def test_only_the_typed_package_is_installed(without_nvcc):
    folders = {path.name for path in without_nvcc.site.iterdir() if path.suffix != ".dist-info"}
    assert folders == {"flashattn_ext"}
    assert (without_nvcc.package / "py.typed").exists()


def test_sdist_builds_the_chosen_kernel(with_one_kernel):
    info = with_one_kernel.build_info
    assert (info["cuda"], info["reason"], info["capabilities"]) == (True, "", [90])
    script = """
import ctypes
from flashattn_ext import _C

kernel_name = ctypes.CDLL(_C.__file__).fae_kernel_name
kernel_name.restype = ctypes.c_char_p
print(kernel_name(0).decode(), kernel_name(1))
"""
    assert f"{ONE_KERNEL} None" in with_one_kernel.python("-c", script)


def test_module_needs_neither_libtorch_nor_a_cuda_library(with_one_kernel):
    [module] = with_one_kernel.package.glob("_C.*.so")
    dynamic_section = subprocess.check_output(["readelf", "--dynamic", module], text=True)
    assert "libc.so" in dynamic_section
    for library in ("libtorch", "libc10", "libcuda"):
        assert library not in dynamic_section


def test_module_loads_without_torch(with_one_kernel):
    [module] = with_one_kernel.package.glob("_C.*.so")
    script = f"""
import importlib.util, sys

importlib.util.module_from_spec(importlib.util.spec_from_file_location("_C", {str(module)!r}))
assert "torch" not in sys.modules
"""
    with_one_kernel.python("-c", script)


def test_import_before_torch_leaves_cuda_alone(with_one_kernel):
    first = "import flashattn_ext, torch; assert not torch.cuda.is_initialized()"
    with_one_kernel.python("-c", first + ATTENTION_ON_CPU)
