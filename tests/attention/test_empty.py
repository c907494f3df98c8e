"""Empty tensors, empty sequences, and tokens that belong to no sequence."""

import math

import pytest
from support.accuracy import assert_equal, assert_identical

JUNK = (math.nan, math.inf)


def assert_nothing_attended(call):
    results = call.run()
    *batch, rows, heads, _ = call.q.shape
    assert results["lse"].shape == (*batch, heads, rows)
    assert_equal(results["lse"], -math.inf, "lse")
    for name, like in {"out": call.dout, "dq": call.q, "dk": call.k, "dv": call.v}.items():
        assert results[name].shape == like.shape, name
        assert_equal(results[name], 0, name)


@pytest.mark.memcheck
@pytest.mark.parametrize(("batch", "nq", "nk"), [(0, 5, 7), (2, 0, 7), (2, 150, 0), (2, 0, 0)])
def test_empty_dense_tensors(family, dtype, batch, nq, nk):
    assert_nothing_attended(family.dense(dtype, nq, nk, batch=batch, kv_heads=2, causal=True))


@pytest.mark.parametrize(
    ("q_lengths", "k_lengths", "spare"),
    [
        pytest.param([], [], 0, id="no sequences"),
        pytest.param([], [], 9, id="tokens but no sequences"),
        pytest.param([0, 0], [0, 0], 0, id="no tokens"),
        pytest.param([0, 0], [4, 140], 0, id="no queries"),
        pytest.param([4, 140], [0, 0], 0, id="no keys"),
        pytest.param([9, 0], [0, 9], 0, id="no partners"),
    ],
)
def test_empty_packed_tensors(family, dtype, q_lengths, k_lengths, spare):
    assert_nothing_attended(family.packed(dtype, q_lengths, k_lengths, spare=spare, kv_heads=2))


def test_sinks_without_any_key(family, dtype):
    family.dense(dtype, 20, 0, sinks=True, dlse=True).check()


@pytest.mark.parametrize("causal", [False, True])
def test_sequences_without_a_partner(family, dtype, causal):
    results = family.packed(dtype, [3, 0, 70, 2], [5, 4, 0, 130], causal=causal).check()
    for name, rows in {"out": (3, 73), "dq": (3, 73), "dk": (5, 9), "dv": (5, 9)}.items():
        assert_equal(results[name][slice(*rows)], 0, name)


@pytest.mark.parametrize(
    "lengths",
    [
        pytest.param([0, 0, 140, 20, 0], id="first and last"),
        pytest.param([0] * 35 + [2] + [0] * 30 + [1, 0, 3], id="more sequences than tokens"),
    ],
)
def test_empty_sequences(family, dtype, lengths):
    family.packed(dtype, lengths, kv_heads=2, causal=True).check()


@pytest.mark.parametrize("options", [{}, {"softcap": 9.0, "sinks": True}], ids=["plain", "general"])
def test_tokens_after_the_last_sequence(family, dtype, options):
    call = family.packed(dtype, [40, 50], spare=10, **options)
    for x in (*call.qkv, call.dout):
        x[90:] = math.nan
    results = call.check()
    for name in ("out", "dq", "dk", "dv"):
        assert_equal(results[name][90:], 0, name)


def test_tokens_before_the_first_sequence(family, dtype):
    call = family.packed(dtype, [40, 50], spare=140)
    for name in ("cu_seqlens_q", "cu_seqlens_k"):
        call.options[name] += 135
    for x in (*call.qkv, call.dout):
        x[:135] = math.nan
    call.check()


@pytest.mark.sweep(junk=JUNK, d=(64, 128, 256), causal=(False, True))
def test_junk_past_seqused_changes_no_bit(family, dtype, junk, d, causal):
    """0 * NaN is NaN, so it is not enough to mask the scores."""
    used = {"seqused_q": [130, 65], "seqused_k": [65, 200]}
    call = family.dense(dtype, 256, d=d, causal=causal, deterministic=True, **used)

    def fill_unused(value):
        for b in range(2):
            call.q[b, used["seqused_q"][b] :] = call.dout[b, used["seqused_q"][b] :] = value
            call.k[b, used["seqused_k"][b] :] = call.v[b, used["seqused_k"][b] :] = value
        return call

    assert_identical(fill_unused(junk).run(), fill_unused(0).check())


@pytest.mark.sweep(junk=JUNK, d=(64, 128, 256), causal=(False, True))
def test_junk_in_neighbouring_sequences_changes_no_bit(family, dtype, junk, d, causal):
    call = family.packed(dtype, [30, 165, 200], d=d, causal=causal, deterministic=True)

    def middle_sequence(neighbours):
        for x in (*call.qkv, call.dout):
            x[:30] = x[195:] = neighbours
        return {n: x[:, 30:195] if n == "lse" else x[30:195] for n, x in call.run().items()}

    assert_identical(middle_sequence(junk), middle_sequence(0))
