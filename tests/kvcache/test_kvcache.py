"""Attention over a KV cache: decode, prefill and their mixes, paged or not.

Every slot that a call should not read holds NaN, and every such table entry -1.
"""

import random

import pytest
import torch
from support.accuracy import assert_equal, assert_identical, assert_rounds_to
from support.calls import HALF_DTYPES
from support.inference import MASKS, cached

import flashattn_ext as fae

BF16 = torch.bfloat16

PAGE_SIZES = (1, 3, 16, 48, 256)
HEAD_SIZES = (8, 40, 64, 96, 128, (192, 128), 192, 256)
SCORE_CHANGES = {
    "plain": {},
    "softcap": {"softcap": 5.0, "gain": 4},
    "alibi": {"alibi": "BH"},
    "sinks": {"sinks": True},
    "all": {"softcap": 9.0, "alibi": "H", "sinks": True, "softmax_scale": -0.1},
}
MIXES = {
    "decodes": ([1, 1, 1], [200, 1, 65]),
    "speculation": ([4, 1, 16, 2], [130, 64, 16, 257]),
    "prefills": ([140, 37], [140, 190]),
    "prefill among decodes": ([1, 150, 1, 3], [300, 170, 64, 129]),
    "where decode ends": ([32, 33, 31], [100, 100, 100]),
    "empty ones": ([0, 3, 0, 70, 2, 40, 0], [5, 5, 0, 130, 0, 0, 9]),
    "more queries than keys": ([5, 150], [2, 1]),
}

each_kernel = pytest.mark.parametrize("queries", [1, 70], ids=["decode", "prefill"])


@pytest.mark.smoke
@each_kernel
@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.simulated
def test_the_simplest_calls(family, queries, page_size):
    cached(family, BF16, queries, [150, 77], page_size=page_size, causal=True).check()


@pytest.mark.simulated(sm_count=6)
@pytest.mark.families("sm90")
def test_prefill_blocks_leave_their_sms_to_decode(family):
    """That takes several rounds of prefill items, and decodes that weigh about as much."""
    kv_heads, group = (1, 10) if family.simulator else (16, 16)
    options = {"d": 128, "kv_heads": kv_heads, "group": group, "page_size": 16, "causal": True}
    cached(family, BF16, [1, 140, 1, 2], [900, 140, 850, 880], **options).check()


@pytest.mark.sweep(
    d=HEAD_SIZES,
    queries=(1, 2, 5, 16, 17, 32, 33, 70, 200),
    group=(1, 4, 6, 8, 32),
    page_size=(None, *PAGE_SIZES),
)
def test_shapes(family, dtype, d, queries, group, page_size):
    """Many queries in many heads would only repeat the same tiles."""
    small = queries * group <= 128
    keys = [queries + 70, 33] if small else [queries + 3]
    options = {"d": d, "group": group, "kv_heads": 2 if small else 1, "page_size": page_size}
    cached(family, dtype, queries, keys, causal=True, **options).check()


@pytest.mark.sweep(
    keys=(1, 2, 17, 63, 64, 65, 127, 128, 129, 257),
    queries=(1, 5, 33),
    num_splits=(0, 1, 2, 64),
    causal=(False, True),
)
def test_lengths_around_tile_edges(family, dtype, keys, queries, num_splits, causal):
    options = {"page_size": 16, "num_splits": num_splits, "causal": causal}
    cached(family, dtype, queries, [keys, keys - 1], spare=0, **options).check()


@pytest.mark.sweep(
    mask=MASKS,
    change=SCORE_CHANGES,
    queries=(1, 5, 16, 70),
    page_size=(None, 3, 48),
    num_splits=(0, 2),
)
def test_masks_and_score_changes(family, dtype, mask, change, queries, page_size, num_splits):
    options = MASKS[mask] | SCORE_CHANGES[change] | {"page_size": page_size}
    cached(family, dtype, queries, [290, 3, 101], num_splits=num_splits, **options).check()


@pytest.mark.sweep(
    mix=MIXES, page_size=(1, 16, 256), mask=("full", "causal", "sliding"), sinks=(False, True)
)
def test_mixed_batches(family, dtype, mix, page_size, mask, sinks):
    cached(family, dtype, *MIXES[mix], page_size=page_size, sinks=sinks, **MASKS[mask]).check()


@pytest.mark.memcheck
@pytest.mark.parametrize("d", [40, 128])
def test_a_ragged_mix(family, d):
    options = {"d": d, "group": 3, "page_size": 3, "spare": 0, "causal": True}
    cached(family, BF16, [1, 131, 0, 7], [259, 133, 4, 7], **options).check()


