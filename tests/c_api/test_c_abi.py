"""The header keeps the binary interface of version 0.1.0. These tests need no build."""

import subprocess
from pathlib import Path

import pytest
from support import c_library

ASSERTIONS = Path(__file__).with_name("abi_0_1_0.c")
HEADER = Path(__file__).parents[2] / "csrc" / "include" / "flashattn_ext.h"


@pytest.fixture
def compile_against(tmp_path, monkeypatch):
    """Compiles the assertions against the text of a header, in place of the installed header."""
    monkeypatch.setattr(c_library, "get_include", lambda: tmp_path)

    def compile_assertions(text):
        (tmp_path / HEADER.name).write_text(text)
        return c_library.compile_c(tmp_path / "abi.o", "-std=c11", "-c", ASSERTIONS)

    return compile_assertions


def test_every_field_and_constant_keeps_its_place(compile_against):
    assert compile_against(HEADER.read_text()).exists()


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("fae_tensor dq, dk, dv;", "fae_tensor dk, dq, dv;", "fae_backward_args.dq has moved"),
        ("} fae_tensor;", "int64_t added; } fae_tensor;", "fae_tensor has changed its size"),
        ("FAE_INT64 = 5", "FAE_INT64 = 7", "FAE_INT64 has changed its value"),
    ],
)
def test_a_change_is_noticed(compile_against, capfd, right, wrong, message):
    with pytest.raises(subprocess.CalledProcessError):
        compile_against(HEADER.read_text().replace(right, wrong))
    assert message in capfd.readouterr().err
