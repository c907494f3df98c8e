"""Rows of very many keys. Tensor cores truncate their sums, and fp16 loses the faintest weights."""

import pytest
import torch
from support.accuracy import assert_identical
from support.scores import with_sink
from support.storage import E4M3

import flashattn_ext

MILLION = 2**20
SEGMENT = 16384  # keys that a kernel sums before it promotes the accumulator

pytestmark = [pytest.mark.gpu_families, pytest.mark.usefixtures("without_splits")]

# The forward kernel promotes its sums, and the prefill kernel combines segments and splits.
KERNELS = [{"num_splits": 1}, {"num_splits": 2}, {}]


def exact_out(q, k, v):
    """Of one sequence and head, with no mask."""
    q, k, v = (x[0, :, 0].double() for x in (q, k, v))
    return (q @ k.T * q.shape[-1] ** -0.5).softmax(-1) @ v


def mean_relative_error(out, exact):
    return float((out[0, :, 0] - exact).mean() / exact.mean())


def long_call(family, dtype, queries, keys, d=128):
    call = family.dense(dtype, queries, keys, batch=1, heads=1, d=d)
    call.v += 1
    return call


@pytest.mark.big
@pytest.mark.sweep(d=(64, 128, 256), options=KERNELS)
def test_no_bias_over_a_million_keys(family, dtype, d, options):
    call = long_call(family, dtype, 64, MILLION, d)
    call.v += torch.rand(d, device=family.device)  # or all of out would round to 1
    out = flashattn_ext.flash_attn_func(*call.qkv, **options)
    assert abs(mean_relative_error(out, exact_out(*call.qkv))) < 1e-3


@pytest.mark.big
@pytest.mark.parametrize("options", [{"num_splits": 1}, {"batch_invariant": True}], ids=str)
def test_nor_in_decode_that_does_not_split_them(family, dtype, options):
    call = long_call(family, dtype, 16, MILLION)
    out = flashattn_ext.flash_attn_with_kvcache(*call.qkv, **options)
    assert abs(mean_relative_error(out, exact_out(*call.qkv))) < 1e-3


@pytest.mark.big
@pytest.mark.families("sm90", "sm80")
def test_nor_in_the_last_rows_of_a_square_call(family):
    call = long_call(family, torch.bfloat16, MILLION, MILLION, d=64)
    out = flashattn_ext.flash_attn_func(*call.qkv, causal=True)[:, -64:]
    # The few keys that these rows do not see change nothing at this tolerance.
    assert abs(mean_relative_error(out, exact_out(call.q[:, -64:], call.k, call.v))) < 1e-3


@pytest.mark.parametrize("sink", [0, -1], ids=["first", "last"])
@pytest.mark.parametrize("queries", [4, 64])
@pytest.mark.parametrize("options", KERNELS, ids=str)
def test_faint_keys_behind_a_sink_keep_their_weight(family, queries, sink, options):
    call = with_sink(long_call(family, torch.float16, queries, 131072), sink, 17)
    call.v[:, sink] = 0
    out = flashattn_ext.flash_attn_func(*call.qkv, **options)
    assert abs(mean_relative_error(out, exact_out(*call.qkv))) < 2e-3


@pytest.mark.families("sm90", "sm100")
@pytest.mark.parametrize("sink", [0, -1], ids=["first", "last"])
def test_and_so_they_do_in_e4m3(family, sink):
    call = with_sink(long_call(family, torch.float16, 64, 8192), sink, 14)
    call.v[:, sink] = 0
    q, k, v = (x.to(E4M3) for x in call.qkv)
    out = flashattn_ext.flash_attn_func(q, k, v)
    # The 127 keys in the sink's own tile are lost, which is 1.6% of them.
    assert abs(mean_relative_error(out, exact_out(q, k, v))) < 0.025


@pytest.mark.simulated
@pytest.mark.parametrize("sink", [100, SEGMENT + 10, 2 * SEGMENT + 50])
def test_the_reference_may_move_in_any_segment(family, sink):
    call = family.dense(torch.bfloat16, 20, 2 * SEGMENT + 200, batch=1, heads=1)
    with_sink(call, sink, 10).check(backward=False)


@pytest.mark.parametrize("keys", [SEGMENT, SEGMENT + 1, SEGMENT + 128, SEGMENT + 300])
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (150, 0)], ids=str)
def test_items_that_start_and_end_around_a_segments_end(family, dtype, keys, window):
    call = family.dense(dtype, 400, keys, batch=3, heads=16, kv_heads=2, window_size=window)
    call.q *= 2
    call.check(backward=False)


@pytest.mark.parametrize("window", [(-1, 0), (200, 0)], ids=str)
def test_segments_keep_batch_invariance(family, window):
    call = family.dense(torch.bfloat16, 500, SEGMENT + 400, batch=1, heads=2, window_size=window)
    call.options["batch_invariant"] = True
    whole = call.run(backward=False)["out"]
    for rows in (1, 201, 390):
        last = call.replace(q=call.q[:, -rows:]).run(backward=False)["out"]
        assert_identical({"out": last}, {"out": whole[:, -rows:]})
