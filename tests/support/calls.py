"""One attention call as a value: build it, edit its tensors, run it, hold it to the reference."""

import dataclasses
import itertools
import math

import pytest
import torch

import flashattn_ext
from support import accuracy, reference
from support.guards import UNDER_SANITIZER, Guards

FAMILIES = ("tiled", "sm90", "sm80", "sm80-99k", "sm100")
LAYOUTS = ("dense", "packed")
HALF_DTYPES = (torch.float16, torch.bfloat16)

# (d, dv) of the compiled kernels. Other sizes run on the next larger one.
HEAD_SIZES = ((64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256))

# With those that only some passes have, on sm90.
KERNEL_HEAD_SIZES = ((32, 32), (160, 160), *HEAD_SIZES)

# Some rows of the kernel table are for long calls, or for short ones. These lengths reach them all.
KERNEL_LENGTHS = (45, 200, 2100)

# Options that choose how the result is computed, and mean nothing to the reference.
HINTS = ("max_seqlen_q", "max_seqlen_k", "deterministic", "num_splits", "batch_invariant")

# Beyond this many scores times head size, the simulator takes more than ten seconds.
_MOST_SIMULATED_WORK = 12 * 10**8


def dtypes_of(family):
    return (*HALF_DTYPES, torch.float32) if family == "tiled" else HALF_DTYPES


