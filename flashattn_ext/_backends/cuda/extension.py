"""Loads the binding (csrc/python), or says why this install has none."""

import functools
import importlib
from typing import Any

import torch

from ..._core.families import VARIABLE
from ..._core.problem import ROLES
from ..._paths import build_info


@functools.cache
def load() -> Any:
    """The module `flashattn_ext._C`. Loading it does not initialise CUDA."""
    try:
        module = importlib.import_module("..._C", __package__)
    except ImportError as error:
        info = build_info()
        reason = f"they failed to load ({error})" if info["cuda"] else info["reason"].rstrip(".")
        raise NotImplementedError(
            f"This install of flashattn_ext has no CUDA kernels: {reason}. Put the CUDA toolkit's "
            "nvcc on PATH and run `pip install --force-reinstall --no-deps .` in the source tree. "
            f"Until then, use CPU tensors, or set {VARIABLE}=tiled to run the much slower PyTorch "
            "implementation on the GPU."
        ) from error
    initialize(module)
    return module


def initialize(module: Any) -> None:
    """Tells the binding how to read a tensor and a Problem. It raises if its own fields differ."""
    module.use_tensor_type(torch.Tensor)
    module.use_problem_fields([(name, role.value) for name, role in ROLES.items()])
