"""Turns the arguments of a public function into a Problem.

This checks what no lower layer can see: Python types, devices, and options that do not combine.
Shapes and dtypes are left to the backend. Every eager call pays for this code, so an argument that
has its default value costs one comparison, and is left to the Problem's own default.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from . import families, scalars
from .options import DESCALES, read_options
from .problem import (
    E4M3,
    UNBOUNDED,
    UNUSED_ROW,
    Inputs,
    Problem,
    accumulator_dtype,
    make_problem,
    result_dtype,
    unpack,
)
from .scalars import MaxSeqlen, WindowSize
from .validate import check_has_cache, check_tensor

INPUT_NAMES = {3: ("q", "k", "v"), 2: ("q", "kv"), 1: ("qkv",)}
CACHE_NAMES = ("q", "k_cache", "v_cache")
NO_WINDOW = (UNBOUNDED, UNBOUNDED)

Fields = dict[str, Any]  # of a Problem, by name


def describe(
    given: Sequence[Tensor | None],
    options: Mapping[str, Any],
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: MaxSeqlen = None,
    max_seqlen_k: MaxSeqlen = None,
    kv_cache: bool = False,
    block_table: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    tree_mask: Tensor | None = None,
    key_ranges: Tensor | None = None,
    indices: Tensor | None = None,
    rng_state: Tensor | None = None,
    return_attn_probs: bool = False,
) -> tuple[Inputs, Problem]:
    """The inputs after autocast, and the problem on them.

    `options` are the caller's `Options`. The keywords are FlashAttention-2's own parameters.
    """
    names = CACHE_NAMES if kv_cache else INPUT_NAMES[len(given)]
    inputs: Inputs = given  # type: ignore[assignment]  # _device_of refuses a None
    if given[0] is None and len(given) == 3:
        inputs = _without_rotary_parts(given, options.get("qv"), names)
    device = _device_of(inputs, names)
    if len(inputs) != 3:
        _check_packing(inputs, ndim=5 if cu_seqlens_q is None else 4)
    fields = read_options(options, device) if options else {}
    if alibi_slopes is not None:
        _set_tensor(fields, "alibi_slopes", alibi_slopes, device)
    if rng_state is not None:
        _set_tensor(fields, "rng_state", rng_state, device)
    if indices is not None:
        _set_tensor(fields, "indices", indices, device)
    if kv_cache and cu_seqlens_q is not None:
        fields["has_cache_names"] = True
    if cu_seqlens_k_new is not None:
        _set_tensor(fields, "cu_seqlens_k_new", cu_seqlens_k_new, device)
    if kv_cache or block_table is not None:
        fields["kv_cache"] = kv_cache = True
        _set_cache_tables(fields, block_table, cache_batch_idx, cache_leftpad, device)
    if tree_mask is not None:
        _set_cache_mask(fields, "tree_mask", tree_mask, device)
    if key_ranges is not None:
        _set_cache_mask(fields, "key_ranges", key_ranges, device)
    if cu_seqlens_q is not None or cu_seqlens_k is not None:
        _set_varlen(fields, cu_seqlens_q, cu_seqlens_k, device)

    if _is_any_autocast_enabled() and autocasts(device):
        # A KV cache keeps its dtype, because a cast would copy all of it.
        is_cache = kv_cache or indices is not None
        inputs = (*autocast(inputs[:1]), *inputs[1:]) if is_cache else autocast(inputs)
        if "qv" in fields:
            (fields["qv"],) = autocast([fields["qv"]])
        if "sinks" in fields:
            fields["sinks"] = _cast(fields["sinks"], torch.float32)
    q, k, v = unpack(inputs)
    if "sinks" in fields:
        fields["sinks"] = _widen_sinks(fields["sinks"], q.dtype)
    fp8 = fields.get("fp8", False)
    if fp8:
        _check_no_descales(options)
    elif k.dtype is E4M3:
        _set_descales(fields, (q, k, v), options)

    if softmax_scale is not None:
        fields["softmax_scale"] = scalars.softmax_scale(softmax_scale)
    if type(softcap) is not float or softcap != 0.0:
        fields["softcap"] = scalars.softcap(softcap)
    if type(dropout_p) is not float or dropout_p != 0.0:
        fields["dropout_p"] = dropout_p = scalars.dropout_p(dropout_p)
        if dropout_p > 0 and (kv_cache or k.dtype is E4M3 or fp8):
            raise ValueError(
                f"dropout_p is {dropout_p}, but a KV cache, e4m3 inputs and fp8=True are for "
                "inference, and have no dropout. Pass dropout_p=0.0."
            )
    if type(window_size) is not tuple or window_size != NO_WINDOW:
        fields["window_left"], fields["window_right"] = scalars.window(window_size)
    if causal is not False and scalars.flag("causal", causal):
        fields["window_right"] = 0
    if deterministic is not False:
        fields["deterministic"] = scalars.flag("deterministic", deterministic)
    if max_seqlen_q is not None or max_seqlen_k is not None:
        # The CPU path holds the lengths to these bounds, and they are the shape of the probs.
        needed = _runs_tiled_on_cpu(q) or (return_attn_probs and dropout_p > 0)
        fields["max_seqlen_q"] = scalars.max_seqlen("max_seqlen_q", max_seqlen_q, needed)
        fields["max_seqlen_k"] = scalars.max_seqlen("max_seqlen_k", max_seqlen_k, needed)
    return inputs, make_problem(q, k, v, fields)


def autocast(tensors: Inputs) -> Inputs:
    """Casts tensors of one device as torch's SDPA would under the current autocast state."""
    device = tensors[0].device
    if not autocasts(device):
        return tensors
    return [_cast(tensor, torch.get_autocast_dtype(device.type)) for tensor in tensors]


