"""Prefill of 16-bit queries from an e4m3 cache, which the sm90 kernel widens to fp16."""

import pytest
import torch
from support.inference import MASKS, cached

import flashattn_ext as fae

BF16 = torch.bfloat16

pytestmark = pytest.mark.families("sm90")


def prefill(family, dtype, descale="head", **options):
    options = {"page_size": 16, "causal": True, "e4m3": "kv", "descale": descale} | options
    return cached(family, dtype, [200, 0, 70], [333, 9, 1500], **options)


def kernel_of(call):
    return fae.explain(*call.qkv, **call.options).forward.kernel


@pytest.mark.memcheck
@pytest.mark.simulated
def test_a_ragged_batch(family):
    call = prefill(family, BF16, d=112)
    assert kernel_of(call).startswith("sm90_prefill")
    call.check()


@pytest.mark.sweep(d=(48, 128, 256), mask=MASKS, page_size=(1, 24, 256), group=(1, 5))
def test_shapes(family, dtype, d, mask, page_size, group):
    options = {"causal": False} | MASKS[mask]
    call = prefill(family, dtype, d=d, page_size=page_size, group=group, kv_heads=4, **options)
    assert kernel_of(call).startswith("sm90_prefill")
    call.check()


@pytest.mark.parametrize("exponent", [-60, 40])
def test_bf16_queries_beyond_the_range_of_fp16(family, exponent):
    call = prefill(family, BF16, d=128)
    call.q.mul_(2.0**exponent)
    call.q[::3] /= 64
    call.options["k_descale"].mul_(2.0**-exponent)
    call.check()


def test_descales_for_blocks_of_keys_take_the_sm80_kernel(family):
    call = cached(family, BF16, 1000, [1100] * 3, e4m3="kv", descale="block", causal=True)
    assert kernel_of(call).startswith("sm80_prefill")
    call.check()
