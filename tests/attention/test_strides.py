"""Any strides give the result of contiguous tensors."""

import pytest
import torch
from support.accuracy import assert_identical
from support.strides import ALIGNED, UNALIGNED, restride

import flashattn_ext


def assert_same_results(family, strided, contiguous):
    """Bit for bit on a GPU. On the CPU, torch's matmul chooses its algorithm by the strides."""
    if family.on_gpu:
        assert_identical(strided.run(), contiguous.run())
    else:
        strided.check()


@pytest.mark.sweep(name=("q", "k", "v", "dout"), arrangement=ALIGNED + UNALIGNED)
def test_one_tensor_at_a_time(family, dtype, name, arrangement):
    call = family.dense(dtype, 70, 133, kv_heads=2, causal=True, deterministic=True)
    strided = call.replace(**{name: restride(family, getattr(call, name), arrangement)})
    assert_same_results(family, strided, call)


@pytest.mark.parametrize("arrangement", ALIGNED + UNALIGNED)
def test_all_packed_tensors_at_once(family, dtype, arrangement):
    call = family.packed(dtype, [70, 140], [133, 20], d=40, kv_heads=2)
    names = ("q", "k", "v", "dout")
    call.replace(**{n: restride(family, getattr(call, n), arrangement) for n in names}).check()


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "rows", "heads"])
@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
def test_expanded(family, dtype, name, axis):
    call = family.dense(dtype, 70, 33, deterministic=True)
    x = getattr(call, name)
    expanded = family.guards.copy(x.narrow(axis, 0, 1)).expand_as(x)
    strided, contiguous = ({name: y} for y in (expanded, expanded.contiguous()))
    if family.on_gpu:
        assert_identical(call.replace(**strided).run(), call.replace(**contiguous).run())
    else:
        torch.testing.assert_close(call.replace(**strided).run(), call.replace(**contiguous).run())


def test_axes_of_one_element_may_have_any_stride(family, dtype):
    call = family.dense(dtype, 70, batch=1, heads=1)
    odd = {n: getattr(call, n).as_strided((1, 70, 1, 64), (3, 64, 5, 1)) for n in ("q", "k", "v")}
    call.replace(**odd).check()


def test_strided_slopes_sinks_and_dlse(family, dtype):
    call = family.dense(dtype, 70, heads=8, alibi="BH", sinks=True, dlse=True)

    def spread(x):
        return family.empty((*x.shape, 3), x.dtype)[..., 1].copy_(x)

    tensors = {name: spread(call.options[name]) for name in ("alibi_slopes", "sinks")}
    call.replace(dlse=spread(call.dlse), **tensors).check()


def test_gradient_of_a_sum(family, dtype):
    """Autograd hands over a dout whose strides are all 0."""
    call = family.dense(dtype, 70, 133, causal=True)
    q, k, v = (x.detach().requires_grad_() for x in call.qkv)
    flashattn_ext.flash_attn_func(q, k, v, causal=True).sum().backward()
    call.dout.fill_(1)
    call.assert_accurate({"dq": q.grad, "dk": k.grad, "dv": v.grad})


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_gradient_through_cat(family, dtype, axis):
    """Autograd hands over a slice of a larger dout."""
    call = family.dense(dtype, 70, 133)
    q, k, v = (x.detach().requires_grad_() for x in call.qkv)
    margin = torch.zeros_like(call.dout.narrow(axis, 0, 1))
    joined = torch.cat([margin, flashattn_ext.flash_attn_func(q, k, v)], axis)
    joined.backward(torch.cat([margin, call.dout], axis))
    call.assert_accurate({"dq": q.grad, "dk": k.grad, "dv": v.grad})


@pytest.mark.parametrize("arrangement", ALIGNED + UNALIGNED)
def test_out_buffer(family, dtype, arrangement):
    """The result lands in the view, and the gaps between its elements stay as they were."""
    call = family.dense(dtype, 70, 133, d=40)
    out = restride(family, torch.zeros_like(call.dout), arrangement)
    assert flashattn_ext.flash_attn_func(*call.qkv, out=out) is out
    call.assert_accurate({"out": out})
    storage = out.new_empty(0).set_(out.untyped_storage())
    assert (~storage.isnan()).sum() == out.numel()
