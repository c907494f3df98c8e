"""Forward always repeats bit for bit. Backward does when asked."""

import pytest
import torch
from support.accuracy import assert_identical
from support.calls import HEAD_SIZES

BF16 = torch.bfloat16


def assert_repeats(family, call, runs, backward=True):
    """Only a GPU has blocks that race, so two runs are enough on the CPU."""
    first = call.check(backward)
    others = [call.run(backward) for _ in range(runs - 1 if family.on_gpu else 1)]
    stacked = {name: torch.stack([results[name] for results in others]) for name in first}
    assert_identical(stacked, {name: x.expand_as(stacked[name]) for name, x in first.items()})


@pytest.fixture
def torch_deterministic_mode():
    """warn_only, because the reference's cuBLAS calls would otherwise refuse to run."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def multi_query_call(family, dtype, **options):
    return family.dense(
        dtype, 1023 if family.on_gpu else 255, kv_heads=1, d=128, causal=True, **options
    )


def test_forward(family, dtype):
    assert_repeats(family, multi_query_call(family, dtype), 50, backward=False)


@pytest.mark.gpu_families
def test_forward_while_the_next_queries_load(family):
    """A block's second tile of queries is on its way as soon as the first has been read."""
    call = family.dense(BF16, 1024, batch=1, heads=32, kv_heads=8, d=128, causal=True)
    assert_repeats(family, call, 20, backward=False)


def test_backward(family, dtype):
    assert_repeats(family, multi_query_call(family, dtype, deterministic=True), 50)


@pytest.mark.gpu_families
@pytest.mark.filterwarnings("ignore:.*[Dd]eterministic")
def test_backward_in_torch_s_deterministic_mode(family, torch_deterministic_mode):
    assert_repeats(family, multi_query_call(family, BF16), 50)


@pytest.mark.gpu_families
@pytest.mark.parametrize("d", HEAD_SIZES, ids=str)
@pytest.mark.parametrize("mask", [{}, {"window_size": (400, 150)}], ids=["full", "window"])
def test_backward_with_more_tiles_than_sms(family, d, mask):
    call = family.dense(BF16, 900, batch=2, heads=12, d=d, deterministic=True, **mask)
    assert_repeats(family, call, 4)


def test_backward_of_a_ragged_batch_with_sinks(family, dtype):
    options = {"heads": 8, "kv_heads": 2, "causal": True, "sinks": True, "softcap": 20.0}
    call = family.packed(dtype, [500, 0, 130, 70], [700, 9, 0, 300], deterministic=True, **options)
    assert_repeats(family, call, 10)
