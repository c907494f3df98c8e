"""Calls the C library through ctypes, and compiles C programs that call it."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest
import simulator
import torch

from flashattn_ext import get_include, get_library_dir

STRICT_C99 = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
DTYPES = {
    torch.float16: 1,
    torch.bfloat16: 2,
    torch.float32: 3,
    torch.int32: 4,
    torch.float8_e4m3fn: 6,
    torch.bool: 7,
}
# What Hopper runs on a bf16 cache with heads of size 64.
CACHE_KERNELS = "(sm90_prefill_d64v64.*bf16_plain|decode_d64v64.*bf16_general)$"


class CTensor(ctypes.Structure):
    """fae_tensor. It does not keep its memory alive."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("sizes", ctypes.c_int64 * 4),
        ("strides", ctypes.c_int64 * 4),
    )

    @classmethod
    def of(cls, tensor):
        if tensor is None:
            return cls()
        dtype = DTYPES[tensor.dtype]
        return cls(tensor.data_ptr(), dtype, tensor.ndim, tuple(tensor.shape), tensor.stride())


def shared_library():
    return Path(get_library_dir(), "libflashattn_ext.so")


def link_flags(library):
    return [library, f"-Wl,-rpath,{library.parent}"]


def compile_c(output, *arguments):
    compiler = shutil.which("cc")
    if compiler is None:
        pytest.skip("needs a C compiler")
    subprocess.run(
        [compiler, *STRICT_C99, f"-I{get_include()}", *arguments, "-o", output], check=True
    )
    return output


def library_for(family, kernels=CACHE_KERNELS):
    return simulator.Build().library(kernels) if family.simulator else shared_library()


def run_on(family, function, tensors):
    """`function()`, which gives the library the addresses of `tensors`."""
    return family.simulator.call(lambda _: function(), tensors) if family.simulator else function()
