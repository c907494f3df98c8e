"""Sparse attention: each token's keys are gathered, and it then attends as a sequence of one."""

import math

import torch
from torch import Tensor

from ..._core.problem import NO_SLOT, Problem, accumulator_dtype
from . import cache
from .forward import forward

# Tokens are taken a few at a time, until their gathered keys have this many values.
VALUES_PER_STEP = 2**22


def sparse_forward(problem: Problem) -> tuple[Tensor, Tensor]:
    q, k, lists = problem.q, problem.k, problem.indices
    assert lists is not None
    _check_slots(lists, len(k))
    out = q.new_zeros(problem.out_shape)
    lse = q.new_full(problem.lse_shape, -math.inf, dtype=accumulator_dtype(q.dtype))
    step = max(1, VALUES_PER_STEP // max(1, math.prod(lists.shape[1:]) * k.shape[-1]))
    for first in range(0, len(q) if q.shape[1] > 0 else 0, step):
        tokens = slice(first, first + step)
        out_part, lse_part = forward(_gathered(problem, tokens, lists[tokens]), q.dtype)
        out[tokens], lse[:, tokens] = out_part[:, 0], lse_part[..., 0].T
    return out, lse


def _gathered(problem: Problem, tokens: slice, lists: Tensor) -> Problem:
    """The dense call that these tokens stand for."""
    q = problem.q[tokens, None]
    if len(problem.k) == 0:
        lists = lists[..., :0]
    slots, is_key = lists.mT.long(), lists != NO_SLOT
    places = slots.clamp(min=0), torch.arange(slots.shape[2], device=q.device)
    # The slot that stands in for -1 may hold NaN.
    k, v = (
        cache.read(x, places).to(q.dtype).masked_fill_(~is_key.mT[..., None], 0)
        for x in (problem.k, problem.v)
    )
    mask = is_key.repeat_interleave(q.shape[2] // lists.shape[1], dim=1)[:, :, None]
    return problem._replace(q=q, k=k, v=v, attn_mask=mask, indices=None)


def _check_slots(lists: Tensor, count: int) -> None:
    bad = (lists < NO_SLOT) | (lists >= count)
    if bad.any():
        place = bad.nonzero()[0].tolist()
        raise ValueError(
            f"indices{place} is {int(lists[tuple(place)])}, but k has {count} slots. "
            "Pass one of those, from 0, or -1 for none."
        )
