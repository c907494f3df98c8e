"""Padded and packed batches, from (B, N, H, d) to our functions and back."""

from typing import Any

import torch
from torch import Tensor

from ... import flash_attn_func, flash_attn_varlen_func


def attend_padded(q: Tensor, k: Tensor, v: Tensor, keep: Tensor, **options: Any) -> Tensor:
    """Attends to the keys that `keep`, bool (B, n), marks among the first n.

    Moving those to the front of their rows, rather than packing them, leaves every shape known on
    the host, so no layer waits for the GPU.
    """
    order = _kept_first(keep)
    k, v = (x.gather(1, order.expand(-1, -1, *x.shape[2:])) for x in (k, v))
    options["seqused_k"] = keep.sum(1, dtype=torch.int32)
    if not options["causal"] and options["window_size"] is None:
        # The queries' positions play no part, and in cross-attention `keep` is not about them.
        return flash_attn_func(q, k, v, **options)

    keep = keep[:, -q.shape[1] :]
    order = _kept_first(keep)
    q = q.gather(1, order.expand_as(q))
    out = flash_attn_func(q, k, v, seqused_q=keep.sum(1, dtype=torch.int32), **options)
    return torch.empty_like(out).scatter_(1, order.expand_as(out), out)


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, offsets_q: Tensor, offsets_k: Tensor, **options: Any
) -> Tensor:
    """The offsets count tokens through the whole batch, row after row."""
    rows = q.shape[:2]
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    offsets_q, offsets_k = (x.to(q.device, torch.int32) for x in (offsets_q, offsets_k))
    return flash_attn_varlen_func(q, k, v, offsets_q, offsets_k, **options).unflatten(0, rows)


def offsets_of_restarts(position_ids: Tensor, batch: int) -> Tensor | None:
    """A sequence starts with each row and wherever positions fail to rise. None if only rows do."""
    restarts = position_ids.diff(dim=1) <= 0
    if not restarts.any():
        return None
    starts = torch.nn.functional.pad(restarts, (1, 0), value=True).expand(batch, -1).flatten()
    return torch.nn.functional.pad(starts, (0, 1), value=True).nonzero().flatten()


def _kept_first(keep: Tensor) -> Tensor:
    """(B, n, 1, 1): each row's kept positions in order, then its padding."""
    return keep.to(torch.uint8).argsort(dim=1, descending=True, stable=True)[:, :, None, None]
