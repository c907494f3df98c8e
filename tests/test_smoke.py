"""The first calls to try on a new kernel. Each adds one thing to those before it."""

import pytest

pytestmark = pytest.mark.smoke

STEPS = {
    "one tile": dict(nq=64, batch=1, heads=1),
    "d128": dict(nq=128, batch=1, heads=1, d=128),
    "several key tiles": dict(nq=128, nk=640, batch=1, heads=1, d=128),
    "ragged edges": dict(nq=200, nk=333, d=128),
    "causal": dict(nq=333, d=128, causal=True),
    "grouped heads": dict(nq=333, kv_heads=2, causal=True),
    "softcap": dict(nq=200, d=128, softcap=5.0),
    "d256": dict(nq=200, d=256, causal=True),
}


@pytest.mark.parametrize("step", STEPS)
def test_forward(family, dtype, step):
    family.dense(dtype, **STEPS[step]).check(backward=False)


@pytest.mark.parametrize("step", STEPS)
def test_backward(family, dtype, step):
    family.dense(dtype, **STEPS[step]).check()


def test_packed(family, dtype):
    family.packed(dtype, [70, 200, 33], [130, 200, 20], causal=True).check()
