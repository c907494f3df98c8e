"""Wrong masks and biases, the calls that take neither, and what `explain` says of the rest."""

import pytest
import torch
from support.masks import with_forms
from support.storage import E4M3

import flashattn_ext as fae

BF16 = torch.bfloat16

# The checks come before the choice of a kernel.
on_cpu_and_gpu = pytest.mark.families("tiled", "sm90")


def small_call(family, **options):
    return family.dense(BF16, 10, 20, heads=4, kv_heads=2, **options)


def ones(family, shape, dtype):
    return torch.ones(shape, dtype=dtype, device=family.device)


def assert_refused(function, pattern, error=ValueError):
    __tracebackhide__ = True
    with pytest.raises(error, match=pattern) as raised:
        function()
    assert ". " in str(raised.value), "a second sentence should say what to do"


@pytest.mark.parametrize(("name", "dtype_of_it"), [("attn_mask", torch.bool), ("attn_bias", BF16)])
class TestEitherArgument:
    @on_cpu_and_gpu
    @pytest.mark.parametrize(
        "shape", [(10, 15), (20, 10), (3, 1, 10, 20), (2, 2, 10, 20), (1, 2, 4, 10, 20)], ids=str
    )
    def test_a_shape_that_does_not_broadcast(self, family, name, dtype_of_it, shape):
        call = small_call(family, **{name: ones(family, shape, dtype_of_it)})
        assert_refused(call.run, rf"^{name} .*{', '.join(map(str, shape))}\)")

    @on_cpu_and_gpu
    def test_another_device(self, family, name, dtype_of_it):
        elsewhere = "meta" if family.device.type == "cpu" else "cpu"
        options = {name: torch.ones(10, 20, dtype=dtype_of_it, device=elsewhere)}
        qkv = small_call(family).qkv
        assert_refused(lambda: fae.flash_attn_func(*qkv, **options), f"^{name} .*{elsewhere}")

    @pytest.mark.parametrize("other", ["cu_seqlens", "cache", "e4m3", "fp8", "batch_invariant"])
    def test_calls_that_take_neither(self, family, name, dtype_of_it, other):
        q, k, v = small_call(family).qkv
        options = {name: ones(family, (10, 20), dtype_of_it)}
        if other == "cu_seqlens":
            q, k, v = q[0], k[0], v[0]
            options |= {"cu_seqlens_q": family.offsets([10]), "cu_seqlens_k": family.offsets([20])}
        elif other == "cache":
            options["cache_seqlens"] = family.ints([20, 20])
        elif other == "e4m3":
            k, v = k.to(E4M3), v.to(E4M3)
        else:
            options[other] = True
        function = fae.explain if other == "cache" else fae.attention_forward
        assert_refused(
            lambda: function(q, k, v, **options), name, (ValueError, NotImplementedError)
        )


@on_cpu_and_gpu
@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        *(("attn_mask", wrong) for wrong in ("int64", "int32", "uint8", "bfloat16")),
        *(("attn_bias", wrong) for wrong in ("bool", "int32", "float16", "float64")),
    ],
)
def test_a_wrong_dtype(family, name, wrong):
    options = {name: ones(family, (10, 20), getattr(torch, wrong))}
    qkv = small_call(family).qkv
    assert_refused(lambda: fae.flash_attn_func(*qkv, **options), f"^{name} .*{wrong}")


@on_cpu_and_gpu
@pytest.mark.parametrize("mask", ["from_dense", "blocks_64", "rising_ranges", "flex"])
@pytest.mark.parametrize(
    "sizes", [{"nq": 11, "nk": 20}, {"nq": 10, "nk": 15}, {"nq": 10, "nk": 20, "batch": 3}], ids=str
)
def test_a_block_mask_made_for_other_sizes(family, mask, sizes):
    """The grid of blocks has the same size for all these lengths."""
    other = with_forms(family, family.dense(BF16, **sizes), mask)
    assert_refused(small_call(family, **other.options).run, "^attn_mask ")


@on_cpu_and_gpu
@pytest.mark.parametrize("mask", ["from_dense", "blocks_64", "rising_ranges"])
def test_a_block_mask_on_another_device(family, mask):
    elsewhere = "meta" if family.device.type == "cpu" else "cpu"
    call = with_forms(family, small_call(family), mask)
    call = call.replace(attn_mask=call.options["attn_mask"].to(elsewhere))
    assert_refused(call.run, f"^attn_mask .*{elsewhere}")


@on_cpu_and_gpu
@pytest.mark.parametrize("fault", ["shape", "dtype", "no bias", "overlap"])
def test_a_wrong_dbias_buffer(family, fault):
    call = with_forms(family, small_call(family), bias="float32")
    bias = call.options["attn_bias"]
    out, lse, _ = fae.attention_forward(*call.qkv, attn_bias=bias)
    options = {
        "shape": {"attn_bias": bias, "dbias": ones(family, call.scores_shape, bias.dtype)},
        "dtype": {"attn_bias": bias, "dbias": bias.to(BF16)},
        "no bias": {"dbias": bias},
        "overlap": {"attn_bias": bias, "dbias": bias},
    }[fault]
    assert_refused(
        lambda: fae.attention_backward(call.dout, *call.qkv, out, lse, **options), "dbias"
    )


@on_cpu_and_gpu
@pytest.mark.parametrize("name", ["attn_mask", "attn_bias"])
def test_changing_either_before_backward_raises(family, name):
    call = with_forms(family, small_call(family), "bool", "float32")
    out = fae.flash_attn_func(call.q.requires_grad_(), call.k, call.v, **call.options)
    call.options[name].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("mask", "bias"),
    [("bool", None), ("blocks_64", None), ("flex", None), (None, "shared"), ("bool", "float32")],
)
def test_explain_names_the_kernels(family, mask, bias):
    call = with_forms(family, family.dense(BF16, 200, 270, d=128), mask, bias)
    plans = fae.explain(*call.qkv, **call.options)
    assert plans.family == family.name
    arch = {"tiled": "tiled", "sm90": "sm90"}.get(family.name, "sm80")
    for plan in (plans.forward, plans.backward):
        assert plan.kernel.startswith(arch)
        if family.on_gpu:
            has_room = family.name != "sm80-99k" or plan is plans.forward
            assert plan.kernel.endswith("_bias" if bias == "shared" and has_room else "_mask")
            assert plan.workspace_bytes > 0
