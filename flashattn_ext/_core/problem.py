"""The one description of an attention call, which every layer below the public functions takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

UNBOUNDED = -1
UNUSED_ROW = -1  # as a length in a KV cache: the row only pads the batch, and has no keys

E4M3 = torch.float8_e4m3fn
FP8_BLOCK = 128  # tokens that share a per-block descale

# The tensors that hold q, k and v as the caller gave them: (q, k, v), (q, kv) or (qkv,).
# Gradients come back packed in the same way.
Inputs = Sequence[Tensor]

# q, k and v in e4m3, and then their descales.
Quantized = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


class Problem(NamedTuple):
    """What to compute. The ops and the binding (csrc/python) take these fields in order.

    Exported programs hold calls of the ops, so a new field goes at the end and has a default.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None  # in the lse's dtype
    alibi_slopes: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seqused_q: Tensor | None
    seqused_k: Tensor | None
    rng_state: Tensor | None
    softmax_scale: float | None
    softcap: float
    dropout_p: float
    window_left: int
    window_right: int  # 0 if causal
    attention_chunk: int
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    deterministic: bool
    # k and v are (rows or pages, slots, Hk, d), and seqused_k is the slot where a sequence ends.
    kv_cache: bool = False
    block_table: Tensor | None = None
    cache_batch_idx: Tensor | None = None
    cache_leftpad: Tensor | None = None
    q_descale: Tensor | None = None  # each is None unless its tensor is e4m3
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    num_splits: int = 0
    batch_invariant: bool = False
    fp8: bool = False  # q, k and v are yet to be quantised, and out has their dtype
    score_offsets: Tensor | None = (
        None  # q.mean, shaped as the lse, once fp8 took the keys' mean off
    )

    @property
    def scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.softmax_scale is None else self.softmax_scale

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def is_masked(self) -> bool:
        """Whether the keys that a query sees depend on its position."""
        return max(self.window_left, self.window_right) > UNBOUNDED or self.attention_chunk > 0

    @property
    def is_forward_only(self) -> bool:
        return self.kv_cache or self.fp8 or self.k.dtype is E4M3

    @property
    def kv_names(self) -> tuple[str, str, str]:
        """What the caller knows k, v and seqused_k as."""
        if self.kv_cache and self.cu_seqlens_q is None:
            return "k_cache", "v_cache", "cache_seqlens"
        return "k", "v", "seqused_k"

    @property
    def tensors(self) -> dict[str, Tensor | None]:
        """All of them, under the names that the caller knows."""
        k, v, seqused_k = self.kv_names
        return {
            "q": self.q,
            k: self.k,
            v: self.v,
            "sinks": self.sinks,
            "alibi_slopes": self.alibi_slopes,
            "cu_seqlens_q": self.cu_seqlens_q,
            "cu_seqlens_k": self.cu_seqlens_k,
            "seqused_q": self.seqused_q,
            seqused_k: self.seqused_k,
            "rng_state": self.rng_state,
            "block_table": self.block_table,
            "cache_batch_idx": self.cache_batch_idx,
            "cache_leftpad": self.cache_leftpad,
            "q_descale": self.q_descale,
            "k_descale": self.k_descale,
            "v_descale": self.v_descale,
        }

    @property
    def out_dtype(self) -> torch.dtype:
        return result_dtype(self.q.dtype)

    @property
    def out_shape(self) -> tuple[int, ...]:
        *rows, _ = self.q.shape
        return (*rows, self.v.shape[-1])

    @property
    def lse_shape(self) -> tuple[int, ...]:
        *batch, tokens, heads, _ = self.q.shape
        return (*batch, heads, tokens)

    @property
    def probs_shape(self) -> tuple[int, int, int, int]:
        rows, keys = self.q.shape[-3], self.k.shape[-3]
        if self.cu_seqlens_q is not None:
            rows = rows if self.max_seqlen_q is None else self.max_seqlen_q
            keys = keys if self.max_seqlen_k is None else self.max_seqlen_k
        return (self.batch, self.q.shape[-2], rows, keys)

    def descale_shape(self, name: str) -> tuple[int, int, int]:
        """Of the descales that quantising q, k or v gives."""
        tokens, heads, _ = getattr(self, name).shape[-3:]
        bound = self.max_seqlen_q if name == "q" else self.max_seqlen_k
        if self.cu_seqlens_q is not None and bound is not None:
            tokens = torch.sym_min(tokens, bound)
        return self.batch, heads, (tokens + FP8_BLOCK - 1) // FP8_BLOCK

    def on_quantized(self, results: Quantized, score_offsets: Tensor) -> "Problem":
        """What is left of an fp8=True call after the quantiser, which may pad the head sizes."""
        names = ("q", "k", "v", "q_descale", "k_descale", "v_descale")
        fields: dict[str, Any] = dict(zip(names, results, strict=True))
        if results[0].shape != self.q.shape:
            fields["softmax_scale"] = self.scale
        return self._replace(**fields, fp8=False, score_offsets=score_offsets)


class Append(NamedTuple):
    """New tokens for a Problem's cache. They take the slots from its seqused_k on."""

    k: Tensor
    v: Tensor
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_interleaved: bool

    @property
    def tensors(self) -> dict[str, Tensor | None]:
        return {
            "k": self.k,
            "v": self.v,
            "rotary_cos": self.rotary_cos,
            "rotary_sin": self.rotary_sin,
        }

    def counts(self, problem: Problem) -> Tensor | None:
        """How many of each sequence's new tokens are appended, or None for all of them.

        As many new keys as queries are those queries' own keys, and so have the same padding.
        """
        if problem.seqused_q is None or self.k.shape[1:2] != problem.q.shape[1:2]:
            return None
        return problem.seqused_q


class Rotation(NamedTuple):
    """What q and k are multiplied by before they are quantised. fp8=True takes the defaults."""

    hadamard: bool = True
    seed: int = 0

    def channels(self, head_dim: int) -> int:
        """How many are rotated. The kernel takes them eight at a time."""
        return head_dim - head_dim % 8 if self.hadamard else 0


# A Problem's fields come in four runs: q, k and v, the optional tensors, the scalars, and those
# that backward does not read.
OPTIONAL_TENSORS = slice(Problem._fields.index("sinks"), Problem._fields.index("softmax_scale"))
SCALARS = slice(OPTIONAL_TENSORS.stop, Problem._fields.index("kv_cache"))


def unpack(inputs: Inputs) -> Sequence[Tensor]:
    """q, k and v, as views."""
    if len(inputs) == 3:
        return inputs
    return (*inputs[:-1], *inputs[-1].unbind(-3))


def result_dtype(q_dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if q_dtype is E4M3 else q_dtype


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the scores, the sums and the lse, for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32
