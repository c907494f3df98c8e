"""FlashAttention 3's functions and the rotary embedding, called by position as its users do."""

import pytest
import torch
from support import accuracy

import flashattn_ext
from flashattn_ext.compat import _fa3, _fa3_private, _rotary

on_cpu_and_hopper = pytest.mark.families("tiled", "sm90")
OPTIONS = {"softmax_scale": 0.2, "window_size": (20, 5), "softcap": 5.0}
NO_DESCALES = (None, None, None)


@on_cpu_and_hopper
@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_attention_and_its_gradients(family, layout):
    call = family.single(layout, torch.float16, 40, 70, kv_heads=2, attention_chunk=32, **OPTIONS)
    call.options["sinks"] = family.randn((4,), torch.float16).float()
    rest = (0.2, False, None, *NO_DESCALES, (20, 5), 32, 5.0, 1, None, True, 0, True)

    def attend(q, k, v, sinks, cu_seqlens_q=None, cu_seqlens_k=None, **_):
        if not call.packed:
            return _fa3.flash_attn_func(q, k, v, *rest, s_aux=sinks)
        packing = (cu_seqlens_q, cu_seqlens_k, 40, 70, None, None)
        return _fa3.flash_attn_varlen_func(q, k, v, *packing, *rest, s_aux=sinks)

    call.assert_accurate(call.differentiate(attend))


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_packed_qkv(kv_heads):
    q, (k, v) = torch.randn(2, 9, 4, 16), torch.randn(2, 2, 9, kv_heads, 16)
    qkv = torch.stack([q, k, v], 2) if kv_heads == 4 else torch.cat([q, k, v], 2)
    out = _fa3.flash_attn_qkvpacked_func(qkv, 0.2, True, num_heads_q=4)
    accuracy.assert_equal(out, flashattn_ext.flash_attn_func(q, k, v, 0.0, 0.2, True))
    with pytest.raises(ValueError, match="num_heads_q is None"):
        _fa3.flash_attn_qkvpacked_func(q)


def test_qv_adds_its_product_with_v():
    q, k = torch.randn(2, 1, 5, 2, 8)
    qv, v = torch.randn(2, 1, 5, 2, 16)
    joined = flashattn_ext.flash_attn_func(torch.cat([q, qv], -1), torch.cat([k, v], -1), v)
    torch.testing.assert_close(_fa3.flash_attn_func(q, k, v, None, False, qv), joined)


