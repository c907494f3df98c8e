"""Ring attention: queries stay, and each shard of k and v visits every rank in turn.

    step            0        1        ...  W - 1
    compute with    kv[r]    kv[r-1]       kv[r+1]
    meanwhile send  kv[r]    kv[r-1]
    in backward              dkv[r]        dkv[r+2]   then dkv[r+1], to its owner

A shard's gradient follows one step behind it, so that its transfer overlaps with compute too.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._api.merge import merge_attention
from .._api.passes import attention_backward, attention_forward
from ._agreement import agreement
from ._arguments import describe_shards
from ._peers import Peers


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    deterministic: bool = False,
    group: ProcessGroup | None = None,
) -> Tensor:
    """This rank's shard of `flash_attn_func` on the whole sequence, by passing k and v round.

    No rank ever holds the whole sequence. All W ranks must make the same call, and all or none its
    backward pass. The options that are not listed here are those of `flash_attn_func`.

    Args:
        q: (B, Nq / W, H, d), as `shard_sequence` cuts it.
        k: (B, Nk / W, Hk, d), likewise. Hk divides H.
        v: (B, Nk / W, Hk, dv), likewise.
        causal: By position in the whole sequence. Needs Nq == Nk.
        group: The ranks that share the sequence. None is all ranks.

    Returns:
        out, (B, Nq / W, H, dv), for the tokens of q.
    """
    peers = Peers(group)
    options: dict[str, Any] = {
        "softmax_scale": softmax_scale,
        "softcap": softcap,
        "deterministic": deterministic,
    }
    with agreement("ring_attention", peers, q) as facts:
        problem, shared = describe_shards(q, k, v, peers, causal=causal, **options)
        facts |= shared
        _check_ring(q, k, causal, peers)
    options = {name: getattr(problem, name) for name in options}  # a tensor is read only once
    steps = _steps(peers, q.shape[1], causal)
    return _Ring.apply(problem.q, problem.k, problem.v, peers, steps, options)


class _Step(NamedTuple):
    """Which of this rank's queries meet which keys of the visiting shard."""

    queries: slice
    keys: slice
    causal: bool = False


def _steps(peers: Peers, tokens: int, causal: bool) -> list[_Step]:
    """In zigzag order a causal mask keeps half of every step, so all ranks take as long."""
    both, early, late = slice(None), slice(tokens // 2), slice(tokens // 2, None)
    if not causal:
        return [_Step(both, both)] * peers.size
    own = _Step(both, both, causal=True)
    # A lower rank's chunks lie on either side of ours; a higher rank's lie between them.
    lower, higher = _Step(both, early), _Step(late, both)
    return [own, *[lower] * peers.rank, *[higher] * (peers.size - 1 - peers.rank)]


class _Ring(torch.autograd.Function):
    """Sums are kept in the lse's dtype, so rounding to 16 bits does not compound round the ring."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        peers: Peers,
        steps: list[_Step],
        options: dict[str, Any],
    ) -> Tensor:
        kv = [k, v]
        for index, (queries, keys, causal) in enumerate(steps):
            with peers.passing(kv if index < peers.size - 1 else []) as next_kv:
                part, part_lse, _ = attention_forward(
                    q[:, queries], kv[0][:, keys], kv[1][:, keys], causal=causal, **options
                )
                part = part.to(part_lse.dtype)
                if index == 0:  # every query meets its own rank's keys
                    out, lse = part, part_lse
                else:
                    so_far = out[:, queries]
                    _, lse[..., queries] = merge_attention(
                        [so_far, part], [lse[..., queries], part_lse], out=so_far
                    )
            kv = next_kv

        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.peers, ctx.steps, ctx.options = peers, steps, options
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_create_graph()
        (dout,), peers = grads, ctx.peers
        q, k, v, out, lse = ctx.saved_tensors
        dq, *dkv = (x.new_zeros(x.shape, dtype=lse.dtype) for x in (q, k, v))
        kv = [k, v]
        for index, (queries, keys, causal) in enumerate(ctx.steps):
            with (
                peers.passing(kv if index < peers.size - 1 else []) as next_kv,
                peers.passing(dkv if index > 0 else []) as arrived_dkv,
                torch.autocast(q.device.type, enabled=False),  # forward has settled the dtype
            ):
                dq_term, dk_term, dv_term, _ = attention_backward(
                    dout[:, queries],
                    q[:, queries],
                    kv[0][:, keys],
                    kv[1][:, keys],
                    out[:, queries],
                    lse[..., queries].contiguous(),
                    causal=causal,
                    **ctx.options,
                )
                dq[:, queries].add_(dq_term)
            kv, dkv = next_kv, arrived_dkv or dkv
            dkv[0][:, keys].add_(dk_term)
            dkv[1][:, keys].add_(dv_term)

        # These sums are complete, so they may be rounded before their last trip.
        with peers.passing([x.to(k.dtype) for x in dkv]) as own_dkv:
            dq = dq.to(q.dtype)
        return dq, *own_dkv, None, None, None


def _check_ring(q: Tensor, k: Tensor, causal: bool, peers: Peers) -> None:
    if causal and q.shape[1] != k.shape[1]:
        raise ValueError(
            f"causal is True, but q has {q.shape[1]} tokens and k has {k.shape[1]}. "
            "Give them the same length, or use head_parallel_attention."
        )
    if peers.size > 1 and not q.is_cpu and peers.backends[q.device.type] == "gloo":
        raise ValueError(
            f"q is on {q.device}, but the group uses gloo, which sends only CPU tensors from rank "
            "to rank. Pass a group that uses NCCL."
        )


def _refuse_create_graph() -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "create_graph is True, but ring_attention has no second derivative. "
            "Run backward with create_graph=False."
        )
