"""The dropout mask, bit for bit the one that the kernels draw.

It is a pure function of the random state and an entry's coordinates, so that backward can redraw
it and no tile shape changes it. One Philox call yields four 16-bit draws: those of queries i and
i + 8 against keys j and j + 8, which one thread holds in a tensor core's accumulator.

All arithmetic is on uint32 values, kept in int64 tensors because torch lacks unsigned operations.
"""

import ctypes
import math

import torch
from torch import Tensor

UINT32 = 0xFFFFFFFF
PHILOX_ROUNDS = 7
PHILOX_MULTIPLIER = 0xD256D193
PHILOX_KEY_STEP = 0x9E3779B9


def draw_rng_state(device: torch.device) -> Tensor:
    """Drawn as a tensor, so that checkpointing repeats the mask and a graph replay renews it."""
    return torch.randint(2**63 - 1, (2,), dtype=torch.int64, device=device)


def keep_mask(
    rng_state: Tensor, dropout_p: float, batch: int, heads: Tensor, queries: Tensor, keys: Tensor
) -> Tensor:
    """Which entries of sequence `batch` dropout keeps: bool (heads, queries, keys).

    `heads` are query heads. `queries` and `keys` count from the start of the sequence.
    """
    batches = torch.full((1,), batch, device=rng_state.device)
    return batched_keep_mask(rng_state, dropout_p, batches, heads, queries, keys)[0]


def batched_keep_mask(
    rng_state: Tensor,
    dropout_p: float,
    batches: Tensor,
    heads: Tensor,
    queries: Tensor,
    keys: Tensor,
) -> Tensor:
    """`keep_mask` for several sequences: bool (batches, heads, queries, keys)."""
    batch, head, i, j = (
        x.to(rng_state.device, torch.int64) for x in (batches, heads, queries, keys)
    )
    batch, head, i = batch[:, None, None, None], head[:, None, None], i[:, None]
    low, high = rng_state & UINT32, (rng_state >> 32) & UINT32

    head_key, key_salt = _philox(batch ^ low[1], head ^ high[1], low[0])
    x, y = _philox(((i & ~8) + high[0]) & UINT32, ((j & ~8) + key_salt) & UINT32, head_key)
    word = torch.where((i & 8) != 0, y, x)
    draw = (word >> ((j & 8) * 2)) & 0xFFFF
    return draw >= _threshold(dropout_p)


def _threshold(dropout_p: float) -> int:
    as_float32 = ctypes.c_float(dropout_p).value
    return min(0xFFFF, math.floor(as_float32 * 0x10000 + 0.5))


def _philox(x: Tensor, y: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    for _ in range(PHILOX_ROUNDS):
        # The true product can overflow int64. This one lacks x * 2^32, which `high` gets back.
        product = x * (PHILOX_MULTIPLIER - 2**32)
        high = (product >> 32).add_(x)
        x, y = high ^ key ^ y, product.bitwise_and_(UINT32)
        key = (key + PHILOX_KEY_STEP) & UINT32
    return x, y
