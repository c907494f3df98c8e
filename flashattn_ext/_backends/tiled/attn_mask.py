"""Reads an attn_mask in each of its three forms: a bool tensor, blocks, or ranges.

Each form answers two questions about some sequences and rows. `keeps` gives a tile of the mask.
`coverage` divides the keys into cells, and says of each whether it keeps any and all of its scores.
The answers have an axis of size 1 wherever the mask is broadcast.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.masks import blocks_in, unexpanded, with_four_axes
from ..._core.problem import EMPTY_BLOCK, FULL_BLOCK, MASK_BLOCK, Problem
from .patterns import any_in_cells, unpack_blocks

ALL = slice(None)


class Coverage(NamedTuple):
    """Bool (sequences, heads, cells). `any` may err towards True, and `all` towards False."""

    any: Tensor
    all: Tensor


class Dense(NamedTuple):
    mask: Tensor
    keys: int

    def keeps(self, sequences: slice, rows: slice, keys: slice) -> Tensor:
        return broadcast_tile(self.mask, sequences, rows, keys)

    def coverage(self, sequences: slice, rows: slice, cell: int) -> Coverage:
        strip = self.keeps(sequences, rows, ALL)
        block = 1 if strip.shape[3] > 1 else max(self.keys, 1)
        return _regrouped(strip.any(2), strip.all(2), block, cell, self.keys)


class Blocks(NamedTuple):
    grid: Tensor
    patterns: Tensor | None
    block_q: int
    block_k: int
    keys: int

    def keeps(self, sequences: slice, rows: slice, keys: slice) -> Tensor:
        grid = broadcast_tile(self.grid, sequences, ALL, ALL)
        grid_rows = self._holding(rows, self.block_q)[:, None]
        blocks = grid[:, :, grid_rows, self._holding(keys, self.block_k)]
        bits = unpack_blocks(blocks, self.patterns).transpose(3, 4).flatten(4).flatten(2, 3)
        bits = bits.narrow(2, rows.start % MASK_BLOCK, rows.stop - rows.start)
        return bits.narrow(3, keys.start % MASK_BLOCK, keys.stop - keys.start)

    def coverage(self, sequences: slice, rows: slice, cell: int) -> Coverage:
        grid_rows = slice(rows.start // self.block_q, blocks_in(rows.stop, self.block_q))
        strip = broadcast_tile(self.grid, sequences, grid_rows, ALL)
        some, every = (strip != EMPTY_BLOCK).any(2), (strip == FULL_BLOCK).all(2)
        return _regrouped(some, every, self.block_k, cell, self.keys)

    def _holding(self, span: slice, block: int) -> Tensor:
        """Where the grid holds each 64 positions that `span` touches."""
        pieces = span.start // MASK_BLOCK, blocks_in(span.stop)
        return torch.arange(*pieces, device=self.grid.device) // (block // MASK_BLOCK)


class Ranges(NamedTuple):
    ranges: Tensor
    keys: int

    def keeps(self, sequences: slice, rows: slice, keys: slice) -> Tensor:
        begin, end = self._bounds(sequences, rows)
        key = torch.arange(keys.start, keys.stop, device=begin.device)
        return (begin[..., None] <= key) & (key < end[..., None])

    def coverage(self, sequences: slice, rows: slice, cell: int) -> Coverage:
        begin, end = self._bounds(sequences, rows)
        cells, counts = blocks_in(self.keys, cell), (begin < end).long()
        # A range adds 1 at its first cell and takes it off after its last, so the running sum is
        # the number of ranges that touch a cell.
        steps = counts.new_zeros(*counts.shape[:2], cells + 1)
        steps.scatter_add_(2, begin // cell, counts)
        steps.scatter_add_(2, (end + cell - 1) // cell, -counts)
        first = torch.arange(cells, device=begin.device) * cell
        stop = (first + cell).clamp_(max=self.keys)
        every = (begin.amax(2, keepdim=True) <= first) & (stop <= end.amin(2, keepdim=True))
        return Coverage(steps.cumsum(2)[..., :cells] > 0, every)

    def _bounds(self, sequences: slice, rows: slice) -> tuple[Tensor, ...]:
        """begin and end, as (sequences, 1, rows)."""
        ranges = broadcast_tile(self.ranges[:, None], sequences, rows, ALL)
        return ranges.long().clamp_(0, self.keys).unbind(3)


Form = Dense | Blocks | Ranges


def form_of(problem: Problem) -> Form | None:
    keys = problem.k.shape[-3]
    if problem.attn_mask is not None:
        return Dense(with_four_axes(unexpanded(problem.attn_mask)), keys)
    if problem.mask_blocks is not None:
        block_size = problem.mask_block_q, problem.mask_block_k
        return Blocks(problem.mask_blocks, problem.mask_patterns, *block_size, keys)
    return None if problem.mask_ranges is None else Ranges(problem.mask_ranges, keys)


def broadcast_tile(tensor: Tensor, sequences: slice, rows: slice, keys: slice) -> Tensor:
    """A view of part of a mask or bias of four axes. An axis of size 1 serves every index."""
    spans = zip((sequences, ALL, rows, keys), tensor.shape, strict=True)
    return tensor[tuple(ALL if size == 1 else span for span, size in spans)]


def _regrouped(some: Tensor, every: Tensor, block: int, cell: int, keys: int) -> Coverage:
    return Coverage(any_in_cells(some, block, cell, keys), ~any_in_cells(~every, block, cell, keys))
