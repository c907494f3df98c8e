"""Checks of one tensor argument: its type, device, shape and dtype."""

from typing import Any

import torch
from torch import Tensor


def check_tensor(name: str, value: Any, device: torch.device | None) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} is of type {type(value).__name__}. Pass a torch.Tensor.")
    if device is not None and value.device != device:
        raise ValueError(
            f"{name} is on {value.device}, but this call runs on {device}. "
            f"Move it there with {name}.to('{device}')."
        )


def check_like(
    name: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    check_tensor(name, value, device)
    if value.shape != shape or value.dtype != dtype:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)} and dtype {value.dtype}. "
            f"This call needs shape {tuple(shape)} and dtype {dtype}."
        )
