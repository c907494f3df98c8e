"""Backward: each tile of P = exp(S - lse) is recomputed, used and forgotten.

    dV = P^T dO        dP = dO V^T        dS = P * (dP - delta)
    dQ = scale * dS K                     dK = scale * dS^T Q

The softmax's derivative needs sum(P * dP) over a whole row. That equals sum(dO * O), which is known
before any tile is. The lse's own derivative by S is P, so its gradient joins the same term:
delta = sum(dO * O) - dlse.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._problem import Problem
from .geometry import Side, sequence_groups
from .scores import Scores, by_kv_head, grouped_matmul, softmax_weights_, widen


def backward(
    problem: Problem,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    grads: Sequence[Tensor],
) -> Tensor | None:
    """Overwrites `grads`, which are dq, dk and dv, and returns the gradient of the sinks."""
    dq, dk, dv = (grad.zero_() for grad in grads)
    sinks = problem.sinks
    dsinks = None if sinks is None else sinks.new_zeros(sinks.shape)
    with torch.autocast(dq.device.type, enabled=False):
        for queries, keys in sequence_groups(problem):
            group = _Group(problem, queries, keys)
            for rows in group.scores.mask.query_tiles():
                q_tile, out_tile, dout_tile = (
                    widen(queries.view(tensor)[:, :, rows]) for tensor in (problem.q, out, dout)
                )
                lse_tile = queries.view_lse(lse)[:, :, rows]
                delta = (dout_tile * out_tile).sum(-1, keepdim=True)
                if dlse is not None:
                    delta -= queries.view_lse(dlse)[:, :, rows]
                # Rows that see no key have weights of 0, but 0 * NaN would still reach dk and dv.
                keyless = lse_tile == -math.inf
                q_tile, dout_tile, delta = (
                    tile.masked_fill(keyless, 0) for tile in (q_tile, dout_tile, delta)
                )
                queries.view(dq)[:, :, rows] = group.add(rows, q_tile, dout_tile, lse_tile, delta)
                if sinks is not None and dsinks is not None:
                    # A sink is a key whose value is 0, so its dP is 0.
                    sink_scores = sinks[:, None, None].expand_as(lse_tile).clone()
                    dsinks -= (softmax_weights_(sink_scores, lse_tile) * delta).sum((0, 2, 3))
            keys.view(dk).copy_(group.dk.mul_(problem.scale))
            keys.view(dv).copy_(group.dv)
    return dsinks


class _Group:
    """The keys and values of a group of sequences, and the sums of their gradients."""

    def __init__(self, problem: Problem, queries: Side, keys: Side) -> None:
        self.scores = Scores(problem, queries, keys)
        self.k = self.scores.k
        self.v = widen(keys.view(problem.v))
        self.dk = torch.zeros_like(self.k)
        self.dv = torch.zeros_like(self.v)

    def add(self, rows: slice, q: Tensor, dout: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
        """Adds one tile of queries' terms to dk and dv, and returns that tile of dq."""
        problem, heads_kv = self.scores.problem, self.k.shape[1]
        dout = dout / (1 - problem.dropout_p)
        dq = torch.zeros_like(q)
        for keys in self.scores.mask.key_tiles(rows):
            scores, cap_slope = self.scores.tile(q, rows, keys, with_slope=True)
            p = softmax_weights_(scores, lse)
            dp = grouped_matmul(dout, self.v[:, :, keys].mT)
            kept_p = p
            if (kept := self.scores.kept(rows, keys)) is not None:
                kept_p, dp = p * kept, dp.mul_(kept)
            ds = dp.sub_(delta).mul_(p)
            if cap_slope is not None:
                ds.mul_(cap_slope)
            dq += grouped_matmul(ds, self.k[:, :, keys])
            # With a group's heads stacked as rows, the matmul also sums over the group.
            self.dk[:, :, keys].add_(by_kv_head(ds, heads_kv).mT @ by_kv_head(q, heads_kv))
            self.dv[:, :, keys].add_(by_kv_head(kept_p, heads_kv).mT @ by_kv_head(dout, heads_kv))
        return dq.mul_(problem.scale)
