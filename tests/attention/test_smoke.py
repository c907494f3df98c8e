"""The first calls to try on a new kernel. Each adds one thing to those before it."""

import pytest

pytestmark = pytest.mark.smoke

STEPS = {
    "one tile": {"nq": 64, "batch": 1, "heads": 1},
    "d128": {"nq": 128, "batch": 1, "heads": 1, "d": 128},
    "several key tiles": {"nq": 128, "nk": 640, "batch": 1, "heads": 1, "d": 128},
    "ragged edges": {"nq": 200, "nk": 333, "d": 128},
    "causal": {"nq": 333, "d": 128, "causal": True},
    "grouped heads": {"nq": 333, "kv_heads": 2, "causal": True},
    "softcap": {"nq": 200, "d": 128, "softcap": 5.0},
    "d256": {"nq": 200, "d": 256, "causal": True},
}


@pytest.mark.parametrize("step", STEPS)
def test_forward(family, dtype, step):
    family.dense(dtype, **STEPS[step]).check(backward=False)


@pytest.mark.parametrize("step", STEPS)
def test_backward(family, dtype, step):
    family.dense(dtype, **STEPS[step]).check()


def test_packed(family, dtype):
    family.packed(dtype, [70, 200, 33], [130, 200, 20], causal=True).check()
