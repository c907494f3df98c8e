"""The backward kernel for short sequences, where it differs from the others.

It also runs the tests that conftest.py lists for the short family.
"""

import pytest
import torch
from support.accuracy import assert_equal, assert_identical
from support.flash import assert_as_accurate_as_flash
from support.scores import with_sink

import flashattn_ext

BF16 = torch.bfloat16
MASKS = ({}, {"causal": True}, {"window_size": (9, 2)}, {"attention_chunk": 20})

pytestmark = pytest.mark.families("short")


def plan_of(call):
    """Makes sure that no other kernel stands in."""
    plan = flashattn_ext.explain(*call.qkv, **call.options).backward
    assert "_short_backward_" in plan.kernel
    return plan


def check(call):
    plan_of(call)
    first = call.check()
    assert_identical(call.run(), first)


@pytest.mark.sweep(
    shape=((1, 1), (16, 13), (32, 19), (9, 31), (49, 49), (20, 64), (150, 45)),
    d=(8, 32, 40, 64, 72, 128, (192, 128), 256),
    mask=MASKS,
    group=(1, 3),
)
def test_every_kernel(family, dtype, shape, d, mask, group):
    check(family.dense(dtype, *shape, heads=2 * group, kv_heads=2, d=d, **mask))


@pytest.mark.memcheck
@pytest.mark.parametrize(("tokens", "d"), [(13, 40), (29, 104), (49, 24), (19, 136)])
def test_a_dense_batch_needs_no_workspace(family, tokens, d):
    call = family.dense(BF16, tokens, heads=3, d=d)
    assert plan_of(call).workspace_bytes == 0
    check(call)


@pytest.mark.memcheck
@pytest.mark.simulated
@pytest.mark.parametrize("group", [1, 3])
def test_sequences_end_anywhere_in_a_tile(family, group):
    queries, keys = [3, 0, 64, 1, 17, 40], [5, 7, 49, 0, 33, 16]
    options = {"heads": 2 * group, "kv_heads": 2, "d": 40, "sinks": True, "dlse": True}
    check(family.packed(BF16, queries, keys, spare=7, causal=True, **options))


@pytest.mark.memcheck
@pytest.mark.simulated
def test_more_keys_than_a_tile(family):
    options = {"heads": 2, "kv_heads": 1, "d": 40, "window_size": (70, 3), "max_seqlen_k": 40}
    check(family.packed(BF16, [100, 5, 33], [150, 64, 65], **options))


@pytest.mark.sweep(mask=MASKS, bound=(1, 20, 40), d=(24, 72, 160))
def test_bounds_that_are_too_low_are_harmless(family, mask, bound, d):
    options = {"max_seqlen_q": bound, "max_seqlen_k": bound, "heads": 2, "d": d, **mask}
    check(family.packed(BF16, [2, 150, 9], [2, 300, 9], **options))


@pytest.mark.memcheck
@pytest.mark.parametrize(("keys", "d"), [(13, 40), (29, 104), (49, 24), (19, 136), (90, 64)])
@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_splits(family, layout, keys, d):
    call = family.single(layout, BF16, 70, keys, heads=5, kv_heads=1, d=d, sinks=True, causal=True)
    assert plan_of(call).splits > 1
    check(call)


def test_splits_of_which_some_have_no_step(family):
    call = family.packed(BF16, [200, 0, 3], [20, 9, 0], heads=2, kv_heads=1, spare=3)
    assert plan_of(call).splits > 1
    check(call)


@pytest.mark.memcheck
@pytest.mark.parametrize("offset", [-50, 2**31 - 1])
def test_splits_with_a_bad_offset(family, offset):
    call = family.packed(BF16, [60, 9], [20, 30], heads=4, kv_heads=1)
    assert plan_of(call).splits > 1
    good = call.run(backward=False)
    call.options["cu_seqlens_k"][1] = offset
    tensors = (call.dout, *call.qkv, good["out"], good["lse"])
    gradients = flashattn_ext.attention_backward(*tensors, **call.options)[:3]
    with pytest.raises(ValueError, match="cu_seqlens_k"):
        flashattn_ext.check_errors()
    assert all(x.isnan().all() for x in gradients)


def test_padding_in_a_dense_batch(family):
    check(family.dense(BF16, 40, batch=3, seqused_q=[40, 0, 17], seqused_k=[3, 40, 0], sinks=True))


def test_the_results_of_all_keys_serve_a_part_of_them(family):
    """As in ring attention, where delta cannot be found from this call's keys."""
    call = family.dense(BF16, 30, 60, heads=2)
    results = call.run(backward=False)
    parts = [
        flashattn_ext.attention_backward(call.dout, call.q, k, v, results["out"], results["lse"])
        for k, v in zip(call.k.chunk(2, dim=1), call.v.chunk(2, dim=1), strict=True)
    ]
    call.assert_accurate({"dk": torch.cat([part[1] for part in parts], dim=1)})


@pytest.mark.sweep(
    shape=((49, 49), (64, 17), (5, 64)),
    bias=(None, BF16, torch.float32),
    masked=(False, True),
    group=(1, 2),
    options=({"dropout_p": 0.3}, {"softcap": 2.0, "alibi": "H"}, {}, {"causal": True}),
)
def test_masks_biases_and_other_changes_to_scores(family, shape, bias, masked, group, options):
    call = family.dense(BF16, *shape, heads=2 * group, kv_heads=2, d=24, **options)
    if bias:
        call.options["attn_bias"] = family.randn(call.scores_shape[1:], bias)
    if masked:
        call.options["attn_mask"] = family.randn(call.scores_shape, BF16) > -0.5
    plan_of(call)
    call.check()


@pytest.mark.memcheck
def test_a_head_that_the_mask_empties_may_hold_nan(family):
    call = family.dense(BF16, 49, heads=2, d=32)
    call.options["attn_bias"] = family.randn((2, 49, 49), BF16)
    call.options["attn_mask"] = torch.arange(2, device=family.device).view(2, 1, 1) == 0
    expected = call.check()
    call.k[:, :, 1] = call.v[:, :, 1] = torch.nan
    plan_of(call)
    results = call.run()
    assert_identical(results, expected)
    assert_equal(results["dq"][:, :, 1], 0)


@pytest.mark.sweep(tokens=(16, 49), scores=("normal", "peaked", "sink", "huge"), d=(32, 128))
def test_as_accurate_as_flash(family, dtype, tokens, scores, d):
    if family.simulator:
        pytest.skip("torch's flash backend needs a GPU")
    call = family.dense(dtype, tokens, batch=64, heads=4, d=d, causal=True)
    if scores == "sink":
        with_sink(call, 0, 13)
    elif scores == "huge":
        call.k.copy_(call.q.mul_(30))
    elif scores == "peaked":
        call.q *= 4
    plan_of(call)
    assert_as_accurate_as_flash(call)
