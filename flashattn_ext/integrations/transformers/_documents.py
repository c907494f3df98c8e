"""Where the documents of a packed batch begin.

Offsets count tokens through the whole batch, row after row, as `cu_seq_lens_q` does. Finding them
waits for the GPU, because their number depends on the data.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._calls import Arguments, token_shape
from ._errors import unsupported


def offsets_of_ids(document_ids: tuple[Tensor, ...], batch: int) -> Tensor | None:
    """From the document number of each token. None if every row is one document."""
    if not document_ids:
        return None
    steps = torch.stack([ids.expand(batch, -1).diff(dim=1) for ids in document_ids])
    if (steps < 0).any():
        raise unsupported(
            "The mask's rule numbers its documents out of order, so one may be in several pieces, "
            "but faext has no arbitrary masks"
        )
    return _offsets((steps > 0).any(0), batch)


def offsets_of_call(call: Arguments, shape: tuple[int, int]) -> Tensor | None:
    """From the arguments of a model whose mask has `shape`, (batch, seqlen).

    Positions count only without an `attention_mask`, as in the rule that transformers builds.
    """
    offsets = given_offsets(call.get("cu_seq_lens_q"), call.get("cu_seq_lens_k"))
    if offsets is not None:
        return offsets[0] if token_shape(call) == shape else None
    if call.get("attention_mask") is None and describes(call.get("position_ids"), *shape):
        return offsets_of_restarts(call["position_ids"], shape[0])
    return None


def settles_packing(call: Arguments | None, shape: tuple[int, int]) -> bool:
    """Whether a layer's own `position_ids` can add nothing to `offsets_of_call`."""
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


def offsets_of_restarts(position_ids: Tensor, batch: int) -> Tensor | None:
    """A document begins wherever positions fall back to their start, the lowest so far in the row.

    A repeated position is no restart. Only among true restarts does a repeated start stand for a
    document of one token.
    """
    at_start = (position_ids == position_ids.cummin(1).values)[:, 1:]
    falls_back = at_start & (position_ids.diff(dim=1) < 0)
    return _offsets(at_start & falls_back.any(), batch)


def _offsets(begins: Tensor, batch: int) -> Tensor | None:
    """`begins` is bool (B or 1, N - 1), for each token but the first of its row."""
    begins = pad(begins, (1, 0), value=True).expand(batch, -1).flatten()
    offsets = pad(begins, (0, 1), value=True).nonzero().flatten()
    return offsets.int() if len(offsets) > batch + 1 else None
