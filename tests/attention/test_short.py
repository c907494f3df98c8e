"""The kernel for short sequences, where it differs from the others.

It also runs the tests that conftest.py lists for it.
"""

import pytest
import torch
from support.accuracy import assert_identical
from support.inference import MASKS, cached

import flashattn_ext

BF16 = torch.bfloat16

pytestmark = pytest.mark.families("short")


def check(call):
    """Makes sure that no other kernel stands in."""
    assert "_short_" in flashattn_ext.explain(*call.qkv, **call.options).forward.kernel
    return call.check() if hasattr(call, "caches") else call.check(backward=False)


@pytest.mark.sweep(d=(8, 64, 72, 128, 160, (192, 128), 256), keys=(19, 150), causal=(False, True))
def test_every_kernel(family, dtype, d, keys, causal):
    check(family.dense(dtype, 19, keys, heads=10, kv_heads=2, d=d, causal=causal))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("tokens", "group", "d", "tile"),
    [(13, 1, 40, 16), (5, 3, 104, 16), (29, 1, 8, 32), (9, 2, 64, 32), (49, 1, 24, 64)],
)
def test_sequences_of_one_small_tile(family, dtype, tokens, group, d, tile):
    options = {"heads": 2 * group, "kv_heads": 2, "d": d, "causal": True, "sinks": True}
    call = family.dense(dtype, tokens, batch=3, seqused_k=[tokens, 0, 2], **options)
    plan = flashattn_ext.explain(*call.qkv, **call.options).forward
    assert (plan.tile_q, plan.tile_kv) == (tile, tile)
    check(call)


def many_tiny_sequences(family, **options):
    """Enough for one CTA to take each, with a second launch for the padding."""
    call = family.packed(BF16, [b % 14 for b in range(70)], heads=2, spare=5, **options)
    plan = flashattn_ext.explain(*call.qkv, **call.options).forward
    assert plan.tile_q == 16
    return call


@pytest.mark.memcheck
def test_many_tiny_packed_sequences(family):
    many_tiny_sequences(family, causal=True, seqused_k=[b % 14 // 2 for b in range(70)]).check()


@pytest.mark.parametrize(("bound", "d"), [(16, 64), (32, 64), (64, 32)])
def test_a_long_sequence_among_many_tiny_ones(family, bound, d):
    options = {"max_seqlen_q": bound // 2, "max_seqlen_k": bound, "window_size": (70, 5)}
    family.packed(BF16, [3] * 69 + [150], heads=2, kv_heads=1, d=d, **options).check()


@pytest.mark.memcheck
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("offset", [-5, 0, 2**31 - 1])
def test_one_bad_offset_among_many_spoils_all_results(family, name, offset):
    call = many_tiny_sequences(family)
    good = call.run(backward=False)
    call.options[name][40] = offset
    results = [call.run(backward=False)["out"]]
    with pytest.raises(ValueError, match=name):
        flashattn_ext.check_errors()
    tensors = (call.dout, *call.qkv, good["out"], good["lse"])
    results += flashattn_ext.attention_backward(*tensors, **call.options)[:3]
    with pytest.raises(ValueError, match=name):
        flashattn_ext.check_errors()
    assert all(x.isnan().all() for x in results)


@pytest.mark.memcheck
@pytest.mark.simulated
@pytest.mark.parametrize("group", [1, 7, 80])
def test_sequences_end_anywhere_in_a_tile(family, group):
    queries, keys = [3, 0, 64 // group, 1, 10, 2], [5, 7, 70, 0, 33, 64]
    options = {"heads": 2 * group, "kv_heads": 2, "d": 40, "causal": True, "sinks": True}
    check(family.packed(BF16, queries, keys, spare=70, **options))


@pytest.mark.memcheck
@pytest.mark.simulated
@pytest.mark.parametrize("queries", [3, [1, 40, 0]], ids=["dense", "packed"])
def test_pages(family, queries):
    check(cached(family, BF16, queries, [1, 141, 37], page_size=16, group=3, causal=True))


@pytest.mark.simulated
def test_more_sequences_than_a_cta_has_threads(family):
    check(family.packed(BF16, [b % 3 for b in range(140)], heads=1, max_seqlen_k=64))


@pytest.mark.simulated
def test_offsets_that_start_many_tiles_into_the_tensor(family):
    offsets = {"cu_seqlens_q": [200, 205, 240], "cu_seqlens_k": [100, 140, 240]}
    check(family.packed(BF16, [120, 120], heads=2, kv_heads=1, **offsets))


@pytest.mark.sweep(mask=MASKS, paged=(False, True), bound=(1, 40, 100))
def test_bounds_that_are_too_low_are_harmless(family, mask, paged, bound):
    queries, keys = [2, 150, 9], [2, 700, 9]
    options = {"max_seqlen_q": bound, "max_seqlen_k": bound, "alibi": "BH", **MASKS[mask]}
    if paged:
        check(cached(family, BF16, queries, keys, page_size=5, **options))
    else:
        check(family.packed(BF16, queries, keys, kv_heads=2, **options))


def test_out_may_be_q(family):
    call = family.packed(BF16, [70, 3, 30], heads=6, kv_heads=2, causal=True)
    expected = check(call)["out"]
    flashattn_ext.flash_attn_varlen_func(*call.qkv, out=call.q, **call.options)
    assert_identical({"out": call.q}, {"out": expected})


@pytest.mark.simulated
@pytest.mark.parametrize("length", [-1, -(2**31)])
def test_lengths_that_mean_something_only_in_a_cache_are_errors(family, length):
    out = family.dense(BF16, 5, 40, seqused_k=[3, length]).run(backward=False)["out"]
    with pytest.raises(ValueError, match="seqused_k"):
        flashattn_ext.check_errors()
    assert out[0].isfinite().all() and out[1].isnan().all()
