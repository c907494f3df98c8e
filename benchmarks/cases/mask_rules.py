"""The masks of the benchmarks, each as a FlexAttention mask_mod with the tensors that it reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .problem import Problem, ragged_lengths

DOCUMENT_LENGTHS = (64, 8192)  # the shortest and the longest
PREFIX = 2000
SINK_KEYS = 4
WINDOW = 1024
IMAGE_WIDTH = 128
RADIUS = 12  # of a neighbourhood, in pixels
BLOCK = 128
BLOCK_DENSITY = 1 / 8

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class MaskRule:
    """Which keys each query keeps. `ranges` or `grid` says the same again, where the mask can."""

    mask_mod: MaskMod
    length: int
    device: torch.device
    batch: int = 1  # 1 unless the sequences differ
    heads: int = 1  # 1 unless the heads differ
    ranges: tuple[Tensor, Tensor] | None = None  # begin and end, each (1, length)
    grid: Tensor | None = None  # (1, heads, rows, columns), in blocks of BLOCK

    def dense(self) -> Tensor:
        """The bool tensor, with size 1 on each axis that the mask ignores."""
        sizes = self.batch, self.heads, self.length, self.length
        b, h, i, j = (torch.arange(n, dtype=torch.int32, device=self.device) for n in sizes)
        return self.mask_mod(
            b.view(-1, 1, 1, 1), h.view(1, -1, 1, 1), i.view(1, 1, -1, 1), j.view(1, 1, 1, -1)
        )

    @cached_property
    def kept_share(self) -> float:
        """The fraction of the query-key pairs that are visible."""
        if self.ranges:
            begin, end = self.ranges
            return int((end - begin).sum()) / self.length**2
        kept = self.dense() if self.grid is None else self.grid
        return int(kept.sum()) / kept.numel()

    def keys_of(self, rows: slice) -> slice:
        """An interval that holds every key that these queries keep."""
        if not self.ranges:
            return slice(0, self.length)
        begin, end = self.ranges
        return slice(int(begin[0, rows].min()), int(end[0, rows].max()))

    def longest_range(self) -> int:
        return int((self.ranges[1] - self.ranges[0]).max()) if self.ranges else self.length


def make_rule(kind: str, problem: Problem, generator: torch.Generator) -> MaskRule:
    length, device = problem.lengths[0], generator.device
    if kind in _FORMULAS:
        return MaskRule(_FORMULAS[kind], length, device)
    if kind in ("causal", "documents"):
        lengths = (length,) if kind == "causal" else ragged_lengths(*DOCUMENT_LENGTHS, length)
        return _causal_documents(torch.tensor(lengths, device=device))
    if kind == "padding":
        return _padding(len(problem.lengths), length, device)
    return {"blocks": _random_blocks, "random": _random_keys}[kind](problem, generator)


def _prefix(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (j < PREFIX) | (j <= i)


def _sink_window(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) & ((j < SINK_KEYS) | (i - j < WINDOW))


def _neighbours(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    down, across = i // IMAGE_WIDTH - j // IMAGE_WIDTH, i % IMAGE_WIDTH - j % IMAGE_WIDTH
    return (down.abs() <= RADIUS) & (across.abs() <= RADIUS)


_FORMULAS = {"prefix": _prefix, "sink-window": _sink_window, "neighbours": _neighbours}


def _causal_documents(lengths: Tensor) -> MaskRule:
    document = torch.repeat_interleave(lengths)
    begin = (lengths.cumsum(0) - lengths)[document]
    end = torch.arange(1, len(document) + 1, device=lengths.device)
    return MaskRule(
        lambda b, h, i, j: (document[i] == document[j]) & (j <= i),
        len(document),
        lengths.device,
        ranges=(begin[None].int(), end[None].int()),
    )


def _padding(batch: int, length: int, device: torch.device) -> MaskRule:
    valid = torch.linspace(length / 4, length, batch, device=device).int()
    return MaskRule(lambda b, h, i, j: j < valid[b], length, device, batch=batch)


def _random_blocks(problem: Problem, generator: torch.Generator) -> MaskRule:
    """The diagonal is always kept, so that no row is empty."""
    length, device = problem.lengths[0], generator.device
    side = math.ceil(length / BLOCK)
    grid = torch.rand(problem.heads, side, side, generator=generator, device=device) < BLOCK_DENSITY
    grid |= torch.eye(side, dtype=torch.bool, device=device)
    return MaskRule(
        lambda b, h, i, j: grid[h, i // BLOCK, j // BLOCK],
        length,
        device,
        heads=problem.heads,
        grid=grid[None],
    )


def _random_keys(problem: Problem, generator: torch.Generator) -> MaskRule:
    batch, length, device = len(problem.lengths), problem.lengths[0], generator.device
    keep = torch.rand(batch, length, length, generator=generator, device=device) < 0.5
    return MaskRule(lambda b, h, i, j: keep[b, i, j], length, device, batch=batch)
