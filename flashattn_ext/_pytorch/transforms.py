"""Makes the ops work under torch.func: grad, vjp, vmap and their combinations.

The derivative of a `torch.library` op does not work under a transform, but an autograd Function
does, and may have a vmap rule. So under a transform the attention ops hand their call to the
Functions here. torch takes the transforms off one by one, and then the Function runs the op on
plain tensors. Doing this inside the op hides the Functions from Dynamo, which would drop their
vmap rules.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import (
    FunctionalizeInterpreter,
    retrieve_current_functorch_interpreter,
)
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI

from .._core.problem import Inputs, Problem
from .._core.validate import validate
from . import autograd, ops, vmap

_BACKWARD_ARGUMENTS = ("out", "lse", "dout", "dlse", *Problem._fields)


class _Forward(torch.autograd.Function):
    """Takes the fields of a Problem."""

    @staticmethod
    def forward(*fields: Any) -> Any:
        return ops.forward(list(fields[:3]), *fields[3:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        problem = Problem(*inputs)
        autograd.save(ctx, inputs[:3], problem.option_tensors, problem, *output)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> tuple[Tensor | None, ...]:
        # vmap hides from the caller which tensors require grad, so the checks are repeated here.
        wanted = [n for n, w in zip(Problem._fields, ctx.needs_input_grad, strict=True) if w]
        _, problem, out, lse = autograd.restore(ctx, ctx.saved_tensors)
        autograd.check_differentiable(problem)
        problem = problem._replace(needs_dbias="attn_bias" in wanted)
        names = _differentiated(problem)
        for name in wanted:
            if name not in names:
                autograd.refuse_gradient(name)
        dout, dlse = grad_outputs
        dout = torch.zeros_like(out) if dout is None else dout
        grads = dict(zip(names, _Backward.apply(out, lse, dout, dlse, *problem), strict=True))
        return tuple(map(grads.get, Problem._fields))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse_tangents(Problem._fields, tangents)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *fields: Any) -> Any:
        problem = Problem(*fields)
        fold = vmap.cheapest_fold(
            vmap.samples_of(info.batch_size, Problem._fields, fields, in_dims)
        )
        if fold is None or problem.kv_cache:
            return vmap.loop(_Forward.apply, info, in_dims, *fields)
        folded: dict[str, Any] = fold.tensors()
        out, lse = _Forward.apply(*problem._replace(**folded))
        return (fold.result("out", out), fold.result("lse", lse)), 0


class _Backward(torch.autograd.Function):
    """Takes _BACKWARD_ARGUMENTS, and returns the gradients that `_differentiated` names."""

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(ops.backward(*arguments[:4], list(arguments[4:7]), *arguments[7:]))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)  # so that `jvp` sees which argument has a tangent

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> NoReturn:
        autograd.no_second_derivative(ctx)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse_tangents(_BACKWARD_ARGUMENTS, tangents)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *arguments: Any) -> Any:
        names = _differentiated(Problem(*arguments[4:]))
        samples = vmap.samples_of(info.batch_size, _BACKWARD_ARGUMENTS, arguments, in_dims, names)
        fold = vmap.cheapest_fold(samples)
        if fold is None:
            return vmap.loop(_Backward.apply, info, in_dims, *arguments)
        folded = dict(zip(_BACKWARD_ARGUMENTS, arguments, strict=True)) | fold.tensors()
        return tuple(map(fold.gradient, names, _Backward.apply(*folded.values()))), 0


def _differentiated(problem: Problem) -> tuple[str, ...]:
    return "q", "k", "v", *problem.optional_differentiable


def _refuse_tangents(names: tuple[str, ...], tangents: tuple[Any, ...]) -> NoReturn:
    autograd.refuse_tangent(next(n for n, x in zip(names, tangents, strict=True) if x is not None))


def _forward(*arguments: Any) -> Any:
    problem = ops.problem_from(*arguments)
    validate(problem)  # before a fold, so that an error has the shapes that the caller sees
    return _Forward.apply(*problem)


def _backward(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, inputs: Inputs, *fields: Any
) -> list[Tensor]:
    grads = list(_Backward.apply(out, lse, dout, dlse, *ops.problem_from(inputs, *fields)))
    if (last := len(inputs) - 1) < 2:
        grads[last:3] = [torch.stack(grads[last:3], dim=-3)]  # packed, as the last input is
    return grads


@torch._disable_dynamo
def _under_transform(op: Callable[..., Any], function: Callable[..., Any], *arguments: Any) -> Any:
    interpreter = retrieve_current_functorch_interpreter()
    if not isinstance(interpreter, FunctionalizeInterpreter):
        return function(*arguments)
    # This transform takes no autograd Function, and has nothing to do in an op that is functional.
    api = FunctorchFunctionalizeAPI(interpreter)
    unwrapped = api.unwrap_tensors(arguments)
    with api.redispatch_to_next():
        results = op(*unwrapped)
    return api.wrap_tensors(results)


# Every op passes this dispatch key first while a transform is active, and never otherwise.
_KEY = "FuncTorchDynamicLayerFrontMode"
_library = torch.library.Library("flashattn_ext", "IMPL")
_library.impl("forward", partial(_under_transform, ops.forward, _forward), _KEY)
_library.impl("backward", partial(_under_transform, ops.backward, _backward), _KEY)
ops.quantize.register_vmap(partial(vmap.loop, ops.quantize))


@ops.probs.register_vmap
def _probs_of_each_sample(info: Any, in_dims: Any, *arguments: Any) -> tuple[Tensor, int]:
    (probs,), dim = vmap.loop(lambda *sample: [ops.probs(*sample)], info, in_dims, *arguments)
    return probs, dim
