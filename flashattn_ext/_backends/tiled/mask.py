"""Which keys a query sees, and so which tiles there are to compute."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._core.problem import E4M3, FP8_BLOCK, UNBOUNDED, Problem


def tile_size() -> int:
    """Queries, and keys, per tile.

    Large enough to hide the cost of calling torch, small enough for a few heads to stay in cache.
    Threads share each operation on a tile, so many of them need a larger one.
    """
    return 256 if torch.get_num_threads() < 8 else 512


def tiles(begin: int, end: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, end)) for start in range(begin, end, size))


def indices(span: slice, device: torch.device) -> Tensor:
    return torch.arange(span.start, span.stop, device=device)


@dataclass(frozen=True)
class Mask:
    """The causal, sliding-window and chunked masks of one sequence.

    Each query sees one range of keys, and neither end of that range moves back from one query to
    the next. The first and last row of a tile therefore bound what all of its rows see.
    """

    problem: Problem
    len_q: int
    len_k: int

    @property
    def diagonal(self) -> int:
        """Query i sits at key position i + diagonal: the last query meets the last key."""
        return self.len_k - self.len_q

    def visible(self, row: int) -> tuple[int, int]:
        """Query `row` sees the keys begin <= j < end."""
        position, begin, end = row + self.diagonal, 0, self.len_k
        if self.problem.window_left != UNBOUNDED:
            begin = max(begin, position - self.problem.window_left)
        if self.problem.window_right != UNBOUNDED:
            end = min(end, position + self.problem.window_right + 1)
        if chunk := self.problem.attention_chunk:
            chunk_begin = position // chunk * chunk
            begin, end = max(begin, chunk_begin), min(end, chunk_begin + chunk)
        return begin, end

    def band(self, rows: slice) -> tuple[int, int]:
        """From the first key that any of these rows sees to the last."""
        return self.visible(rows.start)[0], self.visible(rows.stop - 1)[1]

    def query_tiles(self) -> Iterator[slice]:
        return tiles(0, self.len_q, tile_size())

    def key_tiles(self, rows: slice) -> Iterator[slice]:
        """Only the keys that some of these rows see."""
        begin, end = self.band(rows)
        if self.problem.q.dtype is not E4M3 or begin >= end:
            return tiles(begin, end, tile_size())
        # The weights are rounded by the maximum so far, so take the FP8 kernel's blocks and order.
        blocks = reversed(list(tiles(begin - begin % FP8_BLOCK, end, FP8_BLOCK)))
        return (slice(max(block.start, begin), block.stop) for block in blocks)

    def hidden(self, rows: slice, keys: slice) -> Tensor | None:
        """Bool (rows, keys), or None if every row sees every key."""
        if (
            self.visible(rows.stop - 1)[0] <= keys.start
            and keys.stop <= self.visible(rows.start)[1]
        ):
            return None
        device = self.problem.q.device
        bounds = [self.visible(row) for row in range(rows.start, rows.stop)]
        begin, end = torch.tensor(bounds, device="cpu").to(device, non_blocking=True).split(1, 1)
        key = indices(keys, device)
        return (key < begin) | (key >= end)
