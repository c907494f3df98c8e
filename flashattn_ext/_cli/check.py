"""`check`: finds a call for each kernel that this device can run, and compares it with float64."""

import itertools
import re
from collections.abc import Iterator

import torch

from .._backends.cuda import extension
from .._core.families import Family, forced_family, requested_family
from .._core.problem import MAX_HEAD_DIM, MAX_ROPE_DIM
from .._core.validate import MAX_FP8_HEAD_DIM
from .cases import Bias, CacheCase, Case, Fp8Case, TrainingCase
from .info import describe_device

# None is a multiple of a tile. Some kernels are only chosen for long sequences, up to 4096.
SEQLENS = [333, 41, 97, 161, 601, 1101, 2201, 4201, 23, 13, 7]
# Queries, and heads per KV head: each height of decode tile, and then prefill.
CACHE_ROWS = [(1, 4), (161, 2), (9, 2), (5, 6), (7, 8), (15, 8), (333, 2)]
PAGE_SIZES = [16, None]
# The largest tiles, and some prefill kernels, are chosen only for a call that fills the GPU.
FULL_BATCH, FULL_KV_HEADS = 128, 32
# Whether there is a mask, and the bias.
MASKS_AND_BIASES: list[tuple[bool, Bias]] = [(True, None), (False, "q's dtype"), (True, "float32")]

# Families, head sizes, dtypes and softcaps: the fields that all cases have.
_Axes = tuple[list[Family], list[tuple[int, int]], list[torch.dtype], tuple[float, float]]


def run(device: torch.device) -> int:
    print(f"Checking the kernels of {describe_device(device)} against float64")
    checked: set[str] = set()
    failed: set[str] = set()
    refusal = None
    for case in _cases(device):
        with forced_family(case.family):
            try:
                kernels = case.kernels(device)
            except NotImplementedError as error:  # a family or head size that this GPU cannot run
                refusal = refusal or error
                continue
            if checked.issuperset(kernels):
                continue
            ratios = case.error_ratios(device)
        for kernel, ratio in zip(kernels, ratios, strict=True):
            passed = ratio <= 1
            if kernel not in checked or not passed:
                verdict = "ok    " if passed else "FAILED"
                print(f"{verdict} {kernel:52} error {ratio:4.2f} of the limit", flush=True)
            checked.add(kernel)
            if not passed:
                failed.add(kernel)
    if refusal is not None and not checked:
        raise refusal

    print(f"{len(checked) - len(failed)} of {len(checked)} kernels passed.")
    if device.type == "cuda" and requested_family() is not Family.TILED:
        others = [name for name in extension.load().kernel_names() if name not in checked]
        if others:
            print(f"Compiled, but not chosen for any call here: {', '.join(others)}")
    return 1 if failed else 0


def _cases(device: torch.device) -> Iterator[Case]:
    """Many more than are needed, with the short ones first. Planning one costs next to nothing."""
    requested = requested_family()
    dtypes = [torch.float16, torch.bfloat16]
    if device.type == "cpu" or requested is Family.TILED:
        families, seqlens, head_dims = [Family.TILED], SEQLENS[:1], [(64, 64)]
        dtypes.append(torch.float32)
    else:
        # AUTO brings in the sm100 kernels, but only where they have been seen not to hang.
        unasked = [Family.AUTO, Family.SM80, Family.SM80_99K, Family.SM90, Family.SHORT]
        families = unasked if requested is Family.AUTO else [requested]
        seqlens, head_dims = SEQLENS, _compiled_head_dims()

    def axes(max_head_dim: int) -> _Axes:
        return families, [x for x in head_dims if max(x) <= max_head_dim], dtypes, (0.0, 3.0)

    yield from _training_cases(axes(MAX_HEAD_DIM), seqlens, batch=1)
    yield from _cache_cases(axes(MAX_HEAD_DIM + MAX_ROPE_DIM), CACHE_ROWS, kv_heads=1)
    if Family.TILED not in families:
        yield from itertools.starmap(Fp8Case, itertools.product(*axes(MAX_FP8_HEAD_DIM)))
        yield from _training_cases(axes(64), seqlens, FULL_BATCH)
        yield from _cache_cases(axes(MAX_HEAD_DIM + MAX_ROPE_DIM), CACHE_ROWS[-1:], FULL_KV_HEADS)


def _training_cases(axes: _Axes, seqlens: list[int], batch: int) -> Iterator[Case]:
    for case in itertools.product(*axes, seqlens, (True, False)):
        yield TrainingCase(*case, batch=batch)
    for short in itertools.product(*axes, seqlens[:3]):
        for masked, bias in MASKS_AND_BIASES:
            yield TrainingCase(*short, causal=False, masked=masked, bias=bias, batch=batch)


def _cache_cases(axes: _Axes, rows: list[tuple[int, int]], kv_heads: int) -> Iterator[Case]:
    for case in itertools.product(*axes, rows, PAGE_SIZES, (False, True)):
        yield CacheCase(*case, kv_heads=kv_heads)


def _compiled_head_dims() -> list[tuple[int, int]]:
    names = " ".join(extension.load().kernel_names())
    return sorted({(int(d), int(dv)) for d, dv in re.findall(r"_d(\d+)v(\d+)_", names)})
