"""The backends as `torch.library` ops, which torch.compile and torch.export can record.

An attention op's arguments end in q, k and v, or the `inputs` that hold them, and then a Problem's
other fields. Each op has a fake twin, which gives only the shapes of its results. autograd.py gives
the ops their derivatives.
"""

from collections.abc import Sequence
from types import NoneType
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_compiling

from .. import _backends
from .._backends import tiled
from .._core.problem import (
    E4M3,
    FIELD_TYPES,
    OPTIONAL_FIELDS,
    Append,
    Gradients,
    Inputs,
    Problem,
    Quantized,
    Rotation,
    Write,
    accumulator_dtype,
    unpack,
)
from .._core.validate import validate, validate_append, validate_quantize, validate_write

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float | None: "float?",
    int | None: "SymInt?",
    float: "float",
    int: "SymInt",
    bool: "bool",
}
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, NoneType, bool, int, float))


def _argument(name: str) -> str:
    """A field of Problem in a schema. The schemas require the fields that come before kv_cache."""
    argument = f"{_SCHEMA_TYPES[FIELD_TYPES[name]]} {name}"
    is_required = Problem._fields.index(name) < Problem._fields.index("kv_cache")
    return argument if is_required else f"{argument}={Problem._field_defaults[name]}"


_APPEND = ", ".join(f"{_SCHEMA_TYPES[t]} {name}" for name, t in get_type_hints(Append).items())
_AFTER_QKV = ", ".join(map(_argument, OPTIONAL_FIELDS))
_PROBLEM = f"Tensor[] inputs, {_AFTER_QKV}"
_CACHE_PROBLEM = f"Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, {_AFTER_QKV}"


def is_traced(arguments: Sequence[Any], *others: object) -> bool:
    """Whether torch must see this call as an op. A plain eager call skips the op's host time.

    `arguments` start with a tensor, as a Problem does. A tensor subclass among those or the
    `others` may have no memory of its own, or a collective to wait for. Only an op lets it hand
    over its data. The same goes for the tensors of a torch.func transform.
    """
    if is_compiling():
        return True
    for argument in (*arguments, *others):
        if type(argument) not in _PLAIN_TYPES:
            return True
    return (
        arguments[0].is_meta
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
        or _are_functorch_transforms_active()
    )


def has_dtensor(arguments: tuple[Any, ...]) -> bool:
    """By the name of the class, whose module is slow to import."""
    return any(isinstance(x, Tensor) and type(x).__name__ == "DTensor" for x in arguments)


def refuse_dtensors(feature: str, arguments: tuple[Any, ...]) -> None:
    if has_dtensor(arguments):
        raise NotImplementedError(
            f"DTensors do not work with {feature}. Pass each one's to_local() instead."
        )


def arguments(inputs: Inputs, problem: Problem) -> tuple[Any, ...]:
    return (list(inputs), *problem[3:])


def problem_from(inputs: Inputs, *fields: Any) -> Problem:
    q, k, v = unpack(inputs)
    return Problem(q, k, v, *fields)


@torch.library.custom_op(
    "flashattn_ext::forward", mutates_args=(), schema=f"({_PROBLEM}) -> (Tensor, Tensor)"
)
def forward(*problem: Any) -> Any:
    return _backends.forward(problem_from(*problem))


@forward.register_fake
def _forward_shapes(*fields: Any) -> tuple[Tensor, Tensor]:
    problem = problem_from(*fields)
    validate(problem)
    return _empty_results(problem)


def _empty_results(problem: Problem) -> tuple[Tensor, Tensor]:
    q = problem.q
    lse = q.new_empty(problem.lse_shape, dtype=accumulator_dtype(q.dtype))
    return q.new_empty(problem.out_shape, dtype=problem.out_dtype), lse