@pytest.mark.parametrize("num_splits", [0, 1, 2, 64])
@pytest.mark.simulated
def test_one_long_sequence_among_short_ones(family, num_splits):
    options = {"page_size": 48, "num_splits": num_splits, "kv_heads": 1, "sinks": True}
    cached(family, BF16, 2, [5, 2500, 0, 70], **options).check()


@pytest.mark.simulated
def test_a_short_turn_over_a_long_cache(family):
    """Few enough rows that the decode kernel takes them, in several tiles."""
    cached(family, BF16, 40, [4100], page_size=16, heads=4, kv_heads=1, causal=True).check()


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_300_short_sequences(family, packed):
    keys = [b * 7 % 23 for b in range(300)]
    queries = [b % 3 for b in range(300)] if packed else 1
    cached(family, BF16, queries, keys, page_size=16, kv_heads=1, causal=True).check()


@each_kernel
@pytest.mark.parametrize("mask", ["full", "sliding", "chunks"])
@pytest.mark.simulated
def test_chosen_rows_and_left_padding(family, queries, mask):
    rows = {"cache_batch_idx": [4, 0, 4], "cache_leftpad": [0, 67, 141]}
    cached(family, BF16, queries, [130, 80, 0], alibi="H", **rows, **MASKS[mask]).check()


@each_kernel
@pytest.mark.memcheck
@pytest.mark.parametrize("pads", [None, [0, 67, 141]], ids=str)
@pytest.mark.parametrize("rows", [None, [4, 0, 2]], ids=str)
def test_chosen_rows_and_left_padding_of_pages(family, queries, rows, pads):
    layout = {"cache_batch_idx": rows, "cache_leftpad": pads}
    layout = {name: values for name, values in layout.items() if values}
    cached(family, BF16, queries, [130, 80, 0], page_size=16, causal=True, **layout).check()


@each_kernel
def test_an_unused_row_may_choose_any_row_of_the_table(family, queries):
    call = cached(family, BF16, queries, [40, 9], page_size=16, new=2, cache_batch_idx=[2, 0])
    call.options["cache_seqlens"][0], call.options["cache_batch_idx"][0] = -1, 2**31 - 1
    call.check()


@pytest.mark.parametrize("cache_seqlens", [None, 0, 41], ids=str)
@pytest.mark.parametrize("page_size", [None, 16])
def test_one_length_for_all(family, cache_seqlens, page_size):
    call = cached(family, BF16, 2, [96, 96], page_size=page_size, spare=0)
    call.replace(cache_seqlens=cache_seqlens).check()


@pytest.mark.parametrize("queries", [5, 70, [5, 70, 30]], ids=str)
@pytest.mark.simulated
def test_seqused_q(family, queries):
    options = {"page_size": 16, "causal": True, "seqused_q": [3, 0, 5]}
    cached(family, BF16, queries, [90, 80, 70], **options).check()


@pytest.mark.simulated
def test_tokens_after_the_last_sequence_give_zero(family):
    call = cached(family, BF16, [1, 40, 10], [70, 90, 20], page_size=16, causal=True)
    call.options["cu_seqlens_q"][-1] = 43
    call.q[43:] = torch.nan
    assert_equal(call.check()["out"][43:], 0, "out")


@pytest.mark.parametrize(
    ("queries", "keys"),
    [(1, []), (0, [5, 5]), (1, [0, 0]), (70, [0]), ([], []), ([0, 0], [5, 0])],
    ids=str,
)
@pytest.mark.simulated
def test_empty_calls(family, queries, keys):
    assert_equal(cached(family, BF16, queries, keys, page_size=16).check()["out"], 0, "out")


@each_kernel
@pytest.mark.parametrize("page_size", [None, 16])
def test_a_cache_without_slots(family, queries, page_size):
    cached(family, BF16, queries, [0, 0], page_size=page_size, spare=0, sinks=True).check()


def test_a_ramp_gives_its_mean(family, dtype):
    call = cached(family, dtype, 1, [17], spare=239)
    call.q.zero_()
    call.v[0, :17] = torch.arange(1, 18, device=family.device)[:, None, None]
    assert_rounds_to(call.run()["out"], 9)


def test_each_query_head_reads_its_own_kv_head(family):
    call = cached(family, BF16, 1, [70], group=3)
    call.v[0, :70] = torch.tensor([1, 2], device=family.device)[:, None]
    assert_rounds_to(call.check()["out"][0, 0, :, 0], [1, 1, 1, 2, 2, 2])


@each_kernel
def test_scores_far_below_zero(family, queries):
    call = cached(family, BF16, queries, [170], d=128)
    call.q.fill_(32)
    call.k[0, :170] = -32
    call.check()


