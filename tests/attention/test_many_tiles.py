"""Far more tiles than SMs, and far fewer.

A persistent block carries its pipeline's stages and phases from one tile to the next. Mistakes
there show only when it gets several tiles, whose trip counts differ and include zero.
"""

import pytest
import torch
from support.accuracy import assert_equal, assert_identical
from support.calls import HEAD_SIZES
from support.inference import cached

import flashattn_ext

pytestmark = [pytest.mark.gpu_families, pytest.mark.usefixtures("without_splits")]

# (queries, keys): from no tiles to five or more on either side, for tiles of 64 to 256 rows.
SEQUENCES = (
    (130, 20), (260, 128), (0, 140), (64, 250), (200, 0), (384, 384), (20, 640), (129, 190),
    (640, 60), (0, 0), (17, 17), (300, 330), (190, 0), (256, 100), (100, 520), (33, 129),
)  # fmt: skip
Q_LENGTHS, K_LENGTHS = zip(*SEQUENCES, strict=True)

PATHS = {"plain": {}, "general": {"softcap": 20.0, "alibi": "BH"}}

each_kernel = pytest.mark.parametrize(
    ("d", "path"), [(d, path) for d in HEAD_SIZES for path in PATHS], ids=str
)


@each_kernel
def test_ragged_batch(family, dtype, d, path):
    family.packed(dtype, Q_LENGTHS, K_LENGTHS, heads=16, d=d, **PATHS[path]).check()


@each_kernel
def test_causal_batch(family, dtype, d, path):
    """The first query tiles see no key, and each later one sees one key tile more."""
    options = {"causal": True, "deterministic": path == "plain", **PATHS[path]}
    family.dense(dtype, 730, 590, batch=4, heads=16, kv_heads=8, d=d, **options).check()


