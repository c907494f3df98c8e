"""Checks the arguments of `scaled_dot_product_attention`, under torch's names and in its layout."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import masks, scalars
from ..._core.describe import autocast, autocasts
from ..._core.problem import MAX_HEAD_DIM
from ..._core.validate import FLOAT_DTYPES, check_tensor

NAMES = ("query", "key", "value")
LAYOUT = "(..., heads, tokens, head_dim)"

Shape = tuple[int, ...]


class Call(NamedTuple):
    """Valid arguments, after autocast. The tensors are never nested ones."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    leading: Shape  # the result's axes before the tokens, of which the last is the heads
    dropout_p: float
    scale: float | None
    top_left: bool  # causal, and the first query meets the first key
    bottom_right: bool  # causal, and the last query meets the last key
    nested: tuple[Tensor, Tensor] | None  # the jagged query and key, whose values are above


def read(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Call:
    check_tensor("query", query, None)
    device = query.device
    check_tensor("key", key, device)
    check_tensor("value", value, device)
    nested = None
    if query.is_nested or key.is_nested or value.is_nested:
        _check_jagged(query, key, value, attn_mask)
        nested = (query, key)
        query, key, value = query.values(), key.values(), value.values()
    casts = autocasts(device)
    if casts:
        query, key, value = autocast((query, key, value))
    _check_dtypes(query, key, value)
    leading = _leading_axes(query, key, value, scalars.flag("enable_gqa", enable_gqa))

    top_left, bottom_right = scalars.flag("is_causal", is_causal), False
    if attn_mask is not None:
        scores = (*leading, query.shape[-2], key.shape[-2])
        if _is_causal_bias(attn_mask):
            bottom_right = _is_bottom_right(attn_mask, top_left, scores)
            top_left, attn_mask = not bottom_right, None
        else:
            attn_mask = _read_mask(attn_mask, query, scores, casts)
    if scale is not None:
        limit = scalars.MAX_FACTOR
        scale = scalars.real("scale", scale, -limit, limit, f"a number below {limit}, or None")
    dropout_p = _read_dropout(dropout_p)
    return Call(
        query, key, value, attn_mask, leading, dropout_p, scale, top_left, bottom_right, nested
    )


def check_head_sizes(call: Call) -> None:
    for name, tensor in (("query", call.query), ("value", call.value)):
        if not 1 <= tensor.shape[-1] <= MAX_HEAD_DIM:
            raise ValueError(
                f"{name} has head size {tensor.shape[-1]}. Pass a head size from 1 to "
                f"{MAX_HEAD_DIM}, or call torch's scaled_dot_product_attention."
            )


def ragged_axis(nested: Any) -> int:
    return nested._ragged_idx  # type: ignore[no-any-return]


def _check_jagged(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any) -> None:
    for name, tensor in zip(NAMES, (query, key, value), strict=True):
        if tensor.layout != torch.jagged:
            raise ValueError(
                f"{name} has layout {tensor.layout}, in a call with nested tensors. Make query, "
                "key and value all with layout=torch.jagged."
            )
        axis = ragged_axis(tensor)
        if axis != ragged_axis(query) or tensor.ndim != query.ndim or axis == tensor.ndim - 1:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}. Pass query, key and value as {LAYOUT}, "
                "with the same axis ragged, and not the last."
            )
        if tensor.shape[0] != query.shape[0]:
            raise ValueError(
                f"{name} has {tensor.shape[0]} sequences, but query has {query.shape[0]}. "
                "Give them the same: nested tensors do not broadcast."
            )
    has_holes = key.lengths() is not None or value.lengths() is not None  # type: ignore[attr-defined]
    if has_holes and key.shape[axis] != value.shape[axis]:
        raise ValueError(
            "key or value has holes, and they do not share their offsets and lengths. Build both "
            "from the same ones, or call contiguous() on both."
        )
    if attn_mask is not None:
        raise ValueError("attn_mask is given with nested tensors, which take none. Pass None.")


