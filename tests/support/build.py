"""What this installation has compiled. Tests of planning need that, but no GPU."""

import importlib.util

import pytest

from flashattn_ext._paths import build_info

IS_BUILT = importlib.util.find_spec("flashattn_ext._C") is not None

needs_build = pytest.mark.skipif(not IS_BUILT, reason="the CUDA extension is not built")


def built_capabilities():
    return build_info()["capabilities"]


def skip_unless_built_for(capability):
    """Machine code also runs on later minor versions of its major version."""
    if not any(c // 10 == capability // 10 and c <= capability for c in built_capabilities()):
        pytest.skip(f"not built for compute capability {capability / 10}")
