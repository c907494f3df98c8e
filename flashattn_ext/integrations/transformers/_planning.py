"""Chooses the cheapest layout for a mask.

An eager call looks at the data, since a mask of ones or a row of one document needs no mask at all.
A traced call cannot, and gets a layout that is right for any data.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._documents import offsets_of_documents, steps
from ._layouts import Decode, Dense, Layout, LeftPadded, Packed, ranges
from ._request import Request
from ._rule import Rule, Window
from ._tracing import can_read, surely

DECODE_QUERIES = 16  # the most that `flash_attn_func` gives to the decode kernel


def choose_layout(request: Request, rule: Rule) -> Layout:
    if request.queries == 1:
        return _one_query(request, rule)
    if rule.has_overlay:
        return Dense(Window(), request.evaluate())
    keep, window = request.real_keys(), rule.window
    stop = request.first_query + request.queries
    if rule.chunks is None and request.documents is None:
        ends_in_keys = isinstance(stop, Tensor) or stop <= request.keys
        if window.is_unbounded or _is_last(stop, request) or (window.right == 0 and ends_in_keys):
            return _windowed(request, window, keep)
    elif rule.chunks is None and request.documents is not None and can_read(request.documents):
        offsets = offsets_of_documents(request.documents, request.batch)
        return Packed(window, offsets, offsets, key_count=request.queries)
    if keep is None or surely(_is_one_run(keep)):
        return _ranges(request, rule, keep)
    return Dense(Window(), request.evaluate())


def documents_layout(window: Window, documents: Tensor, batch: int) -> Layout:
    """For queries and keys that are the same tokens."""
    if can_read(documents):
        offsets = offsets_of_documents(documents, batch)
        return Packed(window, offsets, offsets)
    tokens = documents.shape[1]
    position = torch.arange(tokens, device=documents.device)[None]
    return ranges(window, position, *_document_bounds(documents), tokens)


def _is_last(stop: int | Tensor, request: Request) -> bool:
    return not isinstance(stop, Tensor) and stop == request.keys


def _one_query(request: Request, rule: Rule) -> Layout:
    """Whatever the rule, such a mask only says which keys count."""
    if rule.has_overlay or rule.chunks is not None or not _holds_every_key(rule.window, request):
        keep = request.evaluate()[:, 0, 0]
    elif (real_keys := request.real_keys()) is None:
        return Dense(Window())
    else:
        keep = real_keys
    # A static cache's steps are compiled. Another layout for the step that fills it would cost a
    # second compilation.
    if not isinstance(request.q_offset, Tensor) and surely(keep):
        return Dense(Window())
    is_one_run = (request.padding is None and not rule.has_overlay) or surely(_is_one_run(keep))
    return _decode(Window(), Dense(Window(), keep[:, None, None]), keep, is_one_run)


def _holds_every_key(window: Window, request: Request) -> bool:
    """For a mask of one query."""
    reaches_first = window.left is None or window.left >= request.keys - 1
    return window.is_unbounded or (_is_last(request.first_query + 1, request) and reaches_first)


def _windowed(request: Request, window: Window, keep: Tensor | None) -> Layout:
    """For a window that the kernels can place, because no key after the last query matters."""
    stop = request.first_query + request.queries
    seqused_k = None
    if not (window.is_unbounded or _is_last(stop, request)):
        seqused_k = torch.zeros(request.batch, dtype=torch.int32, device=request.device) + stop
    if keep is None:
        return Dense(window, None, seqused_k)
    key = torch.arange(request.keys, device=keep.device)
    is_used = key < (request.keys if seqused_k is None else stop)
    if surely(keep | ~is_used):
        return Dense(window, None, seqused_k)

    dense = Dense(window, keep[:, None, None], seqused_k)
    is_decode = request.queries < request.keys and request.queries <= DECODE_QUERIES
    if is_decode and window.is_unbounded:
        return _decode(window, dense, keep, surely(_is_one_run(keep)))
    if is_decode and window.right == 0 and surely(keep | ~is_used | (key < request.first_query)):
        is_one_run = surely(_is_one_run(keep & is_used))
        if is_one_run or window.left is None:  # padding takes up room in a window
            return _decode(window, dense, keep & is_used, is_one_run)
    return _padded_at_the_ends(request, window, keep) if surely(_is_one_run(keep)) else dense


def _padded_at_the_ends(request: Request, window: Window, keep: Tensor) -> Layout:
    """The kernels without a mask are the fastest. Ranges at least spare each call a bool mask."""
    begins, ends = _run(keep)
    if window.is_unbounded and surely(begins == 0):
        return Dense(window, seqused_k=ends)
    dense = _ranges(request, Rule(window), keep)
    is_square = request.queries == request.keys and request.first_query == 0
    # Padding on the right sees the real keys, which a causal varlen call cannot express.
    if not (window.right == 0 and is_square and surely(ends == request.keys)):
        return dense
    lengths = torch.stack([begins, ends - begins], dim=1).flatten()
    used = torch.stack([torch.zeros_like(begins), ends - begins], dim=1).flatten()
    return LeftPadded(window, dense, pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)), used)


def _decode(window: Window, dense: Dense, keep: Tensor, is_one_run: bool) -> Decode:
    begins, ends = _run(keep)
    if is_one_run:
        return Decode(window, dense, begins, ends)
    counts = ends - begins
    order = keep.byte().argsort(dim=1, descending=True, stable=True)
    if can_read(counts):
        # The width is a power of two, so that a compiled decode step meets few shapes.
        order = order[:, : 1 << max(int(counts.max()) - 1, 0).bit_length()]
    return Decode(window, dense, torch.zeros_like(counts), counts, order)


def _ranges(request: Request, rule: Rule, keep: Tensor | None) -> Dense:
    """For real keys that lie in one run."""
    position = torch.arange(request.queries, device=request.device)[None] + request.first_query
    begin, end = torch.zeros_like(position), torch.full_like(position, request.keys)
    if keep is not None:
        begin, end = (x[:, None].expand(-1, request.queries) for x in _run(keep))
    if rule.chunks is not None:
        origin = rule.chunks.origins[:, None] - request.kv_offset
        chunk_begin = position - (position - origin) % rule.chunks.size
        begin, end = begin.maximum(chunk_begin), end.minimum(chunk_begin + rule.chunks.size)
    if request.documents is not None:
        first, stop = _document_bounds(request.documents)
        # The queries of a later step are one document, and reach beyond their own number.
        begin, end = begin.maximum(first), end.where(stop == request.queries, end.minimum(stop))
    return ranges(rule.window, position, begin, end, request.keys)


def _document_bounds(documents: Tensor) -> tuple[Tensor, Tensor]:
    """For each token, where its document begins and ends."""
    documents = documents.contiguous()
    begin = torch.searchsorted(documents, documents)
    return begin, torch.searchsorted(documents, documents, right=True)


def _run(keep: Tensor) -> tuple[Tensor, Tensor]:
    """Where each row's real keys begin, and where they end if they lie in one run."""
    begins = keep.byte().argmax(1).int()
    return begins, begins + keep.sum(1, dtype=torch.int32)


def _is_one_run(keep: Tensor) -> Tensor:
    """Whether each row's real keys are all next to each other."""
    return keep[:, 0] + (steps(keep.char()) > 0).sum(1) <= 1
