"""The whole matrix of attention weights, which only `return_attn_probs` asks for."""

import torch
from torch import Tensor

from ..._core.problem import Problem
from .geometry import sequence_groups
from .scores import Scores, softmax_weights_


def probs(problem: Problem, lse: Tensor) -> Tensor:
    """The weights before dropout, with the sign bit set on those that it drops."""
    result = problem.q.new_zeros(problem.probs_shape)
    with torch.autocast(lse.device.type, enabled=False):
        for queries, keys in sequence_groups(problem, check_bounds=True):
            scores = Scores(problem, queries, keys)
            all_keys = slice(0, keys.length)
            for rows in scores.mask.query_tiles():
                q = scores.q.block(rows)
                tile = scores.tile(q, rows, all_keys)
                weights = softmax_weights_(tile.values, queries.view_lse(lse)[:, :, rows])
                if (kept := scores.kept(rows, all_keys)) is not None:
                    weights = torch.where(kept, weights, -weights)
                result[queries.sequences, :, rows, all_keys] = weights
    return result
