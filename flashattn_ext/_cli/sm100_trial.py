"""Compares the sm100 kernels with the sm80 ones, in a child process that sm100_gate.py starts."""

import itertools
import signal
import sys
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import explain, flash_attn_func, flash_attn_varlen_func
from .._backends.cuda.sm100_gate import NO_MEMORY, PASSED, STARTED, WRONG
from .._core.families import Family, forced_family
from .._core.problem import E4M3

HEAD_DIMS = ((64, 64), (128, 128), (192, 128))
DTYPES = (torch.bfloat16, torch.float16, E4M3)

# Sequences with several query tiles, with enough keys to wrap every pipeline, and with none.
Q_LENGTHS = (300, 70, 5)
K_LENGTHS = (333, 1100, 0)
ITEMS_PER_HEAD = 4
ITEMS_PER_BLOCK = 3
KV_HEADS = 2
DENSE_BATCH = 7  # more work tiles for each CTA than its scheduler pipeline has stages
HEAD_PADDING = 48  # the general cases leave this much of a kernel's head size to TMA's zeros

Results = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Case:
    head_dims: tuple[int, int]
    dtype: torch.dtype
    general: bool

    def call(self, device: torch.device, sm_count: int) -> dict[str, Any]:
        """With 16-bit inputs that e4m3 can hold exactly, if it must."""
        heads = KV_HEADS * -(-ITEMS_PER_BLOCK * sm_count // (ITEMS_PER_HEAD * KV_HEADS))
        d, dv = (dim - (HEAD_PADDING if self.general else 0) for dim in self.head_dims)
        generator = torch.Generator(device).manual_seed(0)
        q, k, v = (
            torch.randn(sum(lengths), count, dim, generator=generator, device=device)
            for lengths, count, dim in (
                (Q_LENGTHS, heads, d),
                (K_LENGTHS, KV_HEADS, d),
                (K_LENGTHS, KV_HEADS, dv),
            )
        )
        # In every third row the scores climb from one key tile to the next, so that O is rescaled.
        q[..., 0] = 0
        q[::3, :, 0] = 16
        k[..., 0] = -(torch.arange(len(k), device=device) // 200 * 4)[:, None]
        wide = torch.bfloat16 if self.dtype is E4M3 else self.dtype
        call: dict[str, Any] = {
            name: x.to(self.dtype).to(wide) for name, x in (("q", q), ("k", k), ("v", v))
        }
        for side, lengths in (("q", Q_LENGTHS), ("k", K_LENGTHS)):
            offsets = [0, *itertools.accumulate(lengths)]
            call[f"cu_seqlens_{side}"] = torch.tensor(offsets, dtype=torch.int32, device=device)
            call[f"max_seqlen_{side}"] = max(lengths)
        if self.general:
            slopes = torch.linspace(0, 0.1, heads, device=device)
            call |= {"softcap": 30.0, "alibi_slopes": slopes, "sinks": 20 * slopes}
        return call | {"window_size": (700, 20) if self.general else (-1, 0)}

    def as_stored(self, call: dict[str, Any]) -> dict[str, Any]:
        if self.dtype is not E4M3:
            return call
        descale = torch.full((1,), 0.5, device=call["q"].device)
        stored = {name: (2 * call[name]).to(E4M3) for name in "qkv"}
        return call | stored | {f"{name}_descale": descale for name in "qkv"}

    def error_ratio(self, ours: Results, theirs: Results) -> float:
        """The worst row's error, as a fraction of the tolerance. NaN stays NaN."""
        (out, lse), (their_out, their_lse) = ours, theirs
        eps = torch.finfo(self.dtype).eps
        # A row whose terms happen to cancel has no smaller errors than the others.
        sizes = their_out.float().norm(dim=-1)
        allowed = (1 if self.dtype is E4M3 else 3) * eps * sizes.clamp(min=sizes.mean())
        of_out = (out.float() - their_out.float()).norm(dim=-1) / allowed
        of_lse = torch.where(lse == their_lse, 0, lse - their_lse).abs() / max(eps / 8, 1e-3)
        return torch.maximum(of_out.max(), of_lse.max()).item()


class DenseCase(Case):
    """Without offsets no prepare kernel runs, so the CTAs start their own work counter."""

    def call(self, device: torch.device, sm_count: int) -> dict[str, Any]:
        packed = super().call(device, sm_count)
        return {name: packed[name].expand(DENSE_BATCH, -1, -1, -1) for name in "qkv"}


CASES = [Case(*choice) for choice in itertools.product(HEAD_DIMS, DTYPES, (False, True))]
CASES.append(DenseCase((128, 128), torch.bfloat16, general=False))


def main(device_index: int, seconds: int) -> NoReturn:
    device = torch.device("cuda", device_index)
    try:
        sm_count = torch.cuda.get_device_properties(device).multi_processor_count
        status = run(CASES, device, sm_count, seconds)
    except RuntimeError as error:
        if "out of memory" not in str(error):  # torch's allocator and CUDA both say that
            raise
        print("the GPU is out of memory")
        status = NO_MEMORY
    sys.exit(status)


def run(cases: list[Case], device: torch.device, sm_count: int, seconds: int) -> int:
    # Whatever can fail through no fault of the sm100 kernels runs before them.
    names, expected = [], []
    for case in cases:
        call = case.call(device, sm_count)
        expected.append([x.cpu() for x in _attend(Family.SM80, call)])
        with forced_family(Family.SM100):
            names.append(explain(**case.as_stored(call)).forward.kernel)

    print(STARTED)
    # SIGALRM's default action ends the process, even inside a CUDA call that never returns.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.alarm(seconds)
    for case, name, (out, lse) in zip(cases, names, expected, strict=True):
        print(name, end=": ")
        call = case.call(device, sm_count)
        first, second = (_attend(Family.SM100, case.as_stored(call)) for _ in range(2))
        ratio = case.error_ratio(first, (out.to(device), lse.to(device)))
        if ratio <= 1 and case.dtype is E4M3:
            ratio = max(_error_ratio_of_fp16_output(case, call), ratio)  # NaN wins if it is first
        repeats = all(map(torch.equal, first, second))
        print(f"error {ratio:.2f} of the limit" + ("" if repeats else ", and two runs differ"))
        if not (ratio <= 1 and repeats):
            return WRONG
    print(PASSED)
    return 0


def _error_ratio_of_fp16_output(case: Case, call: dict[str, Any]) -> float:
    """Only fp8=True reaches that kernel, so it is held to its bf16 twin, which has just passed."""
    call = call | {"fp8": True}
    in_fp16 = call | {name: call[name].half() for name in "qkv"}
    return case.error_ratio(_attend(Family.SM100, in_fp16), _attend(Family.SM100, call))


def _attend(family: Family, call: dict[str, Any]) -> Results:
    attention: Any = flash_attn_varlen_func if "cu_seqlens_q" in call else flash_attn_func
    with forced_family(family):
        results: Results = attention(**call, return_lse=True)
    return results
