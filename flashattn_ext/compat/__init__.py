"""Runs code that imports FlashAttention 2 or 3 on our kernels, once `install` has been called."""

import sys
import warnings

from .. import bert_padding
from . import _binding, _fa3, _fa3_private, _metadata, _private, _public, _rotary
from ._modules import imported_by_others, provide, provide_if_missing, provide_package

__all__ = ["install"]


def install() -> None:
    """Provides `flash_attn`, and FlashAttention 3's `flash_attn_interface`, in this process.

    Call it before importing the library that wants FlashAttention: most look for it only once.
    Nothing is written to disk, and a second call does nothing.

    Raises:
        RuntimeError: The real `flash_attn` has been imported already.
    """
    if imported := imported_by_others("flash_attn", "flash_attn_2_cuda"):
        raise RuntimeError(
            f"{imported} is already imported, as {sys.modules[imported]!r}. Call "
            "flashattn_ext.compat.install() before anything imports it."
        )
    if sys.modules.get("flash_attn") is not None:
        return

    _provide_version_2()
    distributions = [_metadata.VERSION_2]
    if imported := imported_by_others("flash_attn_interface", "flash_attn_3"):
        warnings.warn(
            f"{imported} is already imported, so FlashAttention 3 keeps its own kernels. Call "
            "flashattn_ext.compat.install() before anything imports it.",
            stacklevel=2,
        )
    else:
        _provide_version_3()
        distributions.append(_metadata.VERSION_3)
    # First, in case the real packages are installed.
    sys.meta_path.insert(0, _metadata.Finder(distributions))


def _provide_version_2() -> None:
    provide_package("flash_attn", __version__=_metadata.VERSION_2.number, **_public.FUNCTIONS)
    binding = provide("flash_attn_2_cuda", **_binding.FUNCTIONS)
    interface = _public.FUNCTIONS | _private.FUNCTIONS
    provide("flash_attn.flash_attn_interface", flash_attn_gpu=binding, **interface)
    padding = {name: getattr(bert_padding, name) for name in bert_padding.__all__}
    provide("flash_attn.bert_padding", **padding)
    # The real ones need no compiled module, and have more in them.
    provide_if_missing("flash_attn.layers.rotary", **_rotary.LAYERS)
    provide_if_missing("flash_attn.ops.triton.rotary", apply_rotary=_rotary.apply_rotary)


def _provide_version_3() -> None:
    interface = _fa3.FUNCTIONS | _fa3_private.FUNCTIONS
    provide("flash_attn_interface", **interface)
    provide_package("flash_attn_3", __version__=_metadata.VERSION_3.number)
    provide("flash_attn_3.flash_attn_interface", **interface)
