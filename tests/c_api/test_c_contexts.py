"""A C program that resets its device, and uses a second context. It is contexts.c."""

import subprocess
from pathlib import Path

import pytest
import simulator
from support.build import needs_build
from support.c_library import CACHE_KERNELS, compile_c, link_flags, shared_library

from build_support import toolchain
from build_support.recipe import system_includes

pytestmark = [
    needs_build,
    pytest.mark.skipif(not simulator.is_available(), reason="needs nvcc and the CUTLASS headers"),
]

SOURCE = Path(__file__).parent / "contexts.c"
STEPS = ["first", "after a reset", "in a second context", "back in the first"]


def assert_attends_in_every_context(folder, *libraries):
    cuda = toolchain.find_cuda()
    flags = [*system_includes(cuda.include_dirs), *(f"-L{each}" for each in cuda.library_dirs)]
    program = compile_c(folder / "contexts", *flags, SOURCE, *libraries)
    result = subprocess.run([program], capture_output=True, text=True)
    assert (result.stdout.splitlines(), result.returncode) == (STEPS, 0), result.stderr


@pytest.mark.gpu
def test_on_the_gpu(tmp_path):
    system = ["-lcudart_static", "-lstdc++", "-ldl", "-lpthread", "-lrt"]
    assert_attends_in_every_context(tmp_path, *link_flags(shared_library()), *system)


def test_in_the_simulator(tmp_path):
    library = simulator.Build().library(CACHE_KERNELS)
    assert_attends_in_every_context(tmp_path, library, simulator.build.runtime())
