"""The two ways in which a build can end without kernels."""

from setuptools.errors import BaseError


class BuildError(BaseError):
    """Stops the install. setuptools prints the message without a traceback."""


class NoCudaError(Exception):
    """This machine cannot use the kernels, so the install goes on with the CPU path alone."""
