"""fp8=True takes a large mean off the keys. Softmax ignores it; lse, sinks and softcap do not."""

import math

import pytest
import torch
from support.accuracy import assert_identical
from support.quantizer import Quantizing

BF16 = torch.bfloat16

pytestmark = pytest.mark.families("tiled", "sm90", "sm100")


def call_of(family, layout, dtype=BF16, d=64, **options):
    options = {"heads": 4, "kv_heads": 2, "d": d, "causal": True} | options
    if layout == "dense":
        return family.dense(dtype, 140, 270, seqused_k=[270, 201], **options)
    return family.packed(dtype, [140, 0, 30], [270, 9, 131], spare=3, **options)


def shifted(family, call):
    """Each sequence's keys get a vector of their own for each head, of 10 times normal."""
    k = call.k.clone()
    offsets = call.options["cu_seqlens_k"].tolist() if call.packed else None
    for keys in k.tensor_split(offsets) if offsets else k:
        keys += family.randn(k.shape[-2:], k.dtype, gain=10)
    return call.replace(k=k)


def errors(call):
    """The RMS error of out and of the lse, against float64 attention on the 16-bit inputs."""
    results, exact = Quantizing.of(call).run(), call.expected(backward=False)
    differences = {name: results[name] - exact[name] for name in exact}
    differences["lse"].masked_fill_(results["lse"] == exact["lse"], 0)  # rows without keys
    return {name: float(x.square().mean().sqrt()) for name, x in differences.items()}


def assert_shift_costs_nothing(family, call):
    __tracebackhide__ = True
    plain, with_mean = errors(call), errors(shifted(family, call))
    assert all(with_mean[name] <= 1.2 * plain[name] for name in plain), (with_mean, plain)


@pytest.mark.sweep(layout=("dense", "packed"), d=(59, 64, 128, (192, 128), 256))
def test_a_shift_of_the_keys_costs_no_accuracy(family, dtype, layout, d):
    if family.name == "sm100" and d == 256:
        pytest.skip("the sm100 kernels have no such head size")
    assert_shift_costs_nothing(family, call_of(family, layout, dtype, d))


@pytest.mark.simulated
@pytest.mark.memcheck
@pytest.mark.parametrize("layout", ["dense", "packed"])
@pytest.mark.parametrize("softcap", [0.0, 20.0])
def test_nor_with_sinks_or_a_softcap(family, layout, softcap):
    assert_shift_costs_nothing(family, call_of(family, layout, sinks=True, softcap=softcap))


def test_nor_with_alibi_and_a_negative_scale(family):
    call = call_of(family, "dense", sinks=True, alibi="H", softmax_scale=-0.125)
    assert_shift_costs_nothing(family, call)


def test_equal_inputs_of_either_dtype_give_the_same_lse(family):
    call = shifted(family, call_of(family, "dense"))
    in_fp16 = call.replace(**{name: x.half() for name, x in zip("qkv", call.qkv, strict=True)})
    in_bf16 = call.replace(
        **{name: x.bfloat16() for name, x in zip("qkv", in_fp16.qkv, strict=True)}
    )
    assert torch.equal(*(Quantizing.of(each).run()["lse"] for each in (in_fp16, in_bf16)))


@pytest.mark.parametrize("junk", [1e30, math.nan])
def test_padding_is_no_part_of_the_mean(family, junk):
    call = shifted(family, call_of(family, "dense"))
    before = Quantizing.of(call).run()
    call.k[1, 201:] = junk
    assert_identical(Quantizing.of(call).run(), before)


def test_a_nan_does_not_spread_through_the_mean(family):
    call = shifted(family, family.dense(BF16, 128, batch=1, heads=1, causal=True))
    call.k[0, 100, 0, 9] = math.nan
    rows = Quantizing.of(call).run()["out"][0, :, 0].isnan()
    assert rows.any(1).nonzero()[:, 0].tolist() == list(range(100, 128))
