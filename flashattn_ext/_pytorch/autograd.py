"""The derivative of attention, for eager calls and for the ops alike.

Forward saves every field of its Problem, and backward gets the same Problem back. Which fields are
tensors, and which of those get a gradient, comes from their roles, so no field is named here.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from .. import _backends
from .._backends import tiled
from .._core.problem import (
    MAX_HEAD_DIM,
    OPTIONAL_DIFFERENTIABLE,
    OPTIONAL_FIELDS,
    OPTIONAL_TENSORS,
    Gradients,
    Inputs,
    Problem,
    unpack,
)
from . import ops

_TENSORS_AT = tuple(map(OPTIONAL_FIELDS.index, OPTIONAL_TENSORS))
# A descale may be a model's parameter. Its call is forward only, so nobody expects its gradient.
_CONSTANTS = tuple(
    name
    for name in OPTIONAL_TENSORS
    if name not in OPTIONAL_DIFFERENTIABLE and not name.endswith("_descale")
)


class _Attention(torch.autograd.Function):
    """Autograd does not look inside `call`, so its inputs and options are passed again."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Inputs, Sequence[Tensor], Problem, bool], *_: Tensor) -> Any:
        inputs, options, problem, with_lse = call
        out, lse = _backends.forward(problem)
        save(ctx, inputs, options, problem, out, lse)
        return (out, lse) if with_lse else (out,)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> Any:  # type: ignore[override]
        dinputs, others = _gradients(ctx, dout, dlse)
        return None, *dinputs, *[others.get(OPTIONAL_FIELDS[index]) for index in ctx.options_at]


# Function.apply, less its Python wrapper. That is there for torch.func, whose calls take the op.
_apply = super(torch.autograd.Function, _Attention).apply  # type: ignore[misc]


def forward_with_autograd(
    inputs: Inputs, options: Sequence[Tensor], problem: Problem, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """out and lse of an eager call, as nodes of the autograd graph."""
    results = _apply((inputs, options, problem, with_lse), *inputs, *options)
    return results if with_lse else (results[0], None)


def save(
    ctx: Any,
    inputs: Inputs,
    options: Sequence[Tensor],
    problem: Problem,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    """`options` are the problem's `option_tensors`.

    All tensors go through save_for_backward, which notices a change in place and lets checkpointing
    drop them. So the fields that ctx keeps have None in their place.
    """
    ctx.save_for_backward(out, lse, *options, *inputs)
    ctx.set_materialize_grads(False)  # most losses ignore the lse: spare them a tensor of zeros
    if not options:
        ctx.fields, ctx.options_at = problem[3:], ()
        return
    ctx.fields = fields = [*problem.for_autograd()[3:]]
    ctx.options_at = [index for index in _TENSORS_AT if fields[index] is not None]
    for index in ctx.options_at:
        fields[index] = None


def restore(ctx: Any, saved: Sequence[Tensor]) -> tuple[Inputs, Problem, Tensor, Tensor]:
    """What `save` was given. `saved` are ctx's saved_tensors, which may be read only once."""
    inputs = saved[2 + len(ctx.options_at) :]
    fields = [*unpack(inputs), *ctx.fields]
    for position, index in enumerate(ctx.options_at):
        fields[3 + index] = saved[2 + position]
    return inputs, tuple.__new__(Problem, fields), saved[0], saved[1]


def _gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> Gradients:
    saved = ctx.saved_tensors
    inputs, problem, out, lse = restore(ctx, saved)
    if dout is None:
        dout = torch.zeros_like(out)
    # Under create_graph=True the op marks its results, so that differentiating them raises.
    if is_grad_enabled() or ops.is_traced(saved, dout, dlse):
        return ops.gradients(inputs, problem, out, lse, dout, dlse)
    return _backends.backward(inputs, problem, out, lse, dout, dlse)


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    problem = ops.problem_from(*inputs)
    check_differentiable(problem)
    check_constants(problem)
    save(ctx, inputs[0], problem.option_tensors, problem, *output)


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


def needs_gradient(problem: Problem, options: Sequence[Tensor]) -> bool:
    """`options` are the problem's `option_tensors`, of which few calls have one that needs it."""
    for tensor in options:
        if tensor.requires_grad and _option_needs_gradient(problem):
            return True
    return problem.q.requires_grad or problem.k.requires_grad or problem.v.requires_grad


def _option_needs_gradient(problem: Problem) -> bool:
    if problem.qv is not None and problem.qv.requires_grad:
        return True  # for check_differentiable to refuse
    check_constants(problem)
    options = [getattr(problem, name) for name in OPTIONAL_DIFFERENTIABLE]
    return any(tensor is not None and tensor.requires_grad for tensor in options)


def check_differentiable(problem: Problem) -> None:
    if not problem.is_forward_only:
        return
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
    inputs = "the e4m3 inputs of fp8=True" if problem.fp8 else f"{problem.k.dtype} inputs"
    cause = "a KV cache" if problem.kv_cache else inputs
    raise NotImplementedError(
        f"This call needs a gradient, but attention over {cause} is forward only. Call it "
        "under torch.no_grad(), or train on 16-bit q, k and v without a cache."
    )


def check_constants(problem: Problem) -> None:
    """A tensor that gets no gradient must not ask for one, which would be None in silence."""
    for name in _CONSTANTS:
        if (tensor := getattr(problem, name)) is not None and tensor.requires_grad:
            refuse_gradient(name)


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
