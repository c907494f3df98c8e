"""`check`: finds a call for each kernel that this device can run, and holds it to float64."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .. import _extension, explain, flash_attn_func
from .._families import VARIABLE, Family, requested_family
from .info import describe_device
from .naive import allowed_error, max_error, naive_attention

# None is a multiple of a tile. Some kernels are only chosen for long sequences, up to 4096.
SEQLENS = [333, 41, 97, 161, 601, 1101, 2201, 4201]
EXTRA_KEYS = 19
HEADS_Q, HEADS_KV = 2, 1


@dataclass(frozen=True)
class Case:
    family: Family
    seqlen: int
    head_dims: tuple[int, int]
    dtype: torch.dtype
    softcap: float  # a cap selects the general kernels
    causal: bool

    def shapes(self) -> list[tuple[int, ...]]:
        """Those of q, k, v and dout."""
        rows, keys = (1, self.seqlen, HEADS_Q), (1, self.seqlen + EXTRA_KEYS, HEADS_KV)
        d, dv = self.head_dims
        return [(*rows, d), (*keys, d), (*keys, dv), (*rows, dv)]


def run(device: torch.device) -> int:
    print(f"Checking the kernels of {describe_device(device)} against float64")
    checked: set[str] = set()
    failed: set[str] = set()
    refusal = None
    for case in _cases(device):
        with _forced(case.family):
            try:
                kernels = _kernels(case, device)
            except NotImplementedError as error:  # a family or head size that this GPU cannot run
                refusal = refusal or error
                continue
            if checked.issuperset(kernels):
                continue
            shares = _error_shares(case, device)
        for kernel, share in zip(kernels, shares, strict=True):
            passed = share <= 1
            if kernel not in checked or not passed:
                verdict = "ok    " if passed else "FAILED"
                print(f"{verdict} {kernel:52} error {share:4.2f} of the limit", flush=True)
            checked.add(kernel)
            if not passed:
                failed.add(kernel)
    if refusal is not None and not checked:
        raise refusal

    print(f"{len(checked) - len(failed)} of {len(checked)} kernels passed.")
    if device.type == "cuda" and requested_family() is not Family.TILED:
        others = [name for name in _extension.load().kernel_names() if name not in checked]
        if others:
            print(f"Compiled, but not chosen for any call here: {', '.join(others)}")
    return 1 if failed else 0


def _cases(device: torch.device) -> Iterator[Case]:
    """Many more than are needed, with the long ones last. Planning one costs next to nothing."""
    requested = requested_family()
    dtypes = [torch.float16, torch.bfloat16]
    if device.type == "cpu" or requested is Family.TILED:
        families, seqlens, head_dims = [Family.TILED], SEQLENS[:1], [(64, 64)]
        dtypes.append(torch.float32)
    else:
        families = [family for family in Family if requested in (Family.AUTO, family)]
        families = [family for family in families if family is not Family.TILED]
        seqlens, head_dims = SEQLENS, _compiled_head_dims()
    axes = (families, seqlens, head_dims, dtypes, (0.0, 3.0), (True, False))
    return itertools.starmap(Case, itertools.product(*axes))


def _compiled_head_dims() -> list[tuple[int, int]]:
    names = " ".join(_extension.load().kernel_names())
    return sorted({(int(d), int(dv)) for d, dv in re.findall(r"_d(\d+)v(\d+)_", names)})


@contextlib.contextmanager
def _forced(family: Family) -> Iterator[None]:
    before = os.environ.get(VARIABLE, "")
    os.environ[VARIABLE] = family.label
    try:
        yield
    finally:
        os.environ[VARIABLE] = before


def _kernels(case: Case, device: torch.device) -> tuple[str, str]:
    element = torch.empty((), dtype=case.dtype, device=device)
    q, k, v, _ = (element.expand(shape) for shape in case.shapes())
    plans = explain(q, k, v, causal=case.causal, softcap=case.softcap)
    if case.family is not Family.TILED:
        return plans.forward.kernel, plans.backward.kernel
    # The tiled path has one name for all its variants, and each deserves a check.
    variant = f"{str(case.dtype).removeprefix('torch.')}_{'general' if case.softcap else 'plain'}"
    return f"{plans.forward.kernel}_{variant}", f"{plans.backward.kernel}_{variant}"


def _error_shares(case: Case, device: torch.device) -> tuple[float, float]:
    """The errors of forward and of backward, as shares of what is allowed. NaN stays NaN."""
    torch.manual_seed(0)
    tensors = [torch.randn(shape, dtype=case.dtype, device=device) for shape in case.shapes()]
    attention, reference = (
        partial(function, causal=case.causal, softcap=case.softcap)
        for function in (flash_attn_func, naive_attention)
    )
    results = zip(
        _out_and_gradients(attention, tensors),
        _out_and_gradients(reference, tensors),
        _out_and_gradients(reference, [tensor.double() for tensor in tensors]),
        strict=True,
    )
    shares = torch.tensor(
        [max_error(ours, exact) / allowed_error(naive, exact) for ours, naive, exact in results]
    )
    return shares[0].item(), shares[1:].max().item()


def _out_and_gradients(attention: Callable[..., Tensor], tensors: list[Tensor]) -> list[Tensor]:
    inputs = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    out = attention(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, tensors[3])]
