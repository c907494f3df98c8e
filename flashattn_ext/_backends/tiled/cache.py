"""Where a KV cache holds each sequence's keys, and which of its indices are valid.

A sequence counts its slots from 0, through all its pages or along its row.
"""

import torch
from torch import Tensor

from ..._core.problem import E4M3, UNUSED_ROW, Problem

# An index of a cache's first two axes, as two tensors that broadcast together.
Places = tuple[Tensor, Tensor]


def capacity(problem: Problem) -> int:
    """Slots per sequence."""
    return problem.k.shape[1] * (1 if problem.block_table is None else problem.block_table.shape[1])


def lengths(problem: Problem) -> list[int]:
    """Each sequence's number of keys."""
    slots = capacity(problem)
    ends = [slots] * problem.batch if problem.seqused_k is None else problem.seqused_k.tolist()
    pads = [0] * problem.batch if problem.cache_leftpad is None else problem.cache_leftpad.tolist()
    rows = None if problem.cache_batch_idx is None else problem.cache_batch_idx.tolist()
    last_row = len(problem.k if problem.block_table is None else problem.block_table) - 1
    for index, (pad, end) in enumerate(zip(pads, ends, strict=True)):
        if end == UNUSED_ROW:
            continue
        _check_entry(problem.kv_names[2], index, end, slots, "a sequence's number of slots")
        _check_entry("cache_leftpad", index, pad, end, "where that sequence ends")
        if rows is not None:
            _check_entry("cache_batch_idx", index, rows[index], last_row, "the last row")
    return [0 if end == UNUSED_ROW else end - pad for pad, end in zip(pads, ends, strict=True)]


def locate(problem: Problem, sequences: slice, keys: Tensor) -> Places:
    """`keys` are positions from each sequence's start, of shape (sequences or 1, tokens)."""
    numbers = torch.arange(sequences.start, sequences.stop, device=keys.device)
    return locate_each(problem, numbers[:, None], keys)


def locate_each(problem: Problem, sequences: Tensor, keys: Tensor) -> Places:
    """The same for sequence numbers and positions that broadcast together."""
    rows = sequences if problem.cache_batch_idx is None else problem.cache_batch_idx[sequences]
    slots = keys if problem.cache_leftpad is None else keys + problem.cache_leftpad[sequences]
    if problem.block_table is None:
        return rows, slots
    page_size = problem.k.shape[1]
    return _pages(problem, rows, slots // page_size), slots % page_size


def read(cache: Tensor, places: tuple[Tensor, ...]) -> Tensor:
    """The shape of `places`, and then heads and channels."""
    return _indexable(cache)[places].view(cache.dtype)


def write(cache: Tensor, places: Places, tokens: Tensor) -> None:
    _indexable(cache)[places] = _indexable(tokens)


def _indexable(tensor: Tensor) -> Tensor:
    """torch cannot index e4m3 in every version and on every device."""
    return tensor.view(torch.uint8) if tensor.dtype is E4M3 else tensor


def _pages(problem: Problem, rows: Tensor, columns: Tensor) -> Tensor:
    assert problem.block_table is not None
    pages, count = problem.block_table[rows, columns], problem.k.shape[0]
    bad = (pages < 0) | (pages >= count)
    if bad.any():
        row, column, page = (int(x.expand_as(bad)[bad][0]) for x in (rows, columns, pages))
        _check_entry("block_table", f"{row}, {column}", page, count - 1, "the last page")
    return pages


def _check_entry(name: str, index: int | str, value: int, most: int, meaning: str) -> None:
    if not 0 <= value <= most:
        raise ValueError(
            f"{name}[{index}] is {value}. Pass a value from 0 to {most}, which is {meaning}."
        )
