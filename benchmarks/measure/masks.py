"""A problem's mask and bias, in the forms that this library, SDPA and FlexAttention take."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

import flashattn_ext

from ..cases.inputs import Inputs
from ..cases.mask_rules import BLOCK, MaskRule
from ..cases.problem import MaskForm


def build_mask(rule: MaskRule, form: MaskForm) -> Any:
    """Returns a value for attn_mask."""
    if form == "tensor":
        return rule.dense()
    if form == "ranges" and rule.ranges:
        return flashattn_ext.BlockMask.from_ranges(*rule.ranges, rule.length)
    if form == "blocks" and rule.grid is not None:
        return flashattn_ext.BlockMask.from_blocks(rule.grid, BLOCK, rule.length, rule.length)
    create: Callable[..., Any]
    if form == "mask_mod":
        create = flashattn_ext.create_block_mask
    elif form == "flex":
        # Flex's eager builder holds every head's values at once, which would fill the GPU.
        eager = flex.create_block_mask
        create = eager if rule.heads == 1 else torch.compile(eager, dynamic=False)
    else:
        raise ValueError(f"this mask has no {form}. Give it another form")
    return create(rule.mask_mod, rule.batch, rule.heads, rule.length, rule.length, rule.device)


def additive_mask(inputs: Inputs) -> Tensor | None:
    """For SDPA, which would otherwise convert a bool mask inside the timed call."""
    if inputs.mask is None:
        return inputs.bias
    kept = inputs.mask.dense()
    return torch.full_like(kept, -torch.inf, dtype=inputs.q.dtype).masked_fill_(kept, 0)


def flex_function(inputs: Inputs) -> Callable[..., Tensor]:
    """Compiled FlexAttention, with the mask as a block mask and the bias as a score_mod."""
    return partial(
        _compiled_flex(),
        score_mod=None if inputs.bias is None else _adding(inputs.bias),
        block_mask=inputs.mask and build_mask(inputs.mask, "flex"),
    )


def _adding(bias: Tensor) -> Callable[..., Tensor]:
    if len(bias) == 1:
        return lambda score, b, h, i, j: score + bias[0, h, i, j]
    return lambda score, b, h, i, j: score + bias[b, h, i, j]


@cache
def _compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex.flex_attention, dynamic=False)
