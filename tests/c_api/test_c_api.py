"""The C API as a C99 program sees it. The cases are in c_api*.c."""

import ctypes
from pathlib import Path

import pytest
import torch
from support import accuracy, reference
from support.build import needs_build, skip_unless_built_for
from support.c_library import (
    CACHE_KERNELS,
    CTensor,
    compile_c,
    library_for,
    link_flags,
    run_on,
    shared_library,
)

pytestmark = needs_build

TRAINING, SERVING, OVERLAP = (
    Path(__file__).parent / f"c_api{end}.c" for end in ("", "_serving", "_overlap")
)


def load(source, library, folder):
    flags = ["-shared", "-fPIC", *link_flags(library)]
    return ctypes.CDLL(compile_c(folder / f"{source.stem}.so", source, *flags))


def assert_passed(source, line):
    __tracebackhide__ = True
    assert line == 0, f"{source.name}:{line}: {source.read_text().splitlines()[line - 1]}"


@pytest.fixture(scope="module")
def callers(tmp_path_factory):
    skip_unless_built_for(90)
    folder = tmp_path_factory.mktemp("c_api")
    return {source: load(source, shared_library(), folder) for source in (TRAINING, SERVING)}


@pytest.mark.parametrize(
    "case",
    [
        "plans_need_no_memory_and_no_gpu",
        "older_structs_take_defaults_and_newer_ones_are_refused",
        "a_caller_of_version_0_1_0_still_works",
        "bad_arguments_get_a_status_and_a_message",
        pytest.param("a_workspace_query_covers_smaller_calls", marks=pytest.mark.gpu),
        pytest.param("too_small_a_workspace_is_refused", marks=pytest.mark.gpu),
    ],
)
def test_from_c(callers, case):
    assert_passed(TRAINING, getattr(callers[TRAINING], case)())


@pytest.mark.parametrize("call", ["cache", "append", "merge"])
def test_bad_serving_arguments(callers, call):
    case = getattr(callers[SERVING], f"bad_{call}_arguments_get_a_status_and_a_message")
    assert_passed(SERVING, case())


@pytest.mark.simulated
@pytest.mark.families("sm80-99k")
@pytest.mark.parametrize("call", ["forward", "backward", "append", "merge", "quantize"])
def test_a_result_must_not_overlap_another_argument(family, tmp_path, call):
    library = library_for(family, f"{CACHE_KERNELS}|sm90_backward_d64v64.*bf16_plain$")
    case = getattr(load(OVERLAP, library, tmp_path), f"{call}_is_refused")
    assert_passed(OVERLAP, run_on(family, case, []))


@pytest.mark.simulated
@pytest.mark.families("sm80-99k")
class TestOnAnyGpu:
    @pytest.fixture
    def caller(self, family, tmp_path):
        return load(SERVING, library_for(family), tmp_path)

    def test_a_workspace_query_covers_smaller_cache_calls(self, family, caller):
        assert_passed(
            SERVING, run_on(family, caller.a_workspace_query_covers_smaller_cache_calls, [])
        )

    @pytest.mark.parametrize("new_tokens", [1, 40])
    def test_keys_and_values_in_one_pool_with_a_table_each(self, family, caller, new_tokens):
        lengths, kv_heads, page_size, pages_each = [47, 0, 20], 2, 16, 6
        batch = len(lengths)
        q = torch.randn(batch, new_tokens, 4, 64).bfloat16()
        kv = torch.randn(batch, 2, pages_each * page_size, kv_heads, 64).bfloat16()
        new = torch.stack([kv[b, :, n : n + new_tokens] for b, n in enumerate(lengths)])
        tables = torch.randperm(batch * 2 * pages_each).view(batch, 2, pages_each)

        def pool_with(counts):
            filled = kv.clone()
            for b, count in enumerate(counts):
                filled[b, :, count:] = torch.nan
            pages = filled.view(-1, page_size, kv_heads, 64).transpose(1, 2)
            return pages[tables.flatten().argsort()].contiguous()

        ends = [n + new_tokens for n in lengths]
        inputs = q, new[:, 0], new[:, 1], pool_with(lengths), tables.int()
        tensors = [
            family.guards.copy(x.to(family.device)) for x in (*inputs, torch.tensor(lengths).int())
        ]
        for shape, dtype in ((batch, torch.int32), (q.shape, q.dtype), (4 << 20, torch.float32)):
            tensors.append(family.guards.allocate(shape, dtype, family.device))
        pointers = [ctypes.pointer(CTensor.of(tensor)) for tensor in tensors]
        assert_passed(
            SERVING,
            run_on(family, lambda: caller.append_and_attend_in_one_pool(*pointers), tensors),
        )

        pool, out = tensors[3].cpu(), tensors[7].cpu()
        accuracy.assert_equal(pool, pool_with(ends), "pool")
        for b, end in enumerate(ends):
            operands = q[b : b + 1], *kv[b, :, None, :end]
            plain, _ = reference.dense_attention(*operands, causal=True)
            exact, _ = reference.dense_attention(*(x.double() for x in operands), causal=True)
            accuracy.assert_within(
                out=(out[b : b + 1], exact, accuracy.bound(exact, plain, q.dtype))
            )
