"""Builds the compiled parts. The metadata is in pyproject.toml and the logic in build_support/."""

import sys
from pathlib import Path

from setuptools import Extension, setup

# pip's build backend does not put the project on the import path.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from build_support.command import BuildKernels

setup(
    # Not a CUDAExtension, which would link libtorch. BuildKernels finds the sources.
    ext_modules=[Extension("flashattn_ext._C", sources=[])],
    cmdclass={"build_ext": BuildKernels},
)
