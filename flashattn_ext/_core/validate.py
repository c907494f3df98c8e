"""The shapes and dtypes that a Problem may have.

The C library makes the same checks of the calls that reach it unchanged. These serve the tiled
path, tracing, and calls whose tensors are copied or padded on their way to the kernels.
"""

from typing import Any

import torch
from torch import Tensor

from .masks import check_masks
from .problem import (
    E4M3,
    FP8_BLOCK,
    MAX_HEAD_DIM,
    MAX_ROPE_DIM,
    Append,
    Problem,
    Write,
    accumulator_dtype,
)

MAX_FP8_HEAD_DIM = 256
MAX_TREE_QUERIES = 64
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

DENSE = "(batch, seqlen, heads, head_dim)"
VARLEN = "(total_tokens, heads, head_dim)"
CACHE = "(rows or pages, slots, heads, head_dim)"
SLOTS = "(slots, heads, head_dim)"


def validate(problem: Problem) -> None:
    if problem.fp8:
        _check_fp8_options(problem)
        _check_quantizable(problem)
    _check_dtypes(problem)
    _check_shapes(problem)
    _check_mla(problem)
    _check_sparse(problem)
    _check_index_tensors(problem)
    _check_head_tensors(problem)
    check_masks(problem)
    _check_key_ranges(problem)
    _check_tree_mask(problem)
    if problem.kv_cache:
        _check_cache(problem)
    if problem.k.dtype is E4M3:
        _check_descales(problem)


def validate_append(problem: Problem, new: Append) -> None:
    """Checks the new tokens against `problem`, which must have passed `validate`."""
    if problem.k.dtype is not E4M3:
        dtype = problem.k.dtype
    else:
        dtype = new.k.dtype if new.k.dtype in FLOAT_DTYPES else problem.out_dtype
    is_packed = problem.cu_seqlens_k_new is not None
    if new.k.ndim != (3 if is_packed else 4):
        raise ValueError(
            f"k has shape {tuple(new.k.shape)}. "
            f"Pass it as {DENSE}, or with cu_seqlens_k_new as {VARLEN}."
        )
    _check("cu_seqlens_k_new", problem.cu_seqlens_k_new, torch.int32, (problem.batch + 1,))
    tokens = (new.k.shape[0],) if is_packed else (problem.batch, new.k.shape[1])
    _check("k", new.k, dtype, (*tokens, *problem.k.shape[2:]))
    _check("v", new.v, dtype, (*tokens, *problem.v.shape[2:]))
    if new.rotary_cos is not None:
        _check_rotary(problem.q, new.k, new.rotary_cos)
        _check("rotary_sin", new.rotary_sin, new.rotary_cos.dtype, tuple(new.rotary_cos.shape))


def validate_write(write: Write) -> None:
    k, k_cache, v_cache, slots = write.k, write.k_cache, write.v_cache, write.slots
    _check_written_caches(k_cache, v_cache)
    if k.ndim != 3:
        raise ValueError(f"k has shape {tuple(k.shape)}. Pass it as {VARLEN}.")
    dtype = k.dtype if k_cache.dtype is E4M3 and k.dtype in FLOAT_DTYPES else k_cache.dtype
    tokens, heads = k.shape[0], k_cache.shape[-2]
    _check("k", k, dtype, (tokens, heads, k_cache.shape[-1]))
    _check("v", write.v, dtype, (tokens, heads, v_cache.shape[-1]))
    _check("slots", slots, torch.int32 if slots.dtype == torch.int32 else torch.int64, (tokens,))
    for name, descale in (("k_descale", write.k_descale), ("v_descale", write.v_descale)):
        if descale is not None:
            _check(name, descale, torch.float32, (1,) * descale.ndim, (heads,), (1, heads))


def validate_quantize(problem: Problem) -> None:
    validate(problem)
    _check_quantizable(problem)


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


