"""Where a KV cache holds each sequence's keys, and which of its indices are valid.

A sequence counts its slots from 0, through all its pages or along its row.
"""

import torch
from torch import Tensor

from ..._core.problem import E4M3, UNUSED_ROW, Problem

# An index of a cache's first two axes, of shape (sequences, tokens).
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
    for index, (pad, end) in enumerate(zip(pads, ends, strict=True)):
        if end == UNUSED_ROW:
            continue
        _check_entry(problem.kv_names[2], index, end, slots, "a sequence's number of slots")
        _check_entry("cache_leftpad", index, pad, end, "where that sequence ends")
        if rows is not None:
            _check_entry("cache_batch_idx", index, rows[index], len(problem.k) - 1, "the last row")
    return [0 if end == UNUSED_ROW else end - pad for pad, end in zip(pads, ends, strict=True)]


def locate(problem: Problem, sequences: slice, keys: Tensor, used: Tensor | None = None) -> Places:
    """`keys` are positions from each sequence's start, of shape (sequences or 1, tokens).

    Where `used` is False, a key's page may be bad.
    """
    if problem.block_table is not None:
        page_size = problem.k.shape[1]
        return _pages(problem, sequences, keys // page_size, used), keys % page_size
    rows = torch.arange(sequences.start, sequences.stop, device=keys.device)
    if problem.cache_batch_idx is not None:
        rows = problem.cache_batch_idx[sequences]
    if problem.cache_leftpad is not None:
        keys = keys + problem.cache_leftpad[sequences, None]
    return rows[:, None], keys


def read(cache: Tensor, places: Places) -> Tensor:
    """(sequences, tokens, heads, channels)."""
    return _indexable(cache)[places].view(cache.dtype)


def write(cache: Tensor, places: Places, tokens: Tensor, used: Tensor) -> None:
    pages, slots = (index.expand_as(used)[used] for index in places)
    _indexable(cache)[pages, slots] = _indexable(tokens)[used]


def _indexable(tensor: Tensor) -> Tensor:
    """torch cannot index e4m3 in every version and on every device."""
    return tensor.view(torch.uint8) if tensor.dtype is E4M3 else tensor


def _pages(problem: Problem, sequences: slice, columns: Tensor, used: Tensor | None) -> Tensor:
    assert problem.block_table is not None
    table, count = problem.block_table[sequences], problem.k.shape[0]
    columns = columns.expand(len(table), -1)
    pages = table.gather(1, columns)
    bad = (pages < 0) | (pages >= count)
    if used is not None:
        bad &= used
    if bad.any():
        row, token = bad.nonzero()[0].tolist()
        entry = f"{sequences.start + row}, {int(columns[row, token])}"
        _check_entry("block_table", entry, int(pages[row, token]), count - 1, "the last page")
    return pages


def _check_entry(name: str, index: int | str, value: int, most: int, meaning: str) -> None:
    if not 0 <= value <= most:
        raise ValueError(
            f"{name}[{index}] is {value}. Pass a value from 0 to {most}, which is {meaning}."
        )
