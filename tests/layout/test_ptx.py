"""Inline PTX stays in the lowest layers of csrc/. Above them, asm is only a compiler fence."""

import re
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[2] / "csrc"

# util/ lies below ptx/ and cannot include it. The tests replace tcgen05.cuh as a whole by an
# emulator, so that header keeps its own instructions.
MAY_HOLD_PTX = ("common/util/", "common/ptx/", "kernels/sm100/tcgen05.cuh")

COMMENT = re.compile(r"//.*|/\*[\s\S]*?\*/")
ASM = re.compile(r"\b(?:asm|__asm__)\b")
FENCE = re.compile(r'\w+(?:\s+volatile)?\s*\(\s*""\s*[:)]')


def has_ptx(source):
    code = COMMENT.sub("", source)
    return any(not FENCE.match(code, found.start()) for found in ASM.finditer(code))


def test_only_the_ptx_layer_holds_instructions():
    holders = [
        path.relative_to(CSRC).as_posix()
        for path in sorted(CSRC.rglob("*"))
        if path.suffix in {".h", ".cuh", ".cu", ".cpp"} and has_ptx(path.read_text())
    ]
    assert "common/ptx/memory.cuh" in holders
    strays = [path for path in holders if not path.startswith(MAY_HOLD_PTX)]
    assert not strays, "wrap each instruction in a function in csrc/common/ptx/"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));', True),
        ('asm volatile(\n    ""\n    "bar.sync 0;");', True),
        ('asm volatile("" : "+r"(lane));', False),
        ("int lane;  // no asm here", False),
    ],
)
def test_an_instruction_is_told_from_a_fence(source, expected):
    assert has_ptx(source) == expected
