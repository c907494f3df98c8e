"""Grouped heads (GQA and MQA), and values narrower than keys."""

import pytest
import torch
from support.accuracy import assert_rounds_to


@pytest.mark.parametrize("layout", ["dense", "packed"])
@pytest.mark.parametrize("nq", [1, 70])
def test_neighbouring_query_heads_share_a_kv_head(family, dtype, layout, nq):
    call = family.single(layout, dtype, nq, 90, heads=6, kv_heads=2)
    call.check()
    call.v.copy_(torch.tensor([[1], [2]]))
    out = call.check(backward=False)["out"]
    assert_rounds_to(out, torch.tensor([1, 1, 1, 2, 2, 2])[:, None])


@pytest.mark.sweep(
    groups=((3, 1), (7, 1), (10, 2), (9, 3), (16, 1)), nq=(1, 3, 150), causal=(False, True)
)
def test_group_sizes(family, dtype, groups, nq, causal):
    heads, kv_heads = groups
    family.dense(dtype, nq, 200, heads=heads, kv_heads=kv_heads, causal=causal).check()


@pytest.mark.parametrize(
    "options",
    [{"causal": True}, {"softcap": 10.0, "sinks": True}, {"dropout_p": 0.2}],
    ids=["causal", "softcap and sinks", "dropout"],
)
def test_keys_of_192_with_values_of_128(family, dtype, options):
    call = family.packed(dtype, [150, 33], [270, 33], d=(192, 128), kv_heads=2, **options)
    assert call.check()["out"].shape == (183, 4, 128)
