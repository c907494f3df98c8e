"""The default command: causal attention by this library, by torch's SDPA and by the naive way."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .. import explain, flash_attn_func
from .info import describe_device
from .naive import allowed_error, max_error, naive_attention

Call = Callable[[], Tensor]

CHECKED_ROWS = 256  # the last ones, which see the most keys


def run(device: torch.device, seqlen: int | None) -> int:
    if device.type == "cuda":
        shape, dtype = (1, seqlen or 4096, 16, 128), torch.bfloat16
    else:
        shape, dtype = (1, seqlen or 2048, 8, 64), torch.float32
    torch.manual_seed(0)
    q, k, v = (torch.randn(shape, dtype=dtype, device=device) for _ in range(3))
    print(f"Causal attention on {describe_device(device)}")
    print(f"(batch, seqlen, heads, head_dim) = {shape}, {dtype}")
    print(f"{explain(q, k, v, causal=True).forward}\n")

    last = q[:, -CHECKED_ROWS:]
    exact = naive_attention(last.double(), k.double(), v.double(), causal=True)
    allowed = allowed_error(naive_attention(last, k, v, causal=True), exact)
    calls = {
        "flashattn_ext": partial(flash_attn_func, q, k, v, causal=True),
        "torch SDPA": partial(sdpa, q, k, v, causal=True),
        "naive": partial(naive_attention, q, k, v, causal=True),
    }
    flops = 2 * q.numel() * shape[1]  # two matmuls, over the half of the scores that is visible
    errors = {}
    print(f"{'':14}{'max error':>11}{'time (ms)':>12}{'TFLOP/s':>10}{'peak memory (MiB)':>20}")
    for name, call in calls.items():
        try:
            errors[name] = max_error(call()[:, -CHECKED_ROWS:], exact)
            seconds, mib = median_seconds(call, device), _peak_bytes(call, device) / 2**20
        except torch.OutOfMemoryError:
            print(f"{name:14}out of memory")
            continue
        rate = flops / seconds / 1e12
        print(f"{name:14}{errors[name]:11.1e}{seconds * 1e3:12.3f}{rate:10.3g}{mib:20.1f}")
    print(f"\nErrors are against float64, on the last {last.shape[1]} rows.")
    print("Peak memory is what a call allocates, its output included.")

    if not errors.get("flashattn_ext", float("inf")) <= allowed:
        print(f"FAILED: flashattn_ext gave no result within {allowed:.1e} of float64.")
        return 1
    return 0


def sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
    return out.transpose(1, 2)


def median_seconds(call: Call, device: torch.device) -> float:
    """The median of a few samples. On a GPU, each queues many calls, to hide the host's time."""
    on_gpu = device.type == "cuda"
    samples, calls = (5, 20) if on_gpu else (3, 1)
    times = []
    for _ in range(samples):
        if on_gpu:
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if on_gpu:
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def _peak_bytes(call: Call, device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    # The CPU allocator keeps no statistics, but tells the profiler of each allocation and release.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs an error when it finds no GPU
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
