"""Which tests run in the simulator, and which cannot."""

import functools
import re
from typing import Any, NoReturn

import pytest
import torch

from simulator.build import is_available

# Tests that need real CUDA, or inputs too large to make, by the start of their ids.
_NEED_A_GPU = (
    "test_commands.py",
    "test_distributed.py",
    "test_examples.py",
    "test_index_width.py",
    "test_memory.py",
)
_REAL_CUDA = ("Stream", "current_stream", "reset_peak_memory_stats", "set_sync_debug_mode")

# What a machine without a GPU runs unasked, beside the tests marked `simulated`. Each new kernel
# in this set costs seconds of compiling.
_ALWAYS = re.compile(r"test_smoke\.py::test_packed\[(sm90|sm80)-bf16\]")


def is_simulated(item: pytest.Item) -> bool:
    """For a case of a GPU family."""
    if item.config.getoption("simulate"):
        return True
    if item.config.getoption("require_gpu") or torch.cuda.is_available():
        return False
    chosen = item.get_closest_marker("simulated") or _ALWAYS.fullmatch(_short_id(item))
    return bool(chosen) and is_available()


def reason_to_skip(item: pytest.Item) -> str | None:
    """For a simulated case."""
    if item.get_closest_marker("simulated"):
        return None
    if item.get_closest_marker("big") or _short_id(item).startswith(_NEED_A_GPU):
        return "needs a real GPU"
    return None


def skip_at_real_cuda(patch: pytest.MonkeyPatch) -> None:
    def skip(name: str, *_: Any, **__: Any) -> NoReturn:
        pytest.skip(f"needs a real GPU for torch.cuda.{name}")

    for name in _REAL_CUDA:
        patch.setattr(torch.cuda, name, functools.partial(skip, name))


def _short_id(item: pytest.Item) -> str:
    return item.nodeid.removeprefix("tests/")
