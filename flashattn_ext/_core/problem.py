"""The one description of an attention call, which every layer below the public functions takes.

A new option is declared here and nowhere else in Python: as a key of `Options`, which puts it into
the public signatures, and as the field of `Problem` with the same name. The ops' schemas, what
autograd saves, the gradients and the checks of device and overlap all follow from those two. Its
shape and dtype are checked in validate.py, and it needs a row in csrc/python/problem.cpp.
"""

from collections.abc import Mapping, Sequence
from enum import Enum
from itertools import compress
from typing import Annotated, Any, NamedTuple, TypedDict, get_type_hints

import torch
from torch import Tensor

UNBOUNDED = -1  # as one side of a window
UNUSED_ROW = -1  # as a length in a KV cache: the row only pads the batch, and has no keys
SKIPPED_TOKEN = -1  # as a slot of write_kvcache
NO_SLOT = -1  # in a list of sparse_attention

MAX_HEAD_DIM = 512
MAX_ROPE_DIM = 64  # the further channels of q and k in absorbed MLA

E4M3 = torch.float8_e4m3fn
FP8_BLOCK = 128  # tokens that share a per-block descale

# A BlockMask's format, which csrc/common/problem/block_mask.h defines.
MASK_BLOCK = 64  # the queries, and the keys, of one pattern
PATTERN_WORDS = 256
EMPTY_BLOCK, FULL_BLOCK, FIRST_PATTERN = 0, 1, 2

# The tensors that hold q, k and v as the caller gave them: (q, k, v), (q, kv) or (qkv,).
# Gradients come back packed in the same way.
Inputs = Sequence[Tensor]

# q, k and v in e4m3, and then their descales.
Quantized = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


# The gradient of each of the Inputs, and by name those of the other differentiable fields given.
Gradients = tuple[list[Tensor], dict[str, Tensor]]


class _CommonOptions(TypedDict, total=False):
    sinks: Tensor | None
    seqused_q: Tensor | None
    seqused_k: Tensor | None
    attention_chunk: Annotated[int, "a chunk length, or 0 for no chunks"]
    batch_invariant: bool


class _Fp8Options(TypedDict, total=False):
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    fp8: bool


class _SplitKvOptions(TypedDict, total=False):
    num_splits: Annotated[int, "a positive bound, or 0 for our choice"]


class _MlaOptions(TypedDict, total=False):
    qv: Tensor | None


class Options(_CommonOptions, _Fp8Options, _SplitKvOptions, _MlaOptions):
    """The keyword-only options that the attention functions share. `flash_attn_func` explains them.

    Each sets the field of `Problem` with its name, and has that field's default. An int counts from
    0, and its annotation ends the error message "Pass ...".
    """


class CacheOptions(_CommonOptions, _Fp8Options, _MlaOptions):
    """For `flash_attn_with_kvcache`, where FlashAttention-2 takes num_splits by position."""


class BackwardOptions(_CommonOptions, _SplitKvOptions):
    """For `attention_backward`. FP8 and MLA are forward only."""


class Role(Enum):
    """What a field of Problem holds. Only DIFFERENTIABLE is marked: the type tells the others."""

    DIFFERENTIABLE = "differentiable"  # a tensor that gets a gradient
    TENSOR = "tensor"  # a tensor that gets none
    SCALAR = "scalar"


