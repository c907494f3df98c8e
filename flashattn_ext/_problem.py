"""The one description of an attention call, which every layer below the public functions takes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

UNBOUNDED = -1

# The tensors that hold q, k and v as the caller gave them: (q, k, v), (q, kv) or (qkv,).
# Gradients come back packed in the same way.
Inputs = Sequence[Tensor]


class Problem(NamedTuple):
    """What to compute. The ops and the binding (csrc/python) take these fields in order."""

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

    @property
    def scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.softmax_scale is None else self.softmax_scale

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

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


# A Problem's fields come in three runs: q, k and v, the optional tensors, and the scalars.
OPTIONAL_TENSORS = slice(Problem._fields.index("sinks"), Problem._fields.index("softmax_scale"))
SCALARS = slice(OPTIONAL_TENSORS.stop, None)


def unpack(inputs: Inputs) -> Sequence[Tensor]:
    """q, k and v, as views."""
    if len(inputs) == 3:
        return inputs
    return (*inputs[:-1], *inputs[-1].unbind(-3))


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the scores, the sums and the lse, for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32
