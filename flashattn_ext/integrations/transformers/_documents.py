"""The documents of a packed batch.

`documents` is an integer tensor (B or 1, N) with each token's document number, which never falls
along a row. None means that every row is one document. Offsets count tokens through the whole
batch, row after row, as `cu_seq_lens_q` does.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._calls import Arguments, token_shape
from ._tracing import require, surely


def steps(x: Tensor) -> Tensor:
    """Each token's value minus that of the one before it, and 0 for the first of a row."""
    return x.diff(dim=1, prepend=x[:, :1])


def merged(*parts: Tensor | None) -> Tensor | None:
    """A document ends where it does in any of the parts."""
    total = None
    for part in parts:
        if part is not None:
            total = part if total is None else total + part
    return total


def same_document(documents: Tensor, keys: int) -> Tensor:
    """bool (B or 1, 1, N, keys). Keys after the N tokens count as the first document's."""
    key = torch.arange(keys, device=documents.device)
    of_keys = documents[:, key.where(key < documents.shape[1], 0)]
    return documents[:, None, :, None] == of_keys[:, None, None, :]


def documents_of_offsets(offsets: Tensor, batch: int, tokens: int) -> Tensor:
    token = torch.arange(batch * tokens, device=offsets.device, dtype=offsets.dtype)
    return torch.searchsorted(offsets.contiguous(), token, right=True).view(batch, tokens)


def offsets_of_documents(documents: Tensor, batch: int) -> Tensor:
    """Waits for the GPU, because their number depends on the data."""
    begins = pad(documents.diff(dim=1) != 0, (1, 0), value=True).expand(batch, -1).flatten()
    return pad(begins, (0, 1), value=True).nonzero().flatten().int()


def documents_of_restarts(position_ids: Tensor) -> Tensor | None:
    """A document begins wherever positions fall back to their start, the lowest so far in the row.

    A repeated position is no restart. Only among true restarts does a repeated start stand for a
    document of one token.
    """
    at_start = position_ids == position_ids.cummin(1).values
    is_packed = (at_start & (steps(position_ids) < 0)).any()
    return None if surely(~is_packed) else (at_start & is_packed).cumsum(1)


def documents_of_call(call: Arguments, shape: tuple[int, int]) -> Tensor | None:
    """From the arguments of a model whose mask has `shape`, (batch, seqlen).

    Positions count only without an `attention_mask`, as in the rule that transformers builds.
    """
    offsets = given_offsets(call.get("cu_seq_lens_q"), call.get("cu_seq_lens_k"))
    if offsets is not None:
        if token_shape(call) != shape:
            return None
        _check_offsets(offsets[0], shape[0] * shape[1])
        return documents_of_offsets(offsets[0], *shape)
    if call.get("attention_mask") is None and describes(call.get("position_ids"), *shape):
        return documents_of_restarts(call["position_ids"])
    return None


def _check_offsets(offsets: Tensor, tokens: int) -> None:
    require(
        (steps(offsets[None]) >= 0) & (offsets <= tokens) & (offsets[0] == 0),
        ValueError,
        "cu_seq_lens_q does not describe this batch. Pass offsets that rise from 0 to the number "
        "of its tokens.",
    )


def may_pack(call: Arguments | None) -> bool:
    """Whether the call has an argument that can describe documents."""
    names = ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k")
    return call is not None and any(call.get(name) is not None for name in names)


def settles_packing(call: Arguments | None, shape: tuple[int, int]) -> bool:
    """Whether a layer's own `position_ids` can add nothing to `documents_of_call`."""
    if call is None:
        return False
    positions = call.get("position_ids")
    has_mask = call.get("attention_mask") is not None
    return has_mask or positions is None or describes(positions, *shape)


def given_offsets(of_q: Tensor | None, of_k: Tensor | None) -> tuple[Tensor, Tensor] | None:
    if of_q is None and of_k is None:
        return None
    if of_q is None or of_k is None:
        missing = "cu_seq_lens_q" if of_q is None else "cu_seq_lens_k"
        raise ValueError(f"{missing} is None. Pass both cu_seq_lens_q and cu_seq_lens_k.")
    return of_q, of_k


def describes(position_ids: Tensor | None, batch: int, tokens: int) -> bool:
    """Whether these are the positions of such a batch. Those of images have more axes."""
    return position_ids is not None and position_ids.shape in ((1, tokens), (batch, tokens))
