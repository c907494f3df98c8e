"""Puts our backends in the place of SGLang's, and makes sure that SGLang then builds no other."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import sglang

import flashattn_ext

# The plugin overrides private methods, which any release may change.
VERSION = "1.0.1"

_SETUP = "sglang.srt.model_executor.model_runner_components.attention_backend_setup"

logger = logging.getLogger(__name__)


def install() -> None:
    if sglang.__version__.partition("+")[0] != VERSION:
        raise RuntimeError(
            f"SGLang is at {sglang.__version__}, and the plugin is made for {VERSION}. "
            f"Install sglang=={VERSION}."
        )
    # These imports may fail with any other version.
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    from . import _hooks
    from ._backend import Backend
    from ._images import init_chunked_prefill
    from ._settings import check_server_args

    _hooks.replace_base(Backend)
    # SGLang's own factory refuses the GPUs that FlashAttention 3 lacks, such as Blackwell.
    register_attention_backend("fa3")(Backend)
    _hooks.wrap("sglang.srt.server_args.ServerArgs.check_server_args", check_server_args)
    _hooks.wrap(f"{_SETUP}._build_full_attention_backend_from_str", _build)
    _hooks.wrap(
        "sglang.srt.managers.scheduler.Scheduler.init_chunked_prefill", init_chunked_prefill
    )


def _build(original: Callable[..., Any], *, backend_str: str, **arguments: Any) -> Any:
    """A model's own code, or another plugin, can put any class under a name that we serve."""
    from ._backend import Backend

    ours = _install_sparse() if backend_str == "dsa" else Backend
    backend = original(backend_str=backend_str, **arguments)
    if not isinstance(backend, ours):
        raise RuntimeError(
            f"FLASHATTN_EXT_SGLANG is 1, but for the attention backend {backend_str!r} SGLang "
            f"built a {type(backend).__name__}, which does not run on flashattn_ext. Pass "
            "--attention-backend fa3, or unset the variable."
        )
    logger.info(
        "The attention backend %r runs on flashattn_ext %s.", backend_str, flashattn_ext.__version__
    )
    return backend


@functools.cache
def _install_sparse() -> type:
    """SGLang's module for sparse MLA imports kernel libraries that no other model needs."""
    from . import _hooks
    from ._sparse import SparseBackend

    _hooks.replace_base(SparseBackend)
    return SparseBackend
