"""From the arguments of a public function to a Problem.

This checks what no lower layer can see: Python types, devices, and options that are not built.
Shapes and dtypes are left to the backend. Every eager call pays for this code, so a default value
costs one comparison.
"""

from typing import Any

import torch
from torch import Tensor

from . import _options
from ._options import MaxSeqlen, WindowSize
from ._problem import OPTIONAL_TENSORS, UNBOUNDED, Inputs, Problem, accumulator_dtype, unpack

INPUT_NAMES = {3: ("q", "k", "v"), 2: ("q", "kv"), 1: ("qkv",)}
OPTIONAL_NAMES = Problem._fields[OPTIONAL_TENSORS]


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
    descales: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None),
    fp8: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: MaxSeqlen = None,
    max_seqlen_k: MaxSeqlen = None,
    block_table: Tensor | None = None,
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

    if torch._C._is_any_autocast_enabled() and _autocasts(device):
        dtype = torch.get_autocast_dtype(device.type)
        inputs = [_autocast(tensor, dtype) for tensor in inputs]
        sinks = None if sinks is None else _autocast(sinks, torch.float32)
    q, k, v = unpack(inputs)
    _refuse_unbuilt(q, k, v, descales, fp8, block_table, batch_invariant)
    if cu_seqlens_q is not None or cu_seqlens_k is not None:
        check_offsets_given(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    if sinks is not None:
        sinks = _widen_sinks(sinks, q.dtype)

    if softmax_scale is not None:
        softmax_scale = _options.softmax_scale(softmax_scale)
    if type(softcap) is not float or softcap != 0.0:
        softcap = _options.softcap(softcap)
    if type(dropout_p) is not float or dropout_p != 0.0:
        dropout_p = _options.dropout_p(dropout_p)
    if type(attention_chunk) is not int or attention_chunk != 0:
        attention_chunk = _options.integer(
            "attention_chunk", attention_chunk, 0, "a chunk length, or 0 for no chunks"
        )
    if type(num_splits) is not int or num_splits != 0:
        # An upper bound, which the kernels honour by never splitting the keys.
        _options.integer("num_splits", num_splits, 0, "a positive bound, or 0 for our choice")
    if type(causal) is not bool:
        causal = _options.flag("causal", causal)
    if type(deterministic) is not bool:
        deterministic = _options.flag("deterministic", deterministic)
    left = right = UNBOUNDED
    if type(window_size) is not tuple or window_size != (UNBOUNDED, UNBOUNDED):
        left, right = _options.window(window_size)
    if max_seqlen_q is not None or max_seqlen_k is not None:
        # The CPU path holds the lengths to these bounds, and they are the shape of the probs.
        needed = (q.is_cpu and not torch.compiler.is_compiling()) or (
            return_attn_probs and dropout_p > 0
        )
        max_seqlen_q = _options.max_seqlen("max_seqlen_q", max_seqlen_q, needed)
        max_seqlen_k = _options.max_seqlen("max_seqlen_k", max_seqlen_k, needed)

    return inputs, Problem(
        q, k, v, sinks, *optional,
        softmax_scale, softcap, dropout_p, left, 0 if causal else right, attention_chunk,
        max_seqlen_q, max_seqlen_k, deterministic,
    )  # fmt: skip


def check_tensor(name: str, value: Any, device: torch.device | None) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} is of type {type(value).__name__}. Pass a torch.Tensor.")
    if device is not None and value.device != device:
        raise ValueError(
            f"{name} is on {value.device}, but this call runs on {device}. "
            f"Move it there with {name}.to('{device}')."
        )


def check_like(
    name: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    check_tensor(name, value, device)
    if value.shape != shape or value.dtype != dtype:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)} and dtype {value.dtype}. "
            f"This call needs shape {tuple(shape)} and dtype {dtype}."
        )


def check_destination(
    name: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    check_like(name, value, shape, dtype, device)
    strides = value.stride()
    if 0 not in strides or value.numel() == 0:
        return
    if any(stride == 0 and size > 1 for stride, size in zip(strides, shape, strict=True)):
        raise ValueError(
            f"{name} has strides {strides}, so several of its elements share one address. "
            "Pass a tensor that is not expanded."
        )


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


def _autocasts(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As torch's own ops do, this leaves float64 alone."""
    if tensor.dtype in (torch.float32, torch.float16, torch.bfloat16):
        return tensor.to(dtype)
    return tensor


def _widen_sinks(sinks: Tensor, q_dtype: torch.dtype) -> Tensor:
    if sinks.dtype not in (torch.float32, q_dtype):
        raise ValueError(f"sinks has dtype {sinks.dtype}. Pass torch.float32 or q's {q_dtype}.")
    return sinks.to(accumulator_dtype(q_dtype))


def _refuse_unbuilt(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    descales: tuple[Tensor | None, ...],
    fp8: bool,
    block_table: Tensor | None,
    batch_invariant: bool,
) -> None:
    no_fp8 = "this version of flashattn_ext has no FP8 kernels"
    e4m3 = torch.float8_e4m3fn
    for name, tensor, descale in (
        ("q", q, descales[0]),
        ("k", k, descales[1]),
        ("v", v, descales[2]),
    ):
        if tensor.dtype is e4m3:
            raise NotImplementedError(
                f"{name} has dtype {e4m3}, but {no_fp8}. Convert it to bfloat16 or float16."
            )
        if descale is not None:
            raise NotImplementedError(
                f"{name}_descale is given, but {no_fp8}. Leave it None and pass {name} unscaled."
            )
    if fp8:
        raise NotImplementedError(f"fp8 is {fp8!r}, but {no_fp8}. Pass fp8=False.")
    if block_table is not None:
        raise NotImplementedError(
            "block_table is given, but this version of flashattn_ext has no paged KV cache. "
            "Gather the pages into packed k and v, and pass cu_seqlens_k."
        )
    if batch_invariant and q.is_cuda:
        raise NotImplementedError(
            f"batch_invariant is {batch_invariant!r}, but this version of flashattn_ext has no "
            "batch-invariant kernels. Pass batch_invariant=False."
        )
