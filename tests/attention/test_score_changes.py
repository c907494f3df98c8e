"""Softcap, ALiBi and sinks, alone and together with the masks."""

import math

import pytest
import torch
from support.accuracy import assert_equal, assert_rounds_to
from support.calls import LAYOUTS

MASKS = {
    "full": {},
    "causal": {"causal": True},
    "window": {"window_size": (70, 30)},
    "chunks": {"attention_chunk": 90},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", ["H", "BH"])
def test_alibi_known_value(family, dtype, layout, causal, shape):
    """Two keys at distances 1 and 0, with a slope of ln 2, weigh 1/2 and 1."""
    call = family.single(layout, dtype, 1, 2, alibi=shape, causal=causal).ramp()
    call.options["alibi_slopes"].fill_(math.log(2))
    results = call.check()
    assert_rounds_to(results["out"], 5 / 3)
    assert_rounds_to(results["lse"], math.log(1.5), "lse")


@pytest.mark.sweep(mask=MASKS, alibi=("H", "BH"), shape=((140, 300), (300, 140)), d=(64, 128))
def test_alibi(family, dtype, mask, alibi, shape, d):
    family.dense(dtype, *shape, d=d, kv_heads=2, alibi=alibi, **MASKS[mask]).check()


def test_alibi_uses_each_packed_sequence_s_slopes_and_positions(family, dtype):
    family.packed(dtype, [150, 0, 40, 260], [150, 9, 300, 70], kv_heads=2, alibi="BH").check()


def test_alibi_far_from_the_diagonal(family, dtype):
    """With steep slopes the bias alone spans thousands of powers of two."""
    call = family.dense(dtype, 1100, batch=1, heads=2, alibi="H")
    call.options["alibi_slopes"].copy_(torch.tensor([0.5, 2.0]))
    call.check()


@pytest.mark.sweep(mask=MASKS, alibi=(None, "H"), layout=LAYOUTS, d=(64, 128, 256))
def test_softcap(family, dtype, mask, alibi, layout, d):
    options = {"softcap": 5.0, "gain": 4, "alibi": alibi, **MASKS[mask]}
    family.single(layout, dtype, 200, 270, heads=2, d=d, **options).check()


@pytest.mark.parametrize("gain", [1, 4])
@pytest.mark.parametrize("cap", [0.5, 50.0])
def test_softcap_sizes(family, dtype, cap, gain):
    """A large cap multiplies the error of an approximate tanh."""
    family.dense(dtype, 200, softcap=cap, gain=gain, causal=True).check()


def test_softcap_with_a_negative_scale(family, dtype):
    family.dense(dtype, 200, softcap=5.0, softmax_scale=-0.5, causal=True).check()


def test_sink_known_value(family, dtype):
    """A sink of ln 2 weighs as much as two keys, whatever the scale."""
    call = family.dense(dtype, 1, 2, sinks=True, softmax_scale=7.0).ramp()
    call.options["sinks"].fill_(math.log(2))
    results = call.run(backward=False)
    assert_rounds_to(results["out"], 3 / 4)
    assert_rounds_to(results["lse"], math.log(4), "lse")


@pytest.mark.sweep(mask=MASKS, layout=LAYOUTS, dlse=(False, True), softcap=(0.0, 5.0))
def test_sinks(family, dtype, mask, layout, dlse, softcap):
    options = {"sinks": True, "dlse": dlse, "softcap": softcap, **MASKS[mask]}
    family.single(layout, dtype, 270, 200, heads=8, kv_heads=2, **options).check()


def test_sinks_in_the_dtype_of_q(family, dtype):
    call = family.dense(dtype, 100, heads=8, sinks=True, causal=True)
    results = call.replace(sinks=call.options["sinks"].to(dtype)).check()
    assert results["dsinks"].dtype == dtype


def test_sinks_far_above_and_below_the_scores(family, dtype):
    call = family.dense(dtype, 150, heads=8, sinks=True, causal=True)
    call.options["sinks"][:3] = torch.tensor([200, -200, -math.inf])
    call.check()


def test_lse_of_a_keyless_row_is_the_sink(family, dtype):
    call = family.packed(dtype, [140, 50], [0, 20], heads=8, sinks=True, causal=True, dlse=True)
    results = call.check()
    assert_equal(results["out"][:170], 0, "out")
    assert_rounds_to(results["lse"][:, :170], call.options["sinks"][:, None], "lse")
