"""Seeded input tensors for a problem."""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from .problem import Problem

# How far the first key's score lies above the others, in nats: 29 powers of two.
DOMINANT_SCORE = 20.0


@dataclass(frozen=True)
class Inputs:
    """q, k, v and dout are (batch, tokens, heads, head_dim), without the batch if packed."""

    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor | None
    cu_seqlens: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None


def make_inputs(problem: Problem, dtype: torch.dtype, device: torch.device) -> Inputs:
    generator = torch.Generator(device).manual_seed(0)
    batch, length = len(problem.lengths), problem.lengths[0]

    def normal(*shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=device)
        return tensor.normal_(std=problem.amplitude, generator=generator)

    def activations(tokens: int, heads: int) -> Tensor:
        if problem.packed:
            return normal(sum(problem.lengths), heads, problem.head_dim)
        if problem.transposed:
            return normal(batch, heads, tokens, problem.head_dim).transpose(1, 2)
        return normal(batch, tokens, heads, problem.head_dim)

    q = activations(length, problem.heads)
    k = activations(problem.cross_keys or length, problem.kv_heads)
    v = activations(problem.cross_keys or length, problem.kv_heads)
    if problem.dominant_first_key:
        _make_first_key_dominate(q, k)

    offsets = [0, *accumulate(problem.lengths)]
    slopes = [2 ** (-8 * (head + 1) / problem.heads) for head in range(problem.heads)]
    return Inputs(
        q,
        k,
        v,
        dout=activations(length, problem.heads) if problem.backward else None,
        cu_seqlens=torch.tensor(offsets, device=device).int() if problem.packed else None,
        alibi_slopes=torch.tensor(slopes, device=device) if problem.alibi else None,
        sinks=normal(problem.heads).float() if problem.sinks else None,
    )


def _make_first_key_dominate(q: Tensor, k: Tensor) -> None:
    """Give channel 0 to the first key alone, as trained models do with their first token."""
    size = math.sqrt(DOMINANT_SCORE * math.sqrt(q.shape[-1]))
    q[..., 0] = size
    k[..., 0] = 0
    k[:, 0, :, 0] = size
