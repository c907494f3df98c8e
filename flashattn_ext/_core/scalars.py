"""Reads the scalar arguments of the public functions into plain, checked Python values."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .problem import UNBOUNDED

WindowSize = Sequence[int | None] | Tensor | None
MaxSeqlen = int | Tensor | None

INT32_MAX = 2**31 - 1

MAX_FACTOR = 1e30  # the kernels multiply the scale and the cap further, in float32
_VALID_SCALE = f"a number below {MAX_FACTOR} in size, or None for d ** -0.5"
_VALID_CAP = f"a positive number below {MAX_FACTOR}, or 0.0 for no cap"

_ARRAYS = (Tensor, np.ndarray)


def number(name: str, value: Any) -> Any:
    """The Python number in a 0-d tensor or array. Any other value is returned as it is."""
    if isinstance(value, (int, float)) or not isinstance(value, _ARRAYS) or value.ndim != 0:
        return value
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            f"{name} requires grad, but flashattn_ext computes no gradient for it. Pass "
            f"{name}.detach(). To learn a scale, multiply q by it."
        )
    return value.item()


def real(name: str, value: Any, low: float, high: float, expected: str) -> float:
    """`value` as a float in [low, high)."""
    value = number(name, value)
    if not isinstance(value, (float, numbers.Real)) or not low <= float(value) < high:
        raise ValueError(f"{name} is {value!r}. Pass {expected}.")
    return float(value)


def integer(name: str, value: Any, low: int, expected: str) -> int:
    """`value` as an int from `low` up. Lengths are int32, so larger bounds all mean the same."""
    if type(value) is int and value >= low:
        return min(value, INT32_MAX)
    value = number(name, value)
    if not isinstance(value, (int, torch.SymInt, numbers.Integral)) or value < low:
        raise ValueError(f"{name} is {value!r}. Pass {expected}.")
    return min(value if isinstance(value, torch.SymInt) else int(value), INT32_MAX)  # type: ignore[return-value]


def flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    value = number(name, value)
    if isinstance(value, _ARRAYS) or value not in (True, False, None):
        raise ValueError(f"{name} is {value!r}. Pass True or False.")
    return bool(value)


def softmax_scale(value: Any) -> float:
    return real("softmax_scale", value, -MAX_FACTOR, MAX_FACTOR, _VALID_SCALE)


def softcap(value: Any) -> float:
    return real("softcap", value, 0.0, MAX_FACTOR, _VALID_CAP)


def dropout_p(value: Any) -> float:
    return real("dropout_p", value, 0.0, 1.0, "a probability that is at least 0 and less than 1")


def is_pair(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return len(value) == 2
    return isinstance(value, _ARRAYS) and value.shape == (2,)


def window(value: WindowSize) -> tuple[int, int]:
    if value is None:
        return UNBOUNDED, UNBOUNDED
    if not is_pair(value):
        raise ValueError(f"window_size is {value!r}. Pass a pair (left, right).")
    expected = "a number of keys from 0 up, or -1 or None for no bound"
    left, right = value
    return (
        integer("window_size[0]", UNBOUNDED if left is None else left, UNBOUNDED, expected),
        integer("window_size[1]", UNBOUNDED if right is None else right, UNBOUNDED, expected),
    )


def max_seqlen(name: str, value: MaxSeqlen, needed: bool) -> int | None:
    """Reading a tensor may wait for the GPU, so a bound in one is dropped unless it is `needed`."""
    if value is None:
        return None
    expected = "an int or a 0-d integer tensor that is at least the longest length, or None"
    if isinstance(value, Tensor):
        if value.ndim != 0 or value.is_floating_point() or value.is_complex():
            raise ValueError(
                f"{name} is a {value.dtype} tensor of shape {tuple(value.shape)}. Pass {expected}."
            )
        if not needed:
            return None
    return integer(name, value, 0, expected)
