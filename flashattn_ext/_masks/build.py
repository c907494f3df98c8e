"""Turns a rule into the blocks and patterns of a mask, in bounded memory.

Pass 1 evaluates the whole mask, a chunk at a time, and keeps only whether each block is empty, full
or partial. The number of partial blocks sizes the patterns, and reading it is the only
synchronisation. Pass 2 evaluates those blocks again, and packs their bits.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from .. import _backends
from .._core.masks import blocks_in
from .._core.problem import FIRST_PATTERN, MASK_BLOCK, PATTERN_WORDS
from .mask_mod import Rule

# Blocks that are evaluated at once. Each int64 temporary of a mask_mod takes 32 KiB for a block. A
# GPU needs large chunks to hide the host's time in vmap, and a CPU is faster within its caches.
GPU_CHUNK_BLOCKS = 8192
CPU_CHUNK_BLOCKS = 256

Shape = tuple[int, int, int, int]  # batch, heads, queries, keys


def classify(rule: Rule, shape: Shape, device: torch.device) -> Tensor:
    """Pass 1. A partial block gets some number from FIRST_PATTERN up."""
    batch, heads, queries, keys = shape
    sizes = (batch * heads, blocks_in(queries), blocks_in(keys))
    grid = torch.empty(sizes, dtype=torch.int32, device=device)
    for (planes, rows, columns), values in _chunks(rule, shape, device):
        grid[planes, rows, columns] = _backends.pack_mask(values[None])[0]
    return grid.view(batch, heads, *sizes[1:])


def pack_partial_blocks_(grid: Tensor, rule: Rule, queries: int, keys: int) -> Tensor | None:
    """Pass 2. Returns the patterns, and numbers them in `grid`.

    A block that turns out to be empty or full is marked as that.
    """
    partial = (grid >= FIRST_PATTERN).nonzero()
    if len(partial) == 0:
        return None
    patterns = grid.new_empty(len(partial), PATTERN_WORDS)
    offsets = torch.arange(MASK_BLOCK, device=grid.device)
    for chunk in _spans(len(partial), _chunk_blocks(grid.device)):
        b, h, row, column = partial[chunk].unbind(1)
        # Past the end, a block repeats its last query and key. That keeps a full block full.
        i = (row[:, None] * MASK_BLOCK + offsets).clamp_(max=queries - 1)
        j = (column[:, None] * MASK_BLOCK + offsets).clamp_(max=keys - 1)
        blocks = _backends.pack_mask(rule(b, h, i, j)[None], patterns[chunk]).flatten()
        grid[b, h, row, column] = torch.where(blocks < FIRST_PATTERN, blocks, blocks + chunk.start)
    return patterns


def evaluate(rule: Rule, shape: Shape, device: torch.device) -> Tensor:
    """The whole mask as a bool tensor, for a caller that must not synchronise."""
    batch, heads, queries, keys = shape
    if torch.compiler.is_compiling():  # the compiler fuses the temporaries away
        everything = (0, batch * heads), (0, queries), (0, keys)
        return _values(rule, heads, *everything, device).unflatten(0, (batch, heads))
    mask = torch.empty((batch * heads, queries, keys), dtype=torch.bool, device=device)
    for (planes, rows, columns), values in _chunks(rule, shape, device):
        corner = mask[planes, rows.start * MASK_BLOCK :, columns.start * MASK_BLOCK :]
        corner[:, : values.shape[1], : values.shape[2]] = values
    return mask.view(shape)


def _chunks(
    rule: Rule, shape: Shape, device: torch.device
) -> Iterator[tuple[tuple[slice, ...], Tensor]]:
    """Each chunk's planes (batch and head as one axis), block rows and columns; and its values."""
    batch, heads, queries, keys = shape
    room = _chunk_blocks(device)
    spans: list[list[slice]] = []
    for size in (blocks_in(keys), blocks_in(queries), batch * heads):
        step = max(1, min(size, room))
        spans.insert(0, _spans(size, step))
        room //= step
    for planes, rows, columns in itertools.product(*spans):
        bounds = (planes.start, planes.stop), _positions(rows, queries), _positions(columns, keys)
        yield (planes, rows, columns), _values(rule, heads, *bounds, device)


def _values(
    rule: Rule,
    heads: int,
    planes: tuple[int, int],
    queries: tuple[int, int],
    keys: tuple[int, int],
    device: torch.device,
) -> Tensor:
    plane = torch.arange(*planes, device=device)
    i = torch.arange(*queries, device=device).expand(plane.shape[0], -1)
    j = torch.arange(*keys, device=device).expand(plane.shape[0], -1)
    return rule(plane // heads, plane % heads, i, j)


def _positions(blocks: slice, length: int) -> tuple[int, int]:
    return blocks.start * MASK_BLOCK, min(blocks.stop * MASK_BLOCK, length)


def _spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def _chunk_blocks(device: torch.device) -> int:
    return CPU_CHUNK_BLOCKS if device.type == "cpu" else GPU_CHUNK_BLOCKS


def rule_of_tensor(mask: Tensor) -> Rule:
    def rule(b: Tensor, h: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        return mask[b[:, None, None], h[:, None, None], queries[:, :, None], keys[:, None]]

    return rule
