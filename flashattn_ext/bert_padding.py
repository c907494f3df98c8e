"""Between padded batches and the packed sequences that the varlen functions take.

All the functions are differentiable.
"""

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows `indices` of `input`: (len(indices), ...)."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`index_first_axis`, and `input` itself for a residual connection."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros of shape (first_axis_dim, ...), with `values` in the rows `indices`."""
    zeros = values.new_zeros((first_axis_dim, *values.shape[1:]))
    return zeros.index_copy_(0, indices.long(), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of a padded batch. The result's size depends on the mask, so this waits for
    the GPU.

    Args:
        hidden_states: (B, N, ...).
        attention_mask: (B, N), non-zero for the tokens to keep.
        unused_mask: (B, N), non-zero for tokens that are packed too, but not counted in `seqused`.
            Attention takes the first `seqused` tokens of a sequence, so these belong at its end.

    Returns:
        packed: (T, ...).
        indices: int64 (T,), where each packed token was among the B * N.
        cu_seqlens: int32 (B + 1,), the offsets of the sequences in `packed`.
        max_seqlen: The longest packed length.
        seqused: int32 (B,), how many tokens `attention_mask` keeps in each sequence.
    """
    for name, mask in (("attention_mask", attention_mask), ("unused_mask", unused_mask)):
        if mask is not None and (mask.ndim != 2 or mask.shape != hidden_states.shape[:2]):
            raise ValueError(
                f"{name} has shape {tuple(mask.shape)}, and hidden_states has "
                f"{tuple(hidden_states.shape)}. Pass (batch, seqlen) and (batch, seqlen, ...)."
            )
    used = attention_mask != 0
    present = used if unused_mask is None else used | (unused_mask != 0)
    lengths = present.sum(1, dtype=torch.int32)
    indices = present.flatten().nonzero().flatten()
    return (
        index_first_axis(hidden_states.flatten(0, 1), indices),
        indices,
        *_offsets_and_longest(lengths),
        used.sum(1, dtype=torch.int32),
    )


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """`unpad_input` for rows that hold several sequences each, and then padding.

    Args:
        hidden_states: (B, N, ...).
        attention_mask_in_length: (B, N). Each row lists its sequences' lengths, and then zeros.

    Returns:
        The first four results of `unpad_input`, with an offset for each of those sequences.
    """
    shape, used = attention_mask_in_length.shape, attention_mask_in_length.sum(-1, keepdim=True)
    if len(shape) != 2 or shape != hidden_states.shape[:2] or (used > shape[1]).any():
        raise ValueError(
            f"attention_mask_in_length has shape {tuple(shape)} and sums to {used.flatten()}, and "
            f"hidden_states has shape {tuple(hidden_states.shape)}. Pass (batch, seqlen) and "
            "(batch, seqlen, ...), with lengths that fit in their rows."
        )
    is_token = torch.arange(shape[1], device=used.device) < used
    packed, indices, *_ = unpad_input(hidden_states, is_token)
    lengths = attention_mask_in_length[attention_mask_in_length != 0]
    return packed, indices, *_offsets_and_longest(lengths)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`: from (T, ...) to (batch, seqlen, ...), with zeros as padding."""
    if indices.shape != hidden_states.shape[:1]:
        raise ValueError(
            f"indices has shape {tuple(indices.shape)}, and hidden_states has "
            f"{tuple(hidden_states.shape)}. Pass one index per packed token."
        )
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return padded.unflatten(0, (batch, seqlen))


def _offsets_and_longest(lengths: Tensor) -> tuple[Tensor, int]:
    offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return offsets, int(lengths.max()) if len(lengths) else 0
