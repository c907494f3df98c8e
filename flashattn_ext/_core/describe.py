"""From the arguments of a public function to a Problem.

This checks what no lower layer can see: Python types, devices, and options that do not combine.
Shapes and dtypes are left to the backend. Every eager call pays for this code, so a default value
costs one comparison.
"""

import torch
from torch import Tensor

from . import families, scalars
from .problem import (
    E4M3,
    OPTIONAL_TENSORS,
    UNBOUNDED,
    UNUSED_ROW,
    Inputs,
    Problem,
    accumulator_dtype,
    result_dtype,
    unpack,
)
from .scalars import MaxSeqlen, WindowSize
from .validate import check_tensor

INPUT_NAMES = {3: ("q", "k", "v"), 2: ("q", "kv"), 1: ("qkv",)}
OPTIONAL_NAMES = Problem._fields[OPTIONAL_TENSORS]

Descales = tuple[Tensor | None, ...]
NO_DESCALES = (None, None, None)


def describe(
    inputs: Inputs,
    *,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: WindowSize,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    sinks: Tensor | None,
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    attention_chunk: int,
    num_splits: int,
    batch_invariant: bool,
    descales: Descales = NO_DESCALES,
    fp8: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: MaxSeqlen = None,
    max_seqlen_k: MaxSeqlen = None,
    kv_cache: bool = False,
    block_table: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    rng_state: Tensor | None = None,
    return_attn_probs: bool = False,
) -> tuple[Inputs, Problem]:
    """The inputs after autocast, and the problem on them."""
    device = _device_of(inputs)
    if len(inputs) != 3:
        _check_packing(inputs, ndim=5 if cu_seqlens_q is None else 4)
    optional = (alibi_slopes, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, rng_state)
    for index, tensor in enumerate((sinks, *optional)):
        if tensor is not None:
            check_tensor(OPTIONAL_NAMES[index], tensor, device)

    if kv_cache or block_table is not None:
        kv_cache = True
        _check_tables(device, block_table, cache_batch_idx, cache_leftpad)
        if cu_seqlens_q is not None or cu_seqlens_k is not None:
            cu_seqlens_k, seqused_k = None, _cached_lengths(cu_seqlens_k, seqused_k)
    elif cu_seqlens_q is not None or cu_seqlens_k is not None:
        check_offsets_given(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)

    if torch._C._is_any_autocast_enabled() and _autocasts(device):
        # A cast would copy a cache.
        inputs = (*autocast(inputs[:1]), *inputs[1:]) if kv_cache else autocast(inputs)
        sinks = None if sinks is None else _cast(sinks, torch.float32)
    q, k, v = unpack(inputs)
    if fp8 is not False:
        fp8 = scalars.fp8(fp8, descales)
    quantised = k.dtype is E4M3
    descales = _used_descales((q, k, v), descales) if quantised else NO_DESCALES
    if sinks is not None:
        sinks = _widen_sinks(sinks, result_dtype(q.dtype))

    if softmax_scale is not None:
        softmax_scale = scalars.softmax_scale(softmax_scale)
    if type(softcap) is not float or softcap != 0.0:
        softcap = scalars.softcap(softcap)
    if type(dropout_p) is not float or dropout_p != 0.0:
        dropout_p = scalars.dropout_p(dropout_p)
        if dropout_p > 0 and (kv_cache or quantised or fp8):
            raise ValueError(
                f"dropout_p is {dropout_p}, but a KV cache, e4m3 inputs and fp8=True are for "
                "inference, and have no dropout. Pass dropout_p=0.0."
            )
    if type(attention_chunk) is not int or attention_chunk != 0:
        attention_chunk = scalars.integer(
            "attention_chunk", attention_chunk, 0, "a chunk length, or 0 for no chunks"
        )
    if type(num_splits) is not int or num_splits != 0:
        num_splits = scalars.integer(
            "num_splits", num_splits, 0, "a positive bound, or 0 for our choice"
        )
    if type(causal) is not bool:
        causal = scalars.flag("causal", causal)
    if type(deterministic) is not bool:
        deterministic = scalars.flag("deterministic", deterministic)
    if type(batch_invariant) is not bool:
        batch_invariant = scalars.flag("batch_invariant", batch_invariant)
    left = right = UNBOUNDED
    if type(window_size) is not tuple or window_size != (UNBOUNDED, UNBOUNDED):
        left, right = scalars.window(window_size)
    if max_seqlen_q is not None or max_seqlen_k is not None:
        # The CPU path holds the lengths to these bounds, and they are the shape of the probs.
        needed = _runs_tiled_on_cpu(q) or (return_attn_probs and dropout_p > 0)
        max_seqlen_q = scalars.max_seqlen("max_seqlen_q", max_seqlen_q, needed)
        max_seqlen_k = scalars.max_seqlen("max_seqlen_k", max_seqlen_k, needed)

    return inputs, Problem(
        q, k, v, sinks, alibi_slopes, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, rng_state,
        softmax_scale, softcap, dropout_p, left, 0 if causal else right, attention_chunk,
        max_seqlen_q, max_seqlen_k, deterministic,
        kv_cache, block_table, cache_batch_idx, cache_leftpad,
        descales[0], descales[1], descales[2], num_splits, batch_invariant, fp8,
    )  # fmt: skip


