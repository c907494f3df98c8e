"""Scores that leap from one key tile to the next.

A kernel may keep one softmax reference over many key tiles, and must notice when a later score
leaves its range. Keys are walked from last to first, but nothing here depends on that.
"""

import math

import pytest
import torch
from support.accuracy import assert_identical
from support.calls import HALF_DTYPES, HEAD_SIZES
from support.flash import assert_as_accurate_as_flash

JUMPS = (20, 60, 100, 1000)  # powers of two
KEYS = 700
POSITIONS = (*range(0, KEYS, 58), KEYS - 1)  # one in each key tile, whatever its size
LIFTED_ROWS = (0, 9, 70, 127, 149)

pytestmark = pytest.mark.usefixtures("with_and_without_splits")


def with_free_channel(call):
    """Clears channel 0 of q and k, which `lift` then uses to add to chosen scores."""
    call.q[..., 0] = 0
    call.k[..., 0] = 0
    return call


def lift(call, rows, keys, powers_of_two, batch=slice(None)):
    call.q[batch, rows, :, 0] = 16
    call.k[batch, keys, :, 0] = powers_of_two * math.log(2) * call.q.shape[-1] ** 0.5 / 16


def check_beside_flash(call):
    """Where one key takes nearly all weight, dq and dk are the rounding error of dP - delta. That
    cancels in plain attention and in no tiled backward pass, so the second rule judges them.
    """
    __tracebackhide__ = True
    results = call.run()
    call.assert_accurate({name: results[name] for name in ("out", "lse", "dv")})
    if call.q.is_cuda and call.q.shape[-1] == call.v.shape[-1]:  # or flash cannot run
        assert_as_accurate_as_flash(call, results)


def jump_at_each_position(family, dtype, jump, rows, **options):
    """A batch in which sequence b has its outstanding key at POSITIONS[b]."""
    call = family.dense(dtype, 150, KEYS, batch=len(POSITIONS), heads=1, **options)
    with_free_channel(call)
    for b, key in enumerate(POSITIONS):
        lift(call, rows, key, jump, batch=b)
    return call


@pytest.mark.gpu_families
@pytest.mark.parametrize("jump", JUMPS)
@pytest.mark.parametrize("d", HEAD_SIZES, ids=str)
def test_jump_in_every_key_tile(family, dtype, jump, d):
    call = jump_at_each_position(family, dtype, jump, slice(None, None, 3), d=d)
    check_beside_flash(call)


@pytest.mark.gpu_families
@pytest.mark.parametrize("nq", [250, 2100])
def test_jump_in_a_call_large_enough_for_more_math_groups(family, dtype, nq):
    call = with_free_channel(family.dense(dtype, nq, KEYS, batch=len(POSITIONS), heads=8, d=64))
    for b, key in enumerate(POSITIONS):
        lift(call, slice(None, None, 67), key, 100, batch=b)
    call.check()


@pytest.mark.parametrize("jump", JUMPS)
def test_jump_under_a_window(family, dtype, jump):
    """Some lifted keys are visible to a row, some masked, and some lie in a tile the mask cuts."""
    call = jump_at_each_position(family, dtype, jump, slice(None, None, 3), window_size=(500, 0))
    call.check(backward=dtype in HALF_DTYPES)


@pytest.mark.parametrize("jump", JUMPS)
def test_jump_with_score_changes(family, dtype, jump):
    call = jump_at_each_position(family, dtype, jump, slice(None, None, 3), alibi="H", sinks=True)
    call.check(backward=dtype in HALF_DTYPES)


@pytest.mark.gpu_families
@pytest.mark.parametrize("jump", JUMPS)
@pytest.mark.parametrize("d", [64, 128, 256])
def test_jump_leaves_the_bits_of_other_rows(family, dtype, jump, d):
    call = jump_at_each_position(family, dtype, jump, slice(0), d=d)
    calm = call.run(backward=False)
    call.q[:, LIFTED_ROWS, :, 0] = 16
    jumped = call.check(backward=False)

    others = torch.tensor([row for row in range(150) if row not in LIFTED_ROWS])

    def other_rows(results):
        return {"out": results["out"][:, others], "lse": results["lse"][:, :, others]}

    assert_identical(other_rows(jumped), other_rows(calm))


@pytest.mark.parametrize("jump", [12, *JUMPS])
def test_first_key_dominates_every_row(family, dtype, jump):
    call = with_free_channel(family.dense(dtype, KEYS, batch=1, heads=2, d=128, causal=True))
    lift(call, slice(None), 0, jump)
    check_beside_flash(call)


@pytest.mark.parametrize("drop", [60, 140, 1000])
@pytest.mark.parametrize("keys", [slice(-260, None), slice(260)], ids=["last", "first"])
def test_whole_tiles_of_very_negative_scores(family, dtype, drop, keys):
    call = with_free_channel(family.dense(dtype, 150, KEYS, heads=2, d=128))
    lift(call, slice(None), keys, -drop)
    call.check()


@pytest.mark.parametrize("step", [7, 30, -7, -30])
def test_scores_climb_with_every_tile(family, dtype, step):
    call = with_free_channel(family.dense(dtype, 150, 1280, batch=1, heads=2))
    for tile in range(10):
        lift(call, slice(None), slice(128 * tile, 128 * (tile + 1)), step * tile)
    call.check()


def test_large_values_under_a_moderate_jump(family):
    """Probabilities far above 1 multiply values that are already large."""
    call = jump_at_each_position(family, torch.bfloat16, 25, slice(None), d=128)
    call.v.mul_(2.0**40)
    call.check()


@pytest.mark.gpu_families
@pytest.mark.parametrize("d", [64, 128, 256])
def test_jumps_while_blocks_move_from_tile_to_tile(family, dtype, d):
    """Redoing a key tile must leave the pipeline in step for the block's next piece of work."""
    call = with_free_channel(family.dense(dtype, 256, 520, batch=13, heads=16, kv_heads=4, d=d))
    for b in range(13):
        lift(call, slice(b, None, 97), 40 * b, (100, 1000, 0)[b % 3], batch=b)
    call.check()
