"""The derivative of attention, for eager calls and for the ops alike.

Forward saves every field of its Problem, and backward gets the same Problem back. Which fields are
tensors, and which of those get a gradient, comes from their roles, so no field is named here.
"""

from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _backends
from .._backends import tiled
from .._core.problem import (
    MAX_HEAD_DIM,
    OPTIONAL_DIFFERENTIABLE,
    OPTIONAL_FIELDS,
    OPTIONAL_TENSORS,
    SCALARS,
    Gradients,
    Inputs,
    Problem,
)
from . import ops

# Tensors go through save_for_backward, which notices a change in place and lets checkpointing drop
# them. These getters sort the fields into tensors and scalars, in one C call each.
_tensors_of = itemgetter(*map(Problem._fields.index, OPTIONAL_TENSORS))
_scalars_of = itemgetter(*map(Problem._fields.index, SCALARS))
# Where each field then lies. Compiled autograd traces backward, and cannot trace an itemgetter.
_SAVED_AT = tuple(map((OPTIONAL_TENSORS + SCALARS).index, OPTIONAL_FIELDS))
# A descale may be a model's parameter. Its call is forward only, so nobody expects its gradient.
_CONSTANTS_AT = tuple(
    Problem._fields.index(name)  # every call reads these, and an index is cheaper than a name
    for name in OPTIONAL_TENSORS
    if name not in OPTIONAL_DIFFERENTIABLE and not name.endswith("_descale")
)


class _Attention(torch.autograd.Function):
    """Autograd does not look inside the problem, so its differentiable tensors are passed again."""

    @staticmethod
    def forward(ctx: Any, problem: Problem, *tensors: Any) -> Any:
        out, lse = _backends.forward(problem)
        save(ctx, tensors[len(OPTIONAL_DIFFERENTIABLE) :], problem, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> tuple[Tensor | None, ...]:
        dinputs, others = _gradients(ctx, *grad_outputs)
        return None, *[others.get(name) for name in OPTIONAL_DIFFERENTIABLE], *dinputs


def forward_with_autograd(inputs: Inputs, problem: Problem) -> tuple[Tensor, Tensor]:
    """out and lse of an eager call, as nodes of the autograd graph."""
    optional = [getattr(problem, name) for name in OPTIONAL_DIFFERENTIABLE]
    return _Attention.apply(problem, *optional, *inputs)  # type: ignore[no-any-return]


def save(ctx: Any, inputs: Inputs, problem: Problem, out: Tensor, lse: Tensor | None) -> None:
    ctx.save_for_backward(out, lse, *_tensors_of(problem), *inputs)
    ctx.scalars = _scalars_of(problem.for_autograd())
    ctx.set_materialize_grads(False)  # most losses ignore the lse: spare them a tensor of zeros


def restore(ctx: Any) -> tuple[Inputs, Problem, Tensor, Tensor]:
    """What `save` was given."""
    out, lse, *tensors = ctx.saved_tensors
    optional, inputs = tensors[: len(OPTIONAL_TENSORS)], tensors[len(OPTIONAL_TENSORS) :]
    saved = (*optional, *ctx.scalars)
    return inputs, ops.problem_from(inputs, *[saved[index] for index in _SAVED_AT]), out, lse


def _gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Gradients:
    inputs, problem, out, lse = restore(ctx)
    if dout is None:
        dout = torch.zeros_like(out)
    # Under create_graph=True the op marks its results, so that differentiating them raises.
    if torch.is_grad_enabled() or ops.is_traced(problem, out, lse, dout, dlse):
        return ops.gradients(inputs, problem, out, lse, dout, dlse)
    return _backends.backward(inputs, problem, out, lse, dout, dlse)


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    problem = ops.problem_from(*inputs)
    check_differentiable(problem)
    check_constants(problem)
    save(ctx, inputs[0], problem, *output)


def _op_gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    dinputs, others = _gradients(ctx, dout, dlse)
    # torch leaves out the op's last arguments where they have their defaults.
    passed = OPTIONAL_FIELDS[: len(ctx.needs_input_grad) - 1]
    return dinputs, *[others.get(name) for name in passed]


def _save_for_merge(ctx: Any, inputs: tuple[list[Tensor], list[Tensor]], output: Any) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1])


def _merge_gradients(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """In PyTorch operations, which have derivatives of their own."""
    parts = ctx.saved_tensors
    count = len(parts) // 2
    return tiled.merge_gradients(parts[:count], parts[count:], dout, dlse)


def no_second_derivative(ctx: Any, *grad_outputs: Any) -> NoReturn:
    raise NotImplementedError(
        "flashattn_ext has no second derivative (double backward). Where one is needed, compute "
        "attention with matmul and softmax, or with torch's SDPA under SDPBackend.MATH."
    )


def needs_gradient(problem: Problem) -> bool:
    if problem.qv is not None and problem.qv.requires_grad:
        return True  # for check_differentiable to refuse
    check_constants(problem)
    if problem.q.requires_grad or problem.k.requires_grad or problem.v.requires_grad:
        return True
    for name in OPTIONAL_DIFFERENTIABLE:
        if (tensor := getattr(problem, name)) is not None and tensor.requires_grad:
            return True
    return False


def check_differentiable(problem: Problem) -> None:
    if problem.indices is not None:
        raise NotImplementedError(
            "This call needs a gradient, but sparse_attention is forward only. Call it under "
            "torch.no_grad(), or train with flash_attn_func and an attn_mask."
        )
    if problem.is_mla:
        raise NotImplementedError(
            "This call needs a gradient, but absorbed MLA is forward only. Call it under "
            f"torch.no_grad(), or train on the expanded heads, of size at most {MAX_HEAD_DIM}."
        )
    if problem.is_forward_only:
        inputs = "the e4m3 inputs of fp8=True" if problem.fp8 else f"{problem.k.dtype} inputs"
        cause = "a KV cache" if problem.kv_cache else inputs
        raise NotImplementedError(
            f"This call needs a gradient, but attention over {cause} is forward only. Call it "
            "under torch.no_grad(), or train on 16-bit q, k and v without a cache."
        )


def check_constants(problem: Problem) -> None:
    """A tensor that gets no gradient must not ask for one, which would be None in silence."""
    fields: tuple[Any, ...] = problem
    for index in _CONSTANTS_AT:
        if fields[index] is not None and fields[index].requires_grad:
            refuse_gradient(Problem._fields[index])


def refuse_gradient(name: str) -> NoReturn:
    raise NotImplementedError(
        f"{name} requires grad, but flashattn_ext computes no gradient for it. Pass "
        f"{name}.detach()."
    )


def check_no_tangents(problem: Problem) -> None:
    """The kernels would drop a forward-mode tangent, and torch takes a missing one for zeros."""
    for name in ("q", "k", "v", *OPTIONAL_TENSORS):
        tensor = getattr(problem, name)
        if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
            refuse_tangent(name)


def refuse_tangent(name: str) -> NoReturn:
    raise NotImplementedError(
        f"{name} has a tangent, but flashattn_ext has no forward-mode derivative. Use backward, "
        "vjp or jacrev, or compute attention with torch's SDPA under SDPBackend.MATH."
    )


ops.forward.register_autograd(_op_gradients, setup_context=_save_for_op)
ops.merge.register_autograd(_merge_gradients, setup_context=_save_for_merge)
ops.backward.register_autograd(no_second_derivative)
