"""The work of each step of ring attention. In step s, rank r has the keys of rank r - s."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _zigzag
from ._arguments import varlen_options
from ._peers import Peers

# Halves of a shard, as indices of its two chunks.
BOTH, EARLY, LATE = slice(0, 2), slice(0, 1), slice(1, 2)


class Step(NamedTuple):
    """Which of this rank's queries meet which keys of the visiting shard, and how."""

    queries: slice
    keys: slice
    options: dict[str, Any]


def ring_steps(peers: Peers, q: Tensor, causal: bool, offsets: Tensor | None) -> list[Step | None]:
    """None is a step whose queries share no document with its keys."""
    owners = [(peers.rank - step) % peers.size for step in range(peers.size)]
    chunk_tokens = q.shape[-3] // 2
    return [_step(peers, owner, chunk_tokens, causal, offsets, q.device) for owner in owners]


def _step(
    peers: Peers,
    owner: int,
    chunk_tokens: int,
    causal: bool,
    offsets: Tensor | None,
    device: torch.device,
) -> Step | None:
    is_own = owner == peers.rank
    queries, keys = _halves(owner, peers.rank) if causal else (BOTH, BOTH)
    options: dict[str, Any] = {"causal": causal and is_own}
    if offsets is not None:
        of_q = _zigzag.offsets_in_chunks(
            offsets, _zigzag.chunks_of(peers.rank, peers.size)[queries], chunk_tokens
        )
        of_k = _zigzag.offsets_in_chunks(
            offsets, _zigzag.chunks_of(owner, peers.size)[keys], chunk_tokens
        )
        if not is_own and not torch.logical_and(of_q.diff(), of_k.diff()).any():
            return None
        options |= varlen_options(of_q, of_k, device)
    return Step(_tokens(queries, chunk_tokens), _tokens(keys, chunk_tokens), options)


def _halves(owner: int, rank: int) -> tuple[slice, slice]:
    """In zigzag order a causal mask keeps half of every step, so all ranks take as long."""
    if owner == rank:
        return BOTH, BOTH
    # A lower rank's chunks lie on either side of ours; a higher rank's lie between them.
    return (BOTH, EARLY) if owner < rank else (LATE, BOTH)


def _tokens(half: slice, chunk_tokens: int) -> slice:
    """BOTH is any length, since k may have another than q."""
    if half == BOTH:
        return slice(None)
    return slice(half.start * chunk_tokens, half.stop * chunk_tokens)
