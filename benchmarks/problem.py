"""What an attention call computes, and how much work that is."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    """The shapes, options and input pattern of one attention call."""

    lengths: tuple[int, ...]  # query tokens in each sequence; all equal unless packed
    heads: int
    kv_heads: int
    head_dim: int
    cross_keys: int | None = None  # keys in each sequence, if not as many as queries
    packed: bool = False
    max_seqlen: int | None = None  # the bound that a packed call is given, if not the tight one

    causal: bool = False
    window: int | None = None  # a causal query sees at most this many keys, its own included
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    dropout: float = 0.0
    backward: bool = False
    deterministic: bool = False

    transposed: bool = False  # stored as (batch, heads, tokens, head_dim)
    amplitude: float = 1.0  # standard deviation of q, k and v
    dominant_first_key: bool = False

    @property
    def window_size(self) -> tuple[int, int]:
        return (self.window - 1, 0) if self.window else (-1, -1)

    @property
    def length_bound(self) -> int:
        return self.max_seqlen or max(self.lengths)

    @property
    def flops(self) -> float:
        """Useful work: two matmuls for each visible query-key pair, and five more in backward."""
        pairs = sum(self._visible_pairs(length) for length in self.lengths)
        return 4 * self.heads * self.head_dim * pairs * (3.5 if self.backward else 1)

    def _visible_pairs(self, length: int) -> int:
        if not self.causal:
            return length * (self.cross_keys or length)
        width = min(self.window or length, length)
        return width * (width + 1) // 2 + (length - width) * width


def ragged_lengths(low: int, high: int, tokens: int) -> tuple[int, ...]:
    """Log-uniform lengths from a fixed seed, the last one cut so that they sum to `tokens`."""
    rng = random.Random(0)
    lengths = []
    while tokens > 0:
        lengths.append(min(tokens, int(low * (high / low) ** rng.random())))
        tokens -= lengths[-1]
    return tuple(lengths)