@pytest.mark.sweep(nk=(50, 128, 250, 380), d=(64, 128, 256))
def test_equal_tiles(family, dtype, nk, d):
    family.dense(dtype, nk, batch=1 + 1500 // nk, heads=32, d=d).check()


@pytest.mark.parametrize("d", HEAD_SIZES, ids=str)
def test_dropout_and_windows(family, dtype, d):
    options = {"dropout_p": 0.2, "window_size": (150, 20), "sinks": True}
    family.dense(dtype, 390, batch=6, heads=16, kv_heads=4, d=d, **options).check()


@pytest.mark.sweep(nq=(250, 330, 2100), group=(1, 2, 3, 4), d=HEAD_SIZES)
def test_blocks_that_share_their_keys(family, dtype, nq, group, d):
    """Two blocks load K and V together, for neighbouring heads or else neighbouring tiles."""
    options = {"batch": 1 + 3000 // nq, "heads": 5 * group, "kv_heads": 5}
    family.dense(dtype, nq, 650, d=d, **options).check(backward=False)


MASKS = {
    "none": {},
    "causal": {"causal": True},
    "window": {"window_size": (100, 30)},
    "chunks": {"attention_chunk": 150},
}


@pytest.mark.sweep(
    shape=((2300, 2300), (2000, 2200), (2300, 2100)),
    left=(-1, 2050),
    group=(1, 2, 3, 4),
    d=(96, 128, 256),
)
def test_blocks_that_share_their_keys_under_a_mask(family, dtype, shape, left, group, d):
    """They draw their items together, and one may walk keys that only the other sees."""
    options = {"batch": 3, "heads": 12, "kv_heads": 12 // group, "window_size": (left, 0)}
    family.dense(dtype, *shape, d=d, **options).check(backward=False)


@pytest.mark.simulated(sm_count=2)
@pytest.mark.families("sm90")
def test_a_pair_of_blocks_draws_from_the_queue(family):
    options = {"batch": 1, "heads": 4, "kv_heads": 1, "d": 128, "causal": True}
    family.dense(torch.bfloat16, 300, 1100, **options).check(backward=False)


@pytest.mark.sweep(mask=MASKS, d=(96, 128, 256))
def test_blocks_that_share_the_keys_of_a_ragged_batch(family, dtype, mask, d):
    lengths = [700, 0, 65, 1300], [2900, 30, 0, 1300]
    family.packed(dtype, *lengths, heads=48, kv_heads=4, d=d, **MASKS[mask]).check(backward=False)


@pytest.mark.sweep(page_size=(1, 8, 16, 48, 64, 256), d=(64, 128, 256), left=(-1, 1030))
def test_blocks_that_share_their_pages(family, dtype, page_size, d, left):
    options = {"d": d, "group": 16, "kv_heads": 4, "page_size": page_size, "window_size": (left, 0)}
    cached(family, dtype, [900, 1, 70, 0], [1500, 40, 70, 9], **options).check()


@pytest.mark.simulated(sm_count=2)
@pytest.mark.families("sm90")
def test_a_pair_of_blocks_shares_good_pages_and_bad_ones(family):
    """For whole tiles of bad pages no copy keeps the two blocks in step."""
    options = {"d": 128, "group": 4, "kv_heads": 1 if family.simulator else 32, "causal": True}
    call = cached(family, torch.bfloat16, [290, 70], [1100, 70], page_size=16, **options)
    expected = call.check()["out"]
    family.guards.fill = 0
    call.options["block_table"][0, 3:45] = -1
    out = call.run()["out"]
    with pytest.raises(ValueError, match="block_table"):
        flashattn_ext.check_errors()
    assert_equal(out[:290], torch.nan, "out")
    assert_equal(out[290:], expected[290:], "out")


@pytest.mark.parametrize("d", [64, 128, 256])
def test_batch_invariant_bits_with_heads_side_by_side(family, dtype, d):
    """Only the larger call gives a block the same rows of two heads."""
    options = {"heads": 8, "kv_heads": 2, "d": d, "causal": True, "batch_invariant": True}
    call = family.dense(dtype, 330, batch=24, **options)
    together = call.check(backward=False)
    alone = call.replace(q=call.q[:1], k=call.k[:1], v=call.v[:1]).run(backward=False)
    assert_identical(alone, {name: x[:1] for name, x in together.items()})


@pytest.mark.sweep(
    shape=((197, 197), (500, 77), (450, 450), (700, 520), (2100, 300)), mask=MASKS, group=(1, 2, 4)
)
def test_three_or_four_math_groups(family, dtype, shape, mask, group):
    """Only calls that fill the GPU get their tiles."""
    options = {"batch": 1 + 7000 // shape[0], "heads": 24, "kv_heads": 24 // group, "sinks": True}
    family.dense(dtype, *shape, d=64, **options, **MASKS[mask]).check(backward=False)


@pytest.mark.sweep(mask=MASKS, d=HEAD_SIZES, nk=(300, 700))
def test_dq_sums_too_large_to_zero(family, dtype, mask, d, nk):
    """The first key tile then overwrites them, and some query tiles have no key tile at all."""
    family.dense(dtype, 530, nk, batch=6, heads=22, d=d, **MASKS[mask]).check()


@pytest.mark.big
@pytest.mark.sweep(d=(64, 128, 256), group=(1, 3))
def test_long_causal_walks_go_both_ways(family, dtype, d, group):
    options = {"batch": 1, "heads": 33 * group, "kv_heads": 33, "causal": True}
    family.dense(dtype, 2150, 2200, d=d, **options).check()


FEW_KEY_TILES = {
    "MQA": {"nq": 300, "batch": 1, "heads": 16, "kv_heads": 1},
    "GQA": {"nq": 520, "batch": 2, "heads": 14, "kv_heads": 2},
    "short keys": {"nq": 5000, "nk": 77, "batch": 1, "heads": 2},
    "short keys, MQA": {"nq": 1500, "nk": 140, "batch": 1, "heads": 6, "kv_heads": 1},
}


@pytest.mark.sweep(
    shape=FEW_KEY_TILES, d=HEAD_SIZES, causal=(False, True), deterministic=(False, True)
)
def test_blocks_share_a_key_tile(family, dtype, shape, d, causal, deterministic):
    """With too few key tiles to fill the GPU, backward splits each one's queries and heads."""
    options = {"causal": causal, "deterministic": deterministic, **FEW_KEY_TILES[shape]}
    family.dense(dtype, d=d, **options).check()


@pytest.mark.parametrize("deterministic", [False, True])
def test_blocks_share_the_key_tiles_of_a_ragged_batch(family, dtype, deterministic):
    options = {"heads": 8, "kv_heads": 1, "deterministic": deterministic, "softcap": 20.0}
    family.packed(dtype, [900, 0, 20, 300], [40, 130, 200, 0], spare=5, **options).check()
