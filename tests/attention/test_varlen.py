"""Packed sequences: their lengths, their bounds, and seqused."""

import pytest
import torch
from support.accuracy import assert_identical

Q_LENGTHS = [200, 17, 129]
K_LENGTHS = [200, 300, 64]


@pytest.mark.parametrize(
    "bound", [None, 301, 4800, 2**31 - 1, torch.tensor(300)], ids=lambda bound: repr(bound)
)
def test_max_seqlen_is_any_upper_bound(family, dtype, bound):
    call = family.packed(dtype, Q_LENGTHS, K_LENGTHS, causal=True)
    bound = bound.to(family.device) if torch.is_tensor(bound) else bound
    call.replace(max_seqlen_q=bound, max_seqlen_k=bound).check()


@pytest.mark.sweep(
    seqused_q=(None, [150, 0, 129], [1, 17, 20]),
    seqused_k=(None, [129, 300, 0], [200, 31, 63]),
    layout=("dense", "packed"),
    causal=(False, True),
    alibi=(None, "BH"),
)
def test_seqused_sets_lengths_and_alignment(
    family, dtype, seqused_q, seqused_k, layout, causal, alibi
):
    options = {"seqused_q": seqused_q, "seqused_k": seqused_k, "causal": causal, "alibi": alibi}
    if layout == "dense":
        family.dense(dtype, 200, 300, batch=3, kv_heads=2, **options).check()
    else:
        family.packed(dtype, Q_LENGTHS, K_LENGTHS, kv_heads=2, **options).check()


def test_rows_past_seqused_have_no_sink(family, dtype):
    family.dense(dtype, 200, heads=8, seqused_q=[30, 140], sinks=True, dlse=True).check()


def test_one_long_sequence_among_short_ones(family, dtype):
    family.packed(dtype, [8] * 10 + [1100] + [8] * 10, heads=2, causal=True).check()


@pytest.mark.gpu_families
@pytest.mark.parametrize("batch", [31, 33, 1025, 2100])
def test_many_sequences(family, dtype, batch):
    """Counts just past a warp and a block, for whatever scans the lengths."""
    packed = family.packed(dtype, [20] * batch, heads=2, causal=True)
    results = packed.run()

    def fold(x):
        return x.unflatten(0, (batch, 20))

    dense = family.dense(dtype, 0, causal=True).replace(
        q=fold(packed.q), k=fold(packed.k), v=fold(packed.v), dout=fold(packed.dout)
    )
    lse = fold(results.pop("lse").T).transpose(1, 2)
    dense.assert_accurate({"lse": lse} | {name: fold(x) for name, x in results.items()})


def test_strided_index_tensors(family, dtype):
    used = {"seqused_q": [150, 17, 100], "seqused_k": [200, 250, 3]}
    call = family.packed(dtype, Q_LENGTHS, K_LENGTHS, deterministic=True, **used)

    def every_other(x):
        return family.empty((2 * len(x),), torch.int32)[::2].copy_(x)

    names = ("cu_seqlens_q", "cu_seqlens_k", *used)
    strided = call.replace(**{name: every_other(call.options[name]) for name in names})
    assert_identical(strided.run(), call.check())
