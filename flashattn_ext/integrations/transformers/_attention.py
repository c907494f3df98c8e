"""What each attention layer of a transformers model calls."""

from typing import Any

import torch
from torch import Tensor, nn

from ... import flash_attn_func
from ._layouts import attend_packed, attend_padded, offsets_of_restarts
from ._mask import USE_SDPA

# Models forward all their keywords to every layer, so unknown ones are normal. These change the
# result, in ways that the kernels cannot follow.
_REFUSED = {
    "position_bias": "additive bias",
    "head_mask": "mask over heads",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float | None = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    deterministic: bool | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From (B, H, Nq, d) and (B, Hk, Nk, d) to (B, Nq, H, dv), and no attention weights."""
    _refuse_unsupported(kwargs)
    q, k, v = (x.transpose(1, 2) for x in _in_weight_dtype(module, query, key, value))
    causal = bool(module.is_causal if is_causal is None else is_causal)
    if causal and "sliding_window" not in kwargs:
        _check_no_hidden_window(module, k.shape[1])
    options: dict[str, Any] = {
        "dropout_p": dropout or 0.0,
        "softmax_scale": scaling,
        "causal": causal,
        "window_size": _window_size(kwargs.get("sliding_window")),
        "softcap": softcap or 0.0,
        "sinks": None if s_aux is None else s_aux.float(),
        "deterministic": deterministic,
    }

    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        if cu_seq_lens_q is None or cu_seq_lens_k is None or attention_mask is not None:
            raise ValueError(
                "cu_seq_lens_q and cu_seq_lens_k describe a batch without padding. "
                "Pass both of them, and no attention_mask."
            )
        return attend_packed(q, k, v, cu_seq_lens_q, cu_seq_lens_k, **options), None
    if attention_mask is not None:
        _check_mask(attention_mask, k)
        return attend_padded(q, k, v, attention_mask.bool(), **options), None
    if position_ids is not None and _may_be_packed(position_ids, q, k):
        offsets = offsets_of_restarts(position_ids, len(q))
        if offsets is not None:
            return attend_packed(q, k, v, offsets, offsets, **options), None
    return flash_attn_func(q, k, v, **options), None


def _may_be_packed(position_ids: Tensor, q: Tensor, k: Tensor) -> bool:
    """Keys from a cache or an encoder have positions of their own, and images have several axes."""
    return position_ids.ndim == 2 and 1 < position_ids.shape[1] == q.shape[1] == k.shape[1]


def _window_size(sliding_window: Any) -> tuple[int, int] | None:
    if sliding_window is None or isinstance(sliding_window, (tuple, list)):
        return sliding_window  # type: ignore[return-value]
    if sliding_window < 1:
        raise ValueError(f"sliding_window is {sliding_window}. Pass at least 1, or None.")
    return sliding_window - 1, sliding_window - 1  # transformers counts the query's own key


def _in_weight_dtype(module: nn.Module, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Norms and rotary tables kept in float32 widen some of a 16-bit model's q, k and v."""
    if torch.is_autocast_enabled(tensors[0].device.type):
        return tensors  # our functions cast them
    if all(x.dtype != torch.float32 for x in tensors):
        return tensors
    config: Any = getattr(module, "config", None)
    if getattr(config, "_is_quantized", False):
        dtype = config.dtype
    else:
        dtype = next((p.dtype for p in module.parameters() if p.ndim > 1), tensors[-1].dtype)
    return tuple(x.to(dtype) for x in tensors)


def _refuse_unsupported(kwargs: dict[str, Any]) -> None:
    for name, feature in _REFUSED.items():
        if kwargs.get(name) is not None:
            raise NotImplementedError(f"{name} is given, but faext has no {feature}. {USE_SDPA}")
    if kwargs.get("output_attentions"):
        raise NotImplementedError(
            "output_attentions is True, but faext never forms the attention weights. "
            'Load this model with attn_implementation="eager".'
        )


def _check_mask(mask: Tensor, k: Tensor) -> None:
    if mask.ndim != 2 or mask.is_floating_point():
        raise NotImplementedError(
            f"attention_mask is a {mask.dtype} tensor of shape {tuple(mask.shape)}, but faext has "
            'no arbitrary masks. Pass a (batch, seqlen) padding mask, or use "sdpa" or "eager".'
        )
    if mask.shape[0] != k.shape[0] or mask.shape[1] > k.shape[1]:
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, but there are {k.shape[0]} rows of "
            f"{k.shape[1]} keys. Pass one entry for each token."
        )


def _check_no_hidden_window(module: nn.Module, keys: int) -> None:
    """A few models put their window in the mask alone, where it does not reach us."""
    config = getattr(module, "config", None)
    window = getattr(config, "sliding_window", None)
    if not isinstance(window, int) or not 0 < window < keys:
        return
    layer_types, layer = getattr(config, "layer_types", None), getattr(module, "layer_idx", None)
    if not layer_types or layer is None or layer_types[layer] == "sliding_attention":
        raise NotImplementedError(
            f"config.sliding_window is {window} and there are {keys} keys, but "
            f"{type(module).__name__} does not pass its window on to faext. {USE_SDPA}"
        )
