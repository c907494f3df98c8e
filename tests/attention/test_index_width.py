"""Offsets past 2^31, and counts past the 65535 that a grid's y and z allow.

The reference cannot hold these calls, so slices of the results stand for the whole.
"""

import pytest
import torch
from support.accuracy import assert_equal

import flashattn_ext

pytestmark = pytest.mark.gpu_families

BF16 = torch.bfloat16
ENDS = (slice(2), slice(-2, None))


def run(call):
    """`Call.run` without its copies of the inputs."""
    return call.differentiate(
        lambda *qkv, **options: call.function(*qkv, return_lse=True, **options)
    )


def assert_all_written(results):
    """Buffers start as NaN."""
    for name, x in results.items():
        assert not x.amax().isnan(), f"{name} holds NaN"


def check_first_and_last_sequences(call):
    results = run(call)
    for end in ENDS:
        part = call.replace(q=call.q[end], k=call.k[end], v=call.v[end], dout=call.dout[end])
        part.assert_accurate({name: x[end] for name, x in results.items()})
    assert_all_written(results)


def check_causal_rows(call, results, begin, end):
    """Rows [begin, end) of causal self-attention are a causal call on the first `end` keys."""
    rows = slice(begin, end)
    part = call.replace(
        q=call.q[:, rows], k=call.k[:, :end], v=call.v[:, :end], dout=call.dout[:, rows]
    )
    sliced = {name: results[name][:, rows] for name in ("out", "dq") if name in results}
    part.assert_accurate(sliced | {"lse": results["lse"][..., rows]})


@pytest.mark.big
def test_workspace_padded_past_2_31_elements(family):
    check_first_and_last_sequences(family.dense(BF16, 1, batch=8300, heads=16, d=128))


@pytest.mark.big
def test_tensors_of_over_2_31_elements(family):
    """The inputs are overlapping views of one buffer, which saves 13 GB."""
    buffer = family.randn((1028, 1024, 16, 128), BF16)
    views = {name: buffer[i : i + 1025] for i, name in enumerate(("q", "k", "v", "dout"))}
    check_first_and_last_sequences(family.dense(BF16, 0, causal=True).replace(**views))


@pytest.mark.big
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "rows", "heads"])
def test_small_views_with_offsets_past_2_31(family, axis):
    call = family.dense(BF16, 130, batch=2, heads=3, causal=True)
    strides = list(call.q.stride())
    size = call.q.numel()
    strides[axis] = (2**31 // (call.q.shape[axis] - 1) // 8 + size) * 8
    buffer = family.empty((strides[axis] * (call.q.shape[axis] - 1) + 4 * size,), BF16)
    views = {}
    for i, name in enumerate(("q", "k", "v", "dout")):
        view = buffer[i * size :]
        views[name] = view.as_strided(call.q.shape, strides).copy_(getattr(call, name))
    call.replace(**views).check()


def test_65536_sequences(family, dtype):
    check_first_and_last_sequences(family.dense(dtype, 4, batch=65536, heads=1))


def test_65536_heads(family, dtype):
    family.dense(dtype, 3, batch=1, heads=65536).check()


def test_80000_packed_sequences(family):
    call = family.packed(BF16, [16] * 80000, heads=1, causal=True)
    results = run(call)
    for rows in (slice(64), slice(-64, None)):
        tensors = {name: getattr(call, name)[rows] for name in ("q", "k", "v", "dout")}
        part = family.packed(BF16, [16] * 4, heads=1, causal=True).replace(**tensors)
        part.assert_accurate({n: x[:, rows] if n == "lse" else x[rows] for n, x in results.items()})
    assert_all_written(results)


def test_33000_queries_and_keys(family, dtype):
    call = family.dense(dtype, 33000, batch=1, heads=1, causal=True)
    results = run(call)
    check_causal_rows(call, results, 0, 150)
    check_causal_rows(call, results, 32850, 33000)

    call.dout[:, :-150] = 0  # now the last rows alone make up dk and dv
    last = call.replace(q=call.q[:, -150:], dout=call.dout[:, -150:])
    results = run(call)
    last.assert_accurate({"dk": results["dk"], "dv": results["dv"]})
    assert_equal(results["dq"][:, :-150], 0, "dq")


@pytest.mark.big
@pytest.mark.families("sm90")
def test_a_million_tokens(family):
    n = 2**20
    call = family.dense(BF16, n, batch=1, heads=1, d=128, causal=True)
    out, lse = flashattn_ext.flash_attn_func(*call.qkv, causal=True, return_lse=True)
    results = {"out": out, "lse": lse}
    for begin in (0, 65530, n // 2 - 8, 777777, n - 16):
        check_causal_rows(call, results, begin, begin + 16)
    assert_all_written(results)
