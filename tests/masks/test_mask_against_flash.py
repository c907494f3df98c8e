"""With a causal mask or a zero bias, we are as accurate as FlashAttention (support/flash.py)."""

import pytest
import torch
from support import masks
from support.flash import assert_as_accurate_as_flash
from support.scores import with_copying_head, with_sink

TOKENS = 2048
PLACES = {"first": 0, "middle": TOKENS // 2, "last": TOKENS - 1}
FORMS = ("block_mask", "ranges", "zero_bias", "zero_float32_bias")

pytestmark = masks.on_each_gpu_kernel


def square(family, dtype):
    return family.dense(dtype, TOKENS, batch=1, heads=2, d=128, causal=True)


def check(family, call, form):
    """`call` is causal. Ours gets the same scores by way of a mask or a bias."""
    if form.startswith("zero"):
        dtype = torch.float32 if "float32" in form else call.q.dtype
        ours = call.replace(attn_bias=family.empty(masks.shape_of(call, "11QK"), dtype).zero_())
    else:
        form = "from_dense" if form == "block_mask" else form
        ours = masks.with_causal_mask(family, call.replace(causal=False), form)
    results = ours.run()
    results.pop("dbias", None)
    assert_as_accurate_as_flash(call, results)


@pytest.mark.sweep(form=FORMS, gain=(1, 2, 4, 16, 64))
def test_peaked_rows(family, dtype, form, gain):
    call = square(family, dtype)
    call.q *= gain
    check(family, call, form)


@pytest.mark.sweep(form=FORMS, lead=(7, 13, 20, 24), place=PLACES)
def test_a_sink(family, dtype, form, lead, place):
    check(family, with_sink(square(family, dtype), PLACES[place], lead), form)


@pytest.mark.parametrize("form", FORMS)
def test_a_copying_head(family, dtype, form):
    check(family, with_copying_head(square(family, dtype), family.generator), form)


@pytest.mark.sweep(form=FORMS, gain=(30, 100))
def test_huge_scores(family, dtype, form, gain):
    call = family.dense(dtype, 256, batch=1, heads=2, causal=True)
    call.q *= gain
    call.k.copy_(call.q)
    check(family, call, form)
