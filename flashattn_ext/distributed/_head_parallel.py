"""Head-parallel (Ulysses) attention.

By an all-to-all, ranks trade their tokens of all heads for all tokens of some heads.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._api.dense import flash_attn_func
from .._core.scalars import WindowSize
from . import _zigzag
from ._agreement import agreement
from ._arguments import describe_shards
from ._peers import Peers


def head_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    sinks: Tensor | None = None,
    group: ProcessGroup | None = None,
) -> Tensor:
    """This rank's shard of `flash_attn_func` on the whole sequence, by all-to-all.

    Each of the W ranks computes H / W heads. All must make the same call, and all or none its
    backward pass. The options that are not listed here are those of `flash_attn_func`, with
    positions counted in the whole sequence.

    Args:
        q: (B, Nq / W, H, d), as `shard_sequence` cuts it. W divides H.
        k: (B, Nk / W, Hk, d), likewise. Hk divides H; W need not divide Hk.
        v: (B, Nk / W, Hk, dv), likewise.
        alibi_slopes: For all H heads, and the same on every rank.
        sinks: Likewise. Sum its gradient over the ranks, as for any replicated parameter.
        group: The ranks that share the sequence. None is all ranks.

    Returns:
        out, (B, Nq / W, H, dv), for the tokens of q.
    """
    peers = Peers(group)
    options: dict[str, Any] = {
        "softmax_scale": softmax_scale,
        "causal": causal,
        "window_size": window_size,
        "softcap": softcap,
        "deterministic": deterministic,
    }
    with agreement("head_parallel_attention", peers, q) as facts:
        problem, shared = describe_shards(
            q, k, v, peers, alibi_slopes=alibi_slopes, sinks=sinks, **options
        )
        facts |= shared
        _check_heads(q, peers)

    out = flash_attn_func(
        _to_own_heads(problem.q, peers),
        _to_own_heads(_repeat_heads(problem.k, peers), peers),
        _to_own_heads(_repeat_heads(problem.v, peers), peers),
        alibi_slopes=_own_entries(alibi_slopes, peers),
        sinks=_own_entries(sinks, peers),
        **options,
    )
    return _to_own_tokens(out, peers)


class _Exchange(torch.autograd.Function):
    """An all-to-all transposes ranks and axis 0, so the same exchange returns its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, peers: Peers) -> Tensor:
        ctx.peers = peers
        return peers.exchange(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(grads[0], ctx.peers), None


def _to_own_heads(x: Tensor, peers: Peers) -> Tensor:
    """(B, N / W, H, d) -> (B, N, H / W, d)."""
    by_rank = x.unflatten(2, (peers.size, x.shape[2] // peers.size)).movedim(2, 0)
    return _zigzag.join(_Exchange.apply(by_rank, peers).unbind(), dim=1)


def _to_own_tokens(x: Tensor, peers: Peers) -> Tensor:
    """(B, N, H / W, d) -> (B, N / W, H, d)."""
    by_rank = torch.stack([torch.cat(pair, 1) for pair in _zigzag.split(x, peers.size, dim=1)])
    return _Exchange.apply(by_rank, peers).movedim(0, 2).flatten(2, 3)


def _repeat_heads(kv: Tensor, peers: Peers) -> Tensor:
    """The fewest copies of each KV head that let every rank have those its query heads read."""
    copies = peers.size // math.gcd(kv.shape[2], peers.size)
    return kv if copies == 1 else kv.repeat_interleave(copies, dim=2)


def _own_entries(per_head: Tensor | None, peers: Peers) -> Tensor | None:
    return None if per_head is None else per_head.tensor_split(peers.size, dim=-1)[peers.rank]


def _check_heads(q: Tensor, peers: Peers) -> None:
    if q.shape[2] % peers.size:
        raise ValueError(
            f"q has {q.shape[2]} heads, which the group's {peers.size} ranks cannot share evenly. "
            "Pass a group whose size divides the head count, or use ring_attention."
        )
