"""The compiled module, or the reason why there is none."""

import functools
import importlib
import json
from pathlib import Path
from typing import Any

import torch

from ._families import VARIABLE


def build_info() -> dict[str, Any]:
    """What setup.py recorded: `cuda`, `reason`, `nvcc` and `capabilities`."""
    path = Path(__file__).with_name("_build_info.json")
    if not path.exists():
        reason = f"{path.parent} is a source tree that has not been built"
        return {"cuda": False, "reason": reason, "nvcc": "", "capabilities": []}
    info: dict[str, Any] = json.loads(path.read_text())
    return info


@functools.cache
def load() -> Any:
    """The module `flashattn_ext._C`. Loading it does not initialise CUDA."""
    try:
        module = importlib.import_module(f"{__package__}._C")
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
