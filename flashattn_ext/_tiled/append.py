"""Writes new keys and values to a KV cache, with rotary embeddings."""

import torch
from torch import Tensor

from .._problem import E4M3, Append, Problem, accumulator_dtype
from . import cache
from .geometry import sequence_groups
from .mask import Mask, indices
from .operands import descale_of, to_e4m3


def append(problem: Problem, new: Append) -> Problem:
    """Returns the problem that is left. A bad index raises before anything is written."""
    q, first_slots, count = problem.q, problem.seqused_k, new.k.shape[1]
    assert first_slots is not None
    lengths = torch.tensor(cache.lengths(problem), dtype=torch.int64, device=q.device)
    _check_room(first_slots, count, cache.capacity(problem))
    problem = problem._replace(seqused_k=first_slots + count)
    _check_pages_in_sight(problem)
    steps = torch.arange(count, device=q.device)
    positions = lengths[:, None] + steps
    places = cache.locate(problem, slice(0, problem.batch), positions)

    k = new.k
    if new.rotary_cos is not None:
        q_steps = torch.arange(q.shape[1], device=q.device) * problem.is_masked
        k = _rotate(k, first_slots[:, None] + steps, new)
        problem = problem._replace(q=_rotate(q, first_slots[:, None] + q_steps, new).to(q.dtype))
    cache.write(problem.k, places, _as_stored(k, problem.k.dtype, problem.k_descale, positions))
    cache.write(problem.v, places, _as_stored(new.v, problem.v.dtype, problem.v_descale, positions))
    return problem


def _rotate(x: Tensor, slots: Tensor, new: Append) -> Tensor:
    """Turns pairs of x's first channels by the angles of `slots`. The result is not rounded."""
    assert new.rotary_cos is not None and new.rotary_sin is not None
    table_length, pairs = new.rotary_cos.shape
    if slots.numel() and (last := int(slots.max())) >= table_length:
        raise ValueError(
            f"rotary_cos has {table_length} positions, but a token is at position {last}. "
            "Pass tables that are as long as the cache."
        )
    x = x.to(accumulator_dtype(x.dtype), copy=True)
    cos, sin = (table[slots][:, :, None].to(x.dtype) for table in (new.rotary_cos, new.rotary_sin))
    turned = x[..., : 2 * pairs]
    a, b = (turned[..., ::2], turned[..., 1::2]) if new.rotary_interleaved else turned.chunk(2, -1)
    a[:], b[:] = a * cos - b * sin, a * sin + b * cos
    return x


def _as_stored(x: Tensor, dtype: torch.dtype, descale: Tensor | None, positions: Tensor) -> Tensor:
    if dtype is not E4M3 or x.numel() == 0:
        return x.to(dtype)
    x = x.float().transpose(1, 2)
    if descale is not None:
        x = x / descale_of(descale, slice(None), x.shape[1], positions)
    return to_e4m3(x).transpose(1, 2)


def _check_room(first_slots: Tensor, count: int, capacity: int) -> None:
    for index, slot in enumerate(first_slots.tolist()):
        if slot + count > capacity:
            raise ValueError(
                f"cache_seqlens[{index}] is {slot}, so {count} new tokens do not fit in that "
                f"sequence's {capacity} slots. Pass a larger cache, or more pages."
            )


def _check_pages_in_sight(problem: Problem) -> None:
    """Attention would find these faults too, but only after the write."""
    for queries, keys in sequence_groups(problem):
        mask = Mask(problem, queries.length, keys.length)
        for span in mask.key_tiles(slice(0, queries.length)):
            cache.locate(problem, keys.sequences, indices(span, problem.q.device)[None])
