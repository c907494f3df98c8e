"""Runs a Problem on real tensors: the CUDA kernels or the tiled path. No autograd, no tracing."""

from collections.abc import Sequence
from itertools import zip_longest

from torch import Tensor

from . import _cuda, _overlap, _tiled
from ._families import Family, family_for
from ._first_use import automatic_family
from ._problem import Append, Inputs, Problem, Quantized, Rotation, unpack
from ._validate import validate, validate_append, validate_quantize


def forward(
    problem: Problem, out: Tensor | None = None, with_lse: bool = True, new: Append | None = None
) -> tuple[Tensor, Tensor | None]:
    """out, which is contiguous unless it was given, and the lse, at least if `with_lse`.

    Any `new` tokens are first written to the cache, and are attended to.
    """
    family = family_for(problem.q)
    if family is Family.AUTO:
        family = automatic_family(problem.q.get_device())
    if family is not Family.TILED:
        return _cuda.forward(problem, family, out, with_lse, new)
    validate(problem)
    _overlap.check_forward(problem, out, new)
    if new is not None:
        validate_append(problem, new)
        problem = _tiled.append(problem, new)
    out_dtype = problem.out_dtype
    if problem.fp8:
        centred, offsets = _tiled.take_key_mean_off(problem)
        problem = problem.on_quantized(_tiled.quantize(centred, Rotation()), offsets)
    result, lse = _tiled.forward(problem, out_dtype)
    return result if out is None else out.copy_(result), lse


def quantize(problem: Problem, rotation: Rotation) -> Quantized:
    validate_quantize(problem)
    family = family_for(problem.q)
    if family is Family.TILED:
        return _tiled.quantize(problem, rotation)
    return _cuda.quantize(problem, family, rotation)


def backward(
    inputs: Inputs,
    problem: Problem,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    buffers: Sequence[Tensor | None] = (),
) -> list[Tensor]:
    """The gradient of each of `inputs`, in `buffers` where given; then that of any sinks."""
    family = family_for(problem.q)
    grads = [
        _cuda.allocate(tensor.shape, tensor.dtype, tensor.device) if buffer is None else buffer
        for tensor, buffer in zip_longest(inputs, buffers)
    ]
    if family is Family.TILED:
        validate(problem)
        _overlap.check_backward(problem, out, lse, dout, dlse, buffers)
        dsinks = _tiled.backward(problem, out, lse, dout, dlse, unpack(grads))
    else:
        if buffers:
            _cuda.check_gradient_buffers(problem, out, lse, dout, dlse, buffers)
        dsinks = _cuda.backward(problem, family, out, lse, dout, dlse, unpack(grads))
    return grads if dsinks is None else [*grads, dsinks]