def _check_dtypes(query: Tensor, key: Tensor, value: Tensor) -> None:
    if query.dtype not in FLOAT_DTYPES:
        raise ValueError(
            f"query has dtype {query.dtype}. Pass float16 or bfloat16; on CPU, float32 and float64 "
            "work too."
        )
    if key.dtype != query.dtype or value.dtype != query.dtype:
        raise ValueError(
            f"query, key and value have dtypes {query.dtype}, {key.dtype} and {value.dtype}. "
            "Give all three one dtype."
        )


def _leading_axes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> Shape:
    q, k, v = shapes = tuple(query.shape), tuple(key.shape), tuple(value.shape)
    if min(len(q), len(k), len(v)) < 2 or k[-1] != q[-1] or v[-2] != k[-2]:
        raise ValueError(
            f"query, key and value have shapes {q}, {k} and {v}. Pass them as {LAYOUT}, where key "
            "has query's head size, and value has key's tokens."
        )
    leading = q[:-2]
    for name, shape in (("key", k), ("value", v)):
        axes = shape[:-2]
        if enable_gqa and axes and len(q) > 2:
            _check_group(name, axes[-1], q[-3])
            axes = (*axes[:-1], q[-3])
        broadcast = _broadcast(leading, axes)
        if broadcast is None:
            raise ValueError(
                f"query, key and value have shapes {shapes}, whose leading axes do not broadcast. "
                f"Pass them as {LAYOUT}, with enable_gqa=True if key and value have fewer heads."
            )
        leading = broadcast
    return leading


def _check_group(name: str, heads: int, heads_q: int) -> None:
    if heads != heads_q and (heads == 0 or heads_q % heads != 0):
        raise ValueError(
            f"{name} has {heads} heads, which does not divide the {heads_q} heads of query. Give "
            f"it a head count that divides it, and check that the layout is {LAYOUT}."
        )


def _broadcast(a: Shape, b: Shape) -> Shape | None:
    """`torch.broadcast_shapes` takes about as long as the rest of a call."""
    if len(a) == len(b) and a == b:
        return a
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    shape = tuple(y if x == 1 else x for x, y in zip(a, b, strict=True))
    return shape if masks.broadcasts(b, shape) else None


def _is_causal_bias(mask: Any) -> bool:
    if type(mask) is Tensor:
        return False
    from torch.nn.attention.bias import CausalBias  # here, because it is slow to import

    return isinstance(mask, CausalBias)


def _is_bottom_right(bias: Any, is_causal: bool, scores: Shape) -> bool:
    """As in torch, a square bias means is_causal, whatever the lengths of the call."""
    from torch.nn.attention.bias import CausalVariant

    if is_causal:
        raise ValueError("attn_mask is a CausalBias, and is_causal is True. Pass only one.")
    if bias.variant == CausalVariant.UPPER_LEFT or bias.seq_len_q == bias.seq_len_kv:
        return False
    if bias.seq_len_q != scores[-2] or bias.seq_len_kv != scores[-1]:
        raise ValueError(
            f"attn_mask is causal_lower_right({bias.seq_len_q}, {bias.seq_len_kv}), but this call "
            f"has {scores[-2]} queries and {scores[-1]} keys. Make one for these lengths."
        )
    return True


def _read_mask(mask: Tensor, query: Tensor, scores: Shape, casts: bool) -> Tensor:
    check_tensor("attn_mask", mask, query.device)
    if mask.is_nested or not masks.broadcasts(mask.shape, scores):
        found = "is nested" if mask.is_nested else f"has shape {tuple(mask.shape)}"
        raise ValueError(
            f"attn_mask {found}, and does not broadcast to this call's (..., heads, queries, keys) "
            f"= {scores}. Give each axis that size or 1, counting from the last."
        )
    if not (mask.requires_grad and torch.is_grad_enabled()):
        mask = masks.unexpanded(mask)  # or a cast or a reshape would write out the repeats
    if casts:
        (mask,) = autocast((mask,))
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise ValueError(
            f"attn_mask has dtype {mask.dtype}. Pass torch.bool, in which True keeps a key, or "
            f"values to add to the scores in torch.float32 or query's {query.dtype}."
        )
    return mask


def _read_dropout(value: Any) -> float:
    value = scalars.number("dropout_p", value)
    if isinstance(value, (int, float)) and value == 1:
        return 1.0
    return scalars.real("dropout_p", value, 0.0, 1.0, "a probability from 0 to 1")
