"""Writes new keys and values to a KV cache: after each sequence's end, or to given slots."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.problem import (
    E4M3,
    SKIPPED_TOKEN,
    UNUSED_ROW,
    Append,
    Problem,
    Write,
    accumulator_dtype,
)
from . import cache
from .geometry import locate, sequence_groups
from .mask import Mask, indices
from .operands import descale_of, to_e4m3


class _Tokens(NamedTuple):
    """The tokens of q, or of the new k and v, that are not padding. Each tensor lists them all."""

    sequences: Tensor
    nth: Tensor  # in its sequence
    at: tuple[Tensor, ...]  # an index of the dense or packed tensor

    @classmethod
    def of(cls, offsets: list[int] | None, counts: list[int], device: torch.device) -> "_Tokens":
        each = torch.tensor(counts, dtype=torch.int64, device=device)
        sequences = torch.repeat_interleave(each)
        nth = torch.arange(len(sequences), device=device) - (each.cumsum(0) - each)[sequences]
        if offsets is None:
            return cls(sequences, nth, (sequences, nth))
        return cls(sequences, nth, (each.new_tensor(offsets)[sequences] + nth,))


def append(problem: Problem, new: Append) -> Problem:
    """Returns the attention that remains. A bad index raises before anything is written."""
    q, first_slots = problem.q, problem.seqused_k
    assert first_slots is not None
    lengths = torch.tensor(cache.lengths(problem), dtype=torch.int64, device=q.device)
    queries, keys = _used_tokens(problem, new)
    counts = keys.sequences.bincount(minlength=problem.batch).int()
    _check_capacity(first_slots, counts, cache.capacity(problem))
    after = problem._replace(seqused_k=first_slots + counts)
    _check_visible_pages(after)
    k = new.k[keys.at]
    if new.rotary_cos is not None:
        k = _rotate(k, first_slots[keys.sequences] + keys.nth, new)
        slots = first_slots[queries.sequences] + queries.nth * problem.is_masked
        q = q.index_put(queries.at, _rotate(q[queries.at], slots, new).to(q.dtype))
    _write(problem, k, new.v[keys.at], keys.sequences, lengths[keys.sequences] + keys.nth)
    return after._replace(q=q)


def write_slots(write: Write) -> None:
    """A bad slot raises before anything is written."""
    k_cache, v_cache = (x[None] if x.ndim == 3 else x for x in (write.k_cache, write.v_cache))
    pages, page_size = k_cache.shape[:2]
    slots = write.slots.long()
    _check_slots(slots, pages * page_size)
    used = slots != SKIPPED_TOKEN
    places = slots[used] // page_size, slots[used] % page_size
    for x, stored, descale in (
        (write.k, k_cache, write.k_descale),
        (write.v, v_cache, write.v_descale),
    ):
        per_head = None if descale is None else descale.reshape(-1, 1)
        cache.write(stored, places, _as_stored(cache.read(x, (used,)), stored.dtype, per_head))


def _used_tokens(problem: Problem, new: Append) -> tuple[_Tokens, _Tokens]:
    """Those of q, and those of the new k and v.

    If a sequence has as many new keys as queries, they are those queries' own keys, and so
    seqused_q counts them too.
    """
    assert problem.seqused_k is not None
    offsets_q, extents_q = locate("q", problem.q, problem.cu_seqlens_q, problem.seqused_q)
    offsets_k, extents_k = locate("k_new", new.k, problem.cu_seqlens_k_new, None)
    counts = [
        (0, 0)
        if end == UNUSED_ROW
        else (q.length,) * 2
        if q.slots == k.slots
        else (q.slots, k.slots)
        for end, q, k in zip(problem.seqused_k.tolist(), extents_q, extents_k, strict=True)
    ]
    return (
        _Tokens.of(offsets_q, [queries for queries, _ in counts], new.k.device),
        _Tokens.of(offsets_k, [keys for _, keys in counts], new.k.device),
    )


def _write(problem: Problem, k: Tensor, v: Tensor, sequences: Tensor, positions: Tensor) -> None:
    if v.numel() == 0:
        return
    places = cache.locate_each(problem, sequences, positions)
    for x, stored, descale in (k, problem.k, problem.k_descale), (v, problem.v, problem.v_descale):
        if descale is not None:  # each token counts as a sequence of one
            descale = descale_of(descale, sequences, x.shape[1], positions[:, None]).squeeze(-1)
        cache.write(stored, places, _as_stored(x, stored.dtype, descale))


def _rotate(x: Tensor, slots: Tensor, new: Append) -> Tensor:
    """Rotates pairs of the first channels of (tokens, heads, d). The result is not rounded."""
    assert new.rotary_cos is not None and new.rotary_sin is not None
    table_length, pairs = new.rotary_cos.shape
    if slots.numel() and (last := int(slots.max())) >= table_length:
        raise ValueError(
            f"rotary_cos has {table_length} positions, but a token is at position {last}. "
            "Pass tables that are as long as the cache."
        )
    x = x.to(accumulator_dtype(x.dtype), copy=True)
    cos, sin = (table[slots][:, None].to(x.dtype) for table in (new.rotary_cos, new.rotary_sin))
    rotated = x[..., : 2 * pairs]
    a, b = (
        (rotated[..., ::2], rotated[..., 1::2]) if new.rotary_interleaved else rotated.chunk(2, -1)
    )
    a[:], b[:] = a * cos - b * sin, a * sin + b * cos
    return x


def _as_stored(x: Tensor, dtype: torch.dtype, descale: Tensor | None) -> Tensor:
    if dtype is not E4M3 or x.dtype is E4M3:
        return x.to(dtype)
    return to_e4m3(x.float() if descale is None else x.float() / descale)


def _check_slots(slots: Tensor, count: int) -> None:
    bad = (slots < SKIPPED_TOKEN) | (slots >= count)
    if bad.any():
        index = int(bad.nonzero()[0])
        raise ValueError(
            f"slots[{index}] is {int(slots[index])}, but the cache has {count} slots. "
            "Pass one of those, from 0, or -1 to skip a token."
        )


def _check_capacity(first_slots: Tensor, counts: Tensor, capacity: int) -> None:
    for index, (slot, count) in enumerate(zip(first_slots.tolist(), counts.tolist(), strict=True)):
        if slot + count > capacity:
            raise ValueError(
                f"cache_seqlens[{index}] is {slot}, so {count} new tokens do not fit in that "
                f"sequence's {capacity} slots. Pass a larger cache, or more pages."
            )


def _check_visible_pages(problem: Problem) -> None:
    """Attention would find a bad page too, but only after the cache has been written."""
    for queries, keys in sequence_groups(problem):
        mask = Mask(problem, queries.length, keys.length)
        for span in mask.key_tiles(slice(0, queries.length)):
            cache.locate(problem, keys.sequences, indices(span, problem.q.device)[None])
