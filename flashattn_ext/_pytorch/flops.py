"""What `FlopCounterMode` counts for the attention ops.

As for torch's own attention, those are the matrix products of every query with every key of its
sequence, whatever a mask hides. The counts of a model are then the same with either.
"""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils.flop_counter import register_flop_formula

from .._core.problem import Append, Problem
from . import ops


@register_flop_formula(torch.ops.flashattn_ext.forward, get_raw=True)
def _forward(*arguments: Any, out_val: Any) -> int:
    return _flops(ops.problem_from(*arguments), None, qk_products=1, v_products=1)


@register_flop_formula(torch.ops.flashattn_ext.append_and_forward, get_raw=True)
def _append_and_forward(*arguments: Any, out_val: Any) -> int:
    new, problem = ops.append_and_problem(arguments)
    return _flops(problem, new, qk_products=1, v_products=1)


@register_flop_formula(torch.ops.flashattn_ext.backward, get_raw=True)
def _backward(*arguments: Any, out_val: Any) -> int:
    """S, dQ and dK have the head size of q and k, and dP and dV have that of v."""
    return _flops(ops.problem_from(*arguments[4:]), None, qk_products=3, v_products=2)


def _flops(problem: Problem, new: Append | None, qk_products: int, v_products: int) -> int:
    channels = qk_products * problem.score_channels + v_products * problem.v.shape[-1]
    return 2 * _scores_per_head(problem, new) * problem.q.shape[-2] * channels


def _scores_per_head(problem: Problem, new: Append | None) -> int:
    """Reads any lengths on the host. Tensors without values give an upper bound."""
    if problem.indices is not None:
        return problem.indices.shape[0] * problem.indices.shape[2]
    q, capacity = problem.q, _most_keys(problem)
    if q.is_meta or is_fake(q):
        return (q.shape[0] if q.ndim == 3 else q.shape[0] * q.shape[1]) * capacity
    queries = _lengths(problem.seqused_q, problem.cu_seqlens_q, problem.batch, q.shape[-3])
    keys = _lengths(problem.seqused_k, problem.cu_seqlens_k, problem.batch, capacity)
    is_used = keys >= 0
    if new is not None:
        is_padded_as_q = new.k.ndim == q.ndim == 4 and new.k.shape[1] == q.shape[1]
        used = problem.seqused_q if is_padded_as_q else None
        keys = keys + _lengths(used, problem.cu_seqlens_k_new, problem.batch, new.k.shape[-3])
    keys = keys - _lengths(problem.cache_leftpad, None, problem.batch, 0)
    return int((queries * keys.clamp(min=0) * is_used).sum())


def _most_keys(problem: Problem) -> int:
    if problem.block_table is not None:
        return problem.block_table.shape[1] * problem.k.shape[1]
    if problem.cu_seqlens_k is not None and problem.max_seqlen_k is not None:
        return problem.max_seqlen_k
    return problem.k.shape[-3]


def _lengths(used: Tensor | None, offsets: Tensor | None, batch: int, default: int) -> Tensor:
    if used is not None:
        return used.to("cpu", torch.int64)
    if offsets is not None:
        return offsets.to("cpu", torch.int64).diff()
    return torch.full((batch,), default, device="cpu")
