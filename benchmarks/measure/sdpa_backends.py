"""SDPA's fused backends, for any problem that `as_sdpa_takes_it` returns.

Two kinds of problem need more than `F.scaled_dot_product_attention` with `is_causal`: a ragged
batch, and fewer causal queries than keys. SDPA serves those from jagged nested tensors and from
`causal_lower_right`, by the operators that are called here directly. That spares it the nested
tensors' host work, and lets a CUDA graph capture the call.
"""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import CausalVariant

from ..cases.inputs import Inputs
from ..cases.problem import Problem
from .implementations import CUDNN, EFFICIENT, FA2, SDPA, Call, bind_flash_operator


def _is_lower_right(problem: Problem) -> bool:
    """`is_causal` aligns the mask top left, which is the same only for a square of scores."""
    return problem.causal and problem.lengths != problem.key_lengths


def _bind_flash(problem: Problem, inputs: Inputs) -> Call:
    if problem.packed or _is_lower_right(problem):
        return bind_flash_operator(problem, inputs)
    return SDPA.bind(problem, inputs)


def _bind_efficient(problem: Problem, inputs: Inputs) -> Call:
    if not (problem.packed or _is_lower_right(problem)):
        return SDPA.bind(problem, inputs)
    operator = partial(
        torch.ops.aten._efficient_attention_forward,
        bias=None,
        cu_seqlens_q=inputs.cu_seqlens,
        cu_seqlens_k=inputs.cu_seqlens_k,
        max_seqlen_q=problem.length_bound if problem.packed else None,
        max_seqlen_k=problem.key_length_bound if problem.packed else None,
        dropout_p=0.0,
        custom_mask_type=int(CausalVariant.LOWER_RIGHT) if problem.causal else 0,
        compute_log_sumexp=problem.backward,
    )

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if problem.packed:  # the operator takes packed tokens as a batch of one
            return operator(q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0))[0].squeeze(0)
        return operator(q, k, v)[0]

    return Call(attend)


def _bind_cudnn(problem: Problem, inputs: Inputs) -> Call:
    """Through SDPA, cuDNN takes a mask that is aligned bottom right only as a tensor."""
    if not _is_lower_right(problem):
        return SDPA.bind(problem, inputs)
    queries, keys = problem.lengths[0], problem.key_lengths[0]
    mask = inputs.q.new_full((1, 1, queries, keys), -torch.inf).triu_(keys - queries + 1)
    attend = partial(
        F.scaled_dot_product_attention, attn_mask=mask, enable_gqa=problem.heads != problem.kv_heads
    )
    return Call(attend, heads_first=True)


SDPA_BACKENDS = {
    backend.name: backend
    for backend in (
        replace(CUDNN, bind=_bind_cudnn, supports=lambda problem: not problem.packed),
        replace(FA2, bind=_bind_flash, supports=lambda problem: True),
        # The memory-efficient kernel has no GQA.
        replace(EFFICIENT, bind=_bind_efficient, supports=lambda each: each.heads == each.kv_heads),
    )
}
