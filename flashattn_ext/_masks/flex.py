"""Reads FlexAttention's BlockMask as its kernels do.

A block in the full lists keeps every key. One in the other lists keeps the keys that `mask_mod`
does, and the rest keep none. `mask_mod` gets the true batch and head, even if the lists have one.
"""

from typing import Any

import torch
from torch import Tensor

from .._backends.tiled.patterns import any_in_cells
from .._core.masks import blocks_in, with_four_axes
from .._core.problem import EMPTY_BLOCK, FIRST_PATTERN, FULL_BLOCK, MASK_BLOCK
from . import build
from .mask_mod import axes_read, rule_of


def is_flex_mask(value: Any) -> bool:
    from torch.nn.attention import flex_attention  # here, because it is slow to import

    return isinstance(value, flex_attention.BlockMask)


def shape_of(block_mask: Any) -> build.Shape:
    batch, heads = with_four_axes(block_mask.kv_indices).shape[:2]
    queries, keys = block_mask.seq_lengths
    return batch, heads, queries, keys


class FlexMask:
    """A FlexAttention BlockMask, for a call with that many sequences and heads."""

    def __init__(self, block_mask: Any, batch: int, heads: int) -> None:
        from torch.nn.attention.flex_attention import noop_mask

        self.device = block_mask.kv_indices.device
        self.block_size = block_mask.BLOCK_SIZE
        self.mask_mod = block_mask.mask_mod
        listed_batch, listed_heads, queries, keys = shape_of(block_mask)
        self.reads = (False, False)
        if min(batch, heads, queries, keys) > 0:
            self.reads = axes_read(self.mask_mod, self.device)
        # An axis that neither the lists nor mask_mod tell apart is evaluated once.
        batch = batch if self.reads[0] else listed_batch
        heads = heads if self.reads[1] else listed_heads
        self.shape = (batch, heads, queries, keys)

        self.listed = self._grid(block_mask.kv_num_blocks, block_mask.kv_indices)
        self.full = self.listed if self.mask_mod is noop_mask else torch.zeros_like(self.listed)
        if block_mask.full_kv_indices is not None:
            full = self._grid(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
            self.listed, self.full = self.listed | full, self.full | full

    def rule(self, b: Tensor, h: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        blocks = b, h, queries // self.block_size[0], keys // self.block_size[1]
        listed, full = (
            build.rule_of_tensor(grid.expand(*self.shape[:2], -1, -1))(*blocks)
            for grid in (self.listed, self.full)
        )
        return full | (listed & rule_of(self.mask_mod)(b, h, queries, keys))

    def classify(self) -> Tensor:
        """What `build.classify` gives, from the lists alone."""
        grid = torch.where(self._any_in_blocks(~self.full), FIRST_PATTERN, FULL_BLOCK).int()
        grid.masked_fill_(~self._any_in_blocks(self.listed), EMPTY_BLOCK)
        return grid.expand(*self.shape[:2], -1, -1).contiguous()

    def _any_in_blocks(self, grid: Tensor) -> Tensor:
        """From Flex's blocks to ours."""
        by_row = any_in_cells(grid.mT, self.block_size[0], MASK_BLOCK, self.shape[2]).mT
        return any_in_cells(by_row, self.block_size[1], MASK_BLOCK, self.shape[3])

    def _grid(self, counts: Tensor, indices: Tensor) -> Tensor:
        """Bool (batch, heads, rows, columns): the blocks that a pair of Flex's tensors lists."""
        rows = blocks_in(self.shape[2], self.block_size[0])
        columns = blocks_in(self.shape[3], self.block_size[1])
        if indices.shape[-2] < rows:
            raise ValueError(
                f"FlexAttention's BlockMask lists {indices.shape[-2]} rows of blocks, but its "
                f"{self.shape[2]} queries need {rows}. Set its seq_lengths to the call's lengths."
            )
        is_listed = torch.arange(indices.shape[-1], device=self.device) < counts[..., None]
        is_listed = is_listed & (indices >= 0) & (indices < columns)
        # The entries past a row's count may hold anything, so they go to a spare column.
        places = with_four_axes(torch.where(is_listed, indices, columns).long())
        grid = places.new_zeros((*places.shape[:3], columns + 1), dtype=torch.bool)
        return grid.scatter(3, places, True)[:, :, :rows, :columns]
