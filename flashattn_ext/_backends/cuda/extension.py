"""The compiled module, or the reason why there is none."""

import functools
import importlib
from typing import Any

import torch

from ..._core.families import VARIABLE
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
    module.use_tensor_type(torch.Tensor)
    return module
