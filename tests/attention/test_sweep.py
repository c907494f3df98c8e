"""Lengths on either side of every tile edge, against head sizes, head groups and magnitudes."""

import pytest
from support.calls import KERNEL_HEAD_SIZES, KERNEL_LENGTHS

LENGTHS = (1, 2, 17, 63, 64, 65, 127, 128, 129, 257)
HEAD_DIMS = (8, 40, 59, 64, 96, 128, 192, (192, 128), 256)


@pytest.mark.sweep(
    nq=LENGTHS, nk=LENGTHS, d=HEAD_DIMS, gain=(1, 4), causal=(False, True), kv_heads=(4, 2, 1)
)
def test_dense(family, dtype, nq, nk, d, gain, causal, kv_heads):
    family.dense(dtype, nq, nk, d=d, gain=gain, causal=causal, kv_heads=kv_heads).check()


@pytest.mark.sweep(shift=range(len(LENGTHS)), gain=(1, 4), causal=(False, True))
def test_packed(family, dtype, shift, gain, causal):
    """Over the ten shifts, every query length meets every key length."""
    k_lengths = LENGTHS[shift:] + LENGTHS[:shift]
    d = HEAD_DIMS[shift % len(HEAD_DIMS)]
    family.packed(dtype, LENGTHS, k_lengths, d=d, gain=gain, causal=causal, kv_heads=2).check()


@pytest.mark.parametrize("d", [1, 3, 16, 32, 72, 80, 104, 136, 160, 200, 255])
def test_head_sizes_between_the_compiled_ones(family, dtype, d):
    family.dense(dtype, 130, 150, d=d, kv_heads=2, causal=True).check()


@pytest.mark.gpu_families
@pytest.mark.parametrize("n", KERNEL_LENGTHS)
@pytest.mark.parametrize("softcap", [0.0, 20.0], ids=["plain", "general"])
@pytest.mark.parametrize("d", KERNEL_HEAD_SIZES, ids=str)
def test_every_compiled_kernel(family, dtype, d, softcap, n):
    family.dense(dtype, n, batch=1, heads=2, d=d, softcap=softcap, causal=True).check()
