"""Any tensor argument may be a wrapper subclass, whose own storage holds no data."""

import pytest
import torch
from support.accuracy import assert_identical
from support.inference import cached
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import flashattn_ext as fae

pytestmark = [pytest.mark.families("tiled", "sm90"), pytest.mark.simulated]

BF16 = torch.bfloat16


@pytest.fixture(params=["whole", "slice"])
def wrap(request, monkeypatch):
    """Like a collective's result, the tensor that it returns has its values only after the wait."""
    in_flight = {}

    def trigger_wait(self):
        if arrival := in_flight.pop(self.elem.untyped_storage().data_ptr(), None):
            arrival()
        return self.elem

    monkeypatch.setattr(AsyncCollectiveTensor, "trigger_wait", trigger_wait)

    def wrap(x):
        values = x if request.param == "whole" else torch.stack([x, x])
        buffer = torch.zeros_like(values)
        in_flight[buffer.data_ptr()] = lambda: buffer.data.copy_(values)
        wrapper = AsyncCollectiveTensor(buffer)
        return wrapper if request.param == "whole" else wrapper[1]

    return wrap


def plain(tensors):
    return {name: x.clone() for name, x in tensors.items()}


def training_call(family):
    options = {"seqused_q": [30, 9], "seqused_k": [25, 9], "alibi": "H", "sinks": True}
    return family.packed(BF16, [30, 20], dlse=True, deterministic=True, **options)


OPTIONAL = ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "alibi_slopes", "sinks")


@pytest.mark.parametrize("name", ["q", "k", "v", "dout", "dlse", *OPTIONAL])
def test_under_autograd(family, wrap, name):
    call = training_call(family)
    expected = call.check()
    wrapped = call.replace(**{name: wrap((vars(call) | call.options)[name])})
    results = wrapped.differentiate(lambda **named: call.function(**named, return_lse=True))
    assert_identical(plain(results), expected)


def test_a_packed_kv(family, wrap):
    call = family.dense(BF16, 30)
    kv = wrap(torch.stack([call.k, call.v], dim=2)).requires_grad_()
    out = fae.flash_attn_kvpacked_func(call.q, kv)
    dk, dv = torch.autograd.grad(out, kv, call.dout)[0].unbind(2)
    call.assert_accurate(plain({"out": out.detach(), "dk": dk, "dv": dv}))


def test_as_out(family, wrap):
    call = family.dense(BF16, 30)
    out = wrap(family.empty(call.q.shape, BF16))
    assert call.function(*call.qkv, out=out) is out
    call.assert_accurate(plain({"out": out}))


def test_as_out_over_an_input(family):
    call = family.dense(BF16, 30)
    with pytest.raises(ValueError, match="out overlaps k,"):
        call.function(*call.qkv, out=AsyncCollectiveTensor(call.k))


@pytest.mark.parametrize("name", ["k", "dout", "out", "lse", "dlse", "dq", "dv"])
def test_in_attention_backward(family, wrap, name):
    call = training_call(family)
    expected = call.check()
    tensors = {name: getattr(call, name) for name in ("q", "k", "v", "dout", "dlse")}
    tensors |= {"out": expected.pop("out"), "lse": expected.pop("lse")}
    tensors |= {f"d{x}": family.empty(tensors[x].shape, BF16) for x in "qkv"}
    tensors[name] = wrap(tensors[name])
    *_, dsinks = fae.attention_backward(**tensors, **call.options)
    results = {name: tensors[name] for name in ("dq", "dk", "dv")} | {"dsinks": dsinks}
    assert_identical(plain(results), expected)


@pytest.mark.parametrize(
    "name", ["k_cache", "v_cache", "k", "v", "rotary_cos", "cache_seqlens", "block_table"]
)
def test_in_an_append(family, wrap, name):
    call = cached(family, BF16, 2, [20, 4], new=2, rotary=32, page_size=16, causal=True)
    copy = call.copy()
    tensors = dict(zip(("q", "k_cache", "v_cache"), copy.qkv, strict=True)) | copy.options
    tensors[name] = wrap(tensors[name])
    out, lse = call.function(**tensors, return_lse=True)
    expected = call.check() | {"k_cache": call.k, "v_cache": call.v}
    caches = {name: tensors[name] for name in ("k_cache", "v_cache")}
    assert_identical(plain({"out": out, "lse": lse} | caches), expected)


def test_as_a_descale(family, wrap):
    call = cached(family, BF16, 2, [20, 4], e4m3="kv", descale="head")
    options = call.options | {"v_descale": wrap(call.options["v_descale"])}
    call.assert_accurate({"out": call.function(*call.qkv, **options)})


def test_in_the_quantiser(family, wrap):
    q, k, v = family.dense(BF16, 30).qkv
    results, expected = (
        {str(index): x.float() for index, x in enumerate(fae.quantize_fp8(q, keys, v))}
        for keys in (wrap(k), k)
    )
    assert_identical(results, expected)


def test_in_merge_attention(family, wrap):
    outs, lses = family.randn((2, 9, 4, 64), BF16), family.randn((2, 4, 9), torch.float32)
    out, lse = fae.merge_attention([outs[0], wrap(outs[1])], [wrap(lses[0]), lses[1]])
    expected = fae.merge_attention(outs.unbind(), lses.unbind())
    assert_identical({"out": out, "lse": lse}, {"out": expected[0], "lse": expected[1]})


def test_in_explain(family, wrap):
    call = training_call(family)
    options = {name: wrap(call.options[name]) for name in OPTIONAL}
    explanation = fae.explain(*map(wrap, call.qkv), **call.options | options)
    assert explanation == fae.explain(*call.qkv, **call.options)
