"""The shapes that attn_mask and attn_bias may have, and the calls that take them."""

import torch
from torch import Tensor

from .problem import E4M3, MASK_BLOCK, PATTERN_WORDS, Problem

SCORES = "(batch, heads, queries, keys)"


def with_four_axes(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 4 else tensor[(None,) * (4 - tensor.ndim)]


def unexpanded(tensor: Tensor) -> Tensor:
    """The view that has size 1 along each axis where `tensor` repeats one element."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def blocks_in(length: int, block: int = MASK_BLOCK) -> int:
    return (length + block - 1) // block


def check_served(name: str, problem: Problem) -> None:
    """Refuses a call that takes no mask or bias. `name` is the one of them that was given."""
    if problem.kv_cache:
        cause, remedy = "a KV cache", "Pass the cached keys and values as dense k and v"
    elif problem.cu_seqlens_q is not None:
        cause = "cu_seqlens_q"
        remedy = "Pass the tokens as a batch of one, with BlockMask.from_ranges for the sequences"
    elif problem.fp8:
        cause, remedy = "fp8=True", "Pass fp8=False"
    elif problem.k.dtype is E4M3:
        cause, remedy = f"{E4M3} inputs", "Convert q, k and v to bfloat16 or float16"
    elif problem.batch_invariant:
        cause, remedy = "batch_invariant=True", "Pass batch_invariant=False"
    else:
        return
    raise ValueError(
        f"{name} is given with {cause}, which takes no mask or bias. {remedy}, or leave "
        f"{name} None."
    )


def check_bool_mask(mask: Tensor, scores: tuple[int, ...]) -> None:
    if mask.dtype != torch.bool:
        raise ValueError(
            f"attn_mask has dtype {mask.dtype}. Pass a bool tensor, in which True keeps a key, "
            "such as attn_mask.bool() for ones and zeros. Values to add to the scores go in "
            "attn_bias."
        )
    _check_broadcasts("attn_mask", mask, scores)


def check_bias(bias: Tensor, scores: tuple[int, ...], q_dtype: torch.dtype) -> None:
    if bias.dtype != q_dtype and bias.dtype != torch.float32:
        hint = " A bool mask goes in attn_mask." if bias.dtype == torch.bool else ""
        raise ValueError(
            f"attn_bias has dtype {bias.dtype}. Pass torch.float32 or q's {q_dtype}.{hint}"
        )
    _check_broadcasts("attn_bias", bias, scores)


def check_masks(problem: Problem) -> None:
    """For a problem whose q and k have been checked. An op's caller may have set any field."""
    if problem.attn_bias is not None:
        check_served("attn_bias", problem)
        check_bias(problem.attn_bias, problem.probs_shape, problem.q.dtype)
    if not problem.has_attn_mask:
        return
    check_served("attn_mask", problem)
    batch, heads, queries, keys = scores = problem.probs_shape
    if problem.attn_mask is not None:
        check_bool_mask(problem.attn_mask, scores)
    if problem.mask_blocks is not None:
        grid = blocks_in(queries, problem.mask_block_q), blocks_in(keys, problem.mask_block_k)
        _check_part("mask_blocks", problem.mask_blocks, (batch, heads), grid)
    if problem.mask_patterns is not None:
        count = problem.mask_patterns.shape[0]
        _check_part("mask_patterns", problem.mask_patterns, (), (count, PATTERN_WORDS))
    if problem.mask_ranges is not None:
        _check_part("mask_ranges", problem.mask_ranges, (batch,), (queries, 2))


def broadcasts(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    if len(shape) > len(full):
        return False
    for axis in range(-len(shape), 0):
        if shape[axis] != full[axis] and shape[axis] != 1:
            return False
    return True


def _check_broadcasts(name: str, tensor: Tensor, scores: tuple[int, ...]) -> None:
    if not broadcasts(tensor.shape, scores):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to this call's "
            f"{SCORES} = {scores}. Give each axis that size or 1, counting from the last."
        )


def _check_part(name: str, part: Tensor, leading: tuple[int, ...], last: tuple[int, int]) -> None:
    """`part` is a tensor of a BlockMask. Only its `leading` axes may be broadcast."""
    shape = (*leading, *last)
    fits = part.ndim == len(shape) and part.shape[-2:] == last and broadcasts(part.shape, shape)
    if part.dtype != torch.int32 or not fits:
        raise ValueError(
            f"attn_mask's {name} is a {part.dtype} tensor of shape {tuple(part.shape)}, but this "
            f"call needs int32 of shape {shape}. Make a BlockMask for this call's sizes."
        )
