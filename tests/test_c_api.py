"""The C API as a C99 program sees it. The cases are in host/c_api.c."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest
from support.build import needs_build, skip_unless_built_for

from flashattn_ext._paths import get_include, get_library_dir

pytestmark = needs_build

SOURCE = Path(__file__).parent / "host" / "c_api.c"


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    skip_unless_built_for(90)
    compiler = shutil.which("cc")
    if compiler is None:
        pytest.skip("needs a C compiler")
    built = tmp_path_factory.mktemp("c_api") / "caller.so"
    flags = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    library = [f"-L{get_library_dir()}", f"-Wl,-rpath,{get_library_dir()}", "-lflashattn_ext"]
    subprocess.run(
        [compiler, *flags, f"-I{get_include()}", SOURCE, *library, "-o", built], check=True
    )
    return ctypes.CDLL(built)


@pytest.mark.parametrize(
    "case",
    [
        "plans_need_no_memory_and_no_gpu",
        "older_structs_take_defaults_and_newer_ones_are_refused",
        "bad_arguments_get_a_status_and_a_message",
        pytest.param("a_workspace_query_covers_smaller_calls", marks=pytest.mark.gpu),
        pytest.param("too_small_a_workspace_is_refused", marks=pytest.mark.gpu),
    ],
)
def test_from_c(caller, case):
    line = getattr(caller, case)()
    assert line == 0, f"{SOURCE.name}:{line}: {SOURCE.read_text().splitlines()[line - 1]}"
