"""Masks, schedules and main-loop orders: the kernels' own headers, compiled for the host."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent / "rules.cpp"
CSRC = Path(__file__).parents[2] / "csrc"


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    compiler = shutil.which("c++")
    if compiler is None:
        pytest.skip("needs a C++ compiler")
    program = tmp_path_factory.mktemp("host") / "rules"
    # -ftrapv ends the program at any signed overflow.
    subprocess.run(
        [
            compiler,
            "-std=c++20",
            "-ftrapv",
            f"-I{CSRC}",
            f"-I{CSRC}/include",
            SOURCE,
            "-o",
            program,
        ],
        check=True,
    )
    return program


@pytest.mark.parametrize("name", re.findall(r"^void (\w+)\(\)", SOURCE.read_text(), re.MULTILINE))
def test_property(rules, name):
    result = subprocess.run([rules, name], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(result.stdout) > 1000, "the property checked next to nothing"
