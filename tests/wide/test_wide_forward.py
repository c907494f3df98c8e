"""The forward pass with heads over 256: dense, packed and over a cache."""

import pytest
import torch
from support import masks
from support.accuracy import assert_identical, assert_rounds_to
from support.flash import assert_as_accurate_as_flash
from support.inference import MASKS, cached, quantised
from support.scores import with_copying_head, with_sink

import flashattn_ext

BF16 = torch.bfloat16
SEGMENT = 16384  # keys that a kernel sums before it promotes the accumulator

# The sm100 and sm80 families run the same kernels for these heads as sm80-99k does.
pytestmark = pytest.mark.families("tiled", "sm90", "sm80-99k")
on_gpus = pytest.mark.families("sm90", "sm80-99k")

HEAD_DIMS = (512, 264, 381, (512, 64), (128, 512), (448, 320))
OPTIONS = {
    "none": {},
    "softcap": {"softcap": 3.0, "sinks": True},
    "alibi": {"alibi": "BH"},
    "negative scale": {"softmax_scale": -0.05},
    "dropout": {"dropout_p": 0.3},
}
CACHES = {
    "rows": {"cache_batch_idx": [2, 0], "cache_leftpad": [7, 0]},
    "pages": {"page_size": 16, "sinks": True},
    "odd pages": {"page_size": 7, "softcap": 3.0, "alibi": "H"},
    "e4m3": {"e4m3": "kv", "descale": "block"},
    "e4m3 pages": {"page_size": 1, "e4m3": "kv", "descale": "head"},
}


@pytest.mark.families("tiled", "sm90", "sm80", "sm80-99k", "sm100")
def test_every_family(family, dtype):
    family.dense(dtype, 70, 100, batch=1, d=512, kv_heads=2, causal=True).check(backward=False)


@pytest.mark.sweep(
    lengths=((1, 1), (17, 65), (64, 128), (129, 63), (3, 530)),
    d=HEAD_DIMS,
    mask=MASKS,
    kv_heads=(3, 1),
)
def test_dense(family, dtype, lengths, d, mask, kv_heads):
    call = family.dense(dtype, *lengths, d=d, heads=3, kv_heads=kv_heads, gain=2, **MASKS[mask])
    call.check(backward=False)


@pytest.mark.parametrize("options", OPTIONS)
def test_packed(family, dtype, options):
    lengths = [70, 0, 1, 33], [150, 5, 0, 20]
    call = family.packed(
        dtype, *lengths, spare=3, d=512, kv_heads=2, causal=True, **OPTIONS[options]
    )
    call.check(backward=False)


@pytest.mark.memcheck
@pytest.mark.parametrize("mask", [None, "bool"])
def test_ragged(family, mask):
    call = family.dense(BF16, 67, 93, d=(328, 264), heads=2, kv_heads=1, seqused_k=[93, 40])
    masks.with_forms(family, call, mask).check(backward=False)


@pytest.mark.parametrize(
    ("mask", "bias", "options"),
    [
        ("bool", None, "none"),
        ("blocks_64x192", None, "softcap"),
        ("wild_ranges", None, "alibi"),
        ("key_padding", "float32", "dropout"),
        (None, "aligned", "none"),
        ("from_dense", "transposed", "negative scale"),
    ],
)
def test_masks_and_biases(family, dtype, mask, bias, options):
    call = family.dense(dtype, 90, 600, d=512, heads=2, kv_heads=1, causal=True, **OPTIONS[options])
    masks.with_forms(family, call, mask, bias).check(backward=False)


def test_nan_in_tiles_that_the_mask_skips(family):
    call = family.dense(BF16, 70, 400, batch=1, heads=1, d=512)
    call = masks.with_blocks(family, call, torch.tensor([[[[True, False, True, False]]]]), 128)
    clean = call.check(backward=False)
    for x in (call.k, call.v):
        x[:, 128:256] = x[:, 384:] = torch.nan
    assert_identical(call.run(backward=False), clean)


