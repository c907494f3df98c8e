"""Ring attention: queries stay, and each shard of k and v visits every rank in turn.

    step            0        1        ...  W - 1
    compute with    kv[r]    kv[r-1]       kv[r+1]
    meanwhile send  kv[r]    kv[r-1]
    in backward              dkv[r]        dkv[r+2]   then dkv[r+1], to its owner

A shard's gradient follows one step behind it, so that its transfer overlaps with compute too.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._api.merge import merge_attention
from .._api.passes import attention_backward, attention_forward
from ._agreement import agreement
from ._arguments import TOKENS, describe_shards, read_offsets
from ._peers import Peers
from ._steps import Step, ring_steps


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    deterministic: bool = False,
    cu_seqlens: Tensor | None = None,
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
        "softcap": softcap,
        "deterministic": deterministic,
    }
    with agreement("ring_attention", peers, q) as facts:
        offsets = read_offsets(cu_seqlens, q, k, peers)
        problem, shared = describe_shards(q, k, v, peers, offsets, causal=causal, **options)
        facts |= shared
        _check_ring(q, k, causal)
    options = {name: getattr(problem, name) for name in options}  # a tensor is read only once
    steps = ring_steps(peers, q, bool(causal), offsets)
    return _Ring.apply(problem.q, problem.k, problem.v, peers, steps, options)


class _Ring(torch.autograd.Function):
    """Sums are kept in the lse's dtype, so rounding to 16 bits does not compound round the ring."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        peers: Peers,
        steps: list[Step | None],
        options: dict[str, Any],
    ) -> Tensor:
        kv = [k, v]
        for index, step in enumerate(steps):
            with peers.passing(kv if index < peers.size - 1 else []) as next_kv:
                if step is not None:
                    part, part_lse, _ = attention_forward(
                        *_operands(step, q, kv), **step.options | options
                    )
                    part = part.to(part_lse.dtype)
                    if index == 0:  # every query meets its own rank's keys
                        out, lse = part, part_lse
                    else:
                        so_far = _rows(out, step.queries)
                        _, lse[..., step.queries] = merge_attention(
                            [so_far, part], [lse[..., step.queries], part_lse], out=so_far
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
        for index, step in enumerate(ctx.steps):
            with (
                peers.passing(kv if index < peers.size - 1 else []) as next_kv,
                peers.passing(dkv if index > 0 else []) as arrived_dkv,
                torch.autocast(q.device.type, enabled=False),  # forward has settled the dtype
            ):
                if step is not None:
                    dq_term, dk_term, dv_term, _ = attention_backward(
                        _rows(dout, step.queries),
                        *_operands(step, q, kv),
                        _rows(out, step.queries),
                        lse[..., step.queries].contiguous(),
                        **step.options | ctx.options,
                    )
                    _rows(dq, step.queries).add_(dq_term)
            kv, dkv = next_kv, arrived_dkv or dkv
            if step is not None:
                _rows(dkv[0], step.keys).add_(dk_term)
                _rows(dkv[1], step.keys).add_(dv_term)

        # These sums are complete, so they may be rounded before their last trip.
        with peers.passing([x.to(k.dtype) for x in dkv]) as own_dkv:
            dq = dq.to(q.dtype)
        return dq, *own_dkv, None, None, None


def _rows(x: Tensor, tokens: slice) -> Tensor:
    return x[..., tokens, :, :]


def _operands(step: Step, q: Tensor, kv: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    return _rows(q, step.queries), _rows(kv[0], step.keys), _rows(kv[1], step.keys)


def _check_ring(q: Tensor, k: Tensor, causal: bool) -> None:
    if causal and q.shape[TOKENS] != k.shape[TOKENS]:
        raise ValueError(
            f"causal is True, but q has {q.shape[TOKENS]} tokens and k has {k.shape[TOKENS]}. "
            "Give them the same length, or use head_parallel_attention."
        )


def _refuse_create_graph() -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "create_graph is True, but ring_attention has no second derivative. "
            "Run backward with create_graph=False."
        )