def _check_written_caches(k_cache: Tensor, v_cache: Tensor) -> None:
    for name, cache in (("k_cache", k_cache), ("v_cache", v_cache)):
        if cache.ndim not in (3, 4):
            raise ValueError(
                f"{name} has shape {tuple(cache.shape)}. "
                f"Pass it as {CACHE}, or as (slots, heads, head_dim)."
            )
    if k_cache.dtype not in (*FLOAT_DTYPES, E4M3):
        raise ValueError(
            f"k_cache has dtype {k_cache.dtype}. Pass float16, bfloat16 or float8_e4m3fn; a cache "
            "of bytes can be given as k_cache.view(torch.float8_e4m3fn)."
        )
    _check("v_cache", v_cache, k_cache.dtype, (*k_cache.shape[:-1], v_cache.shape[-1]))


def check_has_cache(name: str, kv_cache: bool) -> None:
    if not kv_cache:
        raise ValueError(
            f"{name} is given without a KV cache. Pass a block_table, or call "
            "flash_attn_with_kvcache. To train, use flash_attn_func with an attn_mask."
        )


def _check_quantizable(problem: Problem) -> None:
    for name, tensor in (("q", problem.q), ("k", problem.k), ("v", problem.v)):
        if tensor.dtype in (E4M3, torch.float64):
            raise ValueError(
                f"{name} has dtype {tensor.dtype}, which fp8=True and quantize_fp8 do not take. "
                "Pass float16 or bfloat16, or on CPU float32. e4m3 inputs need neither."
            )
        if tensor.ndim > 0 and tensor.shape[-1] > MAX_FP8_HEAD_DIM:
            raise ValueError(
                f"{name} has head size {tensor.shape[-1]}, but fp8=True and quantize_fp8 take at "
                f"most {MAX_FP8_HEAD_DIM}. Keep the queries in 16 bits."
            )
    if problem.qv is not None:
        raise ValueError("qv is given with fp8=True, which does not quantise it. Pass fp8=False.")


def _check_fp8_options(problem: Problem) -> None:
    if problem.kv_cache:
        raise ValueError(
            "fp8 is True with a KV cache, which would be quantised anew at every call. Pass "
            "fp8=False, and keep the cache in float8_e4m3fn, with k_descale and v_descale."
        )
    if problem.batch_invariant:
        raise ValueError(
            "fp8 and batch_invariant are both True, but a block's descale depends on all of its "
            "tokens. Pass only one, or quantise the inputs yourself with fixed descales."
        )


def _check_dtypes(problem: Problem) -> None:
    q, k, v = problem.q.dtype, problem.k.dtype, problem.v.dtype
    k_name, v_name, _ = problem.kv_names
    if q not in FLOAT_DTYPES and q is not E4M3:
        raise ValueError(
            f"q has dtype {q}. Pass float16, bfloat16 or float8_e4m3fn; on CPU, float32 and "
            "float64 work too."
        )
    remedy = "Give all three one dtype, or make both the keys and the values float8_e4m3fn."
    if k != q and k is not E4M3:
        raise ValueError(f"{k_name} has dtype {k}, but q has {q}. {remedy}")
    if v != k:
        raise ValueError(f"{v_name} has dtype {v}, but {k_name} has {k}. {remedy}")


def _check_axes(name: str, tensor: Tensor, layout: str) -> None:
    if tensor.ndim != (3 if layout in (VARLEN, SLOTS) else 4):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}. Pass it as {layout}.")


def _check_layout(name: str, tensor: Tensor, layout: str) -> None:
    _check_axes(name, tensor, layout)
    if not 1 <= tensor.shape[-1] <= MAX_HEAD_DIM:
        raise ValueError(
            f"{name} has head size {tensor.shape[-1]}. Pass a head size from 1 to "
            f"{MAX_HEAD_DIM}, and check that the layout is {layout}. Only absorbed MLA has more: "
            f"{MAX_HEAD_DIM + MAX_ROPE_DIM} for q and k, with {MAX_HEAD_DIM} for v."
        )


def _check_qk_layout(name: str, tensor: Tensor, layout: str, problem: Problem) -> None:
    _check_axes(name, tensor, layout)
    if problem.qv is None:
        sizes = (tensor.shape[-1], *problem.v.shape[-1:])
        if sizes != (MAX_HEAD_DIM + MAX_ROPE_DIM, MAX_HEAD_DIM):
            _check_layout(name, tensor, layout)
    elif tensor.shape[-1] > MAX_ROPE_DIM:
        raise ValueError(
            f"{name} has head size {tensor.shape[-1]}, but beside qv it holds only the rotary "
            f"channels. Pass at most {MAX_ROPE_DIM}."
        )


