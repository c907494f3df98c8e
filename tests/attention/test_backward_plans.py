"""Backward calls that would leave SMs idle: split main loops, and partials of dQ."""

import pytest
import torch
from support.accuracy import assert_identical

from flashattn_ext import explain

pytestmark = pytest.mark.gpu_families

BF16 = torch.bfloat16
MASKS = {"none": {}, "causal": {"causal": True}, "window": {"window_size": (150, 20)}}


@pytest.fixture
def many_sms(family):
    """The simulator's usual four are too easy to fill."""
    if family.simulator:
        family.simulator.sm_count = 64


def plan_of(call):
    return explain(*call.qkv, **call.options).backward


def check_and_repeat(call):
    first = call.check()
    if call.options.get("deterministic"):
        assert_identical(call.run(), first)


@pytest.mark.sweep(heads=(1, 6, 7), mask=MASKS, d=(64, 128, 256), deterministic=(False, True))
def test_splits_by_head_and_by_query_tile(family, many_sms, heads, mask, d, deterministic):
    options = {"heads": heads, "kv_heads": 1, "d": d, "deterministic": deterministic}
    nq, nk = (2100, 200) if heads == 1 else (400, 330)
    call = family.dense(BF16, nq, nk, batch=1, **options, **MASKS[mask])
    assert plan_of(call).splits > 1 or (heads == 1 and mask != "none")
    check_and_repeat(call)


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_more_partials_than_one_pass_sums(family, many_sms, layout):
    call = family.single(layout, BF16, 1100, 45, heads=12, kv_heads=1)
    assert plan_of(call).splits > 16
    call.check()


@pytest.mark.big
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("d", [64, 128, 256])
def test_long_causal_loops_of_one_kv_head(family, dtype, d, deterministic):
    """The splits fill several waves, and on sm90 every second one runs the other way."""
    options = {"heads": 16, "kv_heads": 1, "d": d, "causal": True, "deterministic": deterministic}
    call = family.dense(dtype, 4200, 4300, batch=1, **options)
    assert plan_of(call).splits > 1
    check_and_repeat(call)


@pytest.mark.sweep(
    keys=(1300, 9000), d=(64, 128, 256), mask=("none", "causal"), bias=(False, True), group=(1, 2)
)
def test_many_key_tiles_take_turns_at_few_tiles_of_dq(family, many_sms, keys, d, mask, bias, group):
    options = {"heads": group, "kv_heads": 1, "d": d, "deterministic": True, **MASKS[mask]}
    if bias:
        options["attn_bias"] = family.randn((1, 1, 1, keys), BF16)
    call = family.dense(BF16, 90, keys, batch=1, **options)
    assert plan_of(call).workspace_bytes > 2 * 4 * call.q.numel(), "dq_acc has no partials"
    check_and_repeat(call)


@pytest.mark.memcheck
def test_partials_of_dq_in_a_ragged_batch(family, many_sms):
    options = {"heads": 1, "causal": True, "deterministic": True, "spare": 3}
    check_and_repeat(family.packed(BF16, [70, 0, 200, 9], [6100, 40, 130, 0], **options))


@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_the_gradient_of_sinks_over_many_rows(family, layout):
    options = {"heads": 2, "sinks": True, "dlse": True, "causal": True, "deterministic": True}
    if layout == "dense":
        call = family.dense(BF16, 1100, 70, batch=3, **options)
    else:
        call = family.packed(BF16, [2500, 0, 700], [70, 9, 0], spare=40, **options)
    check_and_repeat(call)
