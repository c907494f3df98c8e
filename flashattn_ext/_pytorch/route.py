"""Sends a Problem down the cheapest of three routes that serves it.

A call that torch is tracing or transforming goes through an op. An eager call that needs a gradient
goes through an autograd Function. Any other call goes straight to a backend, and pays for neither.
A call on DTensors becomes one on this rank's shards, which then takes one of these routes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from .. import _backends
from .._backends import tiled
from .._backends.tiled.dropout import draw_rng_state
from .._core import overlap
from .._core.problem import Append, Inputs, Problem, Write
from .._core.validate import check_like, validate
from . import ops
from .autograd import check_differentiable, check_no_tangents, forward_with_autograd, needs_gradient


def attend(
    inputs: Inputs, problem: Problem, out: Tensor | None, return_lse: bool, return_attn_probs: bool
) -> Any:
    """What the flash_attn functions return: out, (out, lse) or (out, lse, probs)."""
    if problem.dropout_p > 0:
        problem = with_rng_state(problem)
    out, lse = run_forward(inputs, problem, out, with_lse=return_lse or return_attn_probs)
    if return_attn_probs:
        assert lse is not None
        return out, lse, _probs(inputs, problem, lse)
    return (out, lse) if return_lse else out


def append_and_attend(problem: Problem, new: Append, out: Tensor | None, return_lse: bool) -> Any:
    """`attend`, after writing `new` to the cache."""
    if forward_ad._current_level >= 0:
        check_no_tangents(problem)
        check_no_tangents(problem._replace(k=new.k, v=new.v))
    options = problem.option_tensors
    if is_grad_enabled() and (
        needs_gradient(problem, options) or any(x is not None and x.requires_grad for x in new[:4])
    ):
        check_differentiable(problem)
    if out is not None:
        problem = problem.writing_to(out)
        _check_out(out, problem, differentiate=False)
    if ops.is_traced(problem[:3], out, *options, *new):
        ops.refuse_dtensors("a KV cache", (*problem, *new))
        overlap.check_forward(problem, out, new)
        result, lse = ops.append_and_forward(*new, *problem)
        out = result if out is None else out.copy_(result)
    else:
        out, lse = _backends.forward(problem, out, return_lse, new)
    return (out, lse) if return_lse else out


def write_slots(write: Write) -> None:
    if forward_ad._current_level >= 0 or is_grad_enabled():
        _check_has_no_derivative(write)
    if ops.is_traced(write):
        ops.refuse_dtensors("a KV cache", write)
        overlap.check_write(write)
        ops.write_kvcache(*write)
    else:
        _backends.write_slots(write)


def merge(
    outs: Sequence[Tensor], lses: Sequence[Tensor], out: Tensor | None
) -> tuple[Tensor, Tensor]:
    parts = (*outs, *lses)
    if _needs_torch_operations(parts if out is None else (*parts, out)):
        result, lse = tiled.merge(outs, lses)
    elif ops.is_traced(parts) or (is_grad_enabled() and any(x.requires_grad for x in parts)):
        result, lse = ops.merge(list(outs), list(lses))
    else:
        return _backends.merge(outs, lses, out)
    return result if out is None else out.copy_(result), lse


def with_rng_state(problem: Problem) -> Problem:
    return problem._replace(rng_state=draw_rng_state(problem.q.device))


def run_forward(
    inputs: Inputs, problem: Problem, out: Tensor | None, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    # Under a transform the op looks for tangents, since vmap hides them here.
    if forward_ad._current_level >= 0 and not torch._C._are_functorch_transforms_active():
        check_no_tangents(problem)
    options = problem.option_tensors
    differentiate = is_grad_enabled() and needs_gradient(problem, options)
    if differentiate:
        check_differentiable(problem)
    if out is not None:
        problem = problem.writing_to(out)
        _check_out(out, problem, differentiate)
    if ops.is_traced(inputs, out, *options):
        if ops.has_dtensor(problem):
            from . import dtensor

            return dtensor.forward(problem, out, lambda x: run_forward(x[:3], x, None, True))
        overlap.check_forward(problem, out, None)
        result, lse = ops.forward(*ops.arguments(inputs, problem))
        return result if out is None else out.copy_(result), lse
    if differentiate:
        return forward_with_autograd(inputs, options, problem, with_lse)
    return _backends.forward(problem, out, with_lse)


def _needs_torch_operations(tensors: Sequence[Tensor]) -> bool:
    """Forward mode, torch.func and DTensor have no rule for the merge op."""
    return (
        forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or ops.has_dtensor(tuple(tensors))
    )


def _check_has_no_derivative(write: Write) -> None:
    for name, tensor in zip(("k", "v", "k_cache", "v_cache"), write[:4], strict=True):
        has_tangent = (
            forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None
        )
        if has_tangent or (tensor.requires_grad and is_grad_enabled()):
            finding = "has a tangent" if has_tangent else "requires grad"
            raise NotImplementedError(
                f"{name} {finding}, but a write to a KV cache has no derivative. Pass "
                f"{name}.detach(), or call under torch.inference_mode()."
            )


def _check_out(out: Tensor, problem: Problem, differentiate: bool) -> None:
    try:
        check_like("out", out, problem.out_shape, problem.out_dtype, problem.q.device)
    except (ValueError, IndexError):
        validate(problem)  # if the inputs are at fault, name them rather than out
        raise
    if differentiate or (out.requires_grad and is_grad_enabled()):
        raise ValueError(
            "out is given, but a tensor of this call requires grad, and autograd cannot follow a "
            "write to out. Leave out as None, or call under torch.no_grad()."
        )


def _probs(inputs: Inputs, problem: Problem, lse: Tensor) -> Tensor:
    if problem.dropout_p == 0:
        return problem.q.new_empty(0)
    with torch.no_grad():
        if ops.is_traced(problem, lse):
            ops.refuse_dtensors("return_attn_probs", problem)
            return ops.probs(lse, *ops.arguments(inputs, problem))  # type: ignore[no-any-return]
        return tiled.probs(problem, lse)
