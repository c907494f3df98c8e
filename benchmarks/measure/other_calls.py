"""Calls of this library that do more than return attention, or less.

Each is arranged so that its result is the problem's attention, and so passes the usual check.
"""

import torch
from torch import Tensor

import flashattn_ext

from ..cases.inputs import Inputs
from ..cases.problem import Problem
from .implementations import Call


def bind_with_lse(problem: Problem, inputs: Inputs) -> Call:
    """A dense call that also returns the lse."""
    return Call(lambda q, k, v: _out_and_lse(q, k, v, problem.causal)[0])


def bind_append(problem: Problem, inputs: Inputs) -> Call:
    """Decode over a full, contiguous cache, whose last token each call appends again."""
    if not inputs.cache:
        raise ValueError("an append is to be timed, but the problem has no cache")
    new_k, new_v, lengths = (
        inputs.k[:, -1:].clone(),
        inputs.v[:, -1:].clone(),
        inputs.cache.lengths - 1,
    )

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flashattn_ext.flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=lengths)

    return Call(attend)


def bind_merge(problem: Problem, inputs: Inputs) -> Call:
    """`merge_attention` alone: the attention over each half of the keys is computed beforehand."""
    outs, lses = _halves(inputs)
    return Call(lambda q, k, v: flashattn_ext.merge_attention(outs, lses)[0])


def bind_add(problem: Problem, inputs: Inputs) -> Call:
    """A plain add, which moves as many bytes as a merge. The halves are weighted beforehand."""
    outs, lses = _halves(inputs)
    weights = torch.stack(lses).softmax(0).mT.unsqueeze(-1)
    first, second = (
        (out * weight).to(out.dtype).contiguous() for out, weight in zip(outs, weights, strict=True)
    )
    return Call(lambda q, k, v: first + second)


def _halves(inputs: Inputs) -> tuple[list[Tensor], list[Tensor]]:
    halves = zip(inputs.k.chunk(2, dim=1), inputs.v.chunk(2, dim=1), strict=True)
    parts = [_out_and_lse(inputs.q, k, v, causal=False) for k, v in halves]
    return [out for out, _ in parts], [lse for _, lse in parts]


def _out_and_lse(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    return flashattn_ext.flash_attn_func(q, k, v, causal=causal, return_lse=True)
