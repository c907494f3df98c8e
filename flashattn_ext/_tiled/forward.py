"""Forward: out = softmax(S) V, one tile of S at a time, by online softmax."""

import math

import torch
from torch import Tensor

from .._problem import Problem, accumulator_dtype
from .geometry import sequence_groups
from .scores import Scores, add_grouped_matmul_, exp_


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """out and lse. Rows that are in no sequence keep the values that they start with."""
    q = problem.q
    out = q.new_zeros(problem.out_shape)
    lse = q.new_full(problem.lse_shape, -math.inf, dtype=accumulator_dtype(q.dtype))
    with torch.autocast(q.device.type, enabled=False):
        for queries, keys in sequence_groups(problem):
            scores = Scores(problem, queries, keys)
            v = scores.widen(keys.view(problem.v))
            for rows in scores.mask.query_tiles():
                q_tile = scores.widen(queries.view(q)[:, :, rows])
                out_tile, lse_tile = attend_rows(scores, q_tile, v, rows)
                queries.view(out)[:, :, rows] = out_tile
                queries.view_lse(lse)[:, :, rows] = lse_tile
    return out, lse


def attend_rows(scores: Scores, q: Tensor, v: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
    """One tile of queries against all the keys that it sees.

    Over the keys so far, each row keeps its largest score, `row_sum` = sum(exp(s - row_max)) and
    `out` = sum(exp(s - row_max) * v). When the maximum rises, both sums shrink to match.
    """
    problem = scores.problem
    # A sink is a first key whose value is 0. Without one, that key's score is -inf.
    row_max = q.new_full((*q.shape[:3], 1), -math.inf)
    if problem.sinks is not None:
        row_max[:] = problem.sinks[:, None, None]
    row_sum = torch.ones_like(row_max)
    out = q.new_zeros((*q.shape[:3], v.shape[3]))

    for keys in scores.mask.key_tiles(rows):
        tile = scores.tile(q, rows, keys).values
        new_max = torch.maximum(row_max, tile.amax(-1, keepdim=True))
        # A row that has seen no key yet would compute -inf - -inf, which is NaN.
        shift = new_max.masked_fill(new_max == -math.inf, 0)
        weights, shrink = exp_(tile.sub_(shift)), exp_(row_max - shift)
        row_max = new_max
        row_sum.mul_(shrink).add_(weights.sum(-1, keepdim=True))
        if (kept := scores.kept(rows, keys)) is not None:
            weights.mul_(kept)  # after the sum: dropout leaves the denominator alone
        add_grouped_matmul_(out.mul_(shrink), weights, v[:, :, keys])

    # The largest score adds 1 to its row's sum, so the clamp only meets rows that saw no key.
    denominator = row_sum.clamp(min=1) * (1 - problem.dropout_p)
    return out.div_(denominator), row_max + row_sum.log()
