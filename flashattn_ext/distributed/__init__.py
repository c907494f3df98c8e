"""Attention over sequences that are sharded across the ranks of a torch.distributed group."""

from ._head_parallel import head_parallel_attention
from ._ring import ring_attention
from ._sharding import shard_sequence, unshard_sequence

__all__ = ["head_parallel_attention", "ring_attention", "shard_sequence", "unshard_sequence"]
