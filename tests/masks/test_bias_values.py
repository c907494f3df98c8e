"""Biases that hide keys, and finite ones at the ends of the floating-point range."""

import math

import pytest
import torch
from support import masks
from support.accuracy import assert_equal, assert_rounds_to
from support.masks import on_each_d64_kernel, on_each_kernel, with_bias

BF16, FP32 = torch.bfloat16, torch.float32

pytestmark = pytest.mark.usefixtures("uncopied_biases")

# On sm90, the first is loaded by TMA, and the others value by value.
STORAGE = {
    "aligned": (masks.aligned_rows, None),
    "odd": (masks.odd_rows, None),
    "float32": (masks.contiguous, FP32),
}


def biased(family, call, storage, axes="11QK"):
    """The call with a random bias, that bias, and the lowest value of its dtype."""
    call = with_bias(family, call, axes, *STORAGE[storage])
    bias = call.options["attn_bias"]
    return call, bias, torch.finfo(bias.dtype).min


def assert_finite(results):
    for name, x in results.items():
        assert name == "lse" or x.isfinite().all(), f"{name} is not finite"


@pytest.mark.sweep(hidden=("first", "last"), storage=("float32", "aligned"), heads=(1, 40))
def test_the_lowest_value_on_128_of_441_keys(family, dtype, hidden, storage, heads):
    heads = heads if family.device.type == "cuda" else 1
    call = family.dense(dtype, 441, batch=1, heads=heads, deterministic=hidden == "last").ramp()
    call, bias, lowest = biased(family, call, storage)
    bias.zero_()[..., slice(128) if hidden == "first" else slice(-128, None)] = lowest
    results = call.check(backward=dtype != FP32)
    assert_rounds_to(results["out"], 285 if hidden == "first" else 157)
    assert_rounds_to(results["lse"], math.log(313), "lse")


@pytest.mark.sweep(form=("bool", "ranges"), deterministic=(False, True))
def test_a_causal_mask_and_a_bias_that_grows_with_distance(family, dtype, form, deterministic):
    call = family.dense(dtype, 1025, batch=1, heads=1, deterministic=deterministic).ramp()
    storage = "aligned" if dtype == torch.float16 else "float32"  # bf16 cannot count to 1024
    call, bias, _ = biased(family, masks.with_causal_mask(family, call, form), storage)
    bias.copy_(torch.arange(1025)[:, None] - torch.arange(1025))
    results = call.run()
    means = torch.tensor([1, 1 + 1 / (1 + math.e), math.e / (math.e - 1)])  # 1, 1.2689 and 1.5820
    assert_rounds_to(results["out"][:, [0, 1, 1024]], means[:, None, None])
    assert_finite(results)


HIDDEN = {
    "first_keys": (..., slice(150)),
    "middle_keys": (..., slice(100, 290)),
    "last_keys": (..., slice(200, None)),
    "every_third_key": (..., slice(None, None, 3)),
    "some_rows": (..., slice(None, None, 5), slice(None)),
    "a_tile_of_rows": (..., slice(128), slice(None)),
    "everything": ...,
}


@on_each_kernel
@pytest.mark.sweep(
    hidden=HIDDEN,
    value=("-inf", "min", "both"),
    storage=STORAGE,
    sinks=(False, True),
    d=(32, 64, 128),
)
def test_values_that_hide_keys(family, dtype, hidden, value, storage, sinks, d):
    call = family.dense(dtype, 150, 400, batch=1, heads=4, d=d, sinks=sinks, dlse=True)
    call, bias, lowest = biased(family, call, storage)
    bias[HIDDEN[hidden]] = -math.inf if value == "-inf" else lowest
    if value == "both":
        bias[HIDDEN[hidden]][..., ::2] = -math.inf
    assert_equal(call.check()["dbias"][HIDDEN[hidden]], 0, "dbias")