def autocast(tensors: Inputs) -> Inputs:
    """Tensors of one device, in the dtype that SDPA would give them here."""
    device = tensors[0].device
    if not _autocasts(device):
        return tensors
    return [_cast(tensor, torch.get_autocast_dtype(device.type)) for tensor in tensors]


def check_offsets_given(**offsets: Tensor | None) -> None:
    for name, value in offsets.items():
        if value is None:
            raise ValueError(
                f"{name} is None, but packed sequences need it. Pass the int32 offsets of the "
                "sequences, of shape (batch + 1,)."
            )


def _device_of(inputs: Inputs) -> torch.device:
    names = INPUT_NAMES[len(inputs)]
    check_tensor(names[0], inputs[0], None)
    device = inputs[0].device
    for index in range(1, len(inputs)):
        check_tensor(names[index], inputs[index], device)
    return device


def _check_packing(inputs: Inputs, ndim: int) -> None:
    name, packed = INPUT_NAMES[len(inputs)][-1], inputs[-1]
    if packed.ndim != ndim or packed.shape[-3] != len(name):
        tokens = "batch, seqlen" if ndim == 5 else "total_tokens"
        raise ValueError(
            f"{name} has shape {tuple(packed.shape)}. "
            f"Pass it as ({tokens}, {len(name)}, heads, head_dim)."
        )


def _check_tables(
    device: torch.device,
    block_table: Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
) -> None:
    if block_table is not None:
        check_tensor("block_table", block_table, device)
    for name, tensor in (("cache_batch_idx", cache_batch_idx), ("cache_leftpad", cache_leftpad)):
        if tensor is None:
            continue
        check_tensor(name, tensor, device)
        if block_table is not None:
            raise ValueError(
                f"{name} is given with block_table, but it is for unpaged caches. Leave it None, "
                "and let block_table pick each sequence's pages."
            )


def _cached_lengths(cu_seqlens_k: Tensor | None, seqused_k: Tensor | None) -> Tensor:
    """Callers of FlashAttention-2 give the lengths of paged keys as offsets."""
    if seqused_k is not None:
        return seqused_k
    if cu_seqlens_k is None:
        raise ValueError(
            "seqused_k is None, but a paged call needs it. Pass each sequence's number of keys, "
            "as int32 of shape (batch,)."
        )
    if cu_seqlens_k.ndim != 1 or cu_seqlens_k.dtype != torch.int32:
        raise ValueError(
            f"cu_seqlens_k is a {cu_seqlens_k.dtype} tensor of shape {tuple(cu_seqlens_k.shape)}. "
            "Pass int32 offsets of shape (batch + 1,), or the lengths in seqused_k."
        )
    # Offsets that fall by one are as bad as any that fall, and must not pass for an unused row.
    return torch.threshold_(cu_seqlens_k.diff(), UNUSED_ROW, UNUSED_ROW - 1)


def _used_descales(tensors: Inputs, descales: Descales) -> Descales:
    """Engines send descales whatever the dtype, so those of wider tensors are dropped unread."""
    used = []
    for name, tensor, descale in zip(INPUT_NAMES[3], tensors, descales, strict=True):
        if tensor.dtype is not E4M3:
            descale = None
        elif descale is not None:
            check_tensor(f"{name}_descale", descale, tensor.device)
        used.append(descale)
    return tuple(used)


def _runs_tiled_on_cpu(q: Tensor) -> bool:
    if torch.compiler.is_compiling() or not q.is_cpu:
        return False
    return families.family_for(q) is families.Family.TILED


def _autocasts(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As torch's own ops do, this leaves float64 alone."""
    if tensor.dtype in (torch.float32, torch.float16, torch.bfloat16):
        return tensor.to(dtype)
    return tensor


def _widen_sinks(sinks: Tensor, out_dtype: torch.dtype) -> Tensor:
    if sinks.dtype not in (torch.float32, out_dtype):
        raise ValueError(f"sinks has dtype {sinks.dtype}. Pass torch.float32 or {out_dtype}.")
    return sinks.to(accumulator_dtype(out_dtype))
