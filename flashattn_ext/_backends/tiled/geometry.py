"""Where the sequences lie in the tensors, whether those are dense, varlen or a KV cache."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._core.problem import FP8_BLOCK, Problem
from . import cache
from .mask import tile_size

# Short sequences are batched into one step, until their tiles hold this many scores together. More
# would not fit in the CPU's cache.
SCORES_PER_STEP = 2**19


class Extent(NamedTuple):
    slots: int  # tokens that the sequence occupies
    length: int  # how many of them count


@dataclass(frozen=True)
class SeqlenInfo:
    """The queries, or the keys, of neighbouring sequences that have the same extent."""

    sequences: slice
    extent: Extent
    first_token: int | None  # None unless the layout is varlen

    @property
    def length(self) -> int:
        return self.extent.length

    def view(self, tensor: Tensor) -> Tensor:
        """The tokens that count, as (sequences, heads, length, channels)."""
        if self.first_token is None:
            padded = tensor[self.sequences]
        else:
            count, slots = self.sequences.stop - self.sequences.start, self.extent.slots
            padded = tensor.narrow(0, self.first_token, count * slots).unflatten(0, (count, slots))
        return padded[:, : self.length].transpose(1, 2)

    def view_lse(self, lse: Tensor) -> Tensor:
        """The same for a tensor laid out as the lse is, with one channel."""
        return self.view(lse.transpose(-1, -2).unsqueeze(-1))


def sequence_groups(
    problem: Problem, check_bounds: bool = False
) -> Iterator[tuple[SeqlenInfo, SeqlenInfo]]:
    """The queries and keys of every sequence that has queries, a few sequences at a time.

    A `max_seqlen_*` that is too small is an error on CPU, and elsewhere if `check_bounds`.
    """
    starts_q, extents_q = locate("q", problem.q, problem.cu_seqlens_q, problem.seqused_q)
    if problem.kv_cache:
        starts_k, extents_k = None, [Extent(length, length) for length in cache.lengths(problem)]
    else:
        starts_k, extents_k = locate("k", problem.k, problem.cu_seqlens_k, problem.seqused_k)
    _check_blocks("q", problem.q_descale, extents_q)
    _check_blocks("k", problem.k_descale, extents_k)
    _check_blocks("v", problem.v_descale, extents_k)
    if check_bounds or problem.q.is_cpu:
        check_bound("q", problem.max_seqlen_q, extents_q)
        check_bound("k", problem.max_seqlen_k, extents_k)

    end = 0
    for (extent_q, extent_k), run in itertools.groupby(zip(extents_q, extents_k, strict=True)):
        begin, end = end, end + len(list(run))
        rows = problem.q.shape[-2] * min(extent_q.length, tile_size())
        if rows == 0:
            continue
        step = max(1, SCORES_PER_STEP // (rows * max(1, min(extent_k.length, tile_size()))))
        for first in range(begin, end, step):
            sequences = slice(first, min(first + step, end))
            yield (
                SeqlenInfo(sequences, extent_q, starts_q[first] if starts_q else None),
                SeqlenInfo(sequences, extent_k, starts_k[first] if starts_k else None),
            )


def locate(
    side: str, tensor: Tensor, cu_seqlens: Tensor | None, seqused: Tensor | None
) -> tuple[list[int] | None, list[Extent]]:
    """Each sequence's first token (None if dense) and extent."""
    if cu_seqlens is None:
        offsets, slots = None, [tensor.shape[1]] * tensor.shape[0]
    else:
        offsets = cu_seqlens.tolist()
        _check_offsets(side, offsets, tokens=tensor.shape[0])
        slots = [end - begin for begin, end in itertools.pairwise(offsets)]
    lengths = slots if seqused is None else seqused.tolist()
    extents = [Extent(*pair) for pair in zip(slots, lengths, strict=True)]
    for index, extent in enumerate(extents):
        if not 0 <= extent.length <= extent.slots:
            raise ValueError(
                f"seqused_{side}[{index}] is {extent.length}, but that sequence has "
                f"{extent.slots} tokens. Pass a count from 0 to {extent.slots}."
            )
    return offsets, extents


def _check_offsets(side: str, offsets: list[int], tokens: int) -> None:
    previous = 0
    for index, offset in enumerate(offsets):
        if not previous <= offset <= tokens:
            raise ValueError(
                f"cu_seqlens_{side}[{index}] is {offset}, outside {previous} to {tokens}. Pass "
                f"offsets that never decrease, from 0 up to the {tokens} tokens of {side[0]}."
            )
        previous = offset


def _check_blocks(name: str, descale: Tensor | None, extents: list[Extent]) -> None:
    if descale is None or descale.ndim != 3 or descale.numel() == 1:
        return
    longest = max((extent.length for extent in extents), default=0)
    if descale.shape[2] * FP8_BLOCK < longest:
        raise ValueError(
            f"{name}_descale has shape {tuple(descale.shape)}, but a sequence has {longest} "
            f"tokens. Pass a descale for each block of {FP8_BLOCK}."
        )


def check_bound(side: str, bound: int | None, extents: list[Extent]) -> None:
    longest = max((extent.length for extent in extents), default=0)
    if bound is not None and bound < longest:
        raise ValueError(
            f"max_seqlen_{side} is {bound}, but a sequence has {longest} tokens. "
            f"Pass at least {longest}."
        )
