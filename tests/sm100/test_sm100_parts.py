"""The sm100 kernel's build, descriptors and polynomial, and the model's reading of descriptors."""

import ctypes
import math
import re
import runpy
import subprocess

import pytest
import simulator
import torch
from support.accuracy import assert_equal
from support.sm100 import PROJECT, SOURCES, skip_unless_modelled
from support.storage import E4M3

from build_support import toolchain
from build_support.errors import BuildError
from build_support.recipe import system_includes
from build_support.table import read_table
from build_support.targets import MODEL_VARIABLE, Targets, choose_targets

CSRC = PROJECT / "csrc"
KERNELS = [k for k in read_table(CSRC / "kernel_table.txt") if k.row.arch == "sm100"]
PROBES = PROJECT / "tests" / "sm100" / "model" / "probes.cu"

pytestmark = pytest.mark.families("sm100")
needs_toolkit = pytest.mark.skipif(not simulator.is_available(), reason="needs nvcc and CUTLASS")


def includes():
    others = [toolchain.find_cutlass(PROJECT), *toolchain.find_cuda().include_dirs]
    return [f"-I{CSRC}", f"-I{CSRC / 'include'}", *system_includes(others)]


@pytest.mark.parametrize(
    ("arch_list", "nvcc_knows", "modelled", "code"),
    [
        ("10.0", {100, 103}, "", "sm_100f"),
        ("10.3", {100, 103}, "", "sm_100f"),
        ("10.0", {100}, "", None),
        ("8.0;9.0;12.0", {80, 90, 103, 120}, "", None),
        ("9.0", {90}, "1", "sm_90a"),
    ],
)
def test_which_builds_hold_the_kernels(monkeypatch, arch_list, nvcc_knows, modelled, code):
    monkeypatch.setenv(MODEL_VARIABLE, modelled)
    targets = choose_targets(arch_list, nvcc_knows)
    assert {targets.need(kernel) for kernel in KERNELS} == {code is not None}
    if code:
        gencode, *flags = targets.kernel_gencode(KERNELS[0].row)
        assert gencode.endswith(code) and bool(flags) == bool(modelled)


def test_the_model_is_never_built_for_blackwell(monkeypatch):
    monkeypatch.setenv(MODEL_VARIABLE, "1")
    with pytest.raises(BuildError, match=rf"{MODEL_VARIABLE} is set.*10\.0"):
        choose_targets("9.0;10.0", {90, 100})


@needs_toolkit
def test_descriptors_equal_cutes(tmp_path):
    shapes = {
        "KERNEL({type},{head_dim},{head_dim_v},{tile_kv})".format(
            type="e4m3" if kernel.row.e4m3_inputs else kernel.dtype, **kernel.row.numbers
        )
        for kernel in KERNELS
    }
    source, program = PROJECT / "tests" / "sm100" / "sm100_descriptors.cpp", tmp_path / "compare"
    command = ["c++", "-std=c++20", *includes(), f"-DKERNELS={' '.join(sorted(shapes))}"]
    subprocess.run([*command, source, "-o", program], check=True)
    result = subprocess.run([program], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert int(result.stderr) >= 19 * len(shapes)


def test_the_coefficients_are_the_scripts():
    fitted = runpy.run_path(str(PROJECT / "scripts" / "fit_exp2.py"))["fit"]()
    written = re.search(r"kCoefficients\[\] = \{(.*?)\}", (SOURCES / "exp2.cuh").read_text())[1]
    assert_equal(torch.tensor([float(x) for x in written.replace("f", "").split(",")]), fitted)


@pytest.fixture(scope="module")
def gpu_probes(tmp_path_factory):
    library = tmp_path_factory.mktemp("probes") / "probes.so"
    modelled = torch.cuda.get_device_capability() == (9, 0)
    command = [toolchain.find_cuda().nvcc, "-std=c++20", "--expt-relaxed-constexpr"]
    command += [*Targets((), models_sm100=modelled).kernel_gencode(KERNELS[0].row), *includes()]
    command += ["--use_fast_math", "-shared", "-Xcompiler=-fPIC", PROBES, "-o", library]
    subprocess.run(command, check=True)
    return ctypes.CDLL(str(library))


@pytest.fixture
def probe(family, request):
    """Calls a function of probes.cu."""

    def call(name, *arguments):
        if family.simulator:
            _, *flags = Targets((), models_sm100=True).kernel_gencode(KERNELS[0].row)
            library = simulator.load_cuda_source(PROBES, *flags, "--use_fast_math")
            status = family.simulator.call(library[name], *arguments)
        else:
            words = [ctypes.c_void_p(x.data_ptr()) if torch.is_tensor(x) else x for x in arguments]
            status = request.getfixturevalue("gpu_probes")[name](*words)
        assert status == 0

    return call


@needs_toolkit
@pytest.mark.simulated
class TestPolynomial:
    @pytest.fixture
    def exp2(self, family, probe):
        def run(exponents):
            values = torch.as_tensor(exponents, dtype=torch.float32).repeat(2).to(family.device)
            probe("polynomial_exp2", values, len(values) // 2)
            return values.cpu()[: len(values) // 2]

        return run

    def test_relative_error(self, exp2):
        whole = torch.arange(-125.0, 9)
        beside = [whole.nextafter(whole + 1), whole.nextafter(whole - 1)]
        dense = [torch.linspace(-126, 8, 100_003), torch.linspace(-1, 1, 20_001)]
        x = torch.cat([*dense, *beside, torch.tensor([1e-30, -1e-30, -1e-8])])
        assert (exp2(x) / x.double().exp2() - 1).abs().max() <= 1.5e-4

    def test_whole_exponents_are_exact(self, exp2):
        x = torch.arange(-126.0, 16)
        assert_equal(exp2(x), x.exp2())

    def test_what_is_too_small_gives_zero(self, exp2):
        assert_equal(exp2([-math.inf, -3e38, -1e9, -4194304.5, -300, -127.5, -127, -126.5]), 0)

    def test_nan_stays(self, exp2):
        assert exp2([math.nan, -math.nan]).isnan().all()


@needs_toolkit
@pytest.mark.simulated
@pytest.mark.parametrize("width", [32, 64, 128])
@pytest.mark.parametrize(
    ("element", "is_mn_major"),
    [(torch.float16, False), (torch.float16, True), (E4M3, False)],
    ids=["fp16 K-major", "fp16 MN-major", "e4m3 K-major"],
)
def test_the_model_reads_the_operand_that_wgmma_reads(family, probe, element, is_mn_major, width):
    skip_unless_modelled(family)
    tile = family.randn((32768 // element.itemsize,), torch.float32).to(element)
    swizzle = {128: 2, 64: 4, 32: 6}[width]
    # The second MMA of a chain; and strides that are dense, and then not.
    start = 16 * width if is_mn_major else 32 % width
    for leading, stride in ((32 * width, 8 * width), (48 * width, 16 * width)):
        fields = {0: start // 16, 16: leading // 16, 32: stride // 16, 46: 1, 61: swizzle}
        descriptor = ctypes.c_uint64(sum(value << bit for bit, value in fields.items()))
        by_wgmma = family.empty((64, 128), torch.float32)
        by_model = family.empty((128, 8), torch.float32)
        probe("read_operand", tile, descriptor, is_mn_major, element is E4M3, by_wgmma, by_model)
        operand = by_model.view(element).float()
        assert len(operand.unique()) > 50
        assert_equal(operand, by_wgmma[: operand.shape[1]].T)
