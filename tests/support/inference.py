"""Calls that are forward only: over a KV cache, or on e4m3 inputs. Build, edit, run and check."""

import dataclasses
import math

import torch

import flashattn_ext
from support import accuracy, reference, storage
from support.calls import HINTS
from support.guards import UNDER_SANITIZER, Guards
from support.storage import E4M3

# The shapes of a descale. "expanded" is one value with the shape of "head", by strides of 0.
DESCALES = (None, "one", "head", "expanded", "block")

# Masks by name, for the ids of sweeps.
MASKS = {
    "full": {},
    "causal": {"causal": True},
    "sliding": {"causal": True, "window_size": (37, 0)},
    "both sides": {"window_size": (70, 3)},
    "chunks": {"causal": True, "attention_chunk": 48},
}


@dataclasses.dataclass
class Inference:
    """`options` are the library's. For a cache call, k and v here are the caches."""

    guards: Guards
    function: object
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    options: dict

    @property
    def qkv(self):
        return self.q, self.k, self.v

    @property
    def out_dtype(self):
        return torch.bfloat16 if self.q.dtype == E4M3 else self.q.dtype

    def replace(self, **changes):
        """The same call with other options."""
        return dataclasses.replace(self, options=self.options | changes)

    def on(self, **tensors):
        """The same call with another q, k or v."""
        return dataclasses.replace(self, **tensors)

    def copy(self, device=None):
        def each(x):
            return x.to(device or x.device, copy=True) if torch.is_tensor(x) else x

        options = {name: each(x) for name, x in self.options.items()}
        return Inference(self.guards, self.function, *map(each, self.qkv), options)

    def run(self, function=None):
        """The library's results. Only an append may change an input, and only the caches."""
        inputs = {"q": self.q} | {n: x for n, x in self.options.items() if torch.is_tensor(x)}
        if "k" not in self.options:
            inputs |= {"k": self.k, "v": self.v}
        before = {name: x.clone() for name, x in inputs.items()}
        out, lse = (function or self.function)(*self.qkv, return_lse=True, **self.options)
        for name, x in inputs.items():
            self.guards.expect_unchanged(name, before[name], x)
        return {"out": out, "lse": lse}

    def check(self, function=None):
        """Runs the call, holds the results and all of the caches to the reference, and returns."""
        __tracebackhide__ = True
        after = self.after_append()
        results = self.run(function)
        if "k" in self.options:
            accuracy.assert_identical(self.caches(), after.caches())
        after.assert_accurate(results)
        return results

    def caches(self):
        return {"k_cache": self.k.float().cpu(), "v_cache": self.v.float().cpu()}

    def after_append(self):
        """A call without new tokens, on copies of the caches to which they have been written."""
        if "k" not in self.options:
            return self
        call = self.copy("cpu")
        call.q, call.options = storage.append(*call.qkv, **call.options)
        return call

    def assert_accurate(self, results):
        """Holds results, however they were computed, to the tolerance for this call."""
        __tracebackhide__ = True
        for name, x in results.items():
            wanted = torch.float32 if name == "lse" else self.out_dtype
            assert x.dtype == wanted, f"{name} is {x.dtype}, not {wanted}"
        call = self.copy("cpu") if UNDER_SANITIZER else self
        ref = call.expected()
        plain = call.expected(self.out_dtype, e4m3_probs=self.q.dtype == E4M3)
        bounds = {
            "out": accuracy.bound(ref["out"], plain["out"], self.out_dtype),
            "lse": accuracy.lse_bound(ref["lse"]),
        }
        device = call.q.device
        accuracy.assert_within(**{n: (x.to(device), ref[n], bounds[n]) for n, x in results.items()})

    def expected(self, dtype=torch.float64, **extra):
        """Attention in `dtype` on the true values of each sequence's tokens."""
        options = {n: x for n, x in self.options.items() if n not in (*HINTS, *storage.OPTIONS)}
        slopes = options.pop("alibi_slopes", None)
        tree, ranges = options.pop("tree_mask", None), options.pop("key_ranges", None)
        qv = options.pop("qv", None)
        packed = "cu_seqlens_q" in self.options
        batch, nq, heads, _ = (self.q[None] if packed else self.q).shape
        out = self.q.new_zeros((batch, nq, heads, self.v.shape[-1]), dtype=dtype)
        lse = out.new_full((batch, heads, nq), -math.inf)
        for b, (rows, *qkv) in enumerate(storage.sequences(*self.qkv, self.options)):
            if qv is not None:  # the values are further channels of the keys
                q, k, v = qkv
                latent = (qv[None] if packed else qv)[rows].double()
                qkv = torch.cat([latent, q], -1), torch.cat([v, k], -1), v
            out[rows], lse[rows.batch, :, rows.tokens] = reference.dense_attention(
                *(x.to(dtype) for x in qkv),
                alibi_slopes=slopes if slopes is None or slopes.ndim == 1 else slopes[b],
                tree_mask=None if tree is None else tree[b],
                key_ranges=None if ranges is None else ranges.reshape(batch, nq, 2)[rows][0],
                **options | extra,
            )
        return {"out": out[0], "lse": lse[0]} if packed else {"out": out, "lse": lse}