class Problem(NamedTuple):
    """What to compute. A field has the meaning of the public argument with its name.

    The ops take these fields in order, and exported programs hold calls of the ops. A new field
    therefore goes at the end, with a default that leaves the feature off.
    """

    q: Annotated[Tensor, Role.DIFFERENTIABLE]
    k: Annotated[Tensor, Role.DIFFERENTIABLE]
    v: Annotated[Tensor, Role.DIFFERENTIABLE]
    sinks: Annotated[Tensor | None, Role.DIFFERENTIABLE] = None  # in the lse's dtype
    alibi_slopes: Tensor | None = None
    # With these the call is varlen: its sequences lie end to end along one axis of tokens.
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None
    rng_state: Tensor | None = None  # fixes the dropout mask
    softmax_scale: float | None = None
    softcap: float = 0.0
    dropout_p: float = 0.0
    window_left: int = UNBOUNDED
    window_right: int = UNBOUNDED  # 0 if causal
    attention_chunk: int = 0
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    deterministic: bool = False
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
    # fp8=True takes the keys' mean off before it quantises them. These are the products of each
    # query with that mean, shaped as the lse, which the kernel adds back to the scores.
    score_offsets: Tensor | None = None
    # The argument attn_mask takes one of three forms, which flashattn_ext.h describes: a bool
    # tensor, blocks with their patterns, or ranges.
    attn_mask: Tensor | None = None
    mask_blocks: Tensor | None = None
    mask_patterns: Tensor | None = None
    mask_ranges: Tensor | None = None
    mask_block_q: int = MASK_BLOCK
    mask_block_k: int = MASK_BLOCK
    attn_bias: Annotated[Tensor | None, Role.DIFFERENTIABLE] = None
    needs_dbias: bool = False  # backward computes that gradient only on request, as it is costly
    cu_seqlens_k_new: Tensor | None = None  # the offsets of an Append whose tokens are packed
    has_cache_names: bool = False  # of a varlen call: its caller knows k as k_cache
    out_is_fp16: bool = False  # with e4m3 q, whose out is otherwise bfloat16
    tree_mask: Tensor | None = None  # these two need a KV cache
    key_ranges: Tensor | None = None
    qv: Tensor | None = None  # q and k that the caller left out are then views of no channels
    # With these the call is sparse: q is (tokens, H, d), and k and v are (slots, Hk, d or dv).
    indices: Tensor | None = None

    @property
    def score_channels(self) -> int:
        """How many products a score sums."""
        return self.q.shape[-1] + (0 if self.qv is None else self.qv.shape[-1])

    @property
    def scale(self) -> float:
        return self.score_channels**-0.5 if self.softmax_scale is None else self.softmax_scale

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def is_masked(self) -> bool:
        """Whether the keys that a query sees depend on its position."""
        return max(self.window_left, self.window_right) > UNBOUNDED or self.attention_chunk > 0

    @property
    def has_attn_mask(self) -> bool:
        return not (
            self.attn_mask is None and self.mask_blocks is None and self.mask_ranges is None
        )

    @property
    def is_mla(self) -> bool:
        shape = self.q.shape
        return self.qv is not None or (len(shape) > 0 and shape[-1] == MAX_HEAD_DIM + MAX_ROPE_DIM)

    @property
    def is_forward_only(self) -> bool:
        if self.kv_cache or self.fp8 or self.k.dtype is E4M3:
            return True
        return self.is_mla or self.indices is not None

    @property
    def kv_names(self) -> tuple[str, str, str]:
        """What the caller knows k, v and seqused_k as."""
        if self.kv_cache and (self.cu_seqlens_q is None or self.has_cache_names):
            return "k_cache", "v_cache", "cache_seqlens"
        return "k", "v", "seqused_k"

    @property
    def tensors(self) -> dict[str, Tensor | None]:
        """The tensors that are given, under the names that the caller knows."""
        k, v, seqused_k = self.kv_names
        tensors: dict[str, Tensor | None] = {"q": self.q, k: self.k, v: self.v}
        for name in OPTIONAL_TENSORS:
            if (tensor := getattr(self, name)) is not None:
                tensors[seqused_k if name == "seqused_k" else name] = tensor
        return tensors

    @property
    def option_tensors(self) -> list[Tensor]:
        """The tensors besides q, k and v that are given, in field order."""
        return [tensor for tensor in compress(self, _IS_OPTIONAL_TENSOR) if tensor is not None]  # type: ignore[misc]

    @property
    def optional_differentiable(self) -> dict[str, Tensor]:
        """The tensors besides q, k and v that are given and get a gradient, in field order."""
        tensors = {}
        for name in OPTIONAL_DIFFERENTIABLE:
            tensor = getattr(self, name)
            if tensor is not None and (name != "attn_bias" or self.needs_dbias):
                tensors[name] = tensor
        return tensors

    def for_autograd(self) -> "Problem":
        """The problem whose backward pass gives every gradient that autograd may ask for."""
        if self.attn_bias is None or not self.attn_bias.requires_grad:
            return self
        return self._replace(needs_dbias=True)

    def writing_to(self, out: object) -> "Problem":
        """The problem whose result has the dtype of `out`, if q leaves that open."""
        if self.q.dtype is E4M3 and isinstance(out, Tensor) and out.dtype is torch.float16:
            return self._replace(out_is_fp16=True)
        return self

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.float16 if self.out_is_fp16 else result_dtype(self.q.dtype)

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
        """The shape of the descales that quantising `name`, which is q, k or v, gives."""
        tokens, heads, _ = getattr(self, name).shape[-3:]
        bound = self.max_seqlen_q if name == "q" else self.max_seqlen_k
        if self.cu_seqlens_q is not None and bound is not None:
            tokens = torch.sym_min(tokens, bound)
        return self.batch, heads, (tokens + FP8_BLOCK - 1) // FP8_BLOCK

    def on_quantized(self, results: Quantized, score_offsets: Tensor) -> "Problem":
        """The attention that remains of an fp8=True call once the quantiser has given `results`.

        The quantiser may pad the head sizes, which must not change the default scale.
        """
        names = ("q", "k", "v", "q_descale", "k_descale", "v_descale")
        fields: dict[str, Any] = dict(zip(names, results, strict=True))
        if results[0].shape != self.q.shape:
            fields["softmax_scale"] = self.scale
        return self._replace(**fields, fp8=False, score_offsets=score_offsets)


