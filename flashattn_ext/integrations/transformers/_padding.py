"""Chooses the layout for a window over keys of which some are padding or unfilled cache slots.

Positions here are indices of the keys that a layer receives. `queries` is the range of positions
at which its queries sit.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._layouts import Layout, Padded, Segment, Segmented, Tail, Unpadded
from ._rule import Window


def drop_idle_bounds(window: Window, queries: range, key_count: int) -> Window:
    """A bound that hides no key would only rule out the simpler layouts."""
    left, right = window.left, window.right
    return Window(
        None if left is None or queries.stop - 1 - left <= 0 else left,
        None if right is None or queries.start + right >= key_count - 1 else right,
    )


def padded_layout(window: Window, queries: range, keep: Tensor) -> Layout:
    """`keep` is bool (B, Nk), True for real keys. Reading where they lie waits for the GPU."""
    key_count = keep.shape[1]
    positions = torch.arange(key_count, device=keep.device)
    if window.left is not None:
        keep = keep & (positions >= queries.start - window.left)
    if window.right is not None:
        keep = keep & (positions < queries.stop + window.right)
    if len(queries) == 1:
        window = Window()  # `keep` now says it all

    counts = keep.sum(1, dtype=torch.int32)
    ends = torch.where(counts > 0, (keep * (positions + 1)).amax(1), queries.stop)
    begins = keep.byte().argmax(1)
    # Whether a row's real keys are all next to each other.
    is_one_run = (ends - begins == counts) | (counts == 0)
    facts = [*counts.aminmax(), *ends.aminmax(), begins.amax(), is_one_run.all()]
    fewest, most, first_end, last_end, last_begin, all_one_run = torch.stack(facts).tolist()

    if fewest == key_count and (window.is_unbounded or queries.stop == key_count):
        return Unpadded(window)
    if not window.is_unbounded and not (all_one_run and last_end <= queries.stop):
        return Segmented(
            _real_first(keep, most), [_segments(window, queries, x) for x in keep.cpu()]
        )
    order = None if all_one_run and last_begin == 0 else _real_first(keep, most)
    if window.is_unbounded or first_end == queries.stop:
        return Padded(window, order, counts)
    seqused_q = (ends - queries.start).clamp(min=0).int()
    return Padded(window, order, counts, seqused_q, _tail(window, queries, ends, first_end))


def _real_first(keep: Tensor, most: int) -> Tensor:
    """Each row's real keys in order, then enough of its padding to make a rectangle.

    The width is a power of two, so that a compiled decode step meets few shapes.
    """
    width = 1 << max(most - 1, 0).bit_length()
    return keep.byte().argsort(dim=1, descending=True, stable=True)[:, :width]


def _tail(window: Window, queries: range, ends: Tensor, first_end: int) -> Tail | None:
    """Takes the same number of positions from each row's end on."""
    width = queries.stop - first_end
    seqused_q = queries.stop - ends
    left = window.left
    if left is not None:
        width = min(width, left)  # later queries are out of reach of every key
        # The kernels put the last of them at the last key, which is `width` positions too early.
        left -= width
        seqused_q = (seqused_q > 0) * width
    if width == 0:
        return None
    rows = ends[:, None] - queries.start + torch.arange(width, device=ends.device)
    inside = rows.clamp(0, len(queries) - 1)
    return Tail(Window(left=left), inside, rows == inside, seqused_q.int())


def _segments(window: Window, queries: range, keep: Tensor) -> list[Segment]:
    """Cuts one row's queries wherever an end of their range of real keys starts or stops moving.

    From one query to the next, each end stays or moves on by one real key. An end that stays is
    the end of a slice of the keys, and one that moves is the bound of a window.
    """
    real_before = pad(keep.cumsum(0), (1, 0))
    positions = torch.arange(queries.start, queries.stop, device=keep.device)
    everything = len(keep) + abs(queries.start) + len(queries)
    left, right = (everything if x is None else x for x in (window.left, window.right))
    begins = real_before[(positions - left).clamp(0, len(keep))]
    ends = real_before[(positions + right + 1).clamp(0, len(keep))]
    moves = [x.diff(prepend=x[:1]) for x in (begins, ends)]
    kinds = torch.stack([*moves, begins < ends], dim=1)
    kinds[0, :2] = kinds[1, :2]  # the first query has no move of its own, so it joins the second
    kinds, counts = kinds.unique_consecutive(dim=0, return_counts=True)

    segments, first = [], 0
    for (begin_moves, end_moves, _), count in zip(kinds.tolist(), counts.tolist(), strict=True):
        keys = slice(int(begins[first]), int(ends[first + count - 1]))
        reach = keys.stop - keys.start - count  # from the first query back to the first key
        bounds = Window(max(reach, 0) if begin_moves else None, 0 if end_moves else None)
        segments.append(Segment(count, keys, bounds))
        first += count
    return segments
