"""One tile of the score matrix, for forward and backward alike.

Tiles are (sequences, heads, rows, columns), in float32 or float64.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.masks import blocks_in, with_four_axes
from ..._core.problem import Problem, accumulator_dtype
from .attn_mask import broadcast_tile, form_of
from .cache_mask import mask_of
from .dropout import batched_keep_mask
from .geometry import SeqlenInfo
from .mask import indices
from .operands import Operand

LOG2_E = math.log2(math.e)

# Sums should be wider than the inputs. For float32 that halves the speed of the matmuls, so only
# sequences with at most this many scores get it: their time goes elsewhere.
MOST_FLOAT64_SCORES = 2048

# Keys per tile under an attn_mask. As on the GPU, NaN in k or v is harmless to a query that the
# mask hides a whole aligned tile from.
MASKED_TILE_KEYS = 128


class ScoreTile(NamedTuple):
    values: Tensor  # -inf where masked
    cap_slope: Tensor | None  # the softcap's derivative, if there is a cap and it was asked for
    # With an attn_mask or attn_bias, the rows that see no key of this tile. Their products with k
    # and v are dropped, because 0 * NaN is NaN.
    masked_rows: Tensor | None


class Scores:
    """The score matrix of a group of sequences, which never exists as a whole."""

    def __init__(self, problem: Problem, queries: SeqlenInfo, keys: SeqlenInfo) -> None:
        self.problem = problem
        self.sequences = queries.sequences
        self.mask = mask_of(problem, queries, keys)
        self.dtype = accumulator_dtype(problem.q.dtype)
        is_short = queries.length * keys.length <= MOST_FLOAT64_SCORES
        if is_short and problem.q.dtype == torch.float32 and problem.q.is_cpu:
            self.dtype = torch.float64
        self.q = Operand(problem, "q", queries, self.dtype)
        self.k = Operand(problem, "k", keys, self.dtype)
        self.v = Operand(problem, "v", keys, self.dtype)
        self.qv = None if problem.qv is None else Operand(problem, "qv", queries, self.dtype)
        offsets = problem.score_offsets
        self.offsets = None if offsets is None else queries.view_lse(offsets)
        self.attn_mask = form_of(problem)
        self.bias = None if problem.attn_bias is None else with_four_axes(problem.attn_bias)
        self._buffer = problem.q.new_empty(0, dtype=self.dtype)

    def key_tiles(self, rows: slice) -> Iterable[slice]:
        """The tiles of keys that some of these rows may see."""
        if self.attn_mask is None:
            return self.mask.key_tiles(rows)
        begin, end = self.mask.band(rows)
        size = MASKED_TILE_KEYS
        numbers = list(range(begin // size, blocks_in(end, size))) if begin < end else []
        if numbers and self.problem.q.is_cpu:  # elsewhere, reading the mask would synchronise
            keeps_any = self.attn_mask.coverage(self.sequences, rows, size).any.any((0, 1)).tolist()
            numbers = [number for number in numbers if keeps_any[number]]
        return (slice(max(n * size, begin), min((n + 1) * size, end)) for n in numbers)

    def tile(self, q: Tensor, rows: slice, keys: slice, with_slope: bool = False) -> ScoreTile:
        """Scale, cap, bias and mask, in that order. `q` holds the queries `rows`.

        The next tile overwrites this one.
        """
        problem = self.problem
        scores = self._scaled_products(q, self.k.block(keys))
        if self.qv is not None:
            latent = grouped_matmul(self.qv.block(rows), self.v.block(keys).mT)
            scores.add_(latent, alpha=problem.scale)
        if self.offsets is not None:
            scores.add_(self.offsets[:, :, rows], alpha=problem.scale)
        cap_slope = None
        if problem.softcap > 0:
            tanh = scores.div_(problem.softcap).tanh_()
            cap_slope = 1 - tanh.square() if with_slope else None
            scores = tanh.mul_(problem.softcap)
        if (slopes := problem.alibi_slopes) is not None:
            slopes = slopes if slopes.ndim == 1 else slopes[self.sequences]
            positions = indices(rows, q.device) + self.mask.diagonal
            distance = (positions[:, None] - indices(keys, q.device)).abs_().to(q.dtype)
            scores.addcmul_(slopes[..., None, None], distance, value=-1)
        hidden = self.mask.hidden(rows, keys)
        if self.bias is not None:
            bias = broadcast_tile(self.bias, self.sequences, rows, keys)
            scores.add_(bias)
            hidden = _either(hidden, bias <= torch.finfo(bias.dtype).min)
        if self.attn_mask is not None:
            hidden = _either(hidden, ~self.attn_mask.keeps(self.sequences, rows, keys))
        if hidden is None:
            return ScoreTile(scores, cap_slope, None)
        scores.masked_fill_(hidden, -math.inf)
        is_band = self.bias is None and self.attn_mask is None
        return ScoreTile(scores, cap_slope, None if is_band else hidden.all(-1, keepdim=True))

    def _scaled_products(self, q: Tensor, k: Tensor) -> Tensor:
        """scale * q k^T, always in the same buffer, because a fresh tile would cost page faults."""
        left, right = by_kv_head(q, k.shape[1]).flatten(0, 1), k.flatten(0, 1).mT
        products = self._buffer.resize_(*left.shape[:2], right.shape[2])
        if self.problem.scale == 0:  # BLAS would skip the product, and with it any NaN
            torch.bmm(left, right, out=products).mul_(0)
        else:
            products.baddbmm_(left, right, beta=0, alpha=self.problem.scale)
        return products.view(*q.shape[:3], k.shape[2])

    def kept(self, rows: slice, keys: slice) -> Tensor | None:
        """Which entries of a tile dropout keeps, or None without dropout."""
        problem = self.problem
        if problem.dropout_p == 0:
            return None
        assert problem.rng_state is not None
        spans = (self.sequences, slice(0, problem.q.shape[-2]), rows, keys)
        coordinates = (indices(span, problem.q.device) for span in spans)
        return batched_keep_mask(problem.rng_state, problem.dropout_p, *coordinates)


def _either(hidden: Tensor | None, more: Tensor) -> Tensor:
    return more if hidden is None else hidden | more


def by_kv_head(tile: Tensor, heads_kv: int) -> Tensor:
    """Stacks the rows of all the query heads that share a KV head, which is GQA packing."""
    return tile.unflatten(1, (heads_kv, -1)).flatten(2, 3)


def grouped_matmul(tile: Tensor, kv: Tensor) -> Tensor:
    """tile @ kv, where each KV head serves its group of query heads without being repeated."""
    return (by_kv_head(tile, kv.shape[1]) @ kv).view(*tile.shape[:3], kv.shape[3])


def add_grouped_matmul_(
    total: Tensor, tile: Tensor, kv: Tensor, masked_rows: Tensor | None
) -> None:
    """total += grouped_matmul(tile, kv), for a contiguous `total`, but not in `masked_rows`."""
    if masked_rows is not None:
        total.add_(grouped_matmul(tile, kv).masked_fill_(masked_rows, 0))
        return
    sums, left = (by_kv_head(x, kv.shape[1]).flatten(0, 1) for x in (total, tile))
    sums.baddbmm_(left, kv.flatten(0, 1))


def exp_(exponents: Tensor) -> Tensor:
    """exp in place, of values up to 0, with results far below the rounding error set to zero.

    Otherwise peaked scores fill the matmuls with denormal numbers, on which a CPU is many times
    slower. The cut-off leaves half the exponent range for the other factor. torch's exp2 takes the
    same time for every argument; its exp does not.
    """
    cutoff = math.log2(torch.finfo(exponents.dtype).tiny) / 2
    return torch.threshold_(exponents.mul_(LOG2_E), cutoff, -math.inf).exp2_()


def softmax_weights_(scores: Tensor, lse: Tensor) -> Tensor:
    """exp(scores - lse) in place; 0 in rows that see no key."""
    return exp_(scores.sub_(lse.masked_fill(lse == -math.inf, math.inf)))
