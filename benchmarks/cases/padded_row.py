"""The report padded-row: a transformers layer's attention with one padded row, and with none."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from flashattn_ext.integrations import transformers as integration

from ..measure.measurement import Measurement
from ..measure.steps import steps_measurement
from ..measure.timing import Step
from .candidates import DTYPES, Candidates

SECTION = "padded-row"
HEADS, KV_HEADS = 32, 8
HEAD_DIMS = (64, 128)
DECODE = (16, 8192)  # rows, and tokens in each
TRAINING = (8, 2048)
PADDING = 5  # too few tokens to save any work


def padded_row(candidates: Candidates) -> Iterator[Measurement]:
    dtype = DTYPES[candidates.dtypes[0]]
    for head_dim in HEAD_DIMS:
        for step, side in (("decode", "left"), ("train", "left"), ("train", "right")):
            rows, tokens = DECODE if step == "decode" else TRAINING
            name = f"{step} {rows}x{tokens} d{head_dim}: padded {side} / unpadded"
            make_steps = partial(_steps, (rows, tokens, head_dim), step == "train", side, dtype)
            yield steps_measurement(SECTION, name, make_steps, "gpu")


def _steps(
    shape: tuple[int, int, int], trains: bool, side: str, dtype: torch.dtype, device: torch.device
) -> tuple[Step, Step]:
    rows, tokens, head_dim = shape

    def random(length: int, heads: int) -> Tensor:
        """A projection's result is a transposed view, and a cache is contiguous."""
        x = torch.randn(rows, length, heads, head_dim, dtype=dtype, device=device).transpose(1, 2)
        return x.requires_grad_() if trains else x.contiguous()

    torch.manual_seed(0)
    qkv = random(tokens if trains else 1, HEADS), random(tokens, KV_HEADS), random(tokens, KV_HEADS)
    padded = torch.ones(rows, tokens, dtype=torch.bool, device=device)
    padded[0, slice(PADDING) if side == "left" else slice(-PADDING, None)] = False
    return _step(qkv, padded), _step(qkv, None)


def _step(qkv: tuple[Tensor, Tensor, Tensor], attention_mask: Tensor | None) -> Step:
    """The mask is prepared here, as a model does once for all its layers."""
    import transformers
    from transformers.masking_utils import causal_mask_function

    integration.register()
    q, (rows, _, keys, _) = qkv[0], qkv[1].shape
    mask = transformers.AttentionMaskInterface()[integration.NAME](
        batch_size=rows,
        q_length=q.shape[2],
        kv_length=keys,
        q_offset=keys - q.shape[2],
        mask_function=causal_mask_function,
        attention_mask=attention_mask,
        device=q.device,
    )
    attend = partial(transformers.AttentionInterface()[integration.NAME], torch.nn.Module())
    dout = q.detach().transpose(1, 2).flip(2).contiguous()

    def step() -> list[Tensor]:
        out = attend(*qkv, mask)[0]
        grads = torch.autograd.grad(out, qkv, dout) if q.requires_grad else ()
        return [x.detach()[1:] for x in (out, *grads)]  # the rows that both sides share

    return step
