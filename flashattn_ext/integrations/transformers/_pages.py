"""Attention to the listed slots of a contiguous KV cache, seen as a paged one with page size 1.

A block table then skips padding wherever it lies, so the host need not know where that is. The
decode kernel looks up each key's address anyway, so small pages cost it little.
"""

from typing import Any

import torch
from torch import Tensor

from ... import flash_attn_func, flash_attn_with_kvcache

CACHE_ALIGNMENT = 8  # 16-bit values in 16 bytes

# The block tables that layers share, by device and by the number of pages from one row to the next.
Tables = dict[tuple[torch.device, int], Tensor]


def attend_to_slots(
    q: Tensor, k: Tensor, v: Tensor, slots: Tensor, counts: Tensor, tables: Tables, **options: Any
) -> Tensor:
    """Row b has the keys `slots[b, :counts[b]]`. They are copied only if they cannot be paged."""
    pitch = _pitch(k)
    if pitch is None or pitch != _pitch(v):
        index = slots.clamp(max=k.shape[1] - 1).long()[:, :, None, None]
        k, v = (x.gather(1, index.expand(-1, -1, *x.shape[2:])) for x in (k, v))
        return flash_attn_func(q, k, v, seqused_k=counts, **options)
    table = tables.get((q.device, pitch))
    if table is None:
        rows = torch.arange(len(k), dtype=torch.int32, device=q.device)
        table = tables[q.device, pitch] = slots.add(rows[:, None], alpha=pitch)
    k, v = _as_pages(k, pitch), _as_pages(v, pitch)
    return flash_attn_with_kvcache(q, k, v, cache_seqlens=counts, block_table=table, **options)


@torch.library.custom_op("flashattn_ext::attend_to_slots", mutates_args=())
def attend_to_slots_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    counts: Tensor,
    causal: bool,
    softmax_scale: float | None,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    """For a traced call. The pages depend on strides, which a compiler is free to choose."""
    options = {"causal": causal, "softmax_scale": softmax_scale, "softcap": softcap, "sinks": sinks}
    return attend_to_slots(q, k, v, slots, counts, {}, **options).contiguous()


@attend_to_slots_op.register_fake
def _result_like(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:-1], v.shape[-1])


def is_aligned(cache: Tensor) -> bool:
    """Whether `flash_attn_with_kvcache` takes it on a GPU."""
    *strides, last = cache.stride()
    offset = 0 if torch.compiler.is_compiling() else cache.storage_offset()
    return last == 1 and all(n % CACHE_ALIGNMENT == 0 for n in (*strides, cache.shape[-1], offset))


def _pitch(cache: Tensor) -> int | None:
    """How many slots apart its rows begin in memory. None if it cannot be paged."""
    row_stride, slot_stride = cache.stride()[:2]
    if not is_aligned(cache) or slot_stride == 0:
        return None
    if cache.shape[0] == 1:
        return 0
    return row_stride // slot_stride if row_stride % slot_stride == 0 else None


def _as_pages(cache: Tensor, pitch: int) -> Tensor:
    """Slot n of row b is page b * pitch + n. The pages between two rows are never read."""
    rows, slots, *head_shape = cache.shape
    shape = ((rows - 1) * pitch + slots, 1, *head_shape)
    return cache.as_strided(shape, (cache.stride(1), *cache.stride()[1:]))
