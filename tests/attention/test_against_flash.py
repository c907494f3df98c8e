"""On the scores of real models, we are as accurate as FlashAttention (support/flash.py)."""

import pytest
import torch
from support.flash import assert_as_accurate_as_flash
from support.scores import with_copying_head, with_sink

import flashattn_ext

TOKENS = 2048
PLACES = {"first": 0, "middle": TOKENS // 2, "last": TOKENS - 1}
LEADS = (7, 10, 13, 16, 20, 24)

pytestmark = [pytest.mark.gpu_families, pytest.mark.usefixtures("with_and_without_splits")]


@pytest.fixture(autouse=True)
def needs_the_flash_backend(family):
    if family.simulator:
        pytest.skip("torch's flash backend needs a GPU")


def square(family, dtype, d=128, causal=True):
    return family.dense(dtype, TOKENS, batch=1, heads=2, d=d, causal=causal)


@pytest.mark.parametrize("gain", [1, 1.5, 2, 4, 16, 64])
def test_peaked_rows(family, dtype, gain):
    call = square(family, dtype)
    call.q *= gain
    assert_as_accurate_as_flash(call)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("lead", LEADS)
def test_a_sink(family, dtype, lead, place):
    assert_as_accurate_as_flash(with_sink(square(family, dtype), PLACES[place], lead))


def test_a_copying_head(family, dtype):
    assert_as_accurate_as_flash(with_copying_head(square(family, dtype), family.generator))


@pytest.mark.parametrize("gain", [30, 100])
def test_huge_scores(family, dtype, gain):
    call = family.dense(dtype, 256, batch=1, heads=2, causal=True)
    call.q *= gain
    call.k.copy_(call.q)
    assert_as_accurate_as_flash(call)


@pytest.mark.sweep(
    d=(64, 96, 192, 256), causal=(False, True), scores=("peaked", "first", "middle", "last")
)
def test_other_head_sizes_and_no_mask(family, dtype, d, causal, scores):
    call = square(family, dtype, d, causal)
    if scores == "peaked":
        call.q *= 4
    else:
        with_sink(call, PLACES[scores], 13)
    assert_as_accurate_as_flash(call)


@pytest.mark.parametrize("scores", ["peaked", *PLACES])
@pytest.mark.parametrize("queries", [4, 300], ids=["decode", "prefill"])
def test_over_a_cache(family, dtype, queries, scores):
    call = family.dense(dtype, queries, TOKENS, batch=4, heads=8, kv_heads=2, d=128)
    if scores == "peaked":
        call.q *= 4
    else:
        with_sink(call, PLACES[scores], 13)
    assert_as_accurate_as_flash(call, {"out": flashattn_ext.flash_attn_with_kvcache(*call.qkv)})


def test_a_key_that_takes_all_weight_gives_its_value_exactly(family, dtype):
    call = with_sink(square(family, dtype), 0, 40)
    assert torch.equal(call.run(backward=False)["out"], call.v[:, :1].expand_as(call.v))
