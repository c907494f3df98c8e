"""Runs code that imports `flash_attn` on our kernels, once `install` has been called."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from .. import bert_padding
from . import _metadata, _private, _public

__all__ = ["install"]


def install() -> None:
    """Provides `flash_attn` in this process. Nothing is written to disk.

    Call it before importing the library that wants FlashAttention: most look for it only once.
    A second call does nothing.

    Raises:
        RuntimeError: The real package has been imported already.
    """
    for name in ("flash_attn", "flash_attn_2_cuda"):
        module = sys.modules.get(name)
        if module is not None and getattr(module.__spec__, "origin", None) != __name__:
            raise RuntimeError(
                f"{name} is already imported, as {module!r}. Call flashattn_ext.compat.install() "
                "before anything imports it."
            )
    if sys.modules.get("flash_attn") is not None:
        return

    interface = _public.FUNCTIONS | _private.FUNCTIONS
    padding = {name: getattr(bert_padding, name) for name in bert_padding.__all__}
    package = _provide(
        "flash_attn",
        __path__=[],
        __version__=_metadata.VERSION,
        flash_attn_interface=_provide("flash_attn.flash_attn_interface", **interface),
        bert_padding=_provide("flash_attn.bert_padding", **padding),
        **_public.FUNCTIONS,
    )
    assert package.__spec__ is not None
    package.__spec__.submodule_search_locations = []
    _provide("flash_attn_2_cuda", varlen_bwd=_private.varlen_bwd)
    sys.meta_path.insert(0, _metadata.Finder())  # first, in case the real package is installed


def _provide(name: str, **contents: Any) -> ModuleType:
    module = module_from_spec(ModuleSpec(name, loader=None, origin=__name__))
    vars(module).update(contents)
    sys.modules[name] = module
    return module
