"""The instruments themselves: the reference is right, and the checks can fail."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import cover, reference
from support.guards import BAND_BYTES, Guards

pytestmark = pytest.mark.families("tiled")


def test_the_reference_agrees_with_torch(family):
    call = family.dense(torch.float64, 33, kv_heads=2)
    heads_first = (x.transpose(1, 2) for x in call.qkv)
    expected = F.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    out, _ = reference.attention(*call.qkv, causal=True)
    torch.testing.assert_close(out, expected.transpose(1, 2))


def test_and_so_it_does_under_a_mask_and_a_bias(family):
    call = family.dense(torch.float64, 33, 40)
    bias, mask = family.randn((4, 33, 40), torch.float64), torch.rand(2, 1, 33, 40) < 0.5
    heads_first = (x.transpose(1, 2) for x in call.qkv)
    expected = F.scaled_dot_product_attention(*heads_first, bias.where(mask, -math.inf))
    out, _ = reference.attention(*call.qkv, attn_mask=mask, attn_bias=bias)
    torch.testing.assert_close(out, expected.transpose(1, 2))


@pytest.mark.parametrize("error", [0.25, math.nan, math.inf])
def test_one_report_locates_the_errors_of_every_tensor(family, error):
    call = family.dense(torch.bfloat16, 70)
    results = call.run()
    results["out"][1, 64:, 2, 8:16] += error
    results["dv"][0, 3] += error
    with pytest.raises(AssertionError) as failure:
        call.assert_accurate(results)
    report = str(failure.value)
    assert "batch: 1\n  rows: 64-69\n  heads: 2\n  columns: 8-15\n" in report
    assert "dv (2, 70, 4, 64): 256 of" in report
    assert "passed: lse, dq, dk" in report


def test_a_finite_lse_does_not_pass_for_minus_infinity(family):
    call = family.dense(torch.bfloat16, 5, 2, causal=True)
    lse = call.run(backward=False)["lse"].clamp(min=-1e30)
    with pytest.raises(AssertionError, match="rows: 0-2"):
        call.assert_accurate({"lse": lse})


@pytest.mark.skipif(not BAND_BYTES, reason="guard bands are off")
@pytest.mark.parametrize(("offset", "side"), [(-1, "before"), (10, "after")])
def test_guards_notice_a_stray_write(offset, side):
    guards = Guards()
    x = guards.allocate((10,), torch.float16, "cpu")
    assert x.isnan().all()
    x.as_strided((1,), (1,), x.storage_offset() + offset).zero_()
    with pytest.raises(AssertionError, match=side):
        guards.verify()


def test_a_pairwise_cover_is_short_and_misses_no_pair():
    axes = [range(10), range(10), range(8), "ab"]
    rows = cover.pairwise(axes)
    assert len(rows) < 130
    for a, b in itertools.combinations(range(4), 2):
        assert {(row[a], row[b]) for row in rows} == set(itertools.product(axes[a], axes[b]))
