"""Writes new keys and values to a KV cache, with rotary embeddings."""

import torch
from torch import Tensor

from ..._core.problem import E4M3, UNUSED_ROW, Append, Problem, accumulator_dtype
from . import cache
from .geometry import locate, sequence_groups
from .mask import Mask, indices
from .operands import descale_of, to_e4m3


def append(problem: Problem, new: Append) -> Problem:
    """Returns the attention that remains. A bad index raises before anything is written."""
    q, k, first_slots = problem.q, new.k, problem.seqused_k
    assert first_slots is not None
    lengths = torch.tensor(cache.lengths(problem), dtype=torch.int64, device=q.device)
    used = _used_tokens(problem, new, k)
    counts = used.sum(1, dtype=torch.int32)
    _check_capacity(first_slots, counts, cache.capacity(problem))
    after = problem._replace(seqused_k=first_slots + counts)
    _check_visible_pages(after)
    if new.rotary_cos is not None:
        k = _rotate(k, used, first_slots, new, advances=True)
        q = _rotate(q, _used_tokens(problem, new, q), first_slots, new, problem.is_masked)
    if used.any():
        _write(problem, k, new.v, lengths, used)
    return after._replace(q=q.to(problem.q.dtype))


def _used_tokens(problem: Problem, new: Append, x: Tensor) -> Tensor:
    """Bool (B, tokens): which tokens of x, which is q or the new k, are not padding."""
    assert problem.seqused_k is not None
    _, extents = locate("q", x, None, new.counts(problem))
    counts = problem.seqused_k.new_tensor([extent.length for extent in extents])
    counts.masked_fill_(problem.seqused_k == UNUSED_ROW, 0)
    return torch.arange(x.shape[1], device=x.device) < counts[:, None]


def _write(problem: Problem, k: Tensor, v: Tensor, lengths: Tensor, used: Tensor) -> None:
    # Padding may lie past the end of the tables and descales, so it looks up position 0.
    positions = (lengths[:, None] + torch.arange(k.shape[1], device=k.device)) * used
    places = cache.locate(problem, slice(0, problem.batch), positions, used)
    for x, stored, descale in (k, problem.k, problem.k_descale), (v, problem.v, problem.v_descale):
        cache.write(stored, places, _as_stored(x, stored.dtype, descale, positions), used)


def _rotate(x: Tensor, used: Tensor, first_slots: Tensor, new: Append, advances: bool) -> Tensor:
    """Rotates pairs of the first channels of x's `used` tokens. The result is not rounded."""
    assert new.rotary_cos is not None and new.rotary_sin is not None
    slots = (first_slots[:, None] + torch.arange(x.shape[1], device=x.device) * advances)[used]
    table_length, pairs = new.rotary_cos.shape
    if slots.numel() and (last := int(slots.max())) >= table_length:
        raise ValueError(
            f"rotary_cos has {table_length} positions, but a token is at position {last}. "
            "Pass tables that are as long as the cache."
        )
    x = x.to(accumulator_dtype(x.dtype), copy=True)
    cos, sin = (table[slots][:, None].to(x.dtype) for table in (new.rotary_cos, new.rotary_sin))
    rotated = x[..., : 2 * pairs][used]
    a, b = (
        (rotated[..., ::2], rotated[..., 1::2]) if new.rotary_interleaved else rotated.chunk(2, -1)
    )
    a[:], b[:] = a * cos - b * sin, a * sin + b * cos
    x[..., : 2 * pairs][used] = rotated
    return x


def _as_stored(x: Tensor, dtype: torch.dtype, descale: Tensor | None, positions: Tensor) -> Tensor:
    if dtype is not E4M3 or x.numel() == 0:
        return x.to(dtype)
    x = x.float().transpose(1, 2)
    if descale is not None:
        x = x / descale_of(descale, slice(None), x.shape[1], positions)
    return to_e4m3(x).transpose(1, 2)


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