def test_more_queries_than_keys(family):
    out = (
        family.dense(BF16, 1024, 256, batch=1, heads=1, d=512, causal=True).ramp().run(False)["out"]
    )
    assert not out[0, :768].any()
    assert_rounds_to(out[0, [768, 1023], 0], [[1], [128.5]])


def test_out_may_be_q(family):
    call = family.dense(BF16, 70, batch=1, d=512, kv_heads=1)
    expected = call.run(backward=False)["out"]
    assert torch.equal(flashattn_ext.flash_attn_func(*call.qkv, out=call.q), expected)


@pytest.mark.sweep(queries=(1, 9, 20, 70), cache=CACHES, mask=("causal", "sliding"))
def test_over_a_cache(family, dtype, queries, cache, mask):
    cached(family, dtype, queries, [300, 17], d=512, **CACHES[cache], **MASKS[mask]).check()


def test_e4m3_keys_without_a_cache(family):
    call = family.dense(BF16, 40, 200, heads=2, kv_heads=1, d=(512, 272))
    quantised(family, call, "kv", "block").check()


@pytest.mark.memcheck
@pytest.mark.parametrize(("rotary", "interleaved"), [(0, True), (128, True), (420, False)])
def test_append(family, rotary, interleaved):
    rest = {"rotary": rotary, "rotary_interleaved": interleaved, "page_size": 16, "causal": True}
    cached(family, BF16, 3, [40, 0], d=(512, 392), group=3, new=3, **rest).check()


@on_gpus
@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize("sink", [100, SEGMENT + 10])
def test_the_row_max_may_move_in_any_segment(family, queries, sink):
    call = family.dense(BF16, queries, SEGMENT + 200, batch=1, heads=1, d=512, num_splits=1)
    with_sink(call, sink, 10).check(backward=False)


@on_gpus
@pytest.mark.big
@pytest.mark.parametrize(("queries", "splits"), [(64, 0), (16, 1)])
def test_no_bias_over_a_million_keys(family, queries, splits):
    q, k, v = family.dense(BF16, queries, 2**20, batch=1, heads=1, d=512).qkv
    v += 1 + torch.rand(512, device=family.device)
    out = flashattn_ext.flash_attn_func(q, k, v, num_splits=splits)[0, :, 0]
    q, k, v = (x[0, :, 0].double() for x in (q, k, v))
    exact = (q @ k.T * 512**-0.5).softmax(-1) @ v
    assert abs(float((out - exact).mean() / exact.mean())) < 1e-3


@on_gpus
@pytest.mark.parametrize("scores", ["normal", "peaked", "first", "last", "copying"])
def test_as_accurate_as_torch(family, dtype, scores):
    if family.simulator:
        pytest.skip("torch's efficient backend needs a GPU")
    call = family.dense(dtype, 2048, batch=1, heads=2, d=512, causal=True)
    if scores == "peaked":
        call.q *= 4
    elif scores == "copying":
        with_copying_head(call, family.generator)
    elif scores != "normal":
        with_sink(call, 0 if scores == "first" else 2047, 13)
    assert_as_accurate_as_flash(call, call.run(backward=False))


@pytest.mark.parametrize(
    ("d", "dv", "pattern"),
    [
        (520, 64, r"^q .*520.*512"),
        (64, 520, r"^v .*520.*512"),
        (576, 256, r"^q .*576.*512"),
        (584, 512, r"^q .*584.*512"),
    ],
)
def test_a_larger_head_is_refused_with_the_limit(family, d, dv, pattern):
    with pytest.raises(ValueError, match=pattern):
        family.dense(BF16, 2, d=(d, dv)).run(backward=False)


def test_fp8_stops_at_256(family):
    with pytest.raises(ValueError, match=r"^q .*512.*256"):
        family.dense(BF16, 2, d=512, fp8=True).run(backward=False)
