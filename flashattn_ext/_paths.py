"""Where the C library and its header lie, for programs that link them."""

from pathlib import Path

from ._extension import build_info


def get_include() -> str:
    """The folder that holds `flashattn_ext.h`."""
    return _folder_of("include", "flashattn_ext.h")


def get_library_dir() -> str:
    """The folder that holds `libflashattn_ext.so`, `libflashattn_ext.a` and the CMake package."""
    return _folder_of("lib", "libflashattn_ext.so")


def _folder_of(folder: str, name: str) -> str:
    path = Path(__file__).absolute().parent / folder / name
    if not path.exists():
        reason = build_info()["reason"].rstrip(".") or f"{path} is missing"
        raise NotImplementedError(
            f"This install of flashattn_ext has no C library: {reason}. Put the CUDA toolkit's "
            "nvcc on PATH and run `pip install --force-reinstall --no-deps .` in the source tree."
        )
    return str(path.parent)
