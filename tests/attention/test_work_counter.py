"""The forward kernels fetch work tiles from a counter in a workspace that nobody has cleared."""

import pytest
import torch
from support.accuracy import assert_identical
from support.guards import allocate_with

from benchmarks.measure.neighbours import NEIGHBOURS
from flashattn_ext._backends.cuda import launch

pytestmark = pytest.mark.families("sm90", "sm100")


@pytest.fixture
def counter(family, monkeypatch):
    """Its bytes in the one workspace of all calls, which keeps what each leaves in it."""
    # The queue lies at the first multiple of 128, and the simulator's memory is less aligned.
    memory, allocate = family.empty((1152,), torch.uint8), launch.allocate
    kept = memory[-memory.data_ptr() % 128 :][:1024]

    def reuse(shape, dtype, device):
        return kept if dtype == torch.uint8 else allocate(shape, dtype, device)

    allocate_with(reuse, memory.device, monkeypatch)
    return kept[16:24]  # after the QueueTotals


def calls_of(family):
    """Multicast, causal and varlen, each with more work tiles than SMs."""
    sms = family.simulator.sm_count if family.simulator else 132
    options = {"heads": sms + 2, "kv_heads": 1}
    return [
        family.dense(torch.bfloat16, 140, 30, batch=2, **options),
        family.dense(torch.bfloat16, 70, batch=5, causal=True, **options),
        family.packed(torch.bfloat16, [9, 0, 140], **options),
    ]


@pytest.mark.simulated(sm_count=2)
def test_a_call_leaves_it_ready_for_any_other(family, counter):
    left_behind = []
    for call in 2 * calls_of(family):
        call.check(backward=False)
        left_behind.append(counter.tolist())
    assert left_behind == [left_behind[0]] * 6
    assert left_behind[0] != [family.guards.fill] * 8


@pytest.mark.simulated(sm_count=2)
@pytest.mark.parametrize("overwritten", [slice(8), slice(4), slice(4, 8), slice(1)], ids=str)
def test_other_data_may_have_overwritten_any_part_of_it(family, counter, overwritten):
    call = calls_of(family)[0]
    expected = call.check(backward=False)
    for byte in (0, 9):
        counter[overwritten] = byte
        assert_identical(call.run(backward=False), expected)


@pytest.mark.unguarded
def test_ctas_that_start_late_change_no_bit(family):
    """Another stream holds some SMs, so their CTAs start after all work tiles are taken."""
    if family.simulator:
        pytest.skip("the simulator runs one kernel at a time")
    call = family.dense(torch.bfloat16, 1100, batch=4, heads=16, causal=True, deterministic=True)
    alone = call.run()
    with NEIGHBOURS["8 SMs"].running():
        beside = [call.run() for _ in range(3)]
        torch.cuda.current_stream().synchronize()
    for results in beside:
        assert_identical(results, alone)
