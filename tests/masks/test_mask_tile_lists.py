"""Masks that try the lists of tiles which the kernels follow (common/schedule/tile_list.h)."""

import itertools

import pytest
import torch
from support import masks
from support.accuracy import assert_identical
from support.calls import HEAD_SIZES
from support.masks import on_each_gpu_kernel, on_each_kernel, with_forms
from support.scores import with_sink

from flashattn_ext import explain

BF16 = torch.bfloat16
SEGMENT = 16384  # keys that a kernel sums before it promotes the accumulator

pytestmark = [on_each_gpu_kernel, pytest.mark.usefixtures("uncopied_biases")]

# Which of 71 tiles are visited. A list holds them in groups of 32.
VISITED = {
    "ends_of_groups": (0, 31, 32, 63, 64, 70),
    "empty_middle_group": (1, 5, 66, 69),
    "only_middle_group": (33, 40, 41, 42, 63),
    "only_first_group": (0, 30),
    "only_last_tile": (70,),
    "two_in_three": tuple(tile for tile in range(71) if tile % 3),
    "all": tuple(range(71)),
}


def long_rows(visited, tile_size):
    """(1, 1, 150, 70 tiles and a bit). The last rows see the visited tiles in mirror image."""
    tiles = torch.isin(torch.arange(71), torch.tensor(VISITED[visited]))
    grid = torch.stack([tiles, tiles.flip(0)])
    mask = masks.spread(grid, (128, tile_size), 150, 70 * tile_size + 17)
    partial = torch.arange(mask.shape[1]) // tile_size % 4 == 1
    return (mask & ~(partial & (torch.rand(mask.shape) < 0.5)))[None, None]


long_lists = pytest.mark.sweep(
    visited=VISITED, d=(64, 128, 256), bias=(None, "shared"), deterministic=(False, True)
)


@long_lists
def test_more_than_64_key_tiles(family, dtype, visited, d, bias, deterministic):
    mask = long_rows(visited, 128)
    call = family.dense(dtype, *mask.shape[2:], batch=1, heads=1, d=d, deterministic=deterministic)
    with_forms(family, masks.with_bool(family, call, mask), bias=bias).check()


@long_lists
def test_more_than_64_query_tiles(family, dtype, visited, d, bias, deterministic):
    """The two heads share a list, which the backward main loop follows twice."""
    mask = long_rows(visited, 64).mT
    options = {"batch": 1, "heads": 2, "kv_heads": 1, "d": d, "deterministic": deterministic}
    call = family.dense(dtype, *mask.shape[2:], **options)
    with_forms(family, masks.with_dense(family, call, mask), bias=bias).check()


@pytest.mark.parametrize("lengths", [(150, 8300), (4200, 150)], ids=str)
@pytest.mark.parametrize("mask", ["blocks_64", "rising_ranges", "wild_ranges"])
def test_long_lists_from_blocks_and_ranges(family, mask, lengths):
    options = {"batch": 1, "heads": 2, "kv_heads": 1, "deterministic": mask != "wild_ranges"}
    with_forms(family, family.dense(BF16, *lengths, **options), mask).check()


@pytest.mark.parametrize("axes", ["B1QK", "BHQK"])
def test_long_lists_that_no_split_shortens(family, axes):
    """With a key tile for each SM, one CTA follows the lists of both heads from end to end."""
    batch = 35 if family.device.type == "cuda" else 1
    call = family.dense(BF16, 2200, 60, batch=batch, heads=8, kv_heads=4, d=32)
    grid = masks.random_grid(masks.shape_of(call, axes), 64, 0.3)
    masks.with_blocks(family, call, grid, 64).check()


