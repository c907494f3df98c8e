"""Packs a bool mask into blocks and bit patterns, as `fae_pack_mask` does, and unpacks patterns.

csrc/common/problem/block_mask.h defines a pattern: the bits of 64 x 64 scores, and then those of
their transpose, each in the layout of an MMA's accumulator.
"""

import torch
from torch import Tensor

from ..._core.masks import blocks_in
from ..._core.problem import EMPTY_BLOCK, FIRST_PATTERN, FULL_BLOCK, MASK_BLOCK, PATTERN_WORDS

# Row 16w + 8h + r and column 8j + 2t + e is bit 16h + 2j + e of word 32w + 4r + t.
_BY_SCORE = (4, 2, 8, 8, 4, 2)  # w h r j t e
_BY_WORD = (4, 8, 4, 2, 8, 2)  # w r t h j e
_WORDS, _BITS = PATTERN_WORDS // 2, 32


def pack_mask(mask: Tensor, blocks: Tensor, patterns: Tensor | None) -> None:
    """Overwrites `blocks` and `patterns`. With `patterns`, the mask must be whole blocks."""
    numbers = torch.arange(blocks.numel(), device=mask.device).view(blocks.shape) + FIRST_PATTERN
    blocks.copy_(numbers)
    keys = mask.shape[3]
    for row in range(blocks.shape[2]):
        strip = mask[:, :, row * MASK_BLOCK : (row + 1) * MASK_BLOCK]
        keeps_some = any_in_cells(strip.any(2), 1, MASK_BLOCK, keys)
        hides_some = any_in_cells(~strip.all(2), 1, MASK_BLOCK, keys)
        blocks[:, :, row].masked_fill_(~keeps_some, EMPTY_BLOCK)
        blocks[:, :, row].masked_fill_(~hides_some, FULL_BLOCK)
    if patterns is not None:
        bits = mask.unfold(2, MASK_BLOCK, MASK_BLOCK).unfold(3, MASK_BLOCK, MASK_BLOCK)
        bits = bits.flatten(0, 3)
        torch.cat((_words(bits), _words(bits.mT)), dim=1, out=patterns)


def unpack_blocks(blocks: Tensor, patterns: Tensor | None) -> Tensor:
    """Bool (..., 64, 64): the keys that each of `blocks` keeps."""
    words = torch.where(blocks == FULL_BLOCK, -1, 0).int()[..., None].expand(*blocks.shape, _WORDS)
    if patterns is not None and len(patterns) > 0:
        number = blocks - FIRST_PATTERN
        nearest = number.clamp(0, len(patterns) - 1)
        words = torch.where((number == nearest)[..., None], patterns[nearest, :_WORDS], words)
    bits = (words[..., None] & _bit_values(blocks.device)).bool()
    bits = bits.reshape(-1, *_BY_WORD).permute(0, 1, 4, 2, 5, 3, 6)
    return bits.reshape(*blocks.shape, MASK_BLOCK, MASK_BLOCK)


def any_in_cells(flags: Tensor, block: int, cell: int, length: int) -> Tensor:
    """Regroups the last axis, which covers `length` positions with one flag for each `block`.

    The result has a flag for each `cell` of positions, which is set if any of theirs is.
    """
    begin = torch.arange(blocks_in(length, cell), device=flags.device) * cell
    end = (begin + cell).clamp_(max=length)
    set_before = torch.nn.functional.pad(flags.cumsum(-1, dtype=torch.int32), (1, 0))
    return set_before[..., (end + block - 1) // block] > set_before[..., begin // block]


def _words(bits: Tensor) -> Tensor:
    bits = bits.reshape(-1, *_BY_SCORE).permute(0, 1, 3, 5, 2, 4, 6).reshape(-1, _WORDS, _BITS)
    return (bits * _bit_values(bits.device)).sum(-1, dtype=torch.int32)


def _bit_values(device: torch.device) -> Tensor:
    return 1 << torch.arange(_BITS, dtype=torch.int32, device=device)
