"""What each attention layer of a transformers model calls."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.describe import autocast, autocasts
from ..._core.problem import MAX_HEAD_DIM
from ._documents import given_offsets
from ._errors import unsupported
from ._layer import cached_window, layer_window
from ._layouts import Dense
from ._prepared import PreparedMask
from ._rule import Window
from ._selection import (
    bool_mask,
    keys_of_blocks,
    marks_padding,
    own_layout,
    prepared_layout,
    tensor_if_needed,
)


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
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    deterministic: bool | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From (B, H, Nq, d) and (B, Hk, Nk, d) to (B, Nq, H, dv), and no attention weights.

    Where the model has built a mask, this ignores `is_causal` and `sliding_window`, as eager does.
    `s_aux` has a sink for each head, and `sinks` one for each query. `indices` lists the keys that
    each query may see, and `block_indices` blocks of them.
    """
    _refuse_unsupported(kwargs)
    if (head_dim := max(query.shape[-1], value.shape[-1])) > MAX_HEAD_DIM:
        raise unsupported(f"The head size is {head_dim}, but faext takes at most {MAX_HEAD_DIM}")
    query, key, value = _in_weight_dtype(module, query, key, value)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if q.size(0) == 1 and k.size(0) > 1:  # learned queries that serve the whole batch
        q = q.expand(len(k), -1, -1, -1)

    if block_indices is not None and not isinstance(attention_mask, Tensor):
        indices = keys_of_blocks(module, block_indices, attention_mask, q)
    if "write_index" in kwargs:  # a step of continuous batching
        sliding_window = cached_window(module)

    offsets = given_offsets(cu_seq_lens_q, cu_seq_lens_k)
    if offsets is not None:
        position_ids = None  # the offsets say the same, without a wait for the GPU
    mask, bias = tensor_if_needed(module, attention_mask, q, k, indices), position_bias
    if isinstance(mask, PreparedMask):
        layout = prepared_layout(mask, position_ids, offsets, q, k)
    elif indices is None and (mask is None or marks_padding(mask)):
        window = layer_window(module, is_causal, sliding_window)
        layout = own_layout(module, window, mask, position_ids, offsets, q, k)
    else:
        window = layer_window(module, is_causal, sliding_window) if mask is None else Window()
        layout = Dense(window, bool_mask(module, mask, indices, offsets, q, k))
        if isinstance(mask, Tensor) and mask.is_floating_point():
            bias = mask if bias is None else bias + mask

    options = {
        "dropout_p": dropout or 0.0,
        "softmax_scale": scaling,
        "softcap": softcap or 0.0,
        "sinks": None if s_aux is None else s_aux.float(),
        "deterministic": deterministic,
    }
    if bias is not None:
        layout, options["attn_bias"] = layout.as_dense(q, k), _as_bias(bias, q)
    if sinks is None:
        return layout.attend(q, k, v, **options), None
    out, lse = layout.as_dense(q, k).attend(q, k, v, return_lse=True, **options)
    keys_share = (lse[..., None] - sinks).sigmoid()  # of the weight, beside the sink
    return (out * keys_share.transpose(1, 2)).to(out.dtype), None


def _as_bias(bias: Tensor, q: Tensor) -> Tensor:
    bias = bias.to(q.device)
    if bias.dtype in (q.dtype, torch.float32):
        return bias
    return bias.float().masked_fill(bias == torch.finfo(bias.dtype).min, -math.inf)


def _in_weight_dtype(module: nn.Module, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Norms and rotary tables kept in float32 widen some of a 16-bit model's q, k and v."""
    if torch._C._is_any_autocast_enabled() and autocasts(tensors[0].device):
        return tuple(autocast(tensors))
    if torch.float32 not in [x.dtype for x in tensors]:
        return tensors
    config: Any = getattr(module, "config", None)
    if getattr(config, "_is_quantized", False):
        dtype = config.dtype
    else:
        dtype = next((p.dtype for p in module.parameters() if p.ndim > 1), tensors[-1].dtype)
    return tuple(x.to(dtype) for x in tensors)


def _refuse_unsupported(kwargs: dict[str, Any]) -> None:
    """Models forward all their keywords to every layer, so unknown ones are normal."""
    if kwargs.get("head_mask") is not None:
        raise unsupported("head_mask is given, but faext has no mask over heads")
    if kwargs.get("output_attentions"):
        raise NotImplementedError(
            "output_attentions is True, but faext never forms the attention weights. "
            'Load this model with attn_implementation="eager".'
        )
