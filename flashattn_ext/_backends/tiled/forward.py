"""Forward: out = softmax(S) V, one tile of S at a time, by online softmax.

A softmax needs a row's largest score and its sum of exponentials, and neither is known before the
last key. The online softmax keeps both for the keys so far, and rescales what it has summed
whenever the maximum rises. So S never exists as a whole, and the result is still exact.
"""

import math

import torch
from torch import Tensor

from ..._core.problem import E4M3, Problem, accumulator_dtype
from .geometry import sequence_groups
from .scores import Scores, add_grouped_matmul_, exp_

# e4m3 ends at 448. The largest weight of a row in a tile becomes this, so that small ones survive.
E4M3_WEIGHT_SCALE = 256


def forward(problem: Problem, out_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """out and lse. Rows that are in no sequence keep the values that they start with."""
    q = problem.q
    out = q.new_zeros(problem.out_shape, dtype=out_dtype)
    lse = q.new_full(problem.lse_shape, -math.inf, dtype=accumulator_dtype(q.dtype))
    with torch.autocast(q.device.type, enabled=False):
        for queries, keys in sequence_groups(problem):
            scores = Scores(problem, queries, keys)
            for rows in scores.mask.query_tiles():
                out_tile, lse_tile = attend_rows(scores, scores.q.block(rows), rows)
                queries.view(out)[:, :, rows] = out_tile
                queries.view_lse(lse)[:, :, rows] = lse_tile
    return out, lse


def attend_rows(scores: Scores, q: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
    """One tile of queries against all the keys that it sees."""
    problem = scores.problem
    state = _SoftmaxState(q, problem.v.shape[-1])
    for keys in scores.key_tiles(rows):
        tile = scores.tile(q, rows, keys)
        weights = state.add_scores_(tile.values)
        # Dropout and rounding come after the sum: both leave the denominator alone.
        if (kept := scores.kept(rows, keys)) is not None:
            weights.mul_(kept)
        if problem.q.dtype is E4M3:
            weights = _rounded_to_e4m3(weights)
        add_grouped_matmul_(state.out, weights, scores.v.block(keys), tile.masked_rows)
    if problem.sinks is not None:  # a sink is a last key whose value is 0
        state.add_scores_(torch.empty_like(state.row_max).copy_(problem.sinks[:, None, None]))

    # The largest score adds 1 to its row's sum, so the clamp only meets rows that saw no key.
    denominator = state.row_sum.clamp(min=1) * (1 - problem.dropout_p)
    return state.out.div_(denominator), state.row_max + state.row_sum.log()


def _rounded_to_e4m3(weights: Tensor) -> Tensor:
    """As the sm90 kernel rounds them: each row of each tile has a scale of its own."""
    largest = weights.amax(-1, keepdim=True).clamp_(min=torch.finfo(weights.dtype).tiny)
    stored = weights.div_(largest).mul_(E4M3_WEIGHT_SCALE).to(E4M3)
    return stored.to(weights.dtype).div_(E4M3_WEIGHT_SCALE).mul_(largest)


class _SoftmaxState:
    """The online softmax of a tile of queries, over the keys so far.

    `row_max` (m in the FlashAttention papers) is each row's largest score. `row_sum` (l) is
    sum(exp(s - row_max)), and `out` is sum(exp(s - row_max) * v). When the maximum rises, both sums
    are rescaled to match.
    """

    def __init__(self, q: Tensor, head_dim_v: int) -> None:
        self.row_max = q.new_full((*q.shape[:3], 1), -math.inf)
        self.row_sum = torch.zeros_like(self.row_max)
        self.out = q.new_zeros((*q.shape[:3], head_dim_v))

    def add_scores_(self, tile: Tensor) -> Tensor:
        """Takes in a tile of scores, and overwrites it with the unnormalised weights of its v."""
        new_max = torch.maximum(self.row_max, tile.amax(-1, keepdim=True))
        # A row that has seen no key yet would compute -inf - -inf, which is NaN.
        shift = new_max.masked_fill(new_max == -math.inf, 0)
        weights, rescale = exp_(tile.sub_(shift)), exp_(self.row_max - shift)
        self.row_max = new_max
        self.row_sum.mul_(rescale).add_(weights.sum(-1, keepdim=True))
        self.out.mul_(rescale)
        return weights