@torch.library.custom_op(
    "flashattn_ext::append_and_forward",
    mutates_args=("k_cache", "v_cache"),
    schema=f"({_APPEND}, {_CACHE_PROBLEM}) -> (Tensor, Tensor)",
)
def append_and_forward(*fields: Any) -> Any:
    new, problem = append_and_problem(fields)
    return _backends.forward(problem, new=new)


@append_and_forward.register_fake
def _append_and_forward_shapes(*fields: Any) -> tuple[Tensor, Tensor]:
    new, problem = append_and_problem(fields)
    validate(problem)
    validate_append(problem, new)
    return _empty_results(problem)


def append_and_problem(fields: tuple[Any, ...]) -> tuple[Append, Problem]:
    count = len(Append._fields)
    return Append(*fields[:count]), Problem(*fields[count:])


@torch.library.custom_op(
    "flashattn_ext::write_kvcache",
    mutates_args=("k_cache", "v_cache"),
    schema="(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots, "
    "Tensor? k_descale, Tensor? v_descale) -> ()",
)
def write_kvcache(*fields: Any) -> None:
    _backends.write_slots(Write(*fields))


@write_kvcache.register_fake
def _check_write(*fields: Any) -> None:
    validate_write(Write(*fields))


@torch.library.custom_op("flashattn_ext::merge", mutates_args=())
def merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return _backends.merge(outs, lses)


@merge.register_fake
def _merge_shapes(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape), lses[0].new_empty(lses[0].shape)


@torch.library.custom_op(
    "flashattn_ext::quantize",
    mutates_args=(),
    schema=f"(bool hadamard, SymInt seed, {_PROBLEM}) -> ({', '.join(['Tensor'] * 6)})",
)
def quantize(hadamard: bool, seed: int, *problem: Any) -> Quantized:
    return _backends.quantize(problem_from(*problem), Rotation(hadamard, seed))


@quantize.register_fake
def _quantize_shapes(hadamard: bool, seed: int, *fields: Any) -> tuple[Tensor, ...]:
    problem = problem_from(*fields)
    validate_quantize(problem)
    stored = [x.new_empty(x.shape, dtype=E4M3) for x in (problem.q, problem.k, problem.v)]
    shapes = [problem.descale_shape(name) for name in "qkv"]
    return *stored, *(problem.q.new_empty(shape, dtype=torch.float32) for shape in shapes)


@torch.library.custom_op(
    "flashattn_ext::backward",
    mutates_args=(),
    schema=f"(Tensor out, Tensor lse, Tensor dout, Tensor? dlse, {_PROBLEM}) -> Tensor[]",
)
def backward(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, inputs: Inputs, *fields: Any
) -> list[Tensor]:
    """The gradients of `inputs`, and then those of the problem's other differentiable tensors."""
    problem = problem_from(inputs, *fields)
    dinputs, others = _backends.backward(inputs, problem, out, lse, dout, dlse)
    return dinputs + [others[name] for name in problem.optional_differentiable]


@backward.register_fake
def _backward_shapes(
    out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None, inputs: Inputs, *fields: Any
) -> list[Tensor]:
    others = problem_from(inputs, *fields).optional_differentiable
    return [tensor.new_empty(tensor.shape) for tensor in (*inputs, *others.values())]


def gradients(
    inputs: Inputs, problem: Problem, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None
) -> Gradients:
    """`_backends.backward`, through the op."""
    grads = backward(out, lse, dout, dlse, *arguments(inputs, problem))
    others = zip(problem.optional_differentiable, grads[len(inputs) :], strict=True)
    return grads[: len(inputs)], dict(others)


@torch.library.custom_op(
    "flashattn_ext::probs",
    mutates_args=(),
    schema=f"(Tensor lse, {_PROBLEM}) -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe],  # it reads the lengths on the host
)
def probs(lse: Tensor, *problem: Any) -> Tensor:
    return tiled.probs(problem_from(*problem), lse)


@probs.register_fake
def _probs_shape(lse: Tensor, *fields: Any) -> Tensor:
    problem = problem_from(*fields)
    return problem.q.new_empty(problem.probs_shape)