@dataclasses.dataclass
class Call:
    """Results are dicts of out, lse and, after a backward pass, dq, dk, dv, dsinks and dbias."""

    guards: Guards
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    dout: torch.Tensor
    options: dict
    dlse: torch.Tensor | None = None
    keep: torch.Tensor | None = None  # the dropout mask of the latest run
    dense_mask: torch.Tensor | None = None  # for the reference, what a BlockMask stands for

    @property
    def qkv(self):
        return self.q, self.k, self.v

    @property
    def packed(self):
        return "cu_seqlens_q" in self.options

    @property
    def scores_shape(self):
        """(B, H, Nq, Nk), of a dense call."""
        batch, nq, heads, _ = self.q.shape
        return batch, heads, nq, self.k.shape[1]

    @property
    def function(self):
        if self.packed:
            return flashattn_ext.flash_attn_varlen_func
        return flashattn_ext.flash_attn_func

    def replace(self, **changes):
        """The same call with other tensors or options."""
        tensors = {n: changes.pop(n) for n in ("q", "k", "v", "dout", "dlse") if n in changes}
        return dataclasses.replace(self, **tensors, options=self.options | changes)

    def masked(self, attn_mask, dense_mask=None):
        """The same call under a mask. A BlockMask comes with the bool tensor that it stands for."""
        return dataclasses.replace(self.replace(attn_mask=attn_mask), dense_mask=dense_mask)

    def ramp(self):
        """Sets q = 0 and v[j] = j + 1, so that out is the mean of the visible keys' numbers."""
        self.q.zero_()
        self.v.copy_(torch.arange(1, self.v.shape[-3] + 1, device=self.v.device)[:, None, None])
        return self

    def run(self, backward=True):
        """The library's results."""
        named = {"q": self.q, "k": self.k, "v": self.v, "dout": self.dout, "dlse": self.dlse}
        inputs = {n: x for n, x in (named | self.options).items() if torch.is_tensor(x)}
        before = {name: x.clone() for name, x in inputs.items()}
        results = self.differentiate(self._library, backward)
        for name, x in inputs.items():
            self.guards.expect_unchanged(name, before[name], x)
        return results

    def check(self, backward=True, identical_keys=False):
        """Runs the call, holds every result to the tolerance, and returns the results."""
        __tracebackhide__ = True
        results = self.run(backward)
        self.assert_accurate(results, identical_keys)
        return results

    def assert_accurate(self, results, identical_keys=False):
        """Holds results, however they were computed, to the tolerance for this call."""
        __tracebackhide__ = True
        dtype = self.q.dtype
        for name, x in results.items():
            like = self.options["attn_bias"] if name == "dbias" else self.q
            wanted = torch.float32 if name == "lse" else like.dtype
            assert name == "dsinks" or x.dtype == wanted, f"{name} is {x.dtype}, not {wanted}"

        # Under the sanitizer every GPU operation is slow, and only the library's are of interest.
        device = "cpu" if UNDER_SANITIZER else self.q.device
        call = self._map(lambda x: x.to(device))
        backward = bool(results.keys() - {"out", "lse"})
        ref = call.expected(backward)
        plain = call.differentiate(call._reference, backward)

        bounds = {n: accuracy.bound(ref[n], plain[n], dtype) for n in results if n != "lse"}
        bounds["lse"] = accuracy.lse_bound(ref["lse"])
        if backward:
            for name, extra in call._allowances(ref["out"], identical_keys).items():
                bounds[name] = bounds.get(name, 0) + extra
        accuracy.assert_within(**{n: (x.to(device), ref[n], bounds[n]) for n, x in results.items()})

    def expected(self, backward=True):
        """The reference's results, in float64."""
        exact = self._map(lambda x: x.double() if x.is_floating_point() else x)
        if (bias := self.options.get("attn_bias")) is not None:  # its lowest value was its dtype's
            exact.options["attn_bias"] = bias.double().masked_fill(reference.hides(bias), -math.inf)
        return exact.differentiate(exact._reference, backward)

    def differentiate(self, attend, backward=True):
        """The results of `attend(q, k, v, **options) -> (out, lse)` on this call's tensors."""
        leaves = {"q": self.q, "k": self.k, "v": self.v}
        leaves |= {name: self.options.get(name) for name in ("sinks", "attn_bias")}
        leaves = {
            n: x.detach().requires_grad_(backward) for n, x in leaves.items() if x is not None
        }
        out, lse = attend(**self.options | leaves)
        results = {"out": out.detach(), "lse": lse.detach()}
        if backward:
            outputs, seeds = [out], [self.dout]
            if self.dlse is not None:
                outputs, seeds = [out, lse], [self.dout, self.dlse.to(lse.dtype)]
            grads = torch.autograd.grad(outputs, list(leaves.values()), seeds)
            names = [f"d{name.removeprefix('attn_')}" for name in leaves]
            results |= dict(zip(names, grads, strict=True))
        return results

    def _library(self, q, k, v, **options):
        if not options.get("dropout_p"):
            return self.function(q, k, v, return_lse=True, **options)
        out, lse, probs = self.function(q, k, v, return_attn_probs=True, **options)
        self.keep = ~probs.signbit()
        return out, lse

    def _reference(self, q, k, v, **options):
        options = {name: value for name, value in options.items() if name not in HINTS}
        if self.dense_mask is not None:
            options["attn_mask"] = self.dense_mask
        return reference.attention(q, k, v, keep=self.keep, **options)

    def _allowances(self, out, identical_keys):
        """What dq and dk may add to their bounds: nothing, outside the sequences that qualify."""
        get = self.options.get
        q_spans = reference.spans(self.q, get("cu_seqlens_q"), get("seqused_q"))
        k_spans = reference.spans(self.k, get("cu_seqlens_k"), get("seqused_k"))
        qualifying = [
            (queries, keys)
            for queries, keys in zip(q_spans, k_spans, strict=True)
            if identical_keys or min(queries.length, keys.length) < accuracy.SHORT
        ]
        if not qualifying:
            return {}
        scale = self.q.shape[-1] ** -0.5 if get("softmax_scale") is None else get("softmax_scale")
        allowance = accuracy.rounded_output_allowance(self.q, self.k, self.dout, out, scale)
        dq, dk = (out.new_zeros(*x.shape[:-2], 1, 1) for x in (self.q, self.k))
        for queries, keys in qualifying:
            dq[queries.tokens if self.packed else queries] = allowance
            dk[keys.tokens if self.packed else keys] = allowance
        return {"dq": dq, "dk": dk}

    def _map(self, convert):
        def each(items):
            return {name: convert(x) if torch.is_tensor(x) else x for name, x in items.items()}

        return Call(**each(vars(self)) | {"options": each(self.options)})


