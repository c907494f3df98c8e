"""The kernels with unusual tiles: three or four consumers, and one small tile for a sequence."""

import pytest
from support import masks
from support.accuracy import assert_identical
from support.masks import with_forms

from flashattn_ext import explain

OPTIONS = {
    "none": {},
    "causal": {"causal": True},
    "window": {"window_size": (30, 7), "sinks": True, "dlse": True},
}


def forward_tile(call):
    return explain(*call.qkv, **call.options).forward.tile_q


@pytest.mark.families("sm90")
@pytest.mark.sweep(
    kernel=((32, "shared"), (64, "shared"), (24, "per_key"), (64, None)),
    mask=("from_dense", "blocks_64", "wild_ranges", "key_padding"),
    nk=(200, 520),
    options=OPTIONS,
)
def test_more_than_two_consumers(family, dtype, kernel, mask, nk, options):
    """Large tiles pay only if they fill the GPU. The last one has a consumer without rows."""
    d, bias = kernel
    batch, heads = (2, 2) if family.simulator else (11, 12)
    call = family.dense(dtype, 700, nk, batch=batch, heads=heads, d=d, **OPTIONS[options])
    call = with_forms(family, call, mask, bias)
    assert forward_tile(call) > 128
    assert_identical(call.check(backward=False), call.run(backward=False))


@pytest.mark.families("sm90", "sm80", "short")
@pytest.mark.sweep(
    lengths=((49, 49), (64, 64), (1, 63), (60, 9)),
    pair=((None, "shared"), (None, "float32"), ("bool", None), ("wild_ranges", "aligned")),
    heads=((3, 3), (6, 2), (40, 1)),
    d=(8, 32),
    options=OPTIONS,
    seqused=(False, True),
    deterministic=(False, True),
)
def test_sequences_of_one_tile(
    family, dtype, lengths, pair, heads, d, options, seqused, deterministic
):
    nq, nk = lengths
    used = {"seqused_q": [nq, 0, nq // 2], "seqused_k": [0, nk, nk - 2]} if seqused else {}
    shape = {"batch": 3, "heads": heads[0], "kv_heads": heads[1], "d": d}
    call = family.dense(
        dtype, nq, nk, **shape, **used, **OPTIONS[options], deterministic=deterministic
    )
    call = with_forms(family, call, *pair)
    assert forward_tile(call) == 64
    call.check()


@pytest.mark.families("sm90", "sm80", "short")
@pytest.mark.memcheck
@pytest.mark.parametrize("nk", [49, 56])
def test_a_short_bias_that_ends_with_its_allocation(family, dtype, nk):
    call = family.dense(dtype, 49, nk, batch=5, heads=3, d=24)
    masks.with_bias(family, call, "1HQK", masks.contiguous).check()
