"""What each attention layer of a transformers model calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.validate import MAX_HEAD_DIM
from ._documents import describes, given_offsets, offsets_of_restarts
from ._errors import unsupported
from ._layer import check_call_is_not_packed, is_cross_attention, layer_layout, layer_window
from ._layouts import Layout, Packed, Unpadded
from ._prepared import PreparedMask

# Models forward all their keywords to every layer, so unknown ones are normal. These change the
# result, in ways that the kernels cannot follow.
_REFUSED = {
    "position_bias": "additive bias",
    "head_mask": "mask over heads",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "sinks": "sinks that differ from token to token",
}


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: PreparedMask | Tensor | None = None,
    dropout: float | None = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | Sequence[int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    deterministic: bool | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From (B, H, Nq, d) and (B, Hk, Nk, d) to (B, Nq, H, dv), and no attention weights.

    Where the model has built a mask, this ignores `is_causal` and `sliding_window`, as eager does.
    """
    _refuse_unsupported(kwargs)
    if (head_dim := max(query.shape[-1], value.shape[-1])) > MAX_HEAD_DIM:
        raise unsupported(f"The head size is {head_dim}, but faext takes at most {MAX_HEAD_DIM}")
    q, k, v = (x.transpose(1, 2) for x in _in_weight_dtype(module, query, key, value))
    if len(q) == 1 and len(k) > 1:  # learned queries that serve the whole batch
        q = q.expand(len(k), -1, -1, -1)

    offsets = given_offsets(cu_seq_lens_q, cu_seq_lens_k)
    if offsets is not None:
        position_ids = None  # the offsets say the same, without a wait for the GPU
    if attention_mask is None:
        window = layer_window(module, is_causal, sliding_window)
        if window.right != 0 and is_cross_attention(module):
            position_ids = None
        if window.right == 0 and offsets is None and position_ids is None:
            check_call_is_not_packed(module, q)
        layout = _split_at_restarts(Unpadded(window), position_ids, q, k)
    elif isinstance(attention_mask, Tensor) and _marks_padding(attention_mask):
        window = layer_window(module, is_causal, sliding_window)
        layout = layer_layout(window, attention_mask, q, k)
    else:
        mask = _checked_mask(module, attention_mask, q, k)
        if mask.may_be_packed and position_ids is not None:
            # Keeping the result spares the later layers the wait for the GPU.
            mask.layout = _split_at_restarts(mask.layout, position_ids, q, k)
            mask.may_be_packed = False
        layout = mask.layout
    if offsets is not None:
        layout = _split_at_offsets(layout, *offsets)

    options = {
        "dropout_p": dropout or 0.0,
        "softmax_scale": scaling,
        "softcap": softcap or 0.0,
        "sinks": None if s_aux is None else s_aux.float(),
        "deterministic": deterministic,
    }
    return layout.attend(q, k, v, **options), None


def _split_at_offsets(layout: Layout, offsets_q: Tensor, offsets_k: Tensor) -> Layout:
    if isinstance(layout, Unpadded):
        return Packed(layout.window, offsets_q, offsets_k)
    if isinstance(layout, Packed):
        return layout  # the mask was made with these offsets
    raise ValueError(
        "cu_seq_lens_q and cu_seq_lens_k describe a batch without padding, but the mask "
        "hides some of its keys. Pass no attention_mask, and no static cache."
    )


def _split_at_restarts(layout: Layout, position_ids: Tensor | None, q: Tensor, k: Tensor) -> Layout:
    # Keys from a cache or an encoder have positions of their own.
    if position_ids is None or not isinstance(layout, Unpadded) or not 1 < q.shape[1] == k.shape[1]:
        return layout
    if not describes(position_ids, len(q), q.shape[1]):
        return layout
    offsets = offsets_of_restarts(position_ids, len(q))
    return layout if offsets is None else Packed(layout.window, offsets, offsets)


def _marks_padding(mask: Tensor) -> bool:
    return mask.ndim == 2 and not mask.is_floating_point()


def _checked_mask(
    module: nn.Module, mask: PreparedMask | Tensor, q: Tensor, k: Tensor
) -> PreparedMask:
    layer = type(module).__name__
    if not isinstance(mask, PreparedMask) or mask.was_edited():
        raise unsupported(
            f"The attention_mask of {layer} is a tensor of shape {tuple(mask.shape)} that the "
            "model or its caller filled in, but faext has no arbitrary masks"
        )
    batch, _, queries, keys = mask.shape
    layout = mask.layout
    if isinstance(layout, Unpadded):
        fits = layout.window.is_unbounded or (queries, keys) == (q.shape[1], k.shape[1])
    else:  # a mask of one query stands for any number, as it does in eager attention
        fits = (batch, keys) == k.shape[:2] and queries in (1, q.shape[1])
    if not fits:
        raise unsupported(
            f"The attention_mask has shape {tuple(mask.shape)}, but {layer} has {len(k)} rows of "
            f"{q.shape[1]} queries and {k.shape[1]} keys. Either the mask that you passed lacks "
            "an entry for each token, or the layer adds keys of its own, which faext cannot mask"
        )
    return mask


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
            raise unsupported(f"{name} is given, but faext has no {feature}")
    if kwargs.get("output_attentions"):
        raise NotImplementedError(
            "output_attentions is True, but faext never forms the attention weights. "
            'Load this model with attn_implementation="eager".'
        )
