"""`info`: the build, the GPUs, and which architecture's kernels each device gets."""

import os
import platform

import torch

from .. import __version__, explain
from .._backends.cuda import extension
from .._core.families import VARIABLE
from .._paths import build_info


def run() -> int:
    print(f"flashattn_ext {__version__}")
    print(f"Python {platform.python_version()}, torch {torch.__version__}")
    print(f"CUDA kernels: {_describe_build()}")
    if forced := os.environ.get(VARIABLE):
        print(f"{VARIABLE}={forced}")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in [torch.device("cpu"), *gpus]:
        print(f"{describe_device(device)}: {_describe_family(device)}")
    if not gpus:
        print("torch sees no GPU")
    return 0


def choose_device(name: str | None) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but torch sees no GPU. Pass --device cpu.")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return "cpu"
    gpu = torch.cuda.get_device_properties(device)
    return f"{device} ({gpu.name}, compute capability {gpu.major}.{gpu.minor})"


def _describe_build() -> str:
    build = build_info()
    try:
        kernels = extension.load().kernel_names()
    except NotImplementedError as error:
        return f"none. {error}"
    targets = ", ".join(f"{number // 10}.{number % 10}" for number in build["capabilities"])
    if not targets:
        return str(len(kernels))
    return f"{len(kernels)}, for compute capability {targets}, built by nvcc {build['nvcc']}"


def _describe_family(device: torch.device) -> str:
    x = torch.empty(1, 1, 1, 64, dtype=torch.bfloat16, device=device)
    try:
        return f"{explain(x, x, x).family} kernels"
    except NotImplementedError as error:
        return f"no kernels. {error}"