def _role(name: str) -> Role:
    if Role.DIFFERENTIABLE in getattr(Problem.__annotations__[name], "__metadata__", ()):
        return Role.DIFFERENTIABLE
    return Role.TENSOR if FIELD_TYPES[name] == Tensor | None else Role.SCALAR


FIELD_TYPES = get_type_hints(Problem)
ROLES = {name: _role(name) for name in Problem._fields}

# The names of the fields after q, k and v. Those three are apart because they may come packed.
OPTIONAL_FIELDS = Problem._fields[3:]
OPTIONAL_TENSORS = tuple(name for name in OPTIONAL_FIELDS if ROLES[name] is not Role.SCALAR)
OPTIONAL_DIFFERENTIABLE = tuple(n for n in OPTIONAL_FIELDS if ROLES[n] is Role.DIFFERENTIABLE)

_IS_OPTIONAL_TENSOR = tuple(name in OPTIONAL_TENSORS for name in Problem._fields)
_DEFAULTS = tuple(Problem._field_defaults.values())
_POSITIONS = {name: position for position, name in enumerate(Problem._fields)}


def make_problem(q: Tensor, k: Tensor, v: Tensor, fields: Mapping[str, Any]) -> Problem:
    """`Problem(q, k, v, **fields)`, without the host time of binding so many parameters."""
    values = [q, k, v, *_DEFAULTS]
    for name, value in fields.items():
        values[_POSITIONS[name]] = value
    return tuple.__new__(Problem, values)


class Append(NamedTuple):
    """New tokens for a Problem's KV cache. They take the slots from the Problem's seqused_k on."""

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


class Write(NamedTuple):
    """The arguments of `write_kvcache`. The descales are None unless it quantises."""

    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor
    k_descale: Tensor | None
    v_descale: Tensor | None


class Rotation(NamedTuple):
    """The Hadamard transform that spreads the outliers of q and k before they are quantised.

    fp8=True takes the defaults.
    """

    hadamard: bool = True
    seed: int = 0

    def channels(self, head_dim: int) -> int:
        """How many channels are rotated. The kernel takes them eight at a time."""
        return head_dim - head_dim % 8 if self.hadamard else 0


def unpack(inputs: Inputs) -> Sequence[Tensor]:
    """q, k and v, as views of `inputs`."""
    if len(inputs) == 3:
        return inputs
    return (*inputs[:-1], *inputs[-1].unbind(-3))


def result_dtype(q_dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if q_dtype is E4M3 else q_dtype


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the scores, the sums and the lse, for inputs of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32
