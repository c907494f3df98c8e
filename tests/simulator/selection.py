"""Which tests run in the simulator, and which cannot."""

import functools
import re
from typing import Any, NoReturn

import pytest
import torch

from simulator.build import is_available

# Tests that need real CUDA, or inputs too large to make, by the start of their short ids.
_NEED_A_GPU = (
    "test_commands.py",
    "test_distributed.py",
    "test_dropout.py::test_each_replay",
    "test_errors.py::test_a_tensor_on_another_device",
    "test_examples.py",
    "test_index_width.py",
    "test_mask_against_flash.py",
    "test_mask_errors.py::test_a_block_mask_on_another_device",
    "test_mask_errors.py::TestEitherArgument::test_another_device",
    "test_mask_pytorch.py::TestCuda::test_a_mask_that_is_built_during_capture",
    "test_mask_sizes.py",
    "test_memory.py",
    "test_sdpa_enable.py::test_float32_on_a_gpu",
    "test_sdpa_flash_ops.py",
)
_REAL_CUDA = (
    "Stream",
    "current_stream",
    "get_rng_state",
    "reset_peak_memory_stats",
    "set_sync_debug_mode",
)

# What a machine without a GPU runs unasked, beside the tests marked `simulated`: these cases, in
# bf16, of two families. They share their kernels, and each further one costs seconds of compiling.
_DEFAULT_FAMILIES = ("sm90", "sm80")
_DEFAULT_CASES = (
    r"test_smoke.py::test_(backward|packed)",
    r"test_backward_plans.py::test_partials_of_dq",
    r"test_bad_indices.py",
    r"test_cache_masks.py::test_a_mixed_batch",
    r"test_empty.py::test_(empty|sinks|sequences|tokens_before)",
    r"test_empty.py::test_junk.*d=(64|128)",
    r"test_mask_ragged.py::test_masks.*-(64|256)\]",
    r"test_mask_ragged.py::test_biases.*-False-64\]",
    r"test_mask_ragged.py::test_lists_of_several_groups",
    r"test_mask_values.py.*test_between_the_ranges",
    r"test_mla.py::test_every_family",
    r"test_sparse.py::test_(every_family|a_bad_slot.*-8\])",
    r"test_wide_forward.py::test_every_family",
    r"test_ragged.py::test_dense.*(-8|104)\]",
    r"test_ragged.py::test_packed_with_every_option.*128, 128",
    r"test_varlen.py::test_(rows_past|strided)",
)


def is_simulated(item: pytest.Item) -> bool:
    """For a case of a GPU family."""
    if item.config.getoption("simulate"):
        return True
    if item.config.getoption("require_gpu") or torch.cuda.is_available():
        return False
    chosen = item.get_closest_marker("simulated") or _is_default(item)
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


def _is_default(item: pytest.Item) -> bool:
    parameters = item.callspec.params
    return (
        parameters["family"] in _DEFAULT_FAMILIES
        and parameters.get("dtype", torch.bfloat16) == torch.bfloat16
        and any(re.match(pattern, _short_id(item)) for pattern in _DEFAULT_CASES)
    )


def _short_id(item: pytest.Item) -> str:
    """The test's id without its folders, such as "test_smoke.py::test_packed[sm90-bf16]"."""
    return item.nodeid[item.nodeid.index(item.path.name) :]
