"""Puts `Options` to work: shows them in a function's signature, and checks those that are given.

A public function takes them as `**options: Unpack[Options]`, which editors and type checkers read.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, get_args, get_type_hints

import torch

from . import scalars
from .problem import OPTIONAL_TENSORS, Options, Problem
from .validate import check_tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])

DESCALES = ("q_descale", "k_descale", "v_descale")

_TYPES = get_type_hints(Options)
_TENSORS = frozenset(name for name in _TYPES if name in OPTIONAL_TENSORS)
_FLAGS = frozenset(name for name in _TYPES if _TYPES[name] is bool)
# For each integer, what its error message asks for.
_INTEGERS = {
    name: Options.__annotations__[name].__metadata__[0] for name in _TYPES if _TYPES[name] is int
}


def spell_out_options(function: _Function) -> _Function:
    """Makes `inspect.signature` list the options, with their defaults, in place of `**options`.

    Libraries such as transformers read a signature to learn which features a function has. The
    function is not wrapped, so its calls cost nothing more.
    """
    signature = inspect.signature(function)
    *named, options = signature.parameters.values()
    (accepted,) = get_args(options.annotation)
    keywords = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=Problem._field_defaults[name],
            annotation=_TYPES[name],
        )
        for name in accepted.__annotations__
    ]
    function.__signature__ = signature.replace(parameters=named + keywords)  # type: ignore[attr-defined]
    return function


def read_options(options: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """The fields of a Problem that `options` set, checked by their types.

    The descales are left out, because whether they are read at all depends on the inputs' dtypes.
    """
    fields = {}
    for name, value in options.items():
        if name in _TENSORS:
            if value is not None and name not in DESCALES:
                check_tensor(name, value, device)
                fields[name] = value
        elif name in _FLAGS:
            if value is not False:
                fields[name] = scalars.flag(name, value)
        elif name in _INTEGERS:
            if type(value) is not int or value != 0:
                fields[name] = scalars.integer(name, value, 0, _INTEGERS[name])
        else:
            raise _unexpected(name)
    return fields


def check_accepted(options: Mapping[str, Any], accepted: Collection[str]) -> None:
    """For a function that takes only some of the options."""
    for name in options:
        if name not in accepted:
            raise _unexpected(name)


def _unexpected(name: str) -> TypeError:
    """Python leaves this error to a function that takes `**options`."""
    remedy = "Its help() lists those that it takes."
    if name in ("attn_mask", "attn_bias"):
        remedy = (
            "Only dense calls take it: use flash_attn_func, with packed tokens as a batch of one."
        )
    return TypeError(f"This function got an unexpected keyword argument {name!r}. {remedy}")
