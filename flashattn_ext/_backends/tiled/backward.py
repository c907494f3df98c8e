"""Backward: each tile of P = exp(S - lse) is recomputed, used and forgotten.

    dV = P^T dO        dP = dO V^T        dS = P * (dP - delta)
    dQ = scale * dS K                     dK = scale * dS^T Q

The softmax's derivative needs sum(P * dP) over a whole row. That equals sum(dO * O), which is known
before any tile is. The lse's own derivative by S is P, so its gradient joins the same term:
delta = sum(dO * O) - dlse.

A bias is added to S, so its gradient is dS, summed over the axes along which it is broadcast.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.masks import with_four_axes
from ..._core.problem import Problem, accumulator_dtype
from .attn_mask import broadcast_tile
from .forward import attend_rows
from .geometry import SeqlenInfo, sequence_groups
from .operands import widen
from .scores import Scores, add_grouped_matmul_, by_kv_head, grouped_matmul, softmax_weights_


def backward(
    problem: Problem,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    grads: Sequence[Tensor],
    others: dict[str, Tensor],
) -> None:
    """Overwrites `grads`, which are dq, dk and dv, and `others`, the other gradients by name."""
    dq, dk, dv = (grad.zero_() for grad in grads)
    wide = accumulator_dtype(problem.q.dtype)
    sums = {name: grad.new_zeros(grad.shape, dtype=wide) for name, grad in others.items()}
    with torch.autocast(dq.device.type, enabled=False):
        for queries, keys in sequence_groups(problem):
            group = _Group(problem, queries, keys, sums.get("attn_bias"))
            for span in group.scores.mask.query_tiles():
                rows = group.load(span, out, lse, dout, dlse)
                queries.view(dq)[:, :, span] = group.differentiate(rows)
                if problem.sinks is not None:
                    sums["sinks"] += _sink_gradient(problem, rows)
            keys.view(dk).copy_(group.dk.mul_(problem.scale))
            keys.view(dv).copy_(group.dv)
    for name, grad in others.items():
        grad.copy_(sums[name])


class _Rows(NamedTuple):
    """One tile of queries."""

    span: slice
    q: Tensor
    dout: Tensor
    lse: Tensor
    delta: Tensor


class _Group:
    """The keys and values of a group of sequences, and the sums of their gradients."""

    def __init__(
        self, problem: Problem, queries: SeqlenInfo, keys: SeqlenInfo, dbias: Tensor | None
    ) -> None:
        self.problem = problem
        self.queries = queries
        self.scores = Scores(problem, queries, keys)
        self.k = self.scores.k.whole
        self.v = self.scores.v.whole
        self.dk = torch.zeros_like(self.k)
        self.dv = torch.zeros_like(self.v)
        self.dbias = None if dbias is None else with_four_axes(dbias)

    def load(
        self, span: slice, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None
    ) -> _Rows:
        q, out, dout = (
            widen(self.queries.view(tensor)[:, :, span], self.scores.dtype)
            for tensor in (self.problem.q, out, dout)
        )
        lse = self.queries.view_lse(lse)[:, :, span]
        if lse.dtype != q.dtype:
            # The scores are float64 here, so the rounding of the float32 lse would be the largest
            # error left, and the lse is recomputed. An lse over more keys than these, as
            # merge_attention gives, differs from the recomputed one and stays as it is.
            _, unrounded = attend_rows(self.scores, q, span)
            lse = torch.where(unrounded.to(lse.dtype) == lse, unrounded, lse)
        delta = (dout * out).sum(-1, keepdim=True)
        if dlse is not None:
            delta -= self.queries.view_lse(dlse)[:, :, span]
        # Rows that see no key have weights of 0, but 0 * NaN would still reach dk and dv.
        q, dout, delta = (tile.masked_fill(lse == -math.inf, 0) for tile in (q, dout, delta))
        return _Rows(span, q, dout / (1 - self.problem.dropout_p), lse, delta)

    def differentiate(self, rows: _Rows) -> Tensor:
        """Adds these queries' terms to dk, dv and dbias, and returns their dq."""
        span, q, dout, lse, delta = rows
        heads_kv = self.k.shape[1]
        dq = torch.zeros_like(q)
        for keys in self.scores.key_tiles(span):
            scores, cap_slope, masked_rows = self.scores.tile(q, span, keys, with_slope=True)
            p = _zero_rows_(softmax_weights_(scores, lse), masked_rows)
            dp = grouped_matmul(dout, self.v[:, :, keys].mT)
            kept_p = p
            if (kept := self.scores.kept(span, keys)) is not None:
                kept_p, dp = p * kept, dp.mul_(kept)
            ds = _zero_rows_(dp.sub_(delta).mul_(p), masked_rows)
            if self.dbias is not None:
                dbias = broadcast_tile(self.dbias, self.scores.sequences, span, keys)
                dbias.add_(ds.sum_to_size(dbias.shape))
            if cap_slope is not None:
                ds.mul_(_zero_rows_(cap_slope, masked_rows))
            add_grouped_matmul_(dq, ds, self.k[:, :, keys], masked_rows)
            # Under GQA, dk and dv sum over the query heads that share a KV head. With those heads
            # stacked as rows, the matmul does that sum too.
            self.dk[:, :, keys].add_(by_kv_head(ds, heads_kv).mT @ by_kv_head(q, heads_kv))
            self.dv[:, :, keys].add_(by_kv_head(kept_p, heads_kv).mT @ by_kv_head(dout, heads_kv))
        return dq.mul_(self.problem.scale)


def _zero_rows_(tile: Tensor, masked_rows: Tensor | None) -> Tensor:
    """Keeps NaN in a row from keys that it does not see, and NaN in those keys from the row."""
    return tile if masked_rows is None else tile.masked_fill_(masked_rows, 0)


def _sink_gradient(problem: Problem, rows: _Rows) -> Tensor:
    """A sink is a key whose value is 0, so its dP is 0 and its dS is -P * delta."""
    assert problem.sinks is not None
    scores = torch.empty_like(rows.lse).copy_(problem.sinks[:, None, None])
    return -(softmax_weights_(scores, rows.lse) * rows.delta).sum((0, 2, 3))