@on_each_d64_kernel
@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("storage", STORAGE)
def test_rows_whose_only_unmasked_keys_have_the_lowest_value(family, dtype, storage, sinks):
    """These are the padding rows of a batch that is padded on the left."""
    call = family.dense(dtype, 200, batch=1, heads=2, causal=True, sinks=sinks)
    call, bias, lowest = biased(family, call, storage)
    bias[..., :140] = lowest
    results = call.check()
    assert_equal(results["out"][:, :140], 0, "out")
    assert_equal(results["dq"][:, :140], 0, "dq")
    lse = call.options["sinks"][:, None] if sinks else -math.inf
    assert_rounds_to(results["lse"][..., :140], lse, "lse")


@on_each_d64_kernel
@pytest.mark.parametrize("storage", STORAGE)
def test_the_lowest_value_hides_a_key_whose_score_outweighs_it(family, storage):
    call = family.dense(torch.float16, 20, 200, batch=1, heads=1).ramp()
    call.q.fill_(16)
    call.k.zero_()[:, -1] = 1000  # a score of 128000
    call, bias, lowest = biased(family, call, storage)
    bias.zero_()[..., -1] = lowest
    results = call.run()
    assert_rounds_to(results["out"], 100)
    assert_equal(results["dv"][:, -1], 0, "dv")


@on_each_d64_kernel
@pytest.mark.sweep(value=(-1e9, "min/2", "0.9min", 1e9), storage=STORAGE, row=(0, 149))
def test_a_row_of_huge_values_spoils_no_other(family, dtype, value, storage, row):
    call, bias, lowest = biased(family, family.dense(dtype, 150, 270, batch=1, heads=2), storage)
    ordinary = call.replace(attn_bias=bias.clone())
    value = {"min/2": lowest / 2, "0.9min": 0.9 * lowest}.get(value, value)
    bias[..., row, :] = min(max(value, 0.9 * lowest), -0.9 * lowest)
    assert_finite(call.run())

    call.dout[:, row] = 0  # so the row adds nothing to dk and dv
    results, expected = call.run(), ordinary.expected(backward=False)
    results["out"][:, row] = expected["out"][:, row]
    results["lse"][..., row] = expected["lse"][..., row]
    ordinary.assert_accurate(results)


@on_each_d64_kernel
@pytest.mark.sweep(value=(-1e9, "min/2", -1e4), storage=STORAGE, keys=list(HIDDEN)[:3])
def test_very_low_values_take_all_weight_from_their_keys(family, dtype, value, storage, keys):
    call, bias, lowest = biased(family, family.dense(dtype, 150, 400, batch=1, heads=2), storage)
    bias[HIDDEN[keys]] = lowest / 2 if value == "min/2" else max(value, lowest / 2)
    call.check()


@on_each_d64_kernel
@pytest.mark.sweep(value=(1e4, -1e4, -65504.0, 1e9, -1e9), storage=STORAGE, first=(0, 150, 300))
def test_large_values_are_not_taken_for_infinite(family, dtype, value, storage, first):
    """100 keys share a value far above the others' bias. With q = 0, float32 loses nothing."""
    call, bias, lowest = biased(family, family.dense(dtype, 70, 400, heads=1).ramp(), storage)
    value = min(max(value, lowest / 4), -lowest / 4)
    bias.fill_(value - abs(value))[..., first : first + 100] = value
    results = call.run()
    assert_rounds_to(results["out"], first + 50.5)
    assert_rounds_to(results["lse"], bias[0, 0, 0, first].double() + math.log(100), "lse")
    if abs(value) < 1e5:
        assert_finite(results)


@on_each_kernel
@pytest.mark.sweep(slope=(0.03, -0.03, 0.5, -0.5, 2.0, -2.0), storage=STORAGE, d=(64, 128))
def test_a_bias_that_rises_or_falls_from_tile_to_tile(family, slope, storage, d):
    """The row maximum keeps moving. With q = 0 plain attention is exact here, and so strict."""
    call = family.dense(BF16, 70, 700, batch=1, heads=2, d=d)
    call.q.zero_()
    call, bias, _ = biased(family, call, storage)
    peak = 700 if slope > 0 else 0
    bias.copy_((bias + slope * (torch.arange(700, device=family.device) - peak) + 50).to(BF16))
    call.check()