class Family:
    """A family of kernels under test. Makes seeded inputs on its device, between guard bands."""

    def __init__(self, name, device, guards, simulator=None):
        self.name = name
        self.device = torch.device(device)
        self.guards = guards
        self.simulator = simulator  # the simulator.Gpu that runs the kernels, on CPU tensors
        self.generator = torch.Generator(self.device).manual_seed(0)
        self.default_options = {}  # of every call that it makes

    @property
    def on_gpu(self):
        return self.name != "tiled"

    def empty(self, shape, dtype):
        """All NaN."""
        return self.guards.allocate(shape, dtype, self.device)

    def randn(self, shape, dtype, gain=1):
        return self.empty(shape, dtype).normal_(std=gain, generator=self.generator)

    def ints(self, values):
        return self.guards.copy(torch.tensor(values, dtype=torch.int32, device=self.device))

    def offsets(self, lengths):
        return self.ints([0, *itertools.accumulate(lengths)])

    def dense(self, dtype, nq, nk=None, *, batch=2, **rest):
        """A call of `flash_attn_func`. See `_call` for the other arguments."""
        nk = nq if nk is None else nk
        self._skip_if_too_large([(nq, nk)] * batch, **rest)
        return self._call(dtype, batch, (batch, nq), (batch, nk), **rest)

    def packed(self, dtype, q_lengths, k_lengths=None, *, spare=0, **rest):
        """A call of `flash_attn_varlen_func`, with `spare` tokens after the last sequence."""
        k_lengths = q_lengths if k_lengths is None else k_lengths
        self._skip_if_too_large(zip(q_lengths, k_lengths, strict=False), **rest)
        layout = {
            "cu_seqlens_q": self.offsets(q_lengths),
            "cu_seqlens_k": self.offsets(k_lengths),
            "max_seqlen_q": max(q_lengths, default=0),
            "max_seqlen_k": max(k_lengths, default=0),
        }
        q_tokens, k_tokens = (sum(q_lengths) + spare,), (sum(k_lengths) + spare,)
        return self._call(dtype, len(q_lengths), q_tokens, k_tokens, **layout | rest)

    def single(self, layout, dtype, nq, nk=None, **rest):
        """One sequence, in either of LAYOUTS. Index its tensors as [..., rows, heads, columns]."""
        if layout == "dense":
            return self.dense(dtype, nq, nk, batch=1, **rest)
        return self.packed(dtype, [nq], [nq if nk is None else nk], **rest)

    def _skip_if_too_large(self, lengths, heads=4, d=64, **_):
        if self.simulator:
            scores = heads * sum(max(nq, 128) * max(nk, 128) for nq, nk in lengths)  # whole tiles
            if scores * (max(d) if isinstance(d, tuple) else d) > _MOST_SIMULATED_WORK:
                pytest.skip("too large for the simulator")

    def _call(
        self,
        dtype,
        batch,
        q_tokens,
        k_tokens,
        *,
        heads=4,
        kv_heads=None,
        d=64,
        gain=1,
        alibi=None,
        sinks=False,
        dlse=False,
        **options,
    ):
        """q, k and v are standard normal times `gain`. `d` is a head size, or a pair (d, dv).

        `alibi` ("H" or "BH", the slopes' shape), `sinks` and `dlse` draw those tensors. The rest
        are the library's options, with lists standing for int32 tensors.
        """
        d, dv = d if isinstance(d, tuple) else (d, d)
        kv_heads = kv_heads or heads
        options = self.default_options | options
        call = Call(
            self.guards,
            q=self.randn((*q_tokens, heads, d), dtype, gain),
            k=self.randn((*k_tokens, kv_heads, d), dtype, gain),
            v=self.randn((*k_tokens, kv_heads, dv), dtype, gain),
            dout=self.randn((*q_tokens, heads, dv), dtype),
            options={n: self.ints(x) if isinstance(x, list) else x for n, x in options.items()},
        )
        if alibi:
            slopes = self.empty({"H": (heads,), "BH": (batch, heads)}[alibi], torch.float32)
            call.options["alibi_slopes"] = slopes.uniform_(0, 0.3, generator=self.generator)
        if sinks:  # rounded, so that plain attention starts from the same values
            call.options["sinks"] = self.guards.copy(self.randn((heads,), dtype, 2).float())
        if dlse:
            shape = (*q_tokens[:-1], heads, q_tokens[-1])
            call.dlse = self.guards.copy(self.randn(shape, dtype).float())
        return call
