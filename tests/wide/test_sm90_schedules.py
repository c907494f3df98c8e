"""The ways in which Hopper's wide kernel divides a call: clusters, splits, segments and loads."""

import pytest
import torch
from support.accuracy import assert_identical
from support.inference import MASKS, cached

import flashattn_ext as fae

BF16 = torch.bfloat16
HEAD_SIZES = {"d512": 512, "mla": 576}

pytestmark = [pytest.mark.families("sm90")]
each_kernel = pytest.mark.parametrize("d", HEAD_SIZES.values(), ids=HEAD_SIZES)


def shares_rows(call):
    """The call in absorbed MLA's form, if it has that head size."""
    return call.on(v=call.k[..., :512]) if call.k.shape[-1] == 576 else call


def copies(family):
    """Of a batch, to fill the GPU. A smaller call would go to the decode kernel."""
    return 1 if family.simulator and family.simulator.sm_count < 100 else 33


def wide_cache(family, dtype, queries, keys, d, **rest):
    rest = {"kv_heads": 1, "causal": True} | rest
    return shares_rows(cached(family, dtype, queries, keys * copies(family), d=(d, 512), **rest))


def plan_of(call):
    plan = fae.explain(*call.qkv, **call.options).forward
    assert plan.kernel.startswith("sm90_prefill_") and "v512" in plan.kernel, plan
    return plan


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("heads", "queries"), [(1, 120), (3, 50), (4, 140)])
def test_even_and_odd_numbers_of_tiles(family, mask, heads, queries):
    shape = {"batch": copies(family), "heads": heads, "kv_heads": 1, "d": 512}
    call = family.dense(BF16, queries, 150, **shape, **MASKS[mask])
    plan_of(call)
    call.check(backward=False)


@pytest.mark.parametrize("d", [264, 328, (512, 64), (72, 400)], ids=str)
def test_heads_that_end_inside_a_slice(family, dtype, d):
    call = family.dense(dtype, 50, 70, batch=copies(family), heads=2, kv_heads=1, d=d, causal=True)
    plan_of(call)
    call.check(backward=False)


@pytest.mark.memcheck
def test_a_packed_batch_in_clusters(family):
    queries, keys = [300, 0, 1, 275] * copies(family), [70, 9, 0, 130] * copies(family)
    call = family.packed(BF16, queries, keys, spare=3, heads=4, kv_heads=1, d=512, causal=True)
    plan_of(call)
    call.check(backward=False)


@each_kernel
@pytest.mark.parametrize("queries", [4, 8], ids=["one tile", "a cluster"])
@pytest.mark.parametrize("page_size", [None, 1, 16, 64])
def test_pages_by_boxes_and_by_rows(family, d, queries, page_size):
    call = wide_cache(family, BF16, queries, [200, 0, 65, 1, 129], d, group=16, page_size=page_size)
    plan_of(call)
    call.check()


@each_kernel
def test_score_changes_follow_each_rows_head(family, dtype, d):
    options = {"softcap": 9.0, "alibi": "H", "sinks": True}
    call = wide_cache(family, dtype, 7, [150, 70], d, group=12, kv_heads=2, page_size=16, **options)
    plan_of(call)
    call.check()


@pytest.mark.memcheck
@pytest.mark.simulated(sm_count=8)
@pytest.mark.parametrize(("d", "page_size"), [((576, 512), 4), ((576, 512), 32), ((320, 296), 16)])
def test_a_long_sequence_is_split(family, d, page_size):
    options = {"group": 16, "kv_heads": 1, "page_size": page_size, "causal": True, "sinks": True}
    call = shares_rows(cached(family, BF16, 8, [1500 * copies(family), 30], d=d, **options))
    assert plan_of(call).splits > 1
    assert_identical(call.run(), call.check())


@pytest.mark.parametrize("page_size", [1, 64])
def test_an_e4m3_cache_is_widened(family, dtype, page_size):
    e4m3 = {"e4m3": "kv", "descale": "head"}
    call = wide_cache(family, dtype, 8, [300, 0, 65], 576, group=16, page_size=page_size, **e4m3)
    assert plan_of(call).kernel.endswith("_e4m3")
    call.check()


@each_kernel
def test_peaked_scores_rescale_both_halves_of_out(family, d):
    call = wide_cache(family, BF16, 16, [700, 650], d, group=8, gain=3, num_splits=1)
    plan_of(call)
    call.check()


@each_kernel
def test_segments_and_splits_give_the_same_bits(family, d):
    options = {"group": 1, "kv_heads": 1, "causal": True, "batch_invariant": True, "sinks": True}
    call = shares_rows(cached(family, BF16, 64, [2100], d=(d, 512), **options))
    last, batch = call.on(q=call.q[:, -1:]), 4 * copies(family)
    many = call.on(q=call.q.expand(batch, -1, -1, -1)).replace(
        cache_seqlens=2100, cache_batch_idx=family.ints([0] * batch)
    )
    assert plan_of(last).splits > 1 and plan_of(many).splits == 1
    whole = many.run()
    assert_identical(last.check(), {"out": whole["out"][:1, -1:], "lse": whole["lse"][:1, :, -1:]})


@each_kernel
@pytest.mark.parametrize("page_size", [1, 16])
def test_a_bad_page_spoils_only_its_sequence(family, d, page_size):
    call = wide_cache(family, BF16, 8, [100, 100], d, group=16, page_size=page_size)
    good = call.check()
    call.options["block_table"][1, 2] = 1 << 20
    out = call.run()["out"]
    with pytest.raises(ValueError, match="block_table"):
        fae.check_errors()
    assert out[1].isnan().all()
    assert_identical({"out": out[0]}, {"out": good["out"][0]})