@each_kernel
def test_a_nan_key_reaches_just_the_rows_that_see_it(family, queries):
    call = cached(family, BF16, queries + 2, [150, 150], causal=True)
    call.k[1, 149, 0, 5] = torch.nan
    assert call.check()["out"].isnan().any(dim=-1).sum() == 2


@pytest.mark.sweep(queries=(1, 70), filler=(torch.nan, torch.inf), layout=("paged", "padded"))
def test_unused_slots_change_no_bit(family, dtype, queries, filler, layout):
    options = {"page_size": 48} if layout == "paged" else {"cache_leftpad": [9, 70]}
    call = cached(family, dtype, queries, [65, 100], spare=86, causal=True, **options)

    def filled(value):
        k, v = (x.masked_fill(x.isnan(), value) for x in (call.k, call.v))
        return call.on(k=k, v=v).run()

    assert_identical(filled(filler), filled(0))


@pytest.mark.sweep(
    queries=(1, 5, 70), page_size=(1, 16, 48), junk=(-1, 0, 2**31 - 1), mask=("sliding", "chunks")
)
@pytest.mark.simulated
def test_table_entries_that_no_query_sees_change_no_bit(family, queries, page_size, junk, mask):
    """Engines free the pages that a sliding window has left behind."""
    call = cached(family, BF16, queries, [400, 333], page_size=page_size, **MASKS[mask])
    expected = call.check()
    table = call.options["block_table"]
    table[table < 0] = junk
    for row, keys in zip(table, (400, 333), strict=True):
        position = keys - queries
        first_key = position - 37 if mask == "sliding" else position // 48 * 48
        row[: first_key // page_size] = junk
    assert_identical(call.run(), expected)


@each_kernel
def test_sequences_may_share_pages(family, queries):
    call = cached(family, BF16, queries, [100, 120, 80], page_size=16, causal=True)
    table = call.options["block_table"]
    table[1:, :4] = table[0, :4]
    call.check()


@pytest.mark.gpu_families
@pytest.mark.parametrize("max_seqlen_q", [1, 32, 33])
@pytest.mark.simulated
def test_a_max_seqlen_q_that_is_too_low_is_harmless(family, max_seqlen_q):
    options = {"page_size": 16, "causal": True, "max_seqlen_q": max_seqlen_q, "max_seqlen_k": 9}
    cached(family, BF16, [1, 70, 5, 33], [90, 140, 5, 64], **options).check()


@pytest.mark.parametrize("bound", [None, 4096, "tensor"])
def test_any_upper_bound_serves(family, bound):
    if bound == "tensor":
        bound = torch.tensor(140, device=family.device)
    options = {"page_size": 16, "causal": True, "max_seqlen_q": bound, "max_seqlen_k": bound}
    cached(family, BF16, [1, 70], [90, 140], **options).check()


@each_kernel
def test_what_is_returned(family, queries):
    call = cached(family, BF16, queries, [90, 71], d=(192, 128))
    expected, buffer = call.check(), family.empty((2, queries, 4, 128), BF16)
    assert fae.flash_attn_with_kvcache(*call.qkv, out=buffer, **call.options) is buffer
    assert_equal(buffer, expected["out"], "out")
    out, lse = fae.flash_attn_with_kvcache(*call.qkv, return_softmax_lse=True, **call.options)
    assert_identical({"out": out, "lse": lse}, expected)


@pytest.mark.parametrize("seed", range(24))
def test_random_calls(family, seed):
    rng = random.Random(seed)
    keys = [
        rng.choice([0, rng.randrange(20), rng.randrange(330)]) for _ in range(rng.randint(1, 5))
    ]
    options = {
        "d": rng.choice([16, 64, 80, 128]),
        "group": rng.choice([1, 2, 3, 7]),
        "kv_heads": rng.randint(1, 3),
        "page_size": rng.randint(1, 70),
        "num_splits": rng.choice([0, 0, 1, 3]),
        "window_size": (rng.choice([-1, rng.randrange(200)]), rng.choice([-1, 0, 0, 5])),
        "attention_chunk": rng.choice([0, 0, 0, rng.randint(1, 150)]),
        "batch_invariant": rng.random() < 0.2,
        **rng.choice(list(SCORE_CHANGES.values())),
        **rng.choice([{}, {}, {"e4m3": "kv", "descale": "head"}]),
    }
    if rng.random() < 0.5:
        queries = [rng.choice([0, 1, 1, rng.randint(2, 32), rng.randint(33, 140)]) for _ in keys]
    else:
        queries = rng.choice([1, rng.randint(2, 40)])
        options |= rng.choice([{}, {"new": queries}, {"new": queries, "rotary": 16}])
    cached(family, rng.choice(HALF_DTYPES), queries, keys, **options).check()
