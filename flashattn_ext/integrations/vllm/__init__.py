"""The attention backend FAEXT of vLLM. docs/vllm.md has what it serves."""

import logging
from enum import Enum

NAME = "FAEXT"
OLDEST_VLLM = (0, 36)


def register() -> None:
    """The entry point, which vLLM calls in each of its processes. It only adds the name."""
    import vllm

    if vllm.__version_tuple__[:2] < OLDEST_VLLM:
        # An error would stop that vLLM from starting, whichever backend its user wants.
        message = "The backend FAEXT needs vLLM %d.%d or later, and this is %s."
        logging.getLogger(__name__).warning(message, *OLDEST_VLLM, vllm.__version__)
        return

    from vllm.v1.attention.backends import registry
    from vllm.v1.attention.backends.mla.prefill import registry as prefill

    if NAME in registry.AttentionBackendEnum.__members__:
        return
    registry.register_backend(NAME, f"{__name__}._selector.FaextSelector")
    prefill.register_mla_prefill_backend(NAME, f"{__name__}._mla_prefill.FaextMlaPrefill")
    # vLLM pickles its config for each process that it spawns, which reads that before it loads any
    # plugin. So these names, once pickled, must be able to add themselves.
    for backends in (registry.AttentionBackendEnum, prefill.MLAPrefillBackendEnum):
        backends[NAME].__reduce_ex__ = lambda _, backends=backends: (_our_member, (backends,))


def _our_member(backends: type[Enum]) -> Enum:
    register()
    return backends[NAME]
