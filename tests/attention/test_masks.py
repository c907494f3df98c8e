"""Causal masks, sliding windows and chunks."""

import math

import pytest
import torch
from support.accuracy import assert_equal, assert_identical, assert_rounds_to
from support.calls import LAYOUTS

SHAPES = ((300, 300), (140, 400), (400, 140))
SIDES = (-1, 0, 1, 63, 128, 200, 500)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("nq", "nk", "options", "means"),
    [
        pytest.param(2, 5, {"causal": True}, [2.5, 3], id="causal, more keys"),
        pytest.param(5, 2, {"causal": True}, [0, 0, 0, 1, 1.5], id="causal, more queries"),
        pytest.param(5, 5, {"window_size": (1, 1)}, [1.5, 2, 3, 4, 4.5], id="both ends count"),
        pytest.param(5, 5, {"window_size": (0, 0)}, [1, 2, 3, 4, 5], id="one key"),
        pytest.param(3, 3, {"window_size": (None, 0)}, [1, 1.5, 2], id="None is unbounded"),
        pytest.param(
            4, 4, {"window_size": (1, 2), "causal": True}, [1, 1.5, 2.5, 3.5], id="causal wins"
        ),
        pytest.param(4, 5, {"attention_chunk": 2}, [1.5, 3.5, 3.5, 5], id="chunks"),
        pytest.param(4, 2, {"attention_chunk": 3}, [0, 0, 1.5, 1.5], id="no chunk before key 0"),
    ],
)
def test_known_values(family, dtype, layout, nq, nk, options, means):
    results = family.single(layout, dtype, nq, nk, **options).ramp().check()
    assert_rounds_to(results["out"], torch.tensor(means)[:, None, None])


@pytest.mark.sweep(left=SIDES, right=SIDES, shape=SHAPES, d=(64, 128, 256))
def test_windows(family, dtype, left, right, shape, d):
    family.dense(dtype, *shape, batch=1, heads=2, d=d, window_size=(left, right)).check()


@pytest.mark.parametrize(
    "window", [(0, 0), (17, 0), (0, 130), (129, 64), (-1, 5), (5, -1)], ids=str
)
def test_windows_follow_each_packed_sequence(family, dtype, window):
    family.packed(dtype, [300, 40, 270, 129], [300, 333, 20, 129], window_size=window).check()


def test_window_sides_near_the_integer_limit(family, dtype):
    family.dense(dtype, 140, 200, window_size=(2**31 - 1, 2**31 - 1)).check()


@pytest.mark.sweep(
    chunk=(1, 7, 64, 100, 256, 1000),
    shape=SHAPES,
    causal=(False, True),
    window=((-1, -1), (40, 20)),
    layout=LAYOUTS,
)
def test_chunks(family, dtype, chunk, shape, causal, window, layout):
    options = {"attention_chunk": chunk, "causal": causal, "window_size": window}
    family.single(layout, dtype, *shape, heads=2, **options).check()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("nk", [1, 130])
def test_rows_that_see_no_key(family, dtype, layout, nk):
    call = family.single(layout, dtype, 300, nk, causal=True, deterministic=True, dlse=True)
    results = call.check()
    keyless = slice(300 - nk)
    assert_equal(results["out"][..., keyless, :, :], 0, "out")
    assert_equal(results["dq"][..., keyless, :, :], 0, "dq")
    assert_equal(results["lse"][..., keyless], -math.inf, "lse")

    call.dout[..., keyless, :, :] = 1000
    assert_identical(call.run(), results)


def test_keys_that_no_row_sees_get_zero_gradients(family, dtype):
    results = family.dense(dtype, 40, 700, window_size=(30, 0)).check()
    assert_equal(results["dk"][:, :630], 0, "dk")
    assert_equal(results["dv"][:, :630], 0, "dv")


@pytest.mark.parametrize("t", [0, 63, 130, 290])
def test_the_future_does_not_change_the_past(family, dtype, t):
    call = family.dense(dtype, 400, causal=True)
    before = call.run(backward=False)["out"]
    call.k[:, t + 1 :].normal_(std=100, generator=family.generator)
    call.v[:, t + 1 :].normal_(std=1000, generator=family.generator)
    after = call.run(backward=False)["out"]
    assert_equal(after[:, : t + 1], before[:, : t + 1], "out")
