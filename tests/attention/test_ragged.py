"""Small, awkward shapes at every head size: the set to run under compute-sanitizer."""

import pytest
import torch
from support.calls import HEAD_SIZES

pytestmark = pytest.mark.memcheck

# A head size below the kernel's leaves part of each tile outside the tensor.
full_and_partial_heads = pytest.mark.parametrize("d", [8, 72, 104, 136, 200, *HEAD_SIZES], ids=str)


@full_and_partial_heads
def test_dense(family, d):
    family.dense(torch.bfloat16, 131, 77, heads=2, d=d, causal=True).check()


@full_and_partial_heads
def test_packed(family, d):
    options = {"heads": 2, "kv_heads": 1, "d": d, "deterministic": True}
    family.packed(torch.float16, [1, 0, 67, 3, 130], [5, 4, 0, 131, 17], **options).check()


@pytest.mark.parametrize("d", HEAD_SIZES, ids=str)
def test_packed_with_every_option(family, d):
    options = {
        "seqused_q": [60, 129],
        "seqused_k": [19, 141],
        "window_size": (90, 9),
        "softcap": 9.0,
        "alibi": "BH",
        "dropout_p": 0.1,
        "sinks": True,
        "dlse": True,
    }
    family.packed(torch.bfloat16, [65, 129], [23, 141], heads=6, kv_heads=2, d=d, **options).check()
