"""Checks one rank's arguments, for ring attention and head-parallel attention alike."""

import hashlib
from typing import Any

import torch
from torch import Tensor

from .._core.describe import describe
from .._core.families import family_for
from .._core.problem import E4M3, Problem
from .._core.scalars import WindowSize
from .._core.validate import check_tensor, validate
from .._pytorch.autograd import check_constants, check_no_tangents
from . import _zigzag
from ._agreement import Facts, check_served, tensor_facts
from ._peers import Peers

TOKENS, HEADS = -3, -2  # the axes of q, k and v, dense or packed


def read_offsets(cu_seqlens: Tensor | None, q: Tensor, k: Tensor, peers: Peers) -> Tensor | None:
    """The checked offsets, on the host. A fault that one rank met later would stall the others."""
    if cu_seqlens is None:
        return None
    for name, x in (("cu_seqlens", cu_seqlens), ("q", q), ("k", k)):
        check_tensor(name, x, None)
    if cu_seqlens.dtype != torch.int32 or cu_seqlens.ndim != 1 or len(cu_seqlens) == 0:
        raise ValueError(
            f"cu_seqlens has shape {tuple(cu_seqlens.shape)} and dtype {cu_seqlens.dtype}. Pass "
            "the int32 offsets of the documents, of shape (documents + 1,)."
        )
    if q.ndim != 3 or k.shape[:1] != q.shape[:1]:
        raise ValueError(
            f"cu_seqlens is given, but q has shape {tuple(q.shape)} and k has {tuple(k.shape)}. "
            "Pass the same packed tokens in both, as (tokens, heads, head_dim)."
        )
    offsets, tokens = cu_seqlens.cpu(), len(q) * peers.size
    if offsets[0] < 0 or offsets[-1] > tokens or (offsets.diff() < 0).any():
        raise ValueError(
            f"cu_seqlens is {offsets}. Pass offsets in the whole sequence, which never fall, and "
            f"lie from 0 to its {tokens} tokens."
        )
    return offsets


def varlen_options(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, device: torch.device
) -> dict[str, Any]:
    """The keywords of a varlen call, from offsets on the host. Nothing waits for the GPU."""
    offsets = torch.stack([cu_seqlens_q, cu_seqlens_k])
    longest_q, longest_k = (max(lengths, default=0) for lengths in offsets.diff().tolist())
    if device.type == "cuda":
        offsets = offsets.pin_memory().to(device, non_blocking=True)
    return {
        "cu_seqlens_q": offsets[0],
        "cu_seqlens_k": offsets[1],
        "max_seqlen_q": longest_q,
        "max_seqlen_k": longest_k,
    }


def describe_shards(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    peers: Peers,
    offsets: Tensor | None,
    *,
    softmax_scale: float | None,
    causal: bool,
    softcap: float,
    deterministic: bool,
    window_size: WindowSize = (-1, -1),
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Problem, Facts]:
    """The checked problem on this rank's shards, after autocast, and what all ranks must share."""
    # Checks read only the number of the documents, and not their offsets.
    packing = None if offsets is None else q.new_zeros(offsets.shape, dtype=torch.int32)
    _, problem = describe(
        (q, k, v),
        {"sinks": sinks},
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        cu_seqlens_q=packing,
        cu_seqlens_k=packing,
    )
    # The local attention would check these too, but only once the others are waiting for it.
    validate(problem)
    if problem.k.dtype is E4M3:
        raise NotImplementedError(
            f"k has dtype {E4M3}, but distributed attention has no FP8. Convert q, k and v to "
            "bfloat16 or float16."
        )
    family_for(q)
    check_no_tangents(problem)
    check_constants(problem)

    check_served("q", q, peers)
    _zigzag.check_shard("q", q, TOKENS)
    _zigzag.check_shard("k", k, TOKENS)

    facts: Facts = {}
    for name in ("q", "k", "v", "alibi_slopes", "sinks"):
        facts |= tensor_facts(name, getattr(problem, name))
    return problem, facts | {
        "softmax_scale": problem.softmax_scale,
        "causal": bool(causal),
        "window_size": (problem.window_left, problem.window_right),
        "softcap": problem.softcap,
        "deterministic": problem.deterministic,
        "cu_seqlens": None if offsets is None else _summary(offsets),
    }


def _summary(offsets: Tensor) -> str:
    """A rank's report has a fixed size, which the offsets themselves may exceed."""
    digest = hashlib.sha256(offsets.numpy().tobytes()).hexdigest()[:16]
    return f"{len(offsets)} offsets with the hash {digest}"
