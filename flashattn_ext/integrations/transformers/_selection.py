"""Which keys a layer's queries see, from its mask and from its other arguments."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.masks import broadcasts
from ._documents import (
    describes,
    documents_of_offsets,
    documents_of_restarts,
    same_document,
)
from ._errors import unsupported
from ._layer import check_documents_stay_apart, is_cross_attention, layer_layout
from ._layouts import Dense, Layout, Packed, hides_nothing
from ._planning import documents_layout
from ._prepared import PreparedMask
from ._rule import Window

Offsets = tuple[Tensor, Tensor]


def tensor_if_needed(
    module: nn.Module,
    mask: PreparedMask | Tensor | None,
    q: Tensor,
    k: Tensor,
    indices: Tensor | None,
) -> PreparedMask | Tensor | None:
    """A prepared mask stays one if its layout serves this layer."""
    if isinstance(mask, Tensor) and indices is not None and marks_padding(mask):
        raise unsupported("indices is given with a padding mask, rather than one of four axes")
    if not isinstance(mask, PreparedMask):
        return mask
    if mask.was_edited():
        return mask.dense()
    batch, _, queries, keys = mask.shape
    # A mask of one query stands for any number, as it does in eager attention.
    fits = batch == k.size(0) and keys == k.size(1) and (queries == 1 or queries == q.size(1))
    if indices is None and (fits or hides_nothing(mask.layout)):
        return mask
    if not broadcasts(mask.shape, (len(k), 1, q.shape[1], k.shape[1])):
        raise unsupported(
            f"The attention_mask has shape {tuple(mask.shape)}, but {type(module).__name__} has "
            f"{len(k)} rows of {q.shape[1]} queries and {k.shape[1]} keys. Either the mask that "
            "you passed lacks an entry for each token, or the layer adds keys of its own, which "
            "faext cannot mask"
        )
    return mask.request.evaluate()


def prepared_layout(
    mask: PreparedMask, position_ids: Tensor | None, offsets: Offsets | None, q: Tensor, k: Tensor
) -> Layout:
    if offsets is not None and mask.request.documents is None:
        return _split_at_offsets(mask.layout, offsets)
    if not mask.may_be_packed or position_ids is None:
        return mask.layout
    layout = _split_at_restarts(mask.layout, position_ids, q, k)
    if not torch.compiler.is_compiling():
        # Keeping the result spares the later layers the wait for the GPU.
        mask.layout, mask.may_be_packed = layout, False
    return layout


def own_layout(
    module: nn.Module,
    window: Window,
    padding: Tensor | None,
    position_ids: Tensor | None,
    offsets: Offsets | None,
    q: Tensor,
    k: Tensor,
) -> Layout:
    layout = Dense(window) if padding is None else layer_layout(window, padding, q, k)
    if offsets is not None:
        return _split_at_offsets(layout, offsets)
    if padding is not None or (window.right != 0 and is_cross_attention(module)):
        return layout
    if window.right == 0 and position_ids is None:
        check_documents_stay_apart(module, q, k, None)
    return _split_at_restarts(layout, position_ids, q, k)


def bool_mask(
    module: nn.Module,
    mask: Tensor | None,
    indices: Tensor | None,
    offsets: Offsets | None,
    q: Tensor,
    k: Tensor,
) -> Tensor | None:
    """The `attn_mask` of a layer that is given a tensor as its mask, or `indices`."""
    parts = [] if indices is None else [_selected(indices, k.shape[1])]
    if isinstance(mask, Tensor) and not mask.is_floating_point():
        parts.append(mask.to(q.device))
    elif not isinstance(mask, Tensor | None):
        return mask  # a BlockMask of FlexAttention, which transformers hands on as it is
    if 1 < q.shape[1] <= k.shape[1] and not is_cross_attention(module):
        if offsets is None:
            check_documents_stay_apart(module, q, k, mask)
        elif q.shape[1] == k.shape[1]:  # only the model knows the documents of keys that it adds
            documents = documents_of_offsets(offsets[0].to(q.device), len(q), q.shape[1])
            parts.append(same_document(documents, k.shape[1]))
    return functools.reduce(operator.and_, parts) if parts else None


def keys_of_blocks(module: Any, blocks: Tensor, mask: PreparedMask | None, q: Tensor) -> Tensor:
    """From the blocks of each KV head, (B, Hk, Nq, n), to `indices` for each query head."""
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if mask is None or size is None:
        raise unsupported("block_indices is given without a mask, or without the blocks' size")
    if mask.request.documents is not None:
        raise unsupported("The batch is packed, but block_indices counts keys from the row's start")
    keys = blocks[..., None] * size + torch.arange(size, device=blocks.device)
    return keys.flatten(-2).repeat_interleave(q.shape[2] // blocks.shape[1], dim=1)


def _selected(indices: Tensor, keys: int) -> Tensor:
    """From (B, Nq, n) or (B, H, Nq, n) to a bool mask. An index outside the keys fills a list."""
    slots = indices.long().where((indices >= 0) & (indices < keys), keys)
    selected = slots.new_zeros((*slots.shape[:-1], keys + 1), dtype=torch.bool)
    selected = selected.scatter_(-1, slots, True)[..., :keys]
    return selected[:, None] if selected.ndim == 3 else selected


def _split_at_offsets(layout: Layout, offsets: Offsets) -> Layout:
    if (isinstance(layout, Dense) and layout.is_plain) or hides_nothing(layout):
        return Packed(layout.window, *offsets)
    raise ValueError(
        "cu_seq_lens_q and cu_seq_lens_k describe a batch without padding, but the mask "
        "hides some of its keys. Pass no attention_mask, and no static cache."
    )


def _split_at_restarts(layout: Layout, position_ids: Tensor | None, q: Tensor, k: Tensor) -> Layout:
    if position_ids is None or not (isinstance(layout, Dense) and layout.is_plain):
        return layout
    # Keys from a cache or an encoder have positions of their own.
    if not (1 < q.shape[1] == k.shape[1] and describes(position_ids, len(q), q.shape[1])):
        return layout
    documents = documents_of_restarts(position_ids)
    return layout if documents is None else documents_layout(layout.window, documents, len(q))


def marks_padding(mask: Tensor) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 2 and not mask.is_floating_point()
