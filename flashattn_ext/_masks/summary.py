"""The sparsity of a mask and its picture. Neither takes memory quadratic in a mask of ranges."""

import itertools

import torch
from torch import Tensor

from .._backends.tiled.attn_mask import Blocks, Ranges
from .._core.masks import blocks_in
from .._core.problem import EMPTY_BLOCK, MASK_BLOCK
from .build import Shape

MAX_CELLS = 32  # along each side of a picture
MAX_PICTURES = 4
SHADES = ("··", "░░", "██")  # empty, partial and full; two characters are about square


def sparsity(form: Blocks | Ranges, shape: Shape) -> float:
    if 0 in shape:
        return 0.0
    rows, columns = blocks_in(shape[2]), blocks_in(shape[3])
    if isinstance(form, Ranges):
        kept = _blocks_in_ranges(form.ranges, rows)
    else:
        heights = _sides(rows, form.block_q // MASK_BLOCK, form.grid.device)
        widths = _sides(columns, form.block_k // MASK_BLOCK, form.grid.device)
        kept = (((form.grid != EMPTY_BLOCK) * widths).sum(3) * heights).sum(2)
    return 100 * (1 - int(kept.sum()) / (kept.numel() * rows * columns))


def _sides(count: int, step: int, device: torch.device) -> Tensor:
    """How many of `count` small blocks lie along each large one. The last may be cut short."""
    return (count - torch.arange(0, count, step, dtype=torch.int32, device=device)).clamp_(max=step)


def _blocks_in_ranges(ranges: Tensor, rows: int) -> Tensor:
    """For each sequence, how many blocks its ranges touch."""
    padded = torch.nn.functional.pad(ranges, (0, 0, 0, rows * MASK_BLOCK - ranges.shape[1]))
    begin, end = padded.unflatten(1, (rows, MASK_BLOCK)).unbind(3)
    end = torch.where(begin < end, (end - 1) // MASK_BLOCK + 1, 0)
    # In the order of their beginnings, each range adds what lies beyond all the earlier ones.
    begin, order = (begin // MASK_BLOCK).sort(2)
    end = end.gather(2, order)
    covered = torch.nn.functional.pad(end.cummax(2).values[..., :-1], (1, 0))
    return (end - torch.maximum(begin, covered)).clamp_(min=0).sum((1, 2))


def picture(form: Blocks | Ranges, shape: Shape) -> str:
    """Queries go down and keys across, for the first few sequences and heads."""
    if 0 in shape:
        return ""
    batch, heads, queries, keys = shape
    height, width = (MASK_BLOCK * blocks_in(blocks_in(n), MAX_CELLS) for n in (queries, keys))
    empty, partial, full = SHADES
    lines = [
        f"cells of {height} queries x {width} keys: {full} full, {partial} partial, {empty} empty"
    ]
    planes = itertools.product(range(batch), range(heads))
    for b, h in itertools.islice(planes, MAX_PICTURES):
        if batch * heads > 1:
            lines.append(f"batch {b}, head {h}")
        for row in range(0, queries, height):
            some, every = form.coverage(slice(b, b + 1), slice(row, row + height), width)
            shades = (some.int() + every.int()).expand(1, heads, -1)[0, h]
            lines.append("".join(SHADES[shade] for shade in shades.tolist()))
    if batch * heads > MAX_PICTURES:
        lines.append(f"and {batch * heads - MAX_PICTURES} more")
    return "\n".join(lines)
