"""What an attention call computes, and how much work that is."""

import random
from dataclasses import dataclass, replace
from typing import Literal

# A small KV cache would stay in L2 from one repetition to the next, as it never does in a model
# with many layers. So decode rotates over copies of the cache that hold this many bytes together.
ROTATED_BYTES = 256 * 2**20
MOST_COPIES = 64

# Which tensors are e4m3. "inputs": q, k and v. "cache": k and v. "quantize": none, but the call
# quantises all three with fp8=True.
Fp8 = Literal["inputs", "cache", "quantize"]
# How this library is given a mask: by its create_block_mask, FlexAttention's create_block_mask,
# BlockMask.from_ranges or BlockMask.from_blocks, or as a bool tensor.
MaskForm = Literal["mask_mod", "flex", "ranges", "blocks", "tensor"]


@dataclass(frozen=True)
class Cache:
    """The shape of a KV cache."""

    keys: tuple[int, ...]  # valid keys in each sequence, including those of its own queries
    capacity: int  # tokens allocated for each sequence
    page_size: int = 0  # 0 for a contiguous cache
    copies: int = 1  # see ROTATED_BYTES
    # If not 0, the call is sparse: each sequence is one token, whose keys are drawn from a pool of
    # this many slots.
    pool: int = 0


@dataclass(frozen=True)
class Mask:
    """An attn_mask for dense self-attention."""

    kind: str  # names a rule of mask_rules.py
    form: MaskForm = "mask_mod"


@dataclass(frozen=True)
class Bias:
    """A standard normal attn_bias, with a value for each head, query and key."""

    per_sequence: bool = False  # otherwise the batch shares it
    float32: bool = False


@dataclass(frozen=True)
class Problem:
    """The shapes, options and input pattern of one attention call."""

    lengths: tuple[int, ...]  # query tokens in each sequence; all equal unless packed
    heads: int
    kv_heads: int
    head_dim: int
    # The keys in each sequence, if not as many as queries. Only packed sequences may differ in it.
    cross_keys: int | tuple[int, ...] | None = None
    packed: bool = False  # a varlen call, with cu_seqlens
    max_seqlen: int | None = None  # what a packed call is told, if more than the longest length
    cache: Cache | None = None
    latent_dim: int | None = None  # absorbed MLA, over a cache: v is so many channels of k

    causal: bool = False
    window: int | None = None  # a causal query sees at most this many keys, its own included
    mask: Mask | None = None
    bias: Bias | None = None  # backward includes its gradient
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    dropout: float = 0.0
    backward: bool = False
    deterministic: bool = False
    batch_invariant: bool = False
    fp8: Fp8 | None = None

    transposed: bool = False  # stored as (batch, heads, tokens, head_dim)
    amplitude: float = 1.0  # standard deviation of q, k and v
    query_gain: float = 1.0  # a further factor on q, which makes each softmax row peaked
    first_key_lead: float = 0.0  # how far the first key's score exceeds the mean score, in nats

    @property
    def window_size(self) -> tuple[int, int]:
        return (self.window - 1, 0) if self.window else (-1, -1)

    @property
    def length_bound(self) -> int:
        return self.max_seqlen or max(self.lengths)

    @property
    def key_length_bound(self) -> int:
        return self.max_seqlen or max(self.key_lengths)

    @property
    def is_ragged(self) -> bool:
        return len(set(zip(self.lengths, self.key_lengths, strict=True))) > 1

    @property
    def key_lengths(self) -> tuple[int, ...]:
        if self.cache:
            return self.cache.keys
        if isinstance(self.cross_keys, tuple):
            return self.cross_keys
        return tuple(self.cross_keys or length for length in self.lengths)

    @property
    def calls_per_step(self) -> int:
        """One timed repetition makes a call on each copy of the cache."""
        return self.cache.copies if self.cache else 1

    @property
    def flops(self) -> float:
        """Useful work: two matmuls for each visible query-key pair, and five more in backward.

        It leaves `mask` out, since a random one is known only once the inputs are drawn.
        """
        pairs = sum(map(self._visible_pairs, self.lengths, self.key_lengths))
        channels = self.head_dim + (self.latent_dim or self.head_dim)
        return 2 * self.heads * channels * pairs * (3.5 if self.backward else 1)

    @property
    def kv_bytes(self) -> int:
        """Useful work of decode: the valid keys and values, read once."""
        element_bytes = 1 if self.fp8 in ("inputs", "cache") else 2
        channels = self.head_dim if self.latent_dim else 2 * self.head_dim
        return sum(self.key_lengths) * self.kv_heads * channels * element_bytes

    def _visible_pairs(self, queries: int, keys: int) -> int:
        if not self.causal:
            return queries * keys
        return self._causal_pairs(keys) - self._causal_pairs(keys - queries)

    def _causal_pairs(self, length: int) -> int:
        """The visible pairs of the first `length` rows: a triangle, then rows of a full window."""
        width = min(self.window or length, length)
        return width * (width + 1) // 2 + (length - width) * width


def decode_problem(keys: tuple[int, ...], page_size: int = 0, fp8: Fp8 | None = None) -> Problem:
    """One query for each sequence, with 32 heads on 8 KV heads of size 128."""
    cache = Cache(keys, max(keys), page_size)
    problem = Problem((1,) * len(keys), 32, 8, 128, cache=cache, fp8=fp8)
    copies = min(max(ROTATED_BYTES // problem.kv_bytes, 1), MOST_COPIES)
    return replace(problem, cache=replace(cache, copies=copies))


def as_sdpa_takes_it(problem: Problem) -> Problem:
    """The same attention without a cache: dense if all sequences are alike, and otherwise packed.

    SDPA has no pages. It is not charged for gathering the keys, and it computes no padding.
    """
    return replace(
        problem,
        cache=None,
        cross_keys=problem.key_lengths,
        packed=problem.is_ragged,
        # One query at the end of its keys sees them all, and without a mask more backends apply.
        causal=problem.causal and (max(problem.lengths) > 1 or bool(problem.window)),
    )


def ragged_lengths(low: int, high: int, tokens: int) -> tuple[int, ...]:
    """Log-uniform lengths from a fixed seed, the last one cut so that they sum to `tokens`."""
    rng = random.Random(0)
    lengths = []
    while tokens > 0:
        lengths.append(min(tokens, int(low * (high / low) ** rng.random())))
        tokens -= lengths[-1]
    return tuple(lengths)
