"""Checks a call's attn_mask and attn_bias, and puts them into its Problem."""

import math
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import torch
from torch import Tensor

from .._core import masks
from .._core.describe import Fields, autocasts
from .._core.problem import Problem
from .._core.validate import check_tensor, validate
from .._pytorch import ops
from . import build, flex
from .block_mask import BlockMask

if TYPE_CHECKING:
    from torch.nn.attention import flex_attention

    AttnMask: TypeAlias = Union[Tensor, BlockMask, flex_attention.BlockMask, None]  # noqa: UP007
else:
    AttnMask = Tensor | BlockMask | None  # FlexAttention is slow to import


def with_mask_and_bias(problem: Problem, attn_mask: AttnMask, attn_bias: Tensor | None) -> Problem:
    if attn_mask is None and attn_bias is None:
        return problem
    masks.check_served("attn_bias" if attn_mask is None else "attn_mask", problem)
    if problem.q.ndim != 4 or problem.k.ndim != 4:
        validate(problem)  # it names the tensor at fault
    fields = {} if attn_mask is None else _mask_fields(attn_mask, problem)
    if attn_bias is not None:
        check_tensor("attn_bias", attn_bias, problem.q.device)
        fields["attn_bias"] = attn_bias = _autocast(attn_bias, problem.q.dtype)
        masks.check_bias(attn_bias, problem.probs_shape, problem.q.dtype)
    return problem._replace(**fields)


def _autocast(bias: Tensor, dtype: torch.dtype) -> Tensor:
    """Only a 16-bit bias follows q's dtype. The kernels take float32, so that is not rounded."""
    is_other_16_bit = bias.dtype != dtype and bias.dtype in (torch.float16, torch.bfloat16)
    if not (is_other_16_bit and autocasts(bias.device)):
        return bias
    stored = bias if bias.requires_grad else masks.unexpanded(bias)
    hides = stored == torch.finfo(bias.dtype).min  # it is not the lowest value of the other dtype
    return stored.to(dtype).masked_fill(hides, -math.inf).expand(bias.shape)


def _mask_fields(mask: Any, problem: Problem) -> Fields:
    if isinstance(mask, Tensor):
        check_tensor("attn_mask", mask, problem.q.device)
        masks.check_bool_mask(mask, problem.probs_shape)
        return {"attn_mask": mask}
    if isinstance(mask, BlockMask):
        _check_fits(mask.shape, mask.device, problem)
        if mask._broadcasts != (True, True):
            _check_not_broadcast(mask, problem)
        return _fields_of(mask)
    if flex.is_flex_mask(mask):
        _check_fits(flex.shape_of(mask), mask.kv_indices.device, problem)
        return _flex_fields(mask, problem)
    raise ValueError(
        f"attn_mask is of type {type(mask).__name__}. Pass a bool tensor, a "
        "flashattn_ext.BlockMask or FlexAttention's BlockMask. create_block_mask makes one from a "
        "function."
    )


def _fields_of(mask: BlockMask) -> Fields:
    return {
        "mask_blocks": mask._blocks,
        "mask_patterns": mask._patterns,
        "mask_ranges": mask._ranges,
        "mask_block_q": mask._block_size[0],
        "mask_block_k": mask._block_size[1],
    }


def _flex_fields(mask: Any, problem: Problem) -> Fields:
    """A traced or captured call cannot count the partial blocks, so it gets a bool tensor."""
    batch, heads, _, _ = problem.probs_shape
    if ops.is_traced(problem) or (problem.q.is_cuda and torch.cuda.is_current_stream_capturing()):
        source = flex.FlexMask(mask, batch, heads)
        return {"attn_mask": build.evaluate(source.rule, source.shape, source.device)}
    return _fields_of(BlockMask.from_flex(mask, batch, heads))


def _check_fits(shape: build.Shape, device: torch.device, problem: Problem) -> None:
    if device != problem.q.device:
        raise ValueError(
            f"attn_mask is on {device}, but this call runs on {problem.q.device}. "
            f"Move it there with attn_mask.to('{problem.q.device}')."
        )
    scores = problem.probs_shape
    if shape[2] != scores[2] or shape[3] != scores[3] or not masks.broadcasts(shape, scores):
        raise ValueError(
            f"attn_mask is a BlockMask of shape {shape}, but this call's {masks.SCORES} are "
            f"{scores}. Make one for these lengths, with this batch size or 1 and these heads or 1."
        )


def _check_not_broadcast(mask: BlockMask, problem: Problem) -> None:
    for axis, name in enumerate("BH"):
        size = problem.probs_shape[axis]
        if not mask._broadcasts[axis] and mask.shape[axis] < size:
            raise ValueError(
                f"attn_mask was converted for {name}=1 from a FlexAttention mask whose mask_mod "
                f"reads {name.lower()}, but this call has {name}={size}. Convert it with "
                f"BlockMask.from_flex(block_mask, {name}={size})."
            )