@pytest.mark.sweep(
    segments=(1, 2), sink=(100, SEGMENT + 10, -50), d=(64, 128, 256), bias=(None, "shared", "odd")
)
def test_more_visited_keys_than_one_segment(family, dtype, segments, sink, d, bias):
    """The first 64 rows skip every fourth tile. The others see few tiles, and then none."""
    nk = segments * SEGMENT * 4 // 3 + 700
    call = with_sink(family.dense(dtype, 100, nk, batch=1, heads=1, d=d), sink, 8)
    call.v += 1
    tiles = torch.arange(-(-nk // 128))
    grid = torch.stack([tiles % 4 != 1, (tiles % 16 == 2) & (tiles > 60)])[None, None]
    call = masks.with_blocks(family, call, grid, (64, 128))
    with_forms(family, call, bias=bias).check(backward=False)


@pytest.mark.parametrize("tiles", [127, 128, 129])
def test_lists_that_end_around_a_segments_end(family, tiles):
    call = family.dense(BF16, 130, 140 * 128, batch=1, heads=2)
    grid = torch.stack([torch.randperm(140) < tiles for _ in range(4)]).view(1, 2, 2, 140)
    masks.with_blocks(family, call, grid, 128).check()


@pytest.mark.sweep(
    halves_are=("queries", "keys"),
    step=(64, 128),
    partial=(False, True),
    d=(64, 96, 128, 256),
    bias=(None, "shared", "float32"),
)
def test_halves_of_a_tile_that_see_different_steps(family, halves_are, step, partial, d, bias):
    """Over 64 work tiles, each half takes or skips each of three steps, in every combination."""
    grid = torch.tensor(list(itertools.product([False, True], repeat=6)))
    grid = grid[torch.randperm(64)].view(1, 16, 8, 3)
    lengths, block_size = (512, 3 * step), (64, step)
    if halves_are == "keys":
        grid, lengths, block_size = grid.mT, lengths[::-1], block_size[::-1]
    batch = 3 if family.device.type == "cuda" else 1  # more work tiles than SMs
    call = family.dense(BF16, *lengths, batch=batch, heads=grid.shape[1], d=d)
    if partial:
        mask = masks.spread(grid, block_size, *lengths) & (torch.rand(lengths) < 0.7)
        call = masks.with_bool(family, call, mask)
    else:
        call = masks.with_blocks(family, call, grid, block_size)
    with_forms(family, call, bias=bias).check()


GROUPS = {
    "GQA": {"nq": 200, "nk": 270, "heads": 6, "kv_heads": 2},
    "MQA": {"nq": 130, "nk": 390, "batch": 1, "heads": 8, "kv_heads": 1},
    "few_queries": {"nq": 5, "nk": 700, "heads": 8, "kv_heads": 2},
    "one_key_tile": {"nq": 1100, "nk": 60, "batch": 1, "heads": 6, "kv_heads": 1},
    "two_key_tiles": {"nq": 2200, "nk": 140, "batch": 1, "heads": 3, "kv_heads": 1},
}


@pytest.mark.sweep(
    shape=GROUPS,
    mask=("bool", "shared_bool", "blocks_128", "random_ranges"),
    d=(64, 128, 256),
    bias=(None, "aligned"),
    deterministic=(False, True),
)
def test_grouped_heads(family, dtype, shape, mask, d, bias, deterministic):
    call = family.dense(dtype, **GROUPS[shape], d=d, deterministic=deterministic)
    with_forms(family, call, mask, bias).check()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("queries", [0, 20, 200])
def test_a_split_main_loop_with_fewer_steps_than_splits(family, queries, deterministic):
    call = family.dense(BF16, **GROUPS["one_key_tile"], deterministic=deterministic)
    rows = (torch.arange(1100) < queries) & (torch.arange(6) == 4)[:, None]
    call = masks.with_bool(family, call, rows[..., None])
    call.check()
    assert explain(*call.qkv, **call.options).backward.splits > 1


@pytest.mark.sweep(
    mask=("from_dense", "blocks_128", "key_padding", "rising_ranges"),
    bias=(None, "shared", "float32"),
    d=(32, *HEAD_SIZES),
    causal=(False, True),
)
def test_many_work_tiles_of_unequal_cost(family, dtype, mask, bias, d, causal):
    batch, heads = (2, 2) if family.simulator else (4, 12)
    call = family.dense(dtype, 400, 450, batch=batch, heads=heads, d=d, causal=causal)
    with_forms(family, call, mask, bias).check()


@pytest.mark.sweep(
    band=({}, {"causal": True}, {"window_size": (100, 30)}),
    d=(32, 64, 128, 256),
    seqused=(False, True),
    deterministic=(False, True),
)
def test_many_work_tiles_under_a_bias_alone(family, band, d, seqused, deterministic):
    """The window then names the writers of each dQ tile, whose sums are too large to zero."""
    options = {"batch": 4, "heads": 32, "d": d, "deterministic": deterministic, **band}
    if seqused:
        options |= {"seqused_q": [530, 0, 200, 77], "seqused_k": [130, 300, 0, 299]}
    with_forms(family, family.dense(BF16, 530, 300, **options), bias="shared").check()


@pytest.mark.sweep(mask=("shared_bool", "blocks_64"), d=(64, 256), deterministic=(False, True))
def test_many_work_tiles_of_sequences_that_differ_in_length(family, mask, d, deterministic):
    used = {"seqused_q": [400, 0, 200, 77], "seqused_k": [130, 450, 0, 449]}
    options = {"batch": 4, "heads": 24, "kv_heads": 12, "d": d, "deterministic": deterministic}
    with_forms(family, family.dense(BF16, 400, 450, **options, **used), mask).check()


@on_each_kernel
@pytest.mark.sweep(
    pair=(
        *(("from_dense", None), ("random_ranges", None), ("blocks_64", "shared")),
        *((None, "shared"), (None, "per_key"), (None, "float32")),
    ),
    d=(64, 128, 256),
)
def test_deterministic_runs_give_the_same_bits(family, pair, d):
    n, heads, runs = (900, 12, 4) if family.device.type == "cuda" else (200, 2, 1)
    call = family.dense(BF16, n, heads=heads, kv_heads=heads // 2, d=d, deterministic=True)
    call = with_forms(family, call, *pair)
    first = call.check()
    for _ in range(runs):
        assert_identical(call.run(), first)
