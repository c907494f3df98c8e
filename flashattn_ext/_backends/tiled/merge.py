"""Combines attention results over disjoint sets of keys.

A part's lse is the log of its softmax denominator, so its out has the weight exp(its lse - lse).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    weights, lse = _weights(lses)
    merged = torch.zeros_like(outs[0], dtype=lse.dtype, memory_format=torch.contiguous_format)
    for part, part_lse, weight in zip(outs, lses, weights.unbind(), strict=True):
        merged = torch.addcmul(merged, _without_empty_rows(part, part_lse), _per_row(weight))
    return merged.to(outs[0].dtype), lse


def merge_gradients(
    outs: Sequence[Tensor], lses: Sequence[Tensor], dout: Tensor, dlse: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """The gradients of `outs` and of `lses`. The weights are a softmax over the parts' lse."""
    weights, _ = _weights(lses)
    douts, dweights = [], []
    wide = dout.to(weights.dtype)
    for part, part_lse, weight in zip(outs, lses, weights.unbind(), strict=True):
        douts.append(_without_empty_rows((wide * _per_row(weight)).to(part.dtype), part_lse))
        dweights.append((wide * _without_empty_rows(part, part_lse)).sum(-1).transpose(-1, -2))
    stacked = torch.stack(dweights)
    dlses = weights * (stacked - (weights * stacked).sum(0) + dlse)
    return douts, list(dlses.masked_fill(weights == 0, 0).unbind())


def _weights(lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The parts' weights, stacked, and the merged lse."""
    stacked = torch.stack(list(lses))
    largest = stacked.detach().amax(0)
    fully_masked = largest == -math.inf
    # Fully masked rows get harmless values, so that no NaN arises in them or their gradients.
    shift = largest.masked_fill(fully_masked, 0)
    weights = (stacked - shift).exp()
    total = weights.sum(0).masked_fill(fully_masked, 1)
    return weights / total, (shift + total.log()).masked_fill(fully_masked, -math.inf)


def _without_empty_rows(like_out: Tensor, lse: Tensor) -> Tensor:
    return like_out.masked_fill(_per_row(lse == -math.inf), 0)


def _per_row(like_lse: Tensor) -> Tensor:
    return like_lse.transpose(-1, -2).unsqueeze(-1)
