"""What the build puts into the package's folder: the C library, its header, and a record."""

import json
from pathlib import Path
from typing import Any


def get_include() -> str:
    """The folder that holds `flashattn_ext.h`."""
    return _folder_of("include", "flashattn_ext.h")


def get_library_dir() -> str:
    """The folder that holds `libflashattn_ext.so`, `libflashattn_ext.a` and the CMake package."""
    return _folder_of("lib", "libflashattn_ext.so")


def build_info() -> dict[str, Any]:
    """What setup.py recorded: `cuda`, `reason`, `nvcc` and `capabilities`."""
    path = Path(__file__).with_name("_build_info.json")
    if not path.exists():
        reason = f"{path.parent} is a source tree that has not been built"
        return {"cuda": False, "reason": reason, "nvcc": "", "capabilities": []}
    info: dict[str, Any] = json.loads(path.read_text())
    return info


def _folder_of(folder: str, name: str) -> str:
    path = Path(__file__).absolute().parent / folder / name
    if not path.exists():
        reason = build_info()["reason"].rstrip(".") or f"{path} is missing"
        raise NotImplementedError(
            f"This install of flashattn_ext has no C library: {reason}. Put the CUDA toolkit's "
            "nvcc on PATH and run `pip install --force-reinstall --no-deps .` in the source tree."
        )
    return str(path.parent)
