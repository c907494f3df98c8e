"""Which tokens a rank holds. Of 2 * W equal chunks, rank r has chunk r and chunk 2 * W - 1 - r.

    chunk  0 1 2 3 4 5 6 7
    rank   0 1 2 3 3 2 1 0

Under a causal mask early queries are cheap and late ones dear, so each pair costs the same.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def split(x: Tensor, ranks: int, dim: int) -> list[tuple[Tensor, Tensor]]:
    """Each rank's two chunks, as views."""
    chunks = x.split([x.shape[dim] // (2 * ranks)] * (2 * ranks), dim)
    return [(chunks[rank], chunks[-1 - rank]) for rank in range(ranks)]


def join(shards: Sequence[Tensor], dim: int) -> Tensor:
    """The whole sequence, from every rank's shard."""
    early, late = zip(*(x.split([x.shape[dim] // 2] * 2, dim) for x in shards), strict=True)
    return torch.cat([*early, *reversed(late)], dim)


def offsets_in_chunks(offsets: Tensor, chunks: Sequence[int], chunk_tokens: int) -> Tensor:
    """From the documents' offsets in the whole sequence, to those in these chunks end to end.

    The chunks rise, so a document's tokens lie together in them too. Many documents have none.
    """
    before = [(offsets - chunk * chunk_tokens).clamp(0, chunk_tokens) for chunk in chunks]
    return torch.stack(before).sum(0, dtype=torch.int32)


def chunks_of(rank: int, ranks: int) -> list[int]:
    return [rank, 2 * ranks - 1 - rank]


def check_shard(name: str, x: Tensor, dim: int) -> None:
    if x.shape[dim] % 2:
        raise ValueError(
            f"{name} has {x.shape[dim]} tokens, but a shard is two chunks of one length. Pad the "
            "sequence to a multiple of twice the group's size, and cut it with shard_sequence."
        )
