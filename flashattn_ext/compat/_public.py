"""FlashAttention's public functions: ours, with `s_aux` as a second name for `sinks`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._api import dense, kvcache, varlen


def _with_s_aux(function: Callable[..., Any]) -> Callable[..., Any]:
    """transformers silently drops a model's sinks unless it finds `s_aux` in the signature."""

    @functools.wraps(function)
    def wrapper(*args: Any, s_aux: Tensor | None = None, **kwargs: Any) -> Any:
        if s_aux is not None:
            if kwargs.get("sinks") is not None:
                raise ValueError("s_aux and sinks are both given, but mean the same. Pass one.")
            kwargs["sinks"] = s_aux
        return function(*args, **kwargs)

    signature = inspect.signature(function)
    s_aux = signature.parameters["sinks"].replace(name="s_aux")
    parameters = [*signature.parameters.values(), s_aux]
    wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return wrapper


FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        _with_s_aux(dense.flash_attn_func),
        _with_s_aux(dense.flash_attn_kvpacked_func),
        _with_s_aux(dense.flash_attn_qkvpacked_func),
        _with_s_aux(varlen.flash_attn_varlen_func),
        _with_s_aux(varlen.flash_attn_varlen_kvpacked_func),
        _with_s_aux(varlen.flash_attn_varlen_qkvpacked_func),
        _with_s_aux(kvcache.flash_attn_with_kvcache),
    )
}
