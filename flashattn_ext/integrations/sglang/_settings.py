"""Refuses the settings that the plugin does not serve, before SGLang loads any weights."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import (
    attention_backends_of,
    resolved_view,
    use_mla_backend,
)

_BACKENDS = ("fa3", "fa4")
# Under the name "fa4", SGLang's MLA layers cannot decode on most GPUs.
_MLA_BACKENDS = ("fa3", "dsa")
_CACHE_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3")


def check_server_args(original: Callable[[Any], None], server_args: Any) -> None:
    original(server_args)
    settings = resolved_view(server_args)
    # This comes first, since SGLang answers some cache dtypes with a change of backend.
    _require("--kv-cache-dtype", settings.kv_cache_dtype, _CACHE_DTYPES)
    backends = attention_backends_of(settings)
    served = _MLA_BACKENDS if use_mla_backend(server_args) else _BACKENDS
    for backend in backends:
        _require("--attention-backend", backend, served)
    if draft := settings.speculative_draft_attention_backend:
        _require("--speculative-draft-attention-backend", draft, (*_BACKENDS, "dsa"))
    if "dsa" in (*backends, draft):
        _require("--dsa-prefill-backend", settings.dsa_prefill_backend, ("fa3",))
        _require("--dsa-decode-backend", settings.dsa_decode_backend, ("fa3",))


def _require(option: str, value: str, served: tuple[str, ...]) -> None:
    if value not in served:
        raise ValueError(
            f"FLASHATTN_EXT_SGLANG is 1, but {option} is {value!r}. For this model flashattn_ext "
            f"serves {' or '.join(served)}. Pass {option} {served[0]}, or unset the variable."
        )
