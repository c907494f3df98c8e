"""tree_mask and key_ranges, whose rule csrc/common/problem/cache_mask.h draws."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._core.problem import UNBOUNDED, Problem
from .geometry import SeqlenInfo
from .mask import Mask, indices


def mask_of(problem: Problem, queries: SeqlenInfo, keys: SeqlenInfo) -> Mask:
    ranges, tree, count = problem.key_ranges, problem.tree_mask, queries.length
    if ranges is None and tree is None:
        return Mask(problem, count, keys.length)
    if ranges is not None:
        ranges = queries.view(ranges.unsqueeze(-2))
    if tree is not None:
        tree = tree[queries.sequences, None, :count, :count] if count <= tree.shape[1] else None
    return CacheMask(problem, count, keys.length, ranges, tree)


@dataclass(frozen=True)
class CacheMask(Mask):
    """For a group of sequences: key ranges add keys to the window, and a tree hides some."""

    ranges: Tensor | None  # (sequences, 1, queries, 2)
    tree: Tensor | None  # (sequences, 1, queries, queries)

    @functools.cached_property
    def reach(self) -> Mask:
        """The keys that a range may add: the window's, if it had no right bound."""
        return Mask(self.problem._replace(window_right=UNBOUNDED), self.len_q, self.len_k)

    def band(self, rows: slice) -> tuple[int, int]:
        begin, end = super().band(rows)
        if self.ranges is None:
            return begin, end
        begins, ends = self.ranges[:, :, rows].clamp(0, self.reach.band(rows)[1]).unbind(-1)
        return begin, max(end, int(ends.masked_fill(ends <= begins, 0).max()))

    def hidden(self, rows: slice, keys: slice) -> Tensor | None:
        """Bool, broadcasting to (sequences, 1, rows, keys), or None if every row sees every key."""
        hidden = super().hidden(rows, keys)
        key = indices(keys, self.problem.q.device)
        if hidden is not None and self.ranges is not None:
            begin, end = self.ranges[:, :, rows].split(1, -1)
            hidden = hidden & ((key < begin) | (key >= end))
            if (out_of_reach := self.reach.hidden(rows, keys)) is not None:
                hidden |= out_of_reach
        if self.tree is None or keys.stop <= self.diagonal:
            return hidden
        column = key - self.diagonal
        unmarked = ~self.tree[:, :, rows][..., column.clamp(min=0)] & (column >= 0)
        return unmarked if hidden is None else torch.logical_or(hidden, unmarked)
