"""The second pass that finds the lse of e4m3 queries on Hopper.

Here q and k are not on a coarse grid, so the FP8 tensor cores would miss the tolerance.
"""

import pytest
import torch
from support.accuracy import assert_equal, assert_within, lse_bound
from support.inference import cached, quantised

import flashattn_ext as fae

pytestmark = pytest.mark.families("sm90")

BF16 = torch.bfloat16
TILE = fae.FP8_BLOCK


def check_lse(call):
    exact = call.expected()["lse"]
    results = call.run()
    assert_within(lse=(results["lse"].to(exact.device), exact, lse_bound(exact)))
    assert_equal(call.function(*call.qkv, **call.options), results["out"], "out")


@pytest.mark.sweep(d=(48, 128, (192, 128), 256), causal=(False, True), softcap=(0.0, 5.0))
def test_it_is_exact_and_changes_no_bit_of_out(family, d, causal, softcap):
    call = family.dense(BF16, 400, 400, d=d, heads=2, causal=causal, softcap=softcap)
    check_lse(quantised(family, call, "qkv", "block"))


@pytest.mark.simulated(sm_count=8)
def test_split_keys(family):
    call = family.dense(BF16, 150, 24 * TILE + 3, batch=1, heads=1, d=128, causal=True, sinks=True)
    call = quantised(family, call, "qkv", "block")
    assert fae.explain(*call.qkv, **call.options).forward.splits > 1
    check_lse(call)


def test_decode_beside_a_split_prefill(family):
    options = {"d": 128, "page_size": 16, "e4m3": "qkv", "descale": "head", "causal": True}
    check_lse(cached(family, BF16, [1, 300, 0, 2], [900, 9000, 5, 70], **options))


@pytest.mark.parametrize("kv_heads", [16, 4], ids=["across tiles", "across heads"])
def test_work_tiles_that_the_fp8_kernel_takes_in_clusters(family, kv_heads):
    call = family.dense(BF16, 768, 300, batch=3, d=128, heads=16, kv_heads=kv_heads)
    check_lse(quantised(family, call, "qkv", "head"))


@pytest.mark.parametrize("softcap", [0.0, 5.0])
def test_split_keys_allow_for_the_mean_that_quantising_takes_off(family, softcap):
    call = family.dense(BF16, 100, 4000, batch=1, heads=2, d=128, softcap=softcap, fp8=True)
    call.k += 2 * family.randn((128,), BF16)
    assert fae.explain(*call.qkv, **call.options).forward.splits > 1
    (_, split), (_, whole) = (
        fae.flash_attn_func(*call.qkv, num_splits=n, return_lse=True, **call.options)
        for n in (0, 1)
    )
    assert_within(lse=(split, whole, lse_bound(whole)))
