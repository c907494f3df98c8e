"""Biases of every broadcast, dtype and layout, and their gradients."""

import pytest
import torch
from support import masks
from support.accuracy import assert_equal, assert_identical
from support.masks import on_each_d64_kernel, on_each_kernel, with_bias, with_forms

from flashattn_ext import attention_backward, attention_forward, flash_attn_func

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
HEAD_DIMS = (32, 40, 64, 96, 128, (192, 128), 256)
LENGTHS = ((1, 300), (70, 63), (129, 257), (333, 191), (256, 384))

pytestmark = on_each_kernel


@on_each_d64_kernel
@pytest.mark.parametrize("bias_dtype", [FP16, FP32], ids=["fp16", "fp32"])
@pytest.mark.parametrize("axes", masks.BROADCASTS + masks.FEWER_AXES)
def test_broadcasts(family, axes, bias_dtype):
    """A bias that all keys share moves only the lse, so dlse makes its gradient more than noise."""
    call = family.dense(FP16, 136, 200, heads=4, kv_heads=2, dlse=True)
    call.dlse += 1
    with_bias(family, call, axes, masks.contiguous, bias_dtype).check()


@on_each_d64_kernel
@pytest.mark.sweep(view=masks.VIEWS, kind=("16-bit", "uncopied", "float32"), nk=(203, 208))
def test_strides(request, family, dtype, view, kind, nk):
    if kind == "uncopied":
        request.getfixturevalue("uncopied_biases")
    call = family.dense(dtype, 140, nk, heads=2)
    with_bias(family, call, "BHQK", view, FP32 if kind == "float32" else None).check()


@pytest.mark.sweep(bias=masks.BIASES, lengths=LENGTHS, d=HEAD_DIMS, causal=(False, True))
def test_lengths_and_head_sizes(family, dtype, bias, lengths, d, causal):
    call = family.dense(dtype, *lengths, heads=2, d=d, causal=causal)
    with_forms(family, call, bias=bias).check()


@pytest.mark.sweep(batch=(1, 3, 4, 5), d=(32, 64, 128), mask=(None, "blocks_128"))
def test_rows_of_several_tiles(family, batch, d, mask):
    """Hopper keeps the Q and dO of up to four batch entries from one tile of dbias to the next."""
    heads = 110 if family.on_gpu and not family.simulator else 3  # so that a CTA has several tiles
    call = with_forms(family, family.dense(BF16, 200, 600, batch=batch, heads=heads, d=d), mask)
    with_bias(family, call, "1HQK", masks.aligned_rows).check()


@pytest.mark.parametrize("bias", ["shared", "float32"])
def test_only_the_bias_requires_grad(family, bias):
    call = with_forms(family, family.dense(BF16, 150, 170, heads=2), bias=bias)
    leaf = call.options["attn_bias"].detach().requires_grad_()
    flash_attn_func(*call.qkv, attn_bias=leaf).backward(call.dout)
    call.assert_accurate({"dbias": leaf.grad})


def test_a_bias_that_does_not_require_grad(family):
    call = with_forms(family, family.dense(BF16, 150, 170, heads=2), bias="aligned")
    q, k, v = (x.detach().requires_grad_() for x in call.qkv)
    flash_attn_func(q, k, v, **call.options).backward(call.dout)
    call.assert_accurate({"dq": q.grad, "dk": k.grad, "dv": v.grad})


def test_the_gradient_reaches_a_table_of_relative_positions(family):
    call = family.dense(BF16, 150, 170, heads=2)
    table = family.randn((2, 150 + 170 - 1), FP32).requires_grad_()
    flash_attn_func(*call.qkv, attn_bias=table.unfold(1, 170, 1)).backward(call.dout)
    dbias = call.replace(attn_bias=table.detach().unfold(1, 170, 1)).check()["dbias"]
    torch.testing.assert_close(
        table.grad, *torch.autograd.grad(table.unfold(1, 170, 1), table, dbias)
    )


@on_each_d64_kernel
@pytest.mark.sweep(
    bias=("aligned", "shared", "per_key", "float32"),
    view=(masks.contiguous, masks.aligned_rows, masks.transposed),
    mask=(None, "blocks_64"),
)
def test_a_dbias_buffer_is_overwritten(family, bias, view, mask):
    """It starts as NaN, so hidden tiles must be written too."""
    call = family.dense(BF16, 270, 141, heads=2, causal=True, deterministic=True)
    call = with_forms(family, call, mask, bias)
    dbias = view(family, torch.full_like(call.options["attn_bias"], torch.nan))
    out, lse, _ = attention_forward(*call.qkv, **call.options)
    dq, dk, dv, dsinks = attention_backward(
        call.dout, *call.qkv, out, lse, dbias=dbias, **call.options
    )
    assert dsinks is None
    results = {"dq": dq, "dk": dk, "dv": dv}
    call.assert_accurate(results | {"dbias": dbias})

    without = attention_backward(call.dout, *call.qkv, out, lse, **call.options)
    assert_identical(dict(zip(results, without[:3], strict=True)), results)


def test_a_dbias_buffer_keeps_its_gaps(family):
    call = with_forms(family, family.dense(BF16, 70, 77, heads=2), bias="aligned")
    padded = family.empty((2, 2, 72, 80), BF16)
    out, lse, _ = attention_forward(*call.qkv, **call.options)
    attention_backward(call.dout, *call.qkv, out, lse, dbias=padded[..., :70, :77], **call.options)
    call.assert_accurate({"dbias": padded[..., :70, :77]})
    assert_equal(padded[..., 70:, :], torch.nan, "dbias")
    assert_equal(padded[..., 77:], torch.nan, "dbias")
