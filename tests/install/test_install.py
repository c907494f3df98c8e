"""Installs as a user would, and runs the result from outside the source tree.

Nothing is downloaded: these builds use the running environment's torch, setuptools and CUTLASS.
With --full, the last tests also fetch other versions of torch, of several GB each.
"""

import json
import os
import shutil
import site
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from build_support import toolchain
from build_support.errors import BuildError, NoCudaError
from build_support.table import read_table

pytestmark = [pytest.mark.install, pytest.mark.xdist_group("install")]

PROJECT = Path(__file__).resolve().parents[2]
TABLE = read_table(PROJECT / "csrc" / "kernel_table.txt")
# The first of each pass. They serve head size 64 in fp16.
KERNELS = [
    next(kernel.name for kernel in TABLE if kernel.name.startswith(f"sm90_{name}_d64"))
    for name in ("forward", "backward")
]
SMALL_BUILD = {"FLASHATTN_EXT_ROWS": f"({'|'.join(KERNELS)})$", "TORCH_CUDA_ARCH_LIST": "9.0"}
OFFLINE = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"]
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
PRINT_LOCATION = "import flashattn_ext; print(flashattn_ext.__file__)"
# A plan takes torch's tensors through the compiled module and the library, and needs no GPU.
PLAN_FOR_HOPPER = f"""
import torch
from flashattn_ext import explain

q = torch.empty(8, 4096, 32, 64, dtype=torch.float16)  # enough for the largest tiles
plans = explain(q, q, q, compute_capability=90)
assert [plans.forward.kernel, plans.backward.kernel] == {KERNELS}, plans
"""


def run_python(*arguments, cwd, python=sys.executable, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("FLASHATTN_EXT_")}
    result = subprocess.run(
        [python, *arguments],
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
    def of(cls, what, target, options=OFFLINE, **variables):
        command = ["-m", "pip", "install", "--verbose", *options, "--target", target, what]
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
def no_toolkit(tmp_path_factory):
    return {"CUDA_HOME": str(tmp_path_factory.mktemp("no_toolkit"))}


@pytest.fixture(scope="module")
def without_nvcc(sdist, no_toolkit, tmp_path_factory):
    return Install.of(sdist, tmp_path_factory.mktemp("cpu"), **no_toolkit)


@pytest.fixture(scope="module")
def compilers():
    try:
        toolchain.find_cuda()
        toolchain.find_cutlass(PROJECT)
    except (NoCudaError, BuildError) as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="module")
