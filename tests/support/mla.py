"""Calls of absorbed MLA and of sparse attention."""

import dataclasses
import math

import torch

import flashattn_ext
from support import accuracy, reference
from support.guards import UNDER_SANITIZER
from support.inference import Inference, cached
from support.storage import E4M3

MLA = (576, 512)

# How a caller gives the latent channels: as a view of k, as a v of their own beside the whole k,
# or with qv, where k and v are views of one cache or apart, or k is empty.
FORMS = ("view", "own v", "qv views", "qv apart", "qv alone")


def mla(family, dtype, queries, keys, form="view", heads=8, d=MLA, **rest):
    """As `cached`, in one of FORMS."""
    call = cached(family, dtype, queries, keys, d=d, **{"group": heads, "kv_heads": 1} | rest)
    return in_form(family, call, form)


def in_form(family, call, form):
    """A Call or an Inference, whose v is replaced by the first channels of k unless it is apart."""
    q, k, v = call.qkv
    dv, options = v.shape[-1], dict(call.options)
    if form in ("view", "qv views"):
        v = k[..., :dv]
        if "k" in options:
            options["v"] = options["k"][..., :dv]
    if form.startswith("qv"):
        rotary = slice(0, 0) if form == "qv alone" else slice(dv, None)
        options["qv"], q, k = q[..., :dv], q[..., rotary], k[..., rotary]
        if "k" in options:
            options["k"] = options["k"][..., rotary]
    if form == "qv apart":
        q, k, options["qv"] = map(family.guards.copy, (q, k, options["qv"]))
    function = _without_q_and_k(call.function) if form == "qv alone" else call.function
    return Inference(call.guards, function, q, k, v, options)


def _without_q_and_k(function):
    return lambda _q, _k, v, /, k=None, **options: function(None, None, v, **options)


@dataclasses.dataclass
class Sparse:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    indices: torch.Tensor
    options: dict

    def run(self, function=flashattn_ext.sparse_attention):
        out, lse = function(self.q, self.k, self.v, self.indices, return_lse=True, **self.options)
        return {"out": out, "lse": lse}

    def check(self, function=flashattn_ext.sparse_attention):
        __tracebackhide__ = True
        results = self.run(function)
        ref, plain = self.expected(torch.float64), self.expected(self.q.dtype)
        bounds = {
            "out": accuracy.bound(ref["out"], plain["out"], self.q.dtype),
            "lse": accuracy.lse_bound(ref["lse"]),
        }
        device = ref["out"].device
        accuracy.assert_within(**{n: (x.to(device), ref[n], bounds[n]) for n, x in results.items()})
        return results

    def expected(self, dtype):
        """Each token and KV head attends alone, to the keys that it lists."""
        device = "cpu" if UNDER_SANITIZER else self.q.device
        q, k, v = (x.to(device).to(dtype) for x in (self.q, self.k, self.v))
        out = q.new_zeros(*q.shape[:2], v.shape[-1])
        lse = q.new_full((q.shape[1], len(q)), -math.inf)
        group, sinks = q.shape[1] // k.shape[1], self.options.get("sinks")
        for token, lists in enumerate(self.indices.tolist()):
            for head, listed in enumerate(lists):
                slots = [slot for slot in listed if slot != -1]
                heads = slice(head * group, (head + 1) * group)
                rows, sums = reference.dense_attention(
                    q[None, None, token, heads],
                    *(x[None, slots, head : head + 1] for x in (k, v)),
                    softmax_scale=self.options.get("softmax_scale"),
                    sinks=None if sinks is None else sinks[heads].to(device),
                )
                out[token, heads], lse[heads, token] = rows[0, 0], sums[0, :, 0]
        return {"out": out, "lse": lse}


def sparse(family, dtype, tokens, listed, *, slots=150, group=8, kv_heads=1, d=MLA, **rest):
    """Random lists with repeats, a fifth of them -1. Slots that are in no list hold NaN.

    v is a view of k at MLA's sizes. `e4m3` and `sinks` are flags, and the rest are options.
    """
    d, dv = d if isinstance(d, tuple) else (d, d)
    generator = torch.Generator().manual_seed(tokens + listed)
    indices = torch.randint(1, slots, (tokens, kv_heads, listed), generator=generator)
    indices[torch.rand(indices.shape, generator=generator) < 0.2] = -1
    is_unlisted = ~torch.isin(torch.arange(slots), indices).to(family.device)
    stored = E4M3 if rest.pop("e4m3", False) else dtype

    def cache(channels):
        values = family.randn((slots, kv_heads, channels), dtype)
        return family.guards.copy(
            values.masked_fill(is_unlisted[:, None, None], math.nan).to(stored)
        )

    k = cache(d)
    v = k[..., :dv] if (d, dv) == MLA else cache(dv)
    if rest.pop("sinks", False):
        rest["sinks"] = family.guards.copy(family.randn((group * kv_heads,), dtype, 2).float())
    q = family.randn((tokens, group * kv_heads, d), dtype)
    return Sparse(q, k, v, family.guards.copy(indices.int().to(family.device)), rest)
