"""Each folder of csrc/ includes only from itself and from the layers below it."""

import posixpath
import re
from pathlib import Path, PurePosixPath

import pytest

CSRC = Path(__file__).parents[2] / "csrc"

# From the bottom up. The folders of one layer do not include each other.
LAYERS = [
    {"include"},
    {"common/util"},
    {"common/ptx"},
    {"common/problem"},
    {"common/schedule"},
    {"common/params"},
    {"common/attention"},
    {"common/pipeline", "common/mma_sync"},
    {"kernels"},
    {"plan"},
    {"api"},
    {"python"},
]
LEVELS = {folder: level for level, folders in enumerate(LAYERS) for folder in folders}

# The one file that includes from folders below its own, since it chooses between their kernels.
CHOOSER = PurePosixPath("kernels/sm90/backward/kernel.cuh")

SOURCES = sorted(
    PurePosixPath(path.relative_to(CSRC))
    for path in CSRC.rglob("*")
    if path.suffix in (".h", ".cuh", ".cpp", ".cu")
)


def layer_of(path):
    return next((folder for folder in LEVELS if path.is_relative_to(folder)), None)


def resolve(path, name):
    """As the compiler searches: beside the file, in csrc/, and in csrc/include/."""
    places = (posixpath.normpath(posixpath.join(f, name)) for f in (path.parent, "", "include"))
    return next((PurePosixPath(place) for place in places if (CSRC / place).is_file()), None)


def fault(path, included):
    """Why `path` may not include that file, or None."""
    if included not in SOURCES:
        return "is not a source in csrc/"
    if path.suffix in (".h", ".cpp") and included.suffix == ".cuh":
        return "is device code, and this file must compile for the host"
    own, other = layer_of(path), layer_of(included)
    if own != other:
        return None if LEVELS[other] < LEVELS[own] else "is not in a lower layer"
    if own != "kernels" or path.is_relative_to(included.parent):
        return None
    if path == CHOOSER and included.parent.parent == path.parent:
        return None
    return "belongs to another kernel"


def faults(path, source):
    found = []
    for bracket, name in re.findall(r'^\s*#\s*include\s*(["<])(.+?)[">]', source, re.M):
        included = resolve(path, name)
        is_another_librarys = bracket == "<" and included is None
        if not is_another_librarys and (reason := fault(path, included)):
            found.append(f"{name} {reason}")
    return found


def test_every_source_has_a_layer():
    assert {layer_of(path) for path in SOURCES} == set(LEVELS)


@pytest.mark.parametrize("path", SOURCES, ids=str)
def test_includes_go_down(path):
    assert faults(path, (CSRC / path).read_text(encoding="utf-8")) == []


@pytest.mark.parametrize(
    ("path", "included", "reason"),
    [
        ("common/schedule/new.h", '"common/params/forward.h"', "lower layer"),
        ("common/schedule/new.h", '"../params/forward.h"', "lower layer"),
        ("plan/new.cpp", "<api/call.h>", "lower layer"),
        ("common/mma_sync/new.cuh", '"common/pipeline/pipeline.cuh"', "lower layer"),
        ("common/problem/new.h", '"common/util/warp.cuh"', "device code"),
        ("kernels/decode/new.cuh", '"kernels/sm80/forward/kernel.cuh"', "another kernel"),
        ("kernels/sm90/forward/new.cuh", '"kernels/sm90/forward/fp8/kernel.cuh"', "another kernel"),
        ("kernels/sm100/new.cuh", '"../../../tests/plan/rules.cpp"', "not a source"),
        ("kernels/sm100/new.cuh", '"tests/plan/rules.cpp"', "not a source"),
    ],
)
def test_a_forbidden_include_is_found(path, included, reason):
    (found,) = faults(PurePosixPath(path), f"#include {included}\n")
    assert reason in found
