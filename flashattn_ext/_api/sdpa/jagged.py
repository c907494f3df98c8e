"""Runs a Call of jagged nested tensors, whose values are packed sequences already."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..varlen import flash_attn_varlen_func
from . import dense
from .arguments import Call, ragged_axis


class Sequences(NamedTuple):
    offsets: Tensor
    lengths: Tensor | None  # None if each sequence reaches to the next offset

    @staticmethod
    def of(nested: Any) -> "Sequences":
        lengths = nested.lengths()
        return Sequences(nested.offsets().int(), None if lengths is None else lengths.int())

    def counts(self) -> Tensor:
        return self.offsets.diff() if self.lengths is None else self.lengths


def attend(call: Call, query: Any, key: Any) -> Tensor:
    """`query` and `key` are the nested tensors whose values `call` holds."""
    # Here, because it is slow to import.
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

    axis = ragged_axis(query)
    # If the ragged axis is not the tokens, it is one more batch axis of the values.
    values = _attend_varlen(call, query, key) if axis == query.ndim - 2 else dense.attend(call)
    # torch.nested.nested_tensor_from_jagged calls this, but refuses to while it is being traced.
    return nested_view_from_values_offsets_lengths(  # type: ignore[no-any-return]
        values,
        query.offsets(),
        query.lengths(),
        ragged_idx=axis,
        min_seqlen=query._maybe_min_seqlen,
        max_seqlen=query._maybe_max_seqlen,
    )


def _attend_varlen(call: Call, query: Tensor, key: Tensor) -> Tensor:
    """All axes between the sequences and their tokens count as heads."""
    qkv = [x.flatten(0, 1).transpose(0, 1) for x in dense.with_one_batch_axis(call)]
    queries, keys = Sequences.of(query), Sequences.of(key)
    # Ragged sizes are equal only if they come from the same offsets, and so need no reading.
    if call.top_left and query.shape[-2] != key.shape[-2]:
        out = _attend_top_left(call, qkv, queries, keys)
    else:
        out = _attend(call, qkv, queries, keys, causal=call.top_left)
    return out.view(out.shape[0], *call.leading, out.shape[2]).movedim(0, -2)


def _attend_top_left(call: Call, qkv: list[Tensor], queries: Sequences, keys: Sequences) -> Tensor:
    """A sequence's first queries and keys form a causal square. Any later query sees every key.

    Each part gets a call, which gives zeros to the queries of the other.
    """
    counts = queries.counts()
    side = torch.minimum(counts, keys.counts())
    first_keys = Sequences(keys.offsets, side)
    square = _attend(call, qkv, Sequences(queries.offsets, side), first_keys, causal=True)
    later = Sequences(queries.offsets + torch.nn.functional.pad(side, (0, 1)), counts - side)
    return square + _attend(call, qkv, later, first_keys, causal=False)


def _attend(
    call: Call, qkv: list[Tensor], queries: Sequences, keys: Sequences, causal: bool
) -> Tensor:
    q, k, v = qkv
    return flash_attn_varlen_func(  # type: ignore[no-any-return]
        q,
        k,
        v,
        queries.offsets,
        keys.offsets,
        dropout_p=call.dropout_p,
        softmax_scale=call.scale,
        causal=causal,
        seqused_q=queries.lengths,
        seqused_k=keys.lengths,
    )