def cached(
    family,
    dtype,
    queries,
    keys,
    *,
    page_size=None,
    spare=5,
    group=2,
    kv_heads=2,
    new=0,
    rotary=0,
    e4m3="",
    descale=None,
    **rest,
):
    """A call over a cache that holds `keys[b]` keys of sequence b, and NaN in all other slots.

    `queries` is a count for `flash_attn_with_kvcache`, or a list for a paged varlen call. Pages are
    shuffled, and unused table entries are -1. Each sequence has at least `spare` slots left once
    `new` tokens are appended, of which `rotary` channels are turned. `e4m3` and `descale` are as in
    `quantised`, and the rest as in `Family.dense`.
    """
    rest |= {"heads": group * kv_heads, "kv_heads": kv_heads}
    pads = rest.get("cache_leftpad", [0] * len(keys))
    ends = [pad + length for pad, length in zip(pads, keys, strict=True)]
    if isinstance(queries, int):
        base = family.dense(dtype, queries, new, batch=len(keys), cache_seqlens=ends, **rest)
        function = flashattn_ext.flash_attn_with_kvcache
    else:
        rest = {"seqused_k": ends, "max_seqlen_k": max(keys, default=0)} | rest
        base = family.packed(dtype, queries, [0] * len(keys), **rest)
        function = flashattn_ext.flash_attn_varlen_func
        del base.options["cu_seqlens_k"]

    options, slots = base.options, max(ends, default=0) + new + spare
    shape = (max([len(keys) - 1, *rest.get("cache_batch_idx", [])]) + 1, slots)
    if page_size:
        table, pages = _shuffled_table([end + new for end in ends], slots, page_size)
        if (rows := rest.get("cache_batch_idx")) is not None:
            table = table.new_full((max(rows) + 1, table.shape[1]), -1).index_put_(
                (torch.tensor(rows),), table
            )
        options["block_table"] = family.guards.copy(table.to(family.device))
        shape = (pages, page_size)
    k, v = (family.empty((*shape, kv_heads, x.shape[-1]), dtype) for x in (base.k, base.v))
    for b in range(len(keys)):
        places = storage.places(k, options, b, pads[b], ends[b])
        for x in (k, v):
            x[places] = _randn(family, (keys[b], *x.shape[2:]), dtype, rest.get("gain", 1))
    if new:
        options |= {"k": base.k, "v": base.v}
    if rotary:
        options |= _rotary_tables(family, dtype, slots + queries, rotary)
    call = Inference(family.guards, function, base.q, k, v, options)
    return quantised(family, call, e4m3, descale) if e4m3 else call


def quantised(family, call, names, descale=None):
    """A Call or an Inference with `names`, "kv" or "qkv", in e4m3. `descale` is one of DESCALES."""
    call = Inference(call.guards, call.function, *call.qkv, dict(call.options))
    batch = len(reference.spans(call.q, call.options.get("cu_seqlens_q")))
    for name in names:
        x = getattr(call, name)
        # Descales average 1/16, so the true values stay about as large as they were.
        setattr(call, name, family.guards.copy((x.float() * (16 if descale else 1)).to(E4M3)))
        if descale is None:
            continue
        per_head = (batch, call.k.shape[-2])
        per_block = (batch, x.shape[-2], -(-x.shape[-3] // flashattn_ext.FP8_BLOCK))
        shape = {"head": per_head, "block": per_block}.get(descale, (1,))
        values = family.empty(shape, torch.float32).uniform_(
            0.03, 0.095, generator=family.generator
        )
        call.options[f"{name}_descale"] = (
            values.expand(per_head) if descale == "expanded" else values
        )
    return call


def _randn(family, shape, dtype, gain):
    x = torch.empty(shape, dtype=dtype, device=family.device)
    return x.normal_(std=gain, generator=family.generator)


def _shuffled_table(ends, slots, page_size):
    """The table, and the number of pages. Page 0 is never used, as a stray read might be of it."""
    counts = [-(-end // page_size) for end in ends]
    order = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0)) + 1
    table = torch.full((len(ends), -(-slots // page_size)), -1, dtype=torch.int32)
    for row, pages in zip(table, order.split(counts), strict=True):
        row[: len(pages)] = pages
    return table, sum(counts) + 2


def _rotary_tables(family, dtype, positions, channels):
    """In a 16-bit dtype their products are exact in float32, so results can be held to the bit."""
    angles = _randn(family, (positions, channels // 2), torch.float32, 3)
    tables = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    return {name: family.guards.copy(x.to(dtype)) for name, x in tables.items()}
