"""The specification: attention written down directly, with no code from the package.

On float64 inputs this is the reference. On 16- or 32-bit inputs it is "plain" attention (matmul,
softmax, matmul), whose error sets the tolerance. Gradients come from autograd.
"""

import itertools
import math
from typing import NamedTuple

import torch


def matmul(a, b):
    """a @ b. On a CPU, 16-bit matmul is a slow way to sum in float32 and round once."""
    if a.is_cpu and a.element_size() == 2:
        return (a.float() @ b.float()).to(a.dtype)
    return a @ b


def visible(
    nq,
    nk,
    *,
    causal=False,
    window_size=(-1, -1),
    attention_chunk=0,
    key_ranges=None,
    tree_mask=None,
    device=None,
):
    """(nq, nk) bool: which keys each query sees. The last query sits at the last key.

    `key_ranges` is (nq, 2) and `tree_mask` a square, both of this one sequence.
    """
    p = torch.arange(nq, device=device)[:, None] + nk - nq
    j = torch.arange(nk, device=device)
    left, right = window_size
    if causal:
        right = 0
    seen = torch.ones(nq, nk, dtype=torch.bool, device=device)
    if left not in (-1, None):
        seen &= j >= p - left
    if right not in (-1, None):
        in_range = key_ranges is not None and (key_ranges[:, :1] <= j) & (j < key_ranges[:, 1:])
        seen &= (j <= p + right) | in_range
    if attention_chunk:
        seen &= j // attention_chunk == p // attention_chunk
    if tree_mask is not None and nq <= len(tree_mask):
        own = min(nq, nk)
        seen[:, nk - own :] &= tree_mask[:nq, nq - own : nq]
    return seen


def hides(bias):
    """Where a bias hides its key: at -inf, and at the lowest finite value of its dtype."""
    return bias <= torch.finfo(bias.dtype).min


def dense_attention(
    q,
    k,
    v,
    *,
    softmax_scale=None,
    softcap=0.0,
    alibi_slopes=None,
    attn_bias=None,
    attn_mask=None,
    sinks=None,
    dropout_p=0.0,
    keep=None,
    e4m3_probs=False,
    **mask,
):
    """(B, Nq, H, d), (B, Nk, Hk, d), (B, Nk, Hk, dv) -> out (B, Nq, H, dv), lse (B, H, Nq).

    `keep` is the dropout mask, (B, H, Nq, Nk) bool. `mask` holds the options of `visible`.
    `attn_bias` and the bool `attn_mask` are tensors that broadcast to that shape.
    `e4m3_probs` rounds the weights as FP8 attention must, with each row's largest scaled to 256.
    """
    batch, nq, heads, d = q.shape
    nk, kv_heads = k.shape[1:3]
    q = q.transpose(1, 2)
    k = k.transpose(1, 2).repeat_interleave(heads // kv_heads, dim=1)
    v = v.transpose(1, 2).repeat_interleave(heads // kv_heads, dim=1)

    scores = matmul(q, k.transpose(2, 3)) * (d**-0.5 if softmax_scale is None else softmax_scale)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        p = torch.arange(nq, device=q.device)[:, None] + nk - nq
        distance = (p - torch.arange(nk, device=q.device)).abs()
        scores = (scores - alibi_slopes[..., None, None] * distance).to(q.dtype)
    if attn_bias is not None:
        scores = (scores + attn_bias).to(q.dtype).masked_fill(hides(attn_bias), -math.inf)
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf)
    scores = scores.masked_fill(~visible(nq, nk, device=q.device, **mask), -math.inf)

    # A sink is one more score, with no value behind it. No sink is a sink of -inf.
    sinks = q.new_full((heads,), -math.inf) if sinks is None else sinks.to(q.dtype)
    scores = torch.cat([scores, sinks[:, None, None].expand(batch, heads, nq, 1)], dim=-1)

    # The softmax of nothing is 0/0. Such rows are defined to give out 0 and lse -inf.
    empty = (scores == -math.inf).all(dim=-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    lse = scores.logsumexp(dim=-1).masked_fill(empty[..., 0], -math.inf)
    probs = scores.softmax(dim=-1)[..., :nk].masked_fill(empty, 0)

    if e4m3_probs and nk:
        unit = probs.float().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 256
        probs = ((probs / unit).to(torch.float8_e4m3fn).float() * unit).to(q.dtype)
    if dropout_p > 0:
        probs = probs * keep / (1 - dropout_p)
    return matmul(probs, v).transpose(1, 2), lse


class Span(NamedTuple):
    """The tokens of one sequence. Packed tensors count as a dense batch of one."""

    batch: slice
    tokens: slice

    @property
    def length(self):
        return self.tokens.stop - self.tokens.start


def spans(x, cu_seqlens=None, seqused=None):
    """Where each sequence of q, k or v lies."""
    if cu_seqlens is None:
        places = [(b, 0, x.shape[1]) for b in range(x.shape[0])]
    else:
        offsets = cu_seqlens.tolist()
        places = [(0, begin, end) for begin, end in itertools.pairwise(offsets)]
    if seqused is not None:
        used = seqused.tolist()
        places = [(b, begin, begin + n) for (b, begin, _), n in zip(places, used, strict=True)]
    return [Span(slice(b, b + 1), slice(begin, end)) for b, begin, end in places]


def attention(
    q,
    k,
    v,
    *,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    seqused_q=None,
    seqused_k=None,
    alibi_slopes=None,
    keep=None,
    **options,
):
    """Any layout: each sequence attends alone, and tokens in no sequence give 0 and -inf."""
    packed = cu_seqlens_q is not None
    if not packed and seqused_q is None and seqused_k is None:
        return dense_attention(q, k, v, alibi_slopes=alibi_slopes, keep=keep, **options)

    q_spans = spans(q, cu_seqlens_q, seqused_q)
    k_spans = spans(k, cu_seqlens_k, seqused_k)
    if packed:
        q, k, v = q[None], k[None], v[None]
    batch, nq, heads, _ = q.shape
    if alibi_slopes is not None:
        alibi_slopes = alibi_slopes.expand(len(q_spans), heads)
    per_score = {
        name: x.expand(batch, heads, nq, k.shape[1])
        for name in ("attn_mask", "attn_bias")
        if (x := options.pop(name, None)) is not None
    }

    out = q.new_zeros(batch, nq, heads, v.shape[-1])
    lse = q.new_full((batch, heads, nq), -math.inf)
    for b, (queries, keys) in enumerate(zip(q_spans, k_spans, strict=True)):
        out[queries], lse[queries.batch, :, queries.tokens] = dense_attention(
            q[queries],
            k[keys],
            v[keys],
            alibi_slopes=None if alibi_slopes is None else alibi_slopes[b],
            keep=None if keep is None else keep[b, :, : queries.length, : keys.length],
            **{n: x[b, :, queries.tokens, keys.tokens] for n, x in per_score.items()},
            **options,
        )
    return (out[0], lse[0]) if packed else (out, lse)
