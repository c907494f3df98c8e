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

TRAINING, SERVING, OVERLAP, MASKS = (
    Path(__file__).parent / f"c_api{end}.c" for end in ("", "_serving", "_overlap", "_masks")
)
# What Hopper runs on bf16 heads of size 64 with an aligned bias.
BIAS_KERNELS = "(sm90_.*_d64v64.*bf16_plain_bias|dbias_d64v64.*bf16_plain)$"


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
    return {source: load(source, shared_library(), folder) for source in (TRAINING, SERVING, MASKS)}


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


@pytest.mark.parametrize("call", ["cache", "append", "write", "merge"])
def test_bad_serving_arguments(callers, call):
    case = getattr(callers[SERVING], f"bad_{call}_arguments_get_a_status_and_a_message")
    assert_passed(SERVING, case())


@pytest.mark.parametrize(
    "case",
    [
        "bad_bool_masks_are_refused",
        "bad_blocks_are_refused",
        "bad_ranges_are_refused",
        "bad_biases_are_refused",
        "bad_packing_is_refused",
        "calls_that_take_no_mask_or_bias_are_refused",
        "older_structs_have_no_mask_or_bias",
        "only_an_aligned_bias_is_loaded_by_tma",
        pytest.param("a_workspace_query_covers_smaller_calls", marks=pytest.mark.gpu),
    ],
)
def test_mask_and_bias_arguments(callers, case):
    assert_passed(MASKS, getattr(callers[MASKS], case)())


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


@pytest.mark.simulated
@pytest.mark.families("sm80-99k")
class TestMasksAndBiases:
    # The fields of `tensors` in c_api_masks.c.
    FIELDS = "q k v dout out lse dq dk dv mask blocks patterns ranges bias dbias workspace"

    @pytest.fixture
    def caller(self, family, tmp_path):
        return load(MASKS, library_for(family, BIAS_KERNELS), tmp_path)

    def test_a_result_must_not_overlap_them(self, family, caller):
        assert_passed(MASKS, run_on(family, caller.results_must_not_overlap_a_mask_or_bias, []))

    @staticmethod
    def expected(inputs, mask, dtype):
        q, k, v, bias = leaves = [
            inputs[name].to(dtype, copy=True).requires_grad_() for name in ("q", "k", "v", "bias")
        ]
        out, _ = reference.dense_attention(q, k, v, attn_mask=mask, attn_bias=bias)
        gradients = torch.autograd.grad(out, leaves, inputs["dout"].to(dtype))
        return dict(
            zip(("out", "dq", "dk", "dv", "dbias"), (out.detach(), *gradients), strict=True)
        )

    @pytest.mark.parametrize("form", ["bool", "blocks", "ranges"])
    def test_forward_and_backward(self, family, caller, form):
        batch, heads, queries, keys = 2, 2, 150, 200
        q_shape, kv_shape = (batch, queries, heads, 64), (batch, keys, 1, 64)
        shapes = {"q": q_shape, "k": kv_shape, "v": kv_shape, "dout": q_shape}
        shapes["bias"] = 1, heads, queries, keys
        inputs = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
        ranges = torch.randint(-10, keys + 10, (batch, queries, 2)).sort().values.int()
        ranges[0] = ranges[0].clamp(max=100)
        key = torch.arange(keys)
        mask = ((ranges[..., :1] <= key) & (key < ranges[..., 1:]))[:, None]
        inputs |= {"ranges": ranges} if form == "ranges" else {"mask": mask}

        results = {f"d{name}": (shapes[name], torch.bfloat16) for name in ("q", "k", "v", "bias")}
        results["out"] = q_shape, torch.bfloat16
        results["lse"] = (batch, heads, queries), torch.float32
        results["workspace"] = 4 << 20, torch.float32
        if form == "blocks":
            results["blocks"] = (batch, 1, 3, 4), torch.int32
            results["patterns"] = (batch * 3 * 4, 256), torch.int32
        tensors = {name: family.guards.copy(x.to(family.device)) for name, x in inputs.items()}
        tensors |= {name: family.guards.allocate(*x, family.device) for name, x in results.items()}
        fields = [CTensor.of(tensors.get(name)) for name in self.FIELDS.split()]
        given = (CTensor * len(fields))(*fields)
        line = run_on(family, lambda: caller.attend_and_differentiate(given), [*tensors.values()])
        assert_passed(MASKS, line)

        plain = self.expected(inputs, mask, torch.bfloat16)
        accuracy.assert_within(
            **{
                name: (tensors[name].cpu(), x, accuracy.bound(x, plain[name], torch.bfloat16))
                for name, x in self.expected(inputs, mask, torch.float64).items()
            }
        )
