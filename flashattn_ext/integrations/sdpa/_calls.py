"""What stands in for torch's three ways into SDPA. Each takes torch's own as its first argument."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from ..._api import sdpa
from . import _reasons
from ._handle import count

Function = Callable[..., Any]


def dense(original: Function, *args: Any, **kwargs: Any) -> Any:
    """The aten op, whose first four arguments are its tensors."""
    reason = _reasons.for_types([x for x in args[:4] if x is not None])
    return _serve_or_pass_on(reason, original, args, kwargs)


def jagged(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Jagged nested tensors take a call before it reaches the dispatcher."""
    return _serve_or_pass_on(None, original, args, kwargs)


def causal_bias(
    original: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: CausalBias,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """So does a CausalBias. Where it means is_causal, it calls the aten op with that."""
    args = (query, key, value, attn_mask, *args)
    if attn_mask.variant == CausalVariant.UPPER_LEFT or attn_mask.seq_len_q == attn_mask.seq_len_kv:
        return original(*args, **kwargs)
    return _serve_or_pass_on(_reasons.for_types(args[:3]), original, args, kwargs)


def _serve_or_pass_on(
    reason: str | None, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if reason is None:
        try:
            call = sdpa.read(*args, **kwargs)
        except ValueError:
            reason = _reasons.INVALID
        else:
            reason = _reason_for(call)
    count(reason)
    return sdpa.run(call) if reason is None else original(*args, **kwargs)


def _reason_for(call: sdpa.Call) -> str | None:
    tensors = [x for x in (call.query, call.key, call.value, call.mask) if x is not None]
    reason = _reasons.for_kernels(call.query, call.query.shape[-1], call.value.shape[-1])
    return reason or _reasons.for_derivatives(tensors, call.dropout_p)
