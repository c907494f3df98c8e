"""Changes to SGLang that take effect at once, or raise.

SGLang's `HookRegistry.register` puts a hook off until all plugins have loaded, and only logs one
that fails. These functions call the step that applies it.
"""

import inspect
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookSource, HookType

_SOURCE = HookSource("flashattn_ext", "flashattn_ext")


def wrap(target: str, hook: Callable[..., Any]) -> None:
    """Sends calls of the function at the dotted path `target` to `hook(original, *arguments)`."""
    HookRegistry._apply_target(target, [(HookType.AROUND, hook, _SOURCE)])


def replace(target: str, replacement: Callable[..., Any]) -> None:
    HookRegistry._apply_target(target, [(HookType.REPLACE, replacement, _SOURCE)])


def replace_base(subclass: type) -> None:
    """Makes SGLang build `subclass` wherever it would build its base class."""
    (base,) = subclass.__bases__
    for name, _ in inspect.getmembers(subclass, inspect.isfunction):
        # SGLang would never call such a method, and would go on to its own kernels.
        if not hasattr(base, name):
            raise AttributeError(f"SGLang's {base.__name__} has no method {name} to override.")
    replace(f"{base.__module__}.{base.__name__}", subclass)
