"""Dropout: its statistics, its randomness, and one mask for both passes and every family."""

import itertools

import pytest
import torch
from support.accuracy import assert_equal, assert_rounds_to
from support.calls import LAYOUTS
from support.graphs import capture

import flashattn_ext
from flashattn_ext._backends.tiled.dropout import keep_mask

BF16 = torch.bfloat16


def mask_revealing_call(family, dtype, p):
    """With q = 0 and v the identity, out[b, i, h, j] is the probability of key j after dropout."""
    call = family.dense(dtype, 64, batch=8, heads=8, dropout_p=p)
    call.q.zero_()
    call.v.copy_(torch.eye(64)[:, None, :])
    return call


def draw_mask(call):
    return flashattn_ext.flash_attn_func(*call.qkv, **call.options) != 0


def whole_mask(call, rng_state):
    batch, nq, heads, _ = call.q.shape
    indices = [torch.arange(n) for n in (heads, nq, call.k.shape[1])]
    p = call.options["dropout_p"]
    return torch.stack([keep_mask(rng_state, p, b, *indices) for b in range(batch)])


def generator_state(family):
    return torch.cuda.get_rng_state() if family.on_gpu else torch.get_rng_state()


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_share_and_scale_of_kept_entries(family, dtype, p):
    call = mask_revealing_call(family, dtype, p)
    results = call.check()
    out = results["out"]
    kept = out != 0
    assert abs(kept.double().mean() - (1 - p)) <= 0.005
    assert_rounds_to(out, kept.double() / (64 * (1 - p)))
    assert torch.equal(kept, call.keep.transpose(1, 2))
    dv = torch.einsum("bihj,bihd->bjhd", out.double(), call.dout.double())
    assert_rounds_to(results["dv"], dv, "dv")


def test_masks_are_unrelated_across_calls_batches_heads_rows_and_keys(family):
    call = mask_revealing_call(family, BF16, 0.5)
    masks = torch.stack([draw_mask(call), draw_mask(call)]).cpu()
    for axis, name in enumerate(("calls", "batches", "rows", "heads", "keys")):
        for a, b in itertools.combinations(masks.unbind(axis)[:17], 2):
            assert abs((a == b).double().mean() - 0.5) < 0.04, name


def test_the_same_seed_repeats_the_mask(family):
    call = mask_revealing_call(family, BF16, 0.5)

    def mask_after(seed):
        torch.manual_seed(seed)
        return draw_mask(call)

    assert torch.equal(mask_after(1), mask_after(1))
    assert not torch.equal(mask_after(1), mask_after(2))


@pytest.mark.gpu_families
def test_each_replay_of_a_graph_draws_a_new_mask(family):
    call = family.dense(BF16, 150, dropout_p=0.5)
    graph, (out, lse, rng_state) = capture(
        lambda: flashattn_ext.attention_forward(*call.qkv, **call.options)
    )
    masks = []
    for _ in range(2):
        graph.replay()
        call.keep = whole_mask(call, rng_state)
        call.assert_accurate({"out": out, "lse": lse})
        masks.append(call.keep)
    assert not torch.equal(*masks)


def test_no_dropout_leaves_the_generator_alone(family):
    before = generator_state(family)
    family.dense(BF16, 64, dropout_p=0.0).run()
    assert torch.equal(generator_state(family), before)


def test_a_fully_dropped_row_is_zero(family, dtype):
    call = family.dense(dtype, 200, 2, dropout_p=0.7)
    out = call.check(backward=False)["out"].transpose(1, 2)
    dropped = ~call.keep.any(dim=-1)
    assert dropped.any()
    assert_equal(out[dropped], 0)


@pytest.mark.sweep(
    p=(0.1, 0.6), d=(40, 96, 128, 192, 256), causal=(False, True), kv_heads=(4, 1), layout=LAYOUTS
)
def test_against_the_reference(family, dtype, p, d, causal, kv_heads, layout):
    options = {"dropout_p": p, "d": d, "causal": causal, "kv_heads": kv_heads}
    if layout == "dense":
        family.dense(dtype, 150, 270, **options).check()
    else:
        family.packed(dtype, [33, 0, 150], [270, 7, 131], **options).check()


def test_the_mask_is_one_function_of_rng_state(family):
    """`keep_mask` runs on the CPU here, so every family is held to the same bits."""
    call = family.dense(BF16, 150, 256, d=256, dropout_p=0.3)
    call.q.zero_()
    call.v.copy_(torch.eye(256)[:, None, :])
    out, _, rng_state = flashattn_ext.attention_forward(*call.qkv, dropout_p=0.3)
    expected = whole_mask(call, rng_state.cpu())
    assert_equal(out.sign().cpu(), expected.transpose(1, 2).to(BF16), "out")


def test_backward_follows_the_rng_state_it_is_given(family, dtype):
    call = family.dense(dtype, 150, 200, dropout_p=0.3)
    out, lse, rng_state = flashattn_ext.attention_forward(*call.qkv, **call.options)
    torch.manual_seed(99)
    dq, dk, dv, _ = flashattn_ext.attention_backward(
        call.dout, *call.qkv, out, lse, rng_state=rng_state, **call.options
    )
    call.keep = whole_mask(call, rng_state)
    call.assert_accurate({"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv})
