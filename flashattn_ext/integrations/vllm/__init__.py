"""The attention backend FAEXT of vLLM. docs/vllm.md has what it serves."""

import logging

OLDEST_VLLM = (0, 36)


def register() -> None:
    """The entry point, which vLLM calls in each of its processes. It only adds the name."""
    import vllm

    if vllm.__version_tuple__[:2] < OLDEST_VLLM:
        # An error would stop that vLLM from starting, whichever backend its user wants.
        message = "The backend FAEXT needs vLLM %d.%d or later, and this is %s."
        logging.getLogger(__name__).warning(message, *OLDEST_VLLM, vllm.__version__)
        return

    from vllm.v1.attention.backends.mla.prefill.registry import register_mla_prefill_backend
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if "FAEXT" in AttentionBackendEnum.__members__:
        return
    register_backend("FAEXT", f"{__name__}._selector.FaextSelector")
    register_mla_prefill_backend("FAEXT", f"{__name__}._mla_prefill.FaextMlaPrefill")
