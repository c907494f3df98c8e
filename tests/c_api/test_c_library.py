"""libflashattn_ext as it is packaged: its symbols, what it needs, and its CMake package."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.build import needs_build

import flashattn_ext
from flashattn_ext import get_include, get_library_dir
from flashattn_ext._backends.cuda import extension

pytestmark = needs_build

PROJECT_FILE = """
cmake_minimum_required(VERSION 3.19)
project(caller {language})
find_package(flashattn_ext {version} REQUIRED)
find_package(flashattn_ext REQUIRED)
foreach(kind shared static)
  add_executable(${{kind}} {source})
  target_link_libraries(${{kind}} flashattn_ext::${{kind}})
endforeach()
"""
# The failure is thrown and caught inside the library, which is the part that linking can break.
CALLER = r"""
#include <flashattn_ext.h>
#include <stdio.h>

int main(void) {
  const fae_status status = fae_forward(NULL, NULL, 0, NULL);
  printf("%d %s\n", fae_version() == FAE_VERSION && status == FAE_INVALID_ARGUMENT,
         fae_last_error());
  return 0;
}
"""
# The library holds its own copies of these inline functions, and their static data.
CXX_CALLER = CALLER + "#include <string>\nstd::string const text = std::to_string(sizeof(text));"


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def library(suffix):
    return Path(get_library_dir(), "libflashattn_ext").with_suffix(suffix)


def declared_functions():
    header = Path(get_include(), "flashattn_ext.h").read_text()
    return set(re.findall(r"^FAE_API [^(]*?(\w+)\(", header, re.M))


@pytest.mark.parametrize(("suffix", "scope"), [(".so", "--dynamic"), (".a", "--extern-only")])
def test_only_the_functions_of_the_header_are_visible(suffix, scope):
    listing = output_of("nm", scope, "--defined-only", library(suffix))
    visible = set(re.findall(r"^\w+ \w (\S+)$", listing, re.M))
    assert visible == declared_functions()


def test_the_shared_library_needs_only_the_system():
    dynamic_section = output_of("readelf", "--dynamic", library(".so"))
    needed = set(re.findall(r"\(NEEDED\).*\[lib([\w+]+)\.so", dynamic_section))
    assert {"c"} <= needed <= {"c", "m", "dl", "rt", "pthread", "gcc_s", "stdc++"}
    assert re.search(r"\(SONAME\).*\[libflashattn_ext\.so\]", dynamic_section)


def test_the_module_calls_the_shared_library_and_holds_no_kernel():
    module = extension.load().__file__
    assert ".nv_fatbin" not in output_of("readelf", "--sections", "--wide", module)
    through_module, direct = (ctypes.CDLL(path).fae_forward for path in (module, library(".so")))
    assert bytes(through_module) == bytes(direct)


def test_the_module_ignores_another_library_on_the_path(tmp_path):
    (tmp_path / "libflashattn_ext.so").write_text("not a library")
    load = f"import ctypes; print(ctypes.CDLL({extension.load().__file__!r}).fae_version())"
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    version = output_of(sys.executable, "-c", load, env=environment)
    assert int(version) == extension.load().version()


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    if shutil.which("cmake") is None:
        pytest.skip("needs cmake")
    prefix = tmp_path_factory.mktemp("moved") / "a b"
    shutil.copytree(get_include(), prefix / "include")
    shutil.copytree(get_library_dir(), prefix / "lib")
    return prefix


class TestCMake:
    @staticmethod
    def configure(folder, prefix, project_file):
        (folder / "CMakeLists.txt").write_text(project_file)
        command = ["cmake", "-S", folder, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={prefix}"]
        return output_of(*command)

    @pytest.mark.parametrize(
        ("language", "source", "text"),
        [("C", "main.c", CALLER), ("CXX", "main.cpp", CXX_CALLER)],
        ids=["C", "C++"],
    )
    def test_a_project_links_both_libraries(self, moved, tmp_path, language, source, text):
        (tmp_path / source).write_text(text)
        version = f"{flashattn_ext.__version__} EXACT"
        self.configure(
            tmp_path, moved, PROJECT_FILE.format(language=language, source=source, version=version)
        )
        output_of("cmake", "--build", tmp_path / "build")
        for kind in ("shared", "static"):
            assert output_of(tmp_path / "build" / kind).startswith("1 args is NULL")
        assert str(moved) in output_of("ldd", tmp_path / "build" / "shared")
        assert "flashattn_ext.so" not in output_of("ldd", tmp_path / "build" / "static")

    @pytest.mark.parametrize(
        ("request_", "found"),
        [
            ("0.0.1", 1),
            ("0.0.1 EXACT", 0),
            ("99", 0),
            ("0.0.1...{ours}", 1),
            ("0.0.1...<{ours}", 0),
            ("0.0.1...0.0.2", 0),
        ],
    )
    def test_versions(self, moved, tmp_path, request_, found):
        lines = (
            "cmake_minimum_required(VERSION 3.19)",
            "project(caller NONE)",
            f"find_package(flashattn_ext {request_.format(ours=flashattn_ext.__version__)} QUIET)",
            'message(STATUS "found ${flashattn_ext_FOUND}")',
        )
        assert f"found {found}" in self.configure(tmp_path, moved, "\n".join(lines))