def wheel(sdist, compilers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run_python("-m", "pip", "wheel", *OFFLINE, sdist, cwd=folder, **SMALL_BUILD)
    [built] = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def with_kernels(wheel, tmp_path_factory):
    return Install.of(wheel, tmp_path_factory.mktemp("cuda"))


@pytest.fixture(scope="session")
def downloads(request):
    if not request.config.getoption("full"):
        pytest.skip("fetches torch, and so runs only with --full")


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
    assert str(without_nvcc.package) in without_nvcc.python("-c", ATTENTION_ON_CPU + PRINT_LOCATION)


@pytest.mark.parametrize("group", ["vllm.general_plugins", "sglang.srt.plugins"])
def test_an_engine_finds_its_plugin(without_nvcc, group):
    """Loading it imports no engine. tests/engines shows what the engine then does with it."""
    script = f"""
import sys
from importlib.metadata import distribution

(plugin,) = distribution("flashattn_ext").entry_points.select(group={group!r})
print(plugin.load().__code__.co_filename)
assert not {{"vllm", "sglang"}} & set(sys.modules)
"""
    assert str(without_nvcc.package / "integrations") in without_nvcc.python("-c", script)


def test_install_without_nvcc_says_why_it_has_no_c_library(without_nvcc):
    script = """
import flashattn_ext

for folder in (flashattn_ext.get_include, flashattn_ext.get_library_dir):
    try:
        folder()
    except NotImplementedError as error:
        print(error)
"""
    assert without_nvcc.python("-c", script).count("no C library: nvcc was not found") == 2


def test_install_from_a_git_url(source, no_toolkit, tmp_path):
    if shutil.which("git") is None:
        pytest.skip("needs git")
    repository = shutil.copytree(source, tmp_path / "repository", ignore=BUILD_PRODUCTS)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", repository]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    install = Install.of(f"git+{repository.as_uri()}", tmp_path / "site", **no_toolkit)
    assert str(install.package) in install.python("-c", ATTENTION_ON_CPU + PRINT_LOCATION)


def test_only_the_typed_package_is_installed(without_nvcc):
    folders = {path.name for path in without_nvcc.site.iterdir() if path.suffix != ".dist-info"}
    assert folders == {"flashattn_ext"}
    assert (without_nvcc.package / "py.typed").exists()


def test_sdist_builds_the_chosen_kernels(with_kernels):
    info = with_kernels.build_info
    assert (info["cuda"], info["reason"], info["capabilities"]) == (True, "", [90])
    script = """
import ctypes
from flashattn_ext import _C

kernel_name = ctypes.CDLL(_C.__file__).fae_kernel_name
kernel_name.restype = ctypes.c_char_p
print([kernel_name(0).decode(), kernel_name(1).decode()], kernel_name(2))
"""
    assert f"{KERNELS} None" in with_kernels.python("-c", script + PLAN_FOR_HOPPER)


def test_the_wheel_holds_the_c_library(with_kernels):
    script = "import flashattn_ext as f; print(f.get_include(), f.get_library_dir(), sep='\\n')"
    include, lib = map(Path, with_kernels.python("-c", script).splitlines()[-2:])
    assert include.parent == lib.parent == with_kernels.package
    assert {path.name for folder in (include, lib) for path in folder.rglob("*.*")} == {
        "flashattn_ext.h",
        "libflashattn_ext.so",
        "libflashattn_ext.a",
        "flashattn_ext-config.cmake",
        "flashattn_ext-config-version.cmake",
    }


def test_the_module_works_beside_another_copy_of_the_library(with_kernels, tmp_path):
    """As in an engine that links the library and embeds Python. The first copy serves both."""
    copy = shutil.copy(with_kernels.package / "lib" / "libflashattn_ext.so", tmp_path)
    load = f"import ctypes; ctypes.CDLL({copy!r}, ctypes.RTLD_GLOBAL)"
    with_kernels.python("-c", load + PLAN_FOR_HOPPER)


def test_module_needs_neither_libtorch_nor_a_cuda_library(with_kernels):
    [module] = with_kernels.package.glob("_C.*.so")
    dynamic_section = subprocess.check_output(["readelf", "--dynamic", module], text=True)
    assert "libc.so" in dynamic_section
    for library in ("libtorch", "libc10", "libcuda"):
        assert library not in dynamic_section


def test_module_loads_without_torch(with_kernels):
    [module] = with_kernels.package.glob("_C.*.so")
    script = f"""
import importlib.util, sys

importlib.util.module_from_spec(importlib.util.spec_from_file_location("_C", {str(module)!r}))
assert "torch" not in sys.modules
"""
    with_kernels.python("-c", script)


def test_import_before_torch_leaves_cuda_alone(with_kernels):
    first = "import flashattn_ext, torch; assert not torch.cuda.is_initialized()"
    with_kernels.python("-c", first + ATTENTION_ON_CPU)


def test_install_with_build_isolation(downloads, compilers, sdist, tmp_path):
    """pip builds against the newest torch, whichever one runs the result."""
    install = Install.of(sdist, tmp_path / "site", ["--no-deps", "--no-cache-dir"], **SMALL_BUILD)
    assert "Installing build dependencies" in install.log
    install.python("-c", ATTENTION_ON_CPU + PLAN_FOR_HOPPER)


@pytest.mark.parametrize("version", ["2.11", "2.12", "2.13", "2.14", "2.15", "2.16"])
def test_one_wheel_serves_every_torch(downloads, wheel, version):
    with tempfile.TemporaryDirectory() as folder:  # pytest would keep its gigabytes
        run_python("-m", "venv", "venv", cwd=folder)
        there = {"cwd": folder, "python": Path(folder, "venv", "bin", "python")}
        install = ["install", "--no-compile", "--no-cache-dir", f"torch=={version}.*", wheel]
        run_python("-m", "pip", *install, **there)
        script = ATTENTION_ON_CPU + PLAN_FOR_HOPPER + "print('torch', torch.__version__)"
        assert f"torch {version}." in run_python("-c", script, **there)
