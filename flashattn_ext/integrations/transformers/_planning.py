"""Chooses the cheapest layout for a mask.

For several queries, an eager call looks at the data, since a mask of ones or a row of one document
needs no mask at all, and the kernels without one are the fastest. A decode step has no need to, and
a traced call cannot. Those get a layout that is right for any data.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._documents import offsets_of_documents, steps
from ._layouts import Decode, Dense, Layout, LeftPadded, Packed, Paged, RightPadded, ranges
from ._request import Request
from ._right_padding import find_right_padding
from ._rule import Rule, Window
from ._tracing import can_read, surely

DECODE_QUERIES = 16  # the most that `flash_attn_func` gives to the decode kernel

# Right padding takes a second call, which copies the padded queries and costs host time. These
# bounds are estimates of where the kernels without a mask repay that.
LEAST_TOKENS_FOR_TWO_CALLS = 8192
MOST_PADDING_FOR_TWO_CALLS = 1 / 8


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
    dense = Dense(Window(), keep[:, None, None])
    if request.padding is None and not rule.has_overlay:
        return _decode(Window(), dense, keep, is_one_run=True)
    # A mask that is not causal may stand for many queries, which pages of one slot would slow.
    if rule.window.right == 0 and request.suits_pages:
        return _decode(Window(), dense, keep, is_one_run=False)
    # A static cache's steps are compiled. Another layout for the step that fills it would cost a
    # second compilation.
    if not isinstance(request.q_offset, Tensor) and surely(keep):
        return Dense(Window())
    return _decode(Window(), dense, keep, surely(_is_one_run(keep)))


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
    if not (window.right == 0 and is_square):
        return dense
    if not surely(ends == request.keys):
        if not _two_calls_pay(window, begins, ends, request.keys):
            return dense
        return RightPadded(window, dense, find_right_padding(keep, ends))
    lengths = torch.stack([begins, ends - begins], dim=1).flatten()
    used = torch.stack([torch.zeros_like(begins), ends - begins], dim=1).flatten()
    return LeftPadded(window, dense, pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)), used)


def _two_calls_pay(window: Window, begins: Tensor, ends: Tensor, keys: int) -> bool:
    tokens = len(ends) * keys
    if tokens < LEAST_TOKENS_FOR_TWO_CALLS or (window.left is not None and window.left < keys - 1):
        return False
    return surely((begins == 0) & (tokens - ends.sum() <= MOST_PADDING_FOR_TWO_CALLS * tokens))


def _decode(window: Window, dense: Dense, keep: Tensor, is_one_run: bool) -> Decode | Paged:
    if is_one_run:
        return Decode(window, dense, *_run(keep))
    seen = keep.cumsum(1, dtype=torch.int32)
    rank = torch.arange(keep.shape[1], dtype=torch.int32, device=keep.device).expand_as(seen)
    slots = torch.searchsorted(seen, rank.contiguous(), out_int32=True, right=True)
    return Paged(window, dense, slots, keep.sum(1, dtype=torch.int32))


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
