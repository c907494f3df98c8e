"""Attention over shards of the keys: merge_attention, attention_forward and attention_backward."""

import math

import pytest
import torch
from support.accuracy import assert_equal, assert_identical, assert_rounds_to
from support.calls import LAYOUTS

from flashattn_ext import attention_backward, attention_forward, flash_attn_func, merge_attention

SHARDS = (slice(0, 130), slice(130, 130), slice(130, 300))


def shards(family, call):
    """(k, v, options) for each shard of a one-sequence call. Only the first gets the sinks."""
    for index, keys in enumerate(SHARDS):
        options = call.options | ({"sinks": None} if index else {})
        if call.packed:
            options["cu_seqlens_k"] = family.offsets([keys.stop - keys.start])
        yield call.k[..., keys, :, :], call.v[..., keys, :, :], options


@pytest.mark.sweep(layout=LAYOUTS, sinks=(False, True), dlse=(False, True), d=(59, 128))
def test_shards_add_up_to_the_whole_call(family, dtype, layout, sinks, dlse, d):
    call = family.single(layout, dtype, 150, 300, heads=8, kv_heads=2, d=d, sinks=sinks, dlse=dlse)

    parts = [attention_forward(call.q, k, v, **options) for k, v, options in shards(family, call)]
    outs, lses, _ = zip(*parts, strict=True)
    out, lse = merge_attention(list(outs), list(lses))

    parts = [
        attention_backward(call.dout, call.q, k, v, out, lse, dlse=call.dlse, **options)
        for k, v, options in shards(family, call)
    ]
    dqs, dks, dvs, dsinks = zip(*parts, strict=True)
    assert dsinks[1] is None
    results = {
        "out": out,
        "lse": lse,
        "dq": torch.stack(dqs).sum(dim=0),
        "dk": torch.cat(dks, dim=-3),
        "dv": torch.cat(dvs, dim=-3),
    }
    call.assert_accurate(results | ({"dsinks": dsinks[0]} if sinks else {}))


def test_autograd_through_merge(family, dtype):
    """A causal call as its past, which is fully visible, and its diagonal block."""
    call = family.dense(dtype, 150, 400, causal=True, dlse=True)

    def attend(q, k, v, causal):
        past = flash_attn_func(q, k[:, :250], v[:, :250], return_lse=True)
        diagonal = flash_attn_func(q, k[:, 250:], v[:, 250:], causal=causal, return_lse=True)
        return merge_attention([past[0], diagonal[0]], [past[1], diagonal[1]])

    call.assert_accurate(call.differentiate(attend))


@pytest.mark.parametrize("part_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_merge_weighs_parts_by_their_denominators(family, part_dtype):
    outs = [family.empty((2, 5, 3, 8), part_dtype).fill_(value) for value in (1, 5)]
    lses = [family.empty((2, 3, 5), torch.float32).fill_(500 + math.log(n)) for n in (3, 1)]
    buffer = family.empty((2, 5, 3, 8), part_dtype)
    out, lse = merge_attention(outs, lses, out=buffer)
    assert out is buffer
    torch.testing.assert_close(out, torch.full_like(out, 2), atol=1e-4, rtol=0)
    assert_rounds_to(lse, 500 + math.log(4), "lse")


def test_parts_without_keys_count_for_nothing(family, dtype):
    real = family.dense(dtype, 20).run(backward=False)
    junk = torch.full_like(real["out"], math.nan)
    nothing = torch.full_like(real["lse"], -math.inf)
    out, lse = merge_attention([junk, real["out"]], [nothing, real["lse"]])
    assert_identical({"out": out, "lse": lse}, real)


def test_merging_only_empty_parts_gives_zeros_and_zero_gradients(family, dtype):
    outs = [family.randn((20, 4, 64), dtype).requires_grad_() for _ in range(2)]
    lses = [family.empty((4, 20), torch.float32).fill_(-math.inf).requires_grad_() for _ in outs]
    out, lse = merge_attention(outs, lses)
    assert_equal(out, 0, "out")
    assert_equal(lse, -math.inf, "lse")
    seeds = [torch.ones_like(out), torch.ones_like(lse)]
    for grad in torch.autograd.grad([out, lse], outs + lses, seeds):
        assert_equal(grad, 0, "gradient")


@pytest.mark.parametrize("d", [59, 64])
def test_backward_overwrites_the_buffers_it_is_given(family, dtype, d):
    call = family.packed(dtype, [150, 0, 33], [70, 5, 200], spare=4, d=d, causal=True)
    out, lse, _ = attention_forward(*call.qkv, **call.options)
    stacked = family.empty((len(call.k), 2, 4, d), dtype)
    buffers = {"dq": family.empty(call.q.shape, dtype), "dk": stacked[:, 0], "dv": stacked[:, 1]}
    returned = attention_backward(call.dout, *call.qkv, out, lse, **buffers, **call.options)
    assert all(x is y for x, y in zip(returned[:3], buffers.values(), strict=True))
    call.assert_accurate(buffers)


def test_the_raw_passes_bypass_autograd(family):
    call = family.dense(torch.bfloat16, 20)
    q, k, v = (x.requires_grad_() for x in call.qkv)
    out, lse, _ = attention_forward(q, k, v)
    grads = attention_backward(call.dout, q, k, v, out, lse)[:3]
    assert not any(x.requires_grad for x in (out, lse, *grads))