@on_cpu_and_hopper
@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_private_passes(family, layout):
    call = family.single(layout, torch.float16, 40, 70, kv_heads=2, **OPTIONS)
    get = call.options.get
    offsets = (get("cu_seqlens_q"), get("cu_seqlens_k"))
    longest = (get("max_seqlen_q"), get("max_seqlen_k"))
    out, lse, _, _ = _fa3_private._flash_attn_forward(
        *call.qkv, *[None] * 4, *offsets, *[None] * 3, *longest, *[None] * 9,
        0.2, False, 20, 5, 0, 5.0
    )  # fmt: skip
    dq, dk, dv = (family.empty(x.shape, x.dtype) for x in call.qkv)
    _fa3_private._flash_attn_backward(
        call.dout, *call.qkv, out, lse, *offsets, None, None, *longest, dq, dk, dv,
        0.2, False, 20, 5, 5.0
    )  # fmt: skip
    call.assert_accurate({"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv})


def tables(positions, pairs):
    angles = 6 * torch.rand(positions, pairs)
    return angles.cos(), angles.sin()


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("shift", [None, 0, 3])
@pytest.mark.parametrize("causal", [False, True])
def test_a_paged_cache_with_packed_tokens_and_rotary(causal, shift, private):
    """`rotary_seqlens` that are `shift` ahead of the slots act as tables that begin there."""
    q, k, v = torch.randn(3, 7, 2, 16)
    caches, (cos, sin) = torch.randn(2, 8, 4, 2, 16), tables(24, 6)
    offsets, lengths = torch.tensor([0, 5, 7]).int(), torch.tensor([3, 9]).int()
    pages, positions = (
        torch.randperm(8).int().view(2, 4),
        None if shift is None else lengths + shift,
    )
    ours = caches.clone()
    expected = flashattn_ext.flash_attn_with_kvcache(
        q, *ours, k, v, cos[shift:], sin[shift:], lengths, block_table=pages, causal=causal,
        cu_seqlens_q=offsets, cu_seqlens_k_new=offsets, return_lse=True,
    )  # fmt: skip
    if private:
        results = _fa3_private._flash_attn_forward(
            q, *caches, k, v, None, None, offsets, None, offsets, None, lengths, 5, None, pages,
            None, None, cos, sin, positions, causal=causal,
        )  # fmt: skip
    else:
        schedule = _fa3.get_scheduler_metadata(2, 5, 16, 2, 2, 16, lengths, causal=causal)
        results = _fa3.flash_attn_with_kvcache(
            q, *caches, k, v, None, cos, sin, lengths, None, None, pages, offsets, offsets, 5,
            positions, causal=causal, scheduler_metadata=schedule, return_softmax_lse=True,
        )  # fmt: skip
    torch.testing.assert_close((*results[:2], caches), (*expected, ours))


def test_combine():
    q, k, v = torch.randn(3, 2, 12, 3, 16)
    shards = zip(k.chunk(3, 1), v.chunk(3, 1), strict=True)
    parts = [_fa3.flash_attn_func(q, *shard, return_attn_probs=True) for shard in shards]
    outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
    out, lse = _fa3.flash_attn_combine(outs, lses.mT, out_dtype=torch.bfloat16)
    whole, whole_lse = flashattn_ext.flash_attn_func(q, k, v, return_lse=True)
    torch.testing.assert_close((out, lse), (whole.bfloat16(), whole_lse.mT))


def turned(x, cos, sin, interleaved, first):
    """One sequence, (N, H, d), as products of complex numbers."""
    pairs = torch.arange(cos.shape[1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turn = torch.complex(cos, sin)[first : first + len(x), None]
    product = torch.complex(x[..., real], x[..., imaginary]) * turn
    return x.index_copy(-1, real, product.real).index_copy(-1, imaginary, product.imag)


@pytest.mark.sweep(
    interleaved=[False, True], inplace=[False, True], packed=[False, True], pairs=[3, 8],
    offsets=[2, (0, 4)],
)  # fmt: skip
def test_rotary_and_its_gradient(interleaved, inplace, packed, pairs, offsets):
    lengths, (cos, sin) = ([2, 7] if packed else [5, 5]), tables(11, pairs)
    leaf, dout = torch.randn(10, 3, 16, requires_grad=True), torch.randn(10, 3, 16)
    *sequences, spare = leaf.split([*lengths, 10 - sum(lengths)])
    firsts = offsets if isinstance(offsets, tuple) else (offsets, offsets)
    parts = [turned(x, cos, sin, interleaved, at) for x, at in zip(sequences, firsts, strict=True)]
    expected = torch.cat([*parts, spare])

    x = leaf.clone() if packed else leaf.view(2, 5, 3, 16).clone()
    cu_seqlens = torch.tensor([0, 2, 9]).int() if packed else None
    offsets = torch.tensor(offsets).int() if isinstance(offsets, tuple) else offsets
    out = _rotary.apply_rotary_emb(x, cos, sin, interleaved, inplace, offsets, cu_seqlens, 7)
    assert (out is x) == inplace
    results = [(y, torch.autograd.grad(y, leaf, dout)) for y in (out.view_as(leaf), expected)]
    torch.testing.assert_close(*results)

    rest = (offsets, cu_seqlens, 7, interleaved, inplace)
    undone = _rotary.apply_rotary(out, cos, sin, *rest, conjugate=True)
    torch.testing.assert_close(undone.view_as(leaf), leaf)


@pytest.mark.parametrize(
    ("shape", "table", "message"),
    [
        ((5, 3, 16), (9, 4), "x has shape"),
        ((1, 5, 3, 16), (4, 4), "reaches position 4"),
        ((1, 5, 3, 16), (9, 9), "head size of 16"),
    ],
)
def test_rotary_refuses(shape, table, message):
    with pytest.raises(ValueError, match=message):
        _rotary.apply_rotary_emb(torch.ones(shape), *tables(*table))
