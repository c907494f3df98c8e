"""Memory grows with the number of tokens, never with its square or with max_seqlen."""

import itertools

import pytest
import torch
from support.build import needs_build, skip_unless_built_for
from support.inference import cached
from support.memory import (
    FIXED_BYTES,
    backward_allowance,
    extra_bytes_of_each_pass,
    extra_gpu_bytes,
)

from flashattn_ext import attention_forward, explain

pytestmark = pytest.mark.unguarded

BF16 = torch.bfloat16


@needs_build
@pytest.mark.parametrize("forced", ["sm90", "sm80", "sm80-99k"])
@pytest.mark.sweep(d=(64, 128, 256), kv_heads=(16, 4, 1), deterministic=(False, True))
def test_planned_workspaces(monkeypatch, forced, d, kv_heads, deterministic):
    skip_unless_built_for(90)
    monkeypatch.setenv("FLASHATTN_EXT_KERNELS", forced)
    forward = []
    for n in (8192, 81920):
        q, k = (torch.empty((), dtype=BF16).expand(2, n, heads, d) for heads in (16, kv_heads))
        plans = explain(q, k, k, causal=True, deterministic=deterministic, compute_capability=90)
        assert plans.backward.workspace_bytes <= backward_allowance(q)
        forward.append(plans.forward.workspace_bytes)
    assert forward[1] <= forward[0] <= FIXED_BYTES


@pytest.mark.gpu_families
class TestOnGpu:
    @pytest.mark.parametrize("deterministic", [False, True])
    @pytest.mark.parametrize("n", [8192, 81920])
    def test_peak(self, family, n, deterministic):
        options = {"window_size": (4096, 0), "deterministic": deterministic}
        call = family.dense(BF16, n, batch=1, kv_heads=2, d=128, **options)
        forward, backward = extra_bytes_of_each_pass(call)
        assert forward <= FIXED_BYTES
        assert backward <= backward_allowance(call.q)

    def test_a_skewed_batch_costs_its_tokens(self, family):
        call = family.packed(BF16, [8192] + [8] * 1000, d=128, causal=True)
        forward, backward = extra_bytes_of_each_pass(call)
        assert forward <= FIXED_BYTES
        assert backward <= backward_allowance(call.q)

    def test_aligned_views_are_not_copied(self, family):
        q, k, v = family.randn((1, 16, 3, 2048, 128), BF16).transpose(1, 3).unbind(2)
        extra, _ = extra_gpu_bytes(lambda: attention_forward(q, k, v, causal=True))
        assert extra < q.nbytes / 2


def peak_cpu_bytes(function):
    """The CPU allocator keeps no statistics, but reports every change to the profiler."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.families("tiled")
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_doubling_the_length_at_most_doubles_the_peak_on_the_cpu(family, backward):
    def peak(n):
        call = family.dense(torch.float32, n, batch=1, heads=1, d=32)
        return peak_cpu_bytes(lambda: call.run(backward))

    assert peak(4096) <= 2 * peak(2048)


@pytest.mark.families("tiled")
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("e4m3", ["", "kv"], ids=["bf16", "e4m3"])
def test_a_cache_is_gathered_a_block_at_a_time_on_the_cpu(family, e4m3):
    call = cached(family, BF16, 1, [16384], page_size=16, new=1, e4m3=e4m3)
    assert peak_cpu_bytes(lambda: call.function(*call.qkv, **call.options)) < call.k.nbytes / 2
