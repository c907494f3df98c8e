"""Absorbed MLA and sparse attention as a C99 program sees them. The cases are in c_api_mla.c."""

import ctypes
from pathlib import Path

import pytest
import torch
from support.build import needs_build
from support.c_library import CTensor, compile_c, library_for, link_flags, run_on
from support.mla import sparse

SOURCE = Path(__file__).with_name("c_api_mla.c")
WORKSPACE_BYTES = 128 << 20

pytestmark = [needs_build, pytest.mark.families("sm80-99k")]


@pytest.fixture
def caller(family, tmp_path):
    flags = link_flags(library_for(family, "sm80_(decode|prefill)_d576v512.*bf16"))
    return ctypes.CDLL(compile_c(tmp_path / "mla.so", SOURCE, "-shared", "-fPIC", *flags))


def assert_passed(line):
    __tracebackhide__ = True
    assert line == 0, f"{SOURCE.name}:{line}: {SOURCE.read_text().splitlines()[line - 1]}"


@pytest.mark.parametrize("call", ["mla", "sparse"])
def test_bad_arguments(family, caller, call):
    if not family.simulator and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("plans for Hopper, which this build may lack")
    assert_passed(getattr(caller, f"bad_{call}_arguments_get_a_status_and_a_message")())


def test_lists_with_qv_and_a_descale(family, caller):
    call = sparse(family, torch.bfloat16, 3, 50, d=512, e4m3=True)
    stored, descale = call.v, torch.full((1,), 0.5, device=family.device)
    call.k = call.v = stored.bfloat16() / 2
    workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=family.device)

    def attend(q, k, v, indices, return_lse):
        results = family.empty(q.shape, q.dtype), family.empty((8, 3), torch.float32)
        tensors = [q, stored, descale, indices, *results]
        described = (CTensor * len(tensors))(*map(CTensor.of, tensors))
        memory = ctypes.c_void_p(workspace.data_ptr()), ctypes.c_size_t(WORKSPACE_BYTES)
        assert_passed(
            run_on(
                family, lambda: caller.attend_to_lists(described, *memory), [*tensors, workspace]
            )
        )
        return results

    call.check(attend)