def _check_shapes(problem: Problem) -> None:
    q, k, v = problem.q, problem.k, problem.v
    k_name, v_name, _ = problem.kv_names
    q_layout = DENSE if problem.cu_seqlens_q is None else VARLEN
    layout = CACHE if problem.kv_cache else q_layout
    if problem.indices is not None:
        q_layout, layout = VARLEN, SLOTS
    if problem.qv is not None:  # first, since q and k may be mere views of these two
        _check_layout("qv", problem.qv, q_layout)
        _check_layout(v_name, v, layout)
    _check_qk_layout("q", q, q_layout, problem)
    _check_qk_layout(k_name, k, layout, problem)
    _check_layout(v_name, v, layout)
    if layout == DENSE and k.shape[0] != q.shape[0]:
        raise ValueError(
            f"k has batch size {k.shape[0]}, but q has {q.shape[0]}. Give them the same; "
            "k.expand(...) shares keys between sequences without a copy."
        )
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"{k_name} has head size {k.shape[-1]}, but q has {q.shape[-1]}. Give them the same."
        )
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"{v_name} has shape {tuple(v.shape)}, but {k_name} has {tuple(k.shape)}. "
            "Give them the same sizes, apart from the head size."
        )
    # In grouped-query attention (GQA), each KV head serves an equal group of query heads.
    heads_q, heads_kv = q.shape[-2], k.shape[-2]
    if heads_q % heads_kv != 0 if heads_kv > 0 else heads_q > 0:
        raise ValueError(
            f"{k_name} has {heads_kv} heads, which does not divide the {heads_q} heads of q. Give "
            f"it a head count that divides it, and check that the layout is {layout}."
        )


def _check_mla(problem: Problem) -> None:
    if problem.is_mla and problem.dropout_p > 0:
        raise ValueError(
            f"dropout_p is {problem.dropout_p}, but absorbed MLA is for inference, and has no "
            "dropout. Pass dropout_p=0.0."
        )
    if problem.qv is not None:
        _refuse_e4m3_queries("qv", problem.q)
        _check("qv", problem.qv, problem.q.dtype, problem.out_shape)


def _check_sparse(problem: Problem) -> None:
    if (lists := problem.indices) is None:
        return
    _refuse_e4m3_queries("indices", problem.q)
    if lists.ndim != 3:
        raise ValueError(
            f"indices has shape {tuple(lists.shape)}. Pass it as (tokens, KV heads, slots listed)."
        )
    _check("indices", lists, torch.int32, (problem.q.shape[0], problem.k.shape[1], lists.shape[2]))


def _refuse_e4m3_queries(name: str, q: Tensor) -> None:
    if q.dtype is E4M3:
        raise ValueError(
            f"{name} is given with q of dtype {q.dtype}. Pass 16-bit queries; k and v may stay "
            "float8_e4m3fn."
        )


def _check_index_tensors(problem: Problem) -> None:
    offsets = problem.cu_seqlens_q
    if offsets is not None and (offsets.ndim != 1 or offsets.shape[0] == 0):
        raise ValueError(
            f"cu_seqlens_q has shape {tuple(offsets.shape)}. Pass offsets of shape (batch + 1,)."
        )
    batch = problem.batch
    _check("cu_seqlens_q", offsets, torch.int32, (batch + 1,))
    _check("cu_seqlens_k", problem.cu_seqlens_k, torch.int32, (batch + 1,))
    _check("seqused_q", problem.seqused_q, torch.int32, (batch,))
    _check(problem.kv_names[2], problem.seqused_k, torch.int32, (batch,))
    _check("rng_state", problem.rng_state, torch.int64, (2,))


def _check_head_tensors(problem: Problem) -> None:
    heads = problem.q.shape[-2]
    _check("sinks", problem.sinks, accumulator_dtype(problem.q.dtype), (heads,))
    _check("alibi_slopes", problem.alibi_slopes, torch.float32, (heads,), (problem.batch, heads))


