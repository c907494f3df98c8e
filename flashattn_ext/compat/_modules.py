"""Puts modules in `sys.modules` under another project's names."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

ORIGIN = "flashattn_ext.compat"


def imported_by_others(*names: str) -> str | None:
    """The first of these modules that is imported, and is not ours."""
    for name in names:
        module = sys.modules.get(name)
        if module is not None and getattr(module.__spec__, "origin", None) != ORIGIN:
            return name
    return None


def provide(name: str, **contents: Any) -> ModuleType:
    return _register(ModuleSpec(name, loader=None, origin=ORIGIN), contents)


def provide_package(name: str, **contents: Any) -> None:
    """The submodules of an installed package of that name can still be imported."""
    installed = find_spec(name)
    spec = ModuleSpec(name, loader=None, origin=ORIGIN)
    spec.submodule_search_locations = list(
        getattr(installed, "submodule_search_locations", None) or []
    )
    _register(spec, contents)


def provide_if_missing(name: str, **contents: Any) -> None:
    """For a module within a provided package. An installed one is found without being imported."""
    top, *inner = name.split(".")
    for depth in range(1, len(inner) + 1):
        prefix = ".".join([top, *inner[:depth]])
        paths = (Path(folder, *inner[:depth]) for folder in sys.modules[top].__path__)
        is_installed = any(path.is_dir() or path.with_suffix(".py").is_file() for path in paths)
        if not is_installed and prefix not in sys.modules:
            spec = ModuleSpec(prefix, loader=None, origin=ORIGIN, is_package=prefix != name)
            _register(spec, contents if prefix == name else {})


def _register(spec: ModuleSpec, contents: dict[str, Any]) -> ModuleType:
    module = sys.modules[spec.name] = module_from_spec(spec)
    vars(module).update(contents)
    parent, _, child = spec.name.rpartition(".")
    if parent in sys.modules:
        setattr(sys.modules[parent], child, module)
    return module