def autocasts(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)


def check_offsets_given(**offsets: Tensor | None) -> None:
    for name, value in offsets.items():
        if value is None:
            raise ValueError(
                f"{name} is None, but packed sequences need it. Pass the int32 offsets of the "
                "sequences, of shape (batch + 1,)."
            )


def no_channels(name: str, tensor: Tensor | None) -> Tensor:
    """What stands for a q or k that MLA leaves out: an empty view of its qv or v."""
    check_tensor(name, tensor, None)
    assert tensor is not None
    return tensor[..., :0] if tensor.ndim > 0 else tensor


def _without_rotary_parts(
    given: Sequence[Tensor | None], qv: Tensor | None, names: tuple[str, ...]
) -> Inputs:
    _, k, v = given
    if qv is None or k is not None:
        raise ValueError(
            f"q is of type NoneType. Pass a torch.Tensor, or pass qv and leave {names[1]} out too."
        )
    q, k = no_channels("qv", qv), no_channels(names[2], v)
    assert v is not None
    check_tensor(names[2], v, q.device)
    return q, k, v


def _device_of(inputs: Inputs, names: tuple[str, ...]) -> torch.device:
    if not isinstance(inputs[0], Tensor):
        check_tensor(names[0], inputs[0], None)
    device = inputs[0].device
    for tensor in inputs[1:]:
        if not isinstance(tensor, Tensor) or tensor.device != device:
            for name, each in zip(names, inputs, strict=True):
                check_tensor(name, each, device)
    return device


def _check_packing(inputs: Inputs, ndim: int) -> None:
    name, packed = INPUT_NAMES[len(inputs)][-1], inputs[-1]
    if packed.ndim != ndim or packed.shape[-3] != len(name):
        tokens = "batch, seqlen" if ndim == 5 else "total_tokens"
        raise ValueError(
            f"{name} has shape {tuple(packed.shape)}. "
            f"Pass it as ({tokens}, {len(name)}, heads, head_dim)."
        )


def _set_tensor(fields: Fields, name: str, tensor: Tensor, device: torch.device) -> None:
    check_tensor(name, tensor, device)
    fields[name] = tensor


def _set_cache_tables(
    fields: Fields,
    block_table: Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    device: torch.device,
) -> None:
    if block_table is not None:
        _set_tensor(fields, "block_table", block_table, device)
    if cache_batch_idx is not None:
        _set_tensor(fields, "cache_batch_idx", cache_batch_idx, device)
    if cache_leftpad is not None:
        _set_tensor(fields, "cache_leftpad", cache_leftpad, device)


def _set_cache_mask(fields: Fields, name: str, tensor: Tensor, device: torch.device) -> None:
    _set_tensor(fields, name, tensor, device)
    check_has_cache(name, "kv_cache" in fields)


def _set_varlen(
    fields: Fields, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, device: torch.device
) -> None:
    """The keys of a KV cache do not lie end to end, so they have lengths rather than offsets."""
    if cu_seqlens_q is not None:
        _set_tensor(fields, "cu_seqlens_q", cu_seqlens_q, device)
    if cu_seqlens_k is not None:
        check_tensor("cu_seqlens_k", cu_seqlens_k, device)
    if "kv_cache" in fields:
        if "seqused_k" not in fields:
            fields["seqused_k"] = _cached_lengths(cu_seqlens_k)
    elif cu_seqlens_q is None or cu_seqlens_k is None:
        check_offsets_given(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    else:
        fields["cu_seqlens_k"] = cu_seqlens_k


def _cached_lengths(cu_seqlens_k: Tensor | None) -> Tensor:
    """Callers of FlashAttention-2 give the lengths of paged keys as offsets."""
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
    # Offsets that fall by one give a length of -1, which would pass for an unused row. They are as
    # bad as any that fall, so every negative length becomes -2.
    return torch.threshold_(cu_seqlens_k.diff(), UNUSED_ROW, UNUSED_ROW - 1)


def _set_descales(fields: Fields, qkv: Inputs, options: Mapping[str, Any]) -> None:
    """Engines send descales whatever the dtype, so those of wider tensors are dropped unread."""
    for name, tensor in zip(DESCALES, qkv, strict=True):
        descale = options.get(name)
        if descale is not None and tensor.dtype is E4M3:
            _set_tensor(fields, name, descale, tensor.device)


def _check_no_descales(options: Mapping[str, Any]) -> None:
    for name in DESCALES:
        if options.get(name) is not None:
            raise ValueError(
                f"{name} is given, but fp8=True finds its own descales. Leave it None, or "
                "pass e4m3 inputs with fp8=False."
            )


def _runs_tiled_on_cpu(q: Tensor) -> bool:
    if torch.compiler.is_compiling() or not q.is_cpu:
        return False
    return families.family_for(q) is families.Family.TILED


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As torch's own ops do, this leaves float64 alone."""
    if tensor.dtype in (torch.float32, torch.float16, torch.bfloat16):
        return tensor.to(dtype)
    return tensor


def _widen_sinks(sinks: Tensor, q_dtype: torch.dtype) -> Tensor:
    """Sinks are float32, or of a dtype that out may have."""
    out_dtype = result_dtype(q_dtype)
    if sinks.dtype not in (torch.float32, out_dtype, torch.float16 if q_dtype is E4M3 else None):
        raise ValueError(f"sinks has dtype {sinks.dtype}. Pass torch.float32 or {out_dtype}.")
    return sinks.to(accumulator_dtype(out_dtype))
