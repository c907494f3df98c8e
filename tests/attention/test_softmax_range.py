"""Scores and values at the ends of the floating-point range."""

import math

import pytest
import torch
from support.accuracy import assert_equal, assert_identical, assert_rounds_to
from support.calls import LAYOUTS


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("n", [1, 130, 700])
def test_scores_so_large_that_their_rounding_error_overflows_exp(family, layout, n):
    call = family.single(layout, torch.bfloat16, n)
    for x in call.qkv:
        x.fill_(133120)
    results = call.run(backward=n == 1)
    assert_rounds_to(results["out"], 133120)
    if n == 1:
        assert_rounds_to(results["dv"], call.dout, "dv")
        assert results["dq"].isfinite().all() and results["dk"].isfinite().all()


@pytest.mark.gpu_families
def test_no_probability_passes_one_when_the_lse_is_too_large_to_be_exact(family):
    """Two scores a few units apart, in different tiles, where float32 counts in steps of 8."""
    call = family.single("dense", torch.float16, 16, 400, softmax_scale=0.7)
    call.q.zero_()[..., :2] = torch.tensor([16384.0, 1.0])
    call.k.zero_()
    call.k[..., [0, -1], :, 0] = 6000.0
    call.k[..., 0, :, 1] = 8.0
    call.dout.fill_(1)
    assert 0 < call.run()["dv"].max() <= 16


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scores_below_any_finite_mask_value(family, dtype, layout):
    call = family.single(layout, dtype, 17, d=128)
    call.q.fill_(32)
    call.k.fill_(-32)
    # Backward starts from a float32 LSE. At this size that is good to 5e-4: enough for 16 bits.
    results = call.check(backward=dtype != torch.float32, identical_keys=True)
    assert_rounds_to(results["out"], call.v.double().mean(dim=-3, keepdim=True))
    assert_rounds_to(results["lse"], -11582.40, "lse")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lse_whose_exp_underflows(family, dtype, layout):
    call = family.single(layout, dtype, 17)
    call.q.fill_(4)
    call.k.fill_(-4)
    results = call.check(identical_keys=True)
    assert_rounds_to(results["lse"], -128 + math.log(17), "lse")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_zero_scale_is_not_the_default_scale(family, dtype, layout):
    call = family.single(layout, dtype, 200, softmax_scale=0.0, causal=True)
    call.v.copy_(torch.arange(1, 201)[:, None, None])
    means = (torch.arange(200) + 2) / 2
    assert_rounds_to(call.check()["out"], means[:, None, None])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scale", [-0.5, 1e-3, 1.0])
def test_scale(family, dtype, layout, scale):
    family.single(layout, dtype, 150, 270, softmax_scale=scale, causal=True).check()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_values_whose_sum_overflows_fp16(family, layout):
    call = family.single(layout, torch.float16, 20, 4096)
    call.q.zero_()
    call.v.fill_(60000)
    assert_equal(call.run(backward=False)["out"], 60000)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", [{}, {"softcap": 20.0}], ids=["plain", "softcap"])
class TestOneNaN:
    """NaN reaches just the rows that use it, and does not turn into zeros there."""

    def test_in_q(self, family, dtype, layout, options):
        call = family.single(layout, dtype, 400, causal=True, **options)
        call.q[..., 300, 1, 5] = math.nan
        self.assert_nan_in(call, rows=slice(300, 301), head=1)

    @pytest.mark.parametrize("key", [3, 200, 399])
    def test_in_k(self, family, dtype, layout, options, key):
        call = family.single(layout, dtype, 400, causal=True, **options)
        call.k[..., key, 1, 5] = math.nan
        self.assert_nan_in(call, rows=slice(key, None), head=1)

    @staticmethod
    def assert_nan_in(call, rows, head):
        results = call.run()
        call.assert_accurate({"out": results["out"], "lse": results["lse"]})
        expected = torch.zeros_like(results["out"], dtype=torch.bool)
        expected[..., rows, head, :] = True
        assert torch.equal(results["out"].isnan(), expected)
        assert results["dq"][expected].isnan().all()
        other_heads = [h for h in range(call.q.shape[-2]) if h != head]
        for name in ("dq", "dk", "dv"):
            assert results[name][..., other_heads, :].isfinite().all(), name


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_rounding_is_unbiased(family, half):
    """Truncating the probabilities, not rounding them, meets the tolerance but fails here."""
    call = family.dense(half, 256, batch=1)
    call.v.uniform_(1, 2, generator=family.generator)
    out, ref = call.run(backward=False)["out"], call.expected(backward=False)["out"]
    assert (out - ref).mean().abs() <= 0.05 * torch.finfo(half).eps * ref.mean()


@pytest.mark.parametrize("d", [64, 128])
def test_rows_of_small_and_large_lse_in_one_call(family, dtype, d):
    """On sm90 the tensor cores subtract a small lse. Each tile of queries chooses for itself."""
    call = family.single("dense", dtype, 400, d=d, causal=True)
    call.q[:, 130:190] *= 30
    call.q[:, 300] *= 100
    call.check()


@pytest.mark.parametrize("scale", [1e-38, 1e-12])
def test_scale_so_small_that_the_lse_over_it_is_huge(family, scale):
    call = family.single("dense", torch.bfloat16, 100, 256, softmax_scale=scale)
    call.dout.fill_(1)
    assert_rounds_to(call.run()["dv"], 100 / 256, "dv")


@pytest.mark.simulated
@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_leaves_dv_alone(family, d, bad):
    """dv = P' dout does not involve v. But delta does, and so dq and dk."""
    call = family.single("dense", torch.bfloat16, 70, 90, d=d, deterministic=True)
    dv = call.run()["dv"]
    call.v[:, 33, :, 5] = bad
    results = call.run()
    assert_identical({"dv": results["dv"]}, {"dv": dv})
    assert not results["dq"].isfinite().any()
    assert not results["dk"].isfinite().any()