def _check_cache(problem: Problem) -> None:
    batch, table, name = problem.batch, problem.block_table, problem.kv_names[0]
    _check("cache_batch_idx", problem.cache_batch_idx, torch.int32, (batch,))
    _check("cache_leftpad", problem.cache_leftpad, torch.int32, (batch,))
    if table is not None:
        if table.ndim != 2:
            raise ValueError(
                f"block_table has shape {tuple(table.shape)}. Pass it as (batch, max_pages)."
            )
        rows = batch if problem.cache_batch_idx is None else table.shape[0]
        _check("block_table", table, torch.int32, (rows, table.shape[1]))
        if problem.k.shape[1] == 0:
            raise ValueError(f"{name} has pages of 0 slots. Pass it as {CACHE}.")
    elif problem.cache_batch_idx is None and problem.k.shape[0] < batch:
        raise ValueError(
            f"{name} has {problem.k.shape[0]} rows, but there are {batch} sequences. Give each a "
            "row, or pass cache_batch_idx or block_table."
        )


def _check_key_ranges(problem: Problem) -> None:
    if problem.key_ranges is not None:
        check_has_cache("key_ranges", problem.kv_cache)
        _check("key_ranges", problem.key_ranges, torch.int32, (*problem.q.shape[:-2], 2))


def _check_tree_mask(problem: Problem) -> None:
    if (tree := problem.tree_mask) is None:
        return
    check_has_cache("tree_mask", problem.kv_cache)
    if tree.ndim != 3 or tree.shape[1] > MAX_TREE_QUERIES:
        raise ValueError(
            f"tree_mask has shape {tuple(tree.shape)}. Pass it as (batch, queries, queries), with "
            f"at most {MAX_TREE_QUERIES} queries."
        )
    queries = problem.q.shape[1] if problem.cu_seqlens_q is None else tree.shape[1]
    _check("tree_mask", tree, torch.bool, (problem.batch, queries, queries))


def _check_descales(problem: Problem) -> None:
    per_head = (problem.batch, problem.k.shape[-2])
    for name in ("q", "k", "v"):
        tensor, descale = getattr(problem, name), getattr(problem, f"{name}_descale")
        if descale is None:
            continue
        shapes: list[tuple[int, ...]] = [(1,) * descale.ndim, per_head]
        if name == "q" or problem.block_table is None:
            blocks = (tensor.shape[-3] + FP8_BLOCK - 1) // FP8_BLOCK
            if tensor.ndim == descale.ndim == 3:  # varlen: only the longest sequence matters
                blocks = descale.shape[2]
            shapes.append((problem.batch, tensor.shape[-2], blocks))
        _check(f"{name}_descale", descale, torch.float32, *shapes)


def _check_rotary(q: Tensor, k: Tensor, cos: Tensor) -> None:
    if q.dtype != k.dtype:
        raise ValueError(
            f"q has dtype {q.dtype}, but rotary turns it with k, which has {k.dtype}. Give them "
            "one dtype, or apply rotary before the call."
        )
    if cos.dtype not in (torch.float32, k.dtype):
        raise ValueError(f"rotary_cos has dtype {cos.dtype}. Pass torch.float32 or k's {k.dtype}.")
    head_dim = k.shape[-1]
    if cos.ndim != 2 or not 0 < 2 * cos.shape[1] <= head_dim:
        raise ValueError(
            f"rotary_cos has shape {tuple(cos.shape)}. Pass it as (positions, r / 2), where r is "
            f"at least 2 and at most the head size, {head_dim}."
        )


def _check(name: str, tensor: Tensor | None, dtype: torch.dtype, *shapes: tuple[int, ...]) -> None:
    if tensor is None:
        return
    if tensor.dtype != dtype:
        raise ValueError(f"{name} has dtype {tensor.dtype}. Convert it with {name}.to({dtype}).")
    for shape in shapes:
        if tensor.ndim == len(shape) and tensor.shape == shape:
            return
    expected = " or ".join(str(shape) for shape in shapes)
    raise ValueError(f"{name} has shape {tuple(tensor.shape)}. This call needs {expected}.")
