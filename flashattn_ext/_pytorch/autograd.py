"""The derivative of attention: one formula, for eager calls and for the ops."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _backends
from .._core.problem import OPTIONAL_TENSORS, SCALARS, Inputs, Problem
from . import ops

_OPTIONAL_COUNT = OPTIONAL_TENSORS.stop - OPTIONAL_TENSORS.start


class Attention(torch.autograd.Function):
    """Takes the problem, and again those of its tensors that autograd must follow."""

    @staticmethod
    def forward(ctx: Any, problem: Problem, sinks: Tensor | None, *inputs: Tensor) -> Any:
        out, lse = _backends.forward(problem)
        _save(ctx, inputs, problem, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> tuple[Tensor | None, ...]:
        dinputs, dsinks = _gradients(ctx, *grad_outputs)
        return None, dsinks, *dinputs


def _save(ctx: Any, inputs: Inputs, problem: Problem, out: Tensor, lse: Tensor | None) -> None:
    fields: tuple[Any, ...] = tuple(problem)
    ctx.save_for_backward(out, lse, *fields[OPTIONAL_TENSORS], *inputs)
    ctx.scalars = fields[SCALARS]
    ctx.set_materialize_grads(False)  # most losses ignore the lse: spare them a tensor of zeros


def _gradients(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None
) -> tuple[list[Tensor], Tensor | None]:
    out, lse, *tensors = ctx.saved_tensors
    optional, inputs = tensors[:_OPTIONAL_COUNT], tensors[_OPTIONAL_COUNT:]
    problem = ops.problem_from(inputs, *optional, *ctx.scalars)
    if dout is None:
        dout = torch.zeros_like(out)
    # Under create_graph=True the op marks its results, so that differentiating them raises.
    if torch.is_grad_enabled() or ops.is_traced(problem, out, lse, dout, dlse):
        grads = ops.backward(out, lse, dout, dlse, *ops.arguments(inputs, problem))
    else:
        grads = _backends.backward(inputs, problem, out, lse, dout, dlse)
    return grads[: len(inputs)], None if problem.sinks is None else grads[-1]


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    problem = ops.problem_from(*inputs)
    check_differentiable(problem)
    check_slopes_are_constant(problem)
    _save(ctx, inputs[0], problem, *output)


def _op_gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    after_sinks = len(ctx.needs_input_grad) - 2  # torch leaves out trailing defaults
    return *_gradients(ctx, dout, dlse), *[None] * after_sinks


def _no_second_derivative(ctx: Any, *grad_outputs: Any) -> NoReturn:
    raise NotImplementedError(
        "flashattn_ext has no second derivative (double backward). Where one is needed, compute "
        "attention with matmul and softmax, or with torch's SDPA under SDPBackend.MATH."
    )


def check_differentiable(problem: Problem) -> None:
    if problem.is_forward_only:
        inputs = "the e4m3 inputs of fp8=True" if problem.fp8 else f"{problem.k.dtype} inputs"
        cause = "a KV cache" if problem.kv_cache else inputs
        raise NotImplementedError(
            f"This call needs a gradient, but attention over {cause} is forward only. Call it "
            "under torch.no_grad(), or train on 16-bit q, k and v without a cache."
        )


def check_slopes_are_constant(problem: Problem) -> None:
    if problem.alibi_slopes is not None and problem.alibi_slopes.requires_grad:
        raise NotImplementedError(
            "alibi_slopes requires grad, but flashattn_ext computes no gradient for the slopes. "
            "Pass alibi_slopes.detach()."
        )


def check_no_tangents(problem: Problem) -> None:
    """The kernels would drop a tangent, and torch takes a missing one for zeros."""
    for name in ("q", "k", "v", "sinks", "alibi_slopes"):
        tensor = getattr(problem, name)
        if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(
                f"{name} has a tangent, but flashattn_ext has no forward-mode derivative. Use "
                "backward, or compute attention with torch's SDPA under SDPBackend.MATH."
            )


ops.forward.register_autograd(_op_gradients, setup_context=_save_for_op)
ops.backward.register_autograd(_no_second_derivative)
