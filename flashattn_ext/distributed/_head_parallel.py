"""Head-parallel (Ulysses) attention.

By an all-to-all, ranks trade their tokens of all heads for all tokens of some heads.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._api.dense import flash_attn_func
from .._api.varlen import flash_attn_varlen_func
from .._core.scalars import WindowSize
from . import _zigzag
from ._agreement import agreement
from ._arguments import HEADS, TOKENS, describe_shards, read_offsets, varlen_options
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
    cu_seqlens: Tensor | None = None,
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
        cu_seqlens: int32 (B + 1,): the offsets of packed documents in the whole sequence, the same
            on every rank. q, k, v and out then have no batch axis. It is read on the host, so one
            on the CPU saves a wait for the GPU.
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
        offsets = read_offsets(cu_seqlens, q, k, peers)
        problem, shared = describe_shards(
            q, k, v, peers, offsets, alibi_slopes=alibi_slopes, sinks=sinks, **options
        )
        facts |= shared
        _check_heads(q, peers)

    attend: Callable[..., Tensor] = flash_attn_func
    if offsets is not None:
        attend = flash_attn_varlen_func
        options |= varlen_options(offsets, offsets, q.device)
    out = attend(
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
    """(..., N / W, H, d) -> (..., N, H / W, d)."""
    by_rank = x.unflatten(HEADS, (peers.size, x.shape[HEADS] // peers.size)).movedim(HEADS - 1, 0)
    return _zigzag.join(_Exchange.apply(by_rank, peers).unbind(), TOKENS)


def _to_own_tokens(x: Tensor, peers: Peers) -> Tensor:
    """(..., N, H / W, d) -> (..., N / W, H, d)."""
    by_rank = torch.stack(
        [torch.cat(pair, TOKENS) for pair in _zigzag.split(x, peers.size, TOKENS)]
    )
    return _Exchange.apply(by_rank, peers).movedim(0, HEADS - 1).flatten(HEADS - 1, HEADS)


def _repeat_heads(kv: Tensor, peers: Peers) -> Tensor:
    """The fewest copies of each KV head that let every rank have those its query heads read."""
    copies = peers.size // math.gcd(kv.shape[HEADS], peers.size)
    return kv if copies == 1 else kv.repeat_interleave(copies, dim=HEADS)


def _own_entries(per_head: Tensor | None, peers: Peers) -> Tensor | None:
    return None if per_head is None else per_head.tensor_split(peers.size, dim=-1)[peers.rank]


def _check_heads(q: Tensor, peers: Peers) -> None:
    if q.shape[HEADS] % peers.size:
        raise ValueError(
            f"q has {q.shape[HEADS]} heads, which the group's {peers.size} ranks cannot share "
            "evenly. Pass a group whose size divides the head count, or use ring_attention."
        )
