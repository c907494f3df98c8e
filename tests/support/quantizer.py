"""Calls of quantize_fp8, and its specification by matrices in float64."""

import math
import os
from unittest import mock

import torch

import flashattn_ext
from support import accuracy, reference
from support.inference import Inference
from support.storage import BLOCK, E4M3

LAYOUT = ("cu_seqlens", "max_seqlen", "seqused")
RESULTS = ("q", "k", "v", "q_descale", "k_descale", "v_descale")
MIN_DESCALE = 2.0**-48

# The first four outputs of SplitMix64 from seed 0, which give 256 channels their signs.
SIGN_WORDS = (0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F, 0xF88BB8A8724C81EC)


def quantize(call, function=flashattn_ext.quantize_fp8, **options):
    """The results by name, for the tensors and the layout of a Call."""
    layout = {name: x for name, x in call.options.items() if name.startswith(LAYOUT)}
    return dict(zip(RESULTS, function(*call.qkv, **layout | options), strict=True))


def quantize_tiled(call, **options):
    with mock.patch.dict(os.environ, FLASHATTN_EXT_KERNELS="tiled"):
        return quantize(call, **options)


def widened(results):
    """e4m3 has few operators."""
    return {name: x.float() for name, x in results.items()}


class Quantizing(Inference):
    """A call with fp8=True. On what quantize_fp8 gives, its out is held to the reference, and its
    lse to that of the e4m3 call, bit for bit.
    """

    @classmethod
    def of(cls, call):
        return cls(call.guards, call.function, *call.qkv, call.options | {"fp8": True})

    def assert_accurate(self, results):
        __tracebackhide__ = True
        assert results["out"].dtype == self.q.dtype
        q, k, v, *descales = quantize(self).values()
        options = self.options | dict(zip(RESULTS[3:], descales, strict=True))
        del options["fp8"]
        in_e4m3 = Inference(self.guards, self.function, q, k, v, options)
        in_e4m3.assert_accurate({"out": results["out"].to(in_e4m3.out_dtype)})
        accuracy.assert_equal(results["lse"], in_e4m3.run()["lse"], "lse")


def rotation(d):
    """The matrix of seed 0, which multiplies from the right."""
    runs, hadamard = [torch.eye(d % 8)], torch.ones(1, 1)
    while len(hadamard) <= d:
        if len(hadamard) >= 8 and d & len(hadamard):
            runs.insert(0, hadamard.double() / math.sqrt(len(hadamard)))
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)
    signs = torch.tensor([1 - 2 * (SIGN_WORDS[c // 64] >> c % 64 & 1) for c in range(d)])
    signs[d - d % 8 :] = 1
    return signs[:, None] * torch.block_diag(*runs).double()


def assert_specified(call, results, hadamard=True):
    """Every stored value and every descale, in or out of a sequence, for finite inputs."""
    __tracebackhide__ = True
    for name, x in zip("qkv", call.qkv, strict=True):
        stored, descale = results[name], results[f"{name}_descale"]
        assert (stored.dtype, stored.shape, descale.dtype) == (E4M3, x.shape, torch.float32)
        true = x.double()
        if hadamard and name != "v":
            true = true @ rotation(x.shape[-1]).to(x.device)
        side = "q" if name == "q" else "k"
        spans = reference.spans(x, *(call.options.get(f"{n}_{side}") for n in LAYOUT[::2]))
        values, units = _scaled(true, spans, descale.shape[2])
        half_step = (values.abs() / 16).clamp(min=2**-10) + 1e-3  # and the rounding of fp32
        accuracy.assert_within(
            **{name: (stored.float(), values, half_step * (values != 0))},
            descale=(descale, units, 1e-5 * units),
        )


def _scaled(true, spans, blocks):
    values = torch.zeros_like(true)
    units = true.new_full((len(spans), true.shape[-2], blocks), MIN_DESCALE)
    for b, span in enumerate(spans):
        index = span.tokens if true.ndim == 3 else (b, span.tokens)
        for block, first in enumerate(range(0, span.length, BLOCK)):
            tokens = true[index][first : first + BLOCK]
            units[b, :, block] = (tokens.abs().amax((0, 2)) / 448).clamp(min=MIN_DESCALE)
            values[index][first : first + BLOCK] = tokens / units[b, :, block, None]
    return values, units
