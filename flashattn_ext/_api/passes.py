"""Forward and backward as separate calls, for callers that do their own differentiation."""

import torch
from torch import Tensor
from typing_extensions import Unpack

from .. import _backends
from .._core import overlap
from .._core.describe import describe
from .._core.options import check_accepted, spell_out_options
from .._core.problem import BackwardOptions, Gradients, Inputs, Options, Problem, accumulator_dtype
from .._core.scalars import MaxSeqlen, WindowSize
from .._core.validate import check_like, validate
from .._masks.arguments import AttnMask, with_mask_and_bias
from .._pytorch import ops
from .._pytorch.autograd import check_differentiable
from .._pytorch.route import run_forward, with_rng_state

_BACKWARD_OPTIONS = frozenset(BackwardOptions.__annotations__)


@spell_out_options
def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: MaxSeqlen = None,
    max_seqlen_k: MaxSeqlen = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    attn_mask: AttnMask = None,
    attn_bias: Tensor | None = None,
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The forward pass alone, unseen by autograd.

    The arguments are those of `flash_attn_varlen_func`, or without `cu_seqlens_q` those of
    `flash_attn_func`.

    Returns:
        (out, lse, rng_state), all of which `attention_backward` takes. rng_state fixes the dropout
        mask; it is None without dropout.
    """
    inputs, problem = describe(
        (q, k, v),
        options,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        block_table=block_table,
    )
    problem = with_mask_and_bias(problem, attn_mask, attn_bias)
    if problem.dropout_p > 0:
        problem = with_rng_state(problem)
    with torch.no_grad():
        out, lse = run_forward(inputs, problem, out, with_lse=True)
    assert lse is not None
    return out, lse, problem.rng_state


@spell_out_options
def attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    dlse: Tensor | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    dbias: Tensor | None = None,
    rng_state: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: MaxSeqlen = None,
    max_seqlen_k: MaxSeqlen = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    attn_mask: AttnMask = None,
    attn_bias: Tensor | None = None,
    **options: Unpack[BackwardOptions],
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The backward pass alone, unseen by autograd.

    k and v may be one shard of the keys, with `out` and `lse` merged over all shards by
    `merge_attention`. The result is then that shard's dk and dv, and its term of dq. Pass `sinks`
    with one shard only. The arguments that are not listed here are those of the forward call.

    Args:
        dout: The gradient of `out`.
        out: The forward result, in q's dtype.
        lse: Its lse.
        dlse: The gradient of `lse`, if the loss depends on it.
        dq: Overwrite this with q's gradient, rather than a new tensor. It must not overlap
            another argument.
        dk: The same for k.
        dv: The same for v.
        dbias: Overwrite this with the gradient of `attn_bias`, whose shape and dtype it has.
            Without it, that gradient is not computed.
        rng_state: What `attention_forward` returned. Required with dropout.

    Returns:
        (dq, dk, dv, dsinks), the last of which is None without sinks.
    """
    check_accepted(options, _BACKWARD_OPTIONS)
    inputs, problem = describe(
        (q, k, v),
        options,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        rng_state=rng_state,
    )
    problem = with_mask_and_bias(problem, attn_mask, attn_bias)
    if dbias is not None:
        problem = problem._replace(needs_dbias=True)
    buffers = (dq, dk, dv, dbias)
    _check_backward(problem, out, lse, dout, dlse, buffers)
    with torch.no_grad():
        (dq, dk, dv), others = _run_backward(inputs, problem, out, lse, dout, dlse, buffers)
    sinks = options.get("sinks")
    return dq, dk, dv, None if sinks is None else others["sinks"].to(sinks.dtype)


def _run_backward(
    inputs: Inputs,
    problem: Problem,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    buffers: tuple[Tensor | None, ...],
) -> Gradients:
    if not ops.is_traced(problem, out, lse, dout, dlse, *buffers):
        torch.autograd.graph.increment_version([x for x in buffers if x is not None])
        return _backends.backward(inputs, problem, out, lse, dout, dlse, buffers)
    ops.refuse_dtensors("attention_backward", (*problem, out, lse, dout, dlse))
    overlap.check_backward(problem, out, lse, dout, dlse, buffers)
    dqkv, others = ops.gradients(inputs, problem, out, lse, dout, dlse)
    *dqkv_buffers, dbias = buffers
    if dbias is not None:
        dbias.copy_(others["attn_bias"])
    pairs = zip(dqkv, dqkv_buffers, strict=True)
    return [grad if buffer is None else buffer.copy_(grad) for grad, buffer in pairs], others


def _check_backward(
    problem: Problem,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    buffers: tuple[Tensor | None, ...],
) -> None:
    validate(problem)
    check_differentiable(problem)
    dtype, device = problem.q.dtype, problem.q.device
    out_shape, lse_shape = problem.out_shape, problem.lse_shape
    check_like("out", out, out_shape, dtype, device)
    check_like("dout", dout, out_shape, dtype, device)
    check_like("lse", lse, lse_shape, accumulator_dtype(dtype), device)
    if dlse is not None:
        check_like("dlse", dlse, lse_shape, lse.dtype, device)
    tensors = (problem.q, problem.k, problem.v, problem.attn_bias)
    for name, buffer, tensor in zip(overlap.GRADIENT_BUFFERS, buffers, tensors, strict=True):
        if buffer is None:
            continue
        if tensor is None:
            raise ValueError(
                "dbias is given, but attn_bias is None. Pass the forward call's attn_bias, or "
                "leave dbias None."
            )
        check_like(name, buffer, tensor.shape, tensor.dtype, device)
    if problem.dropout_p > 0 and problem.rng_state is None:
        raise ValueError(
            f"rng_state is None, but dropout_p is {problem.dropout_p}. "
            "Pass the rng_state that attention_forward returned."
        )
