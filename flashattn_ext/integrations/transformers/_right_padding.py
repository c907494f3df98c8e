"""Causal attention over rows that end in padding, by two calls without a mask.

In eager attention a padded query sees all the real keys of its row, and some pipelines use its
output. So the real queries make a causal call, and the padded ones a varlen call that is not.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ... import attention_backward, attention_forward


@dataclass(frozen=True)
class RightPadding:
    lengths: Tensor  # int32 (B,): the real tokens of each row
    places: tuple[Tensor, ...]  # the row and the column of each padded token
    offsets_q: Tensor  # int32 (B + 1,): of each row's tokens in `places`
    offsets_k: Tensor  # of the rows, end to end

    def real_call(self) -> dict[str, Any]:
        return {"causal": True, "seqused_q": self.lengths, "seqused_k": self.lengths}

    def padded_call(self) -> dict[str, Any]:
        offsets = {"cu_seqlens_q": self.offsets_q, "cu_seqlens_k": self.offsets_k}
        return {**offsets, "seqused_k": self.lengths, "max_seqlen_q": len(self.places[0])}


def find_right_padding(keep: Tensor, lengths: Tensor) -> RightPadding:
    """Waits for the GPU, to count the padded tokens."""
    rows, tokens = keep.shape
    offsets_k = torch.arange(rows + 1, dtype=torch.int32, device=keep.device) * tokens
    offsets_q = offsets_k - torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return RightPadding(lengths, (~keep).nonzero(as_tuple=True), offsets_q, offsets_k)


class TwoCalls(torch.autograd.Function):
    """Autograd would join the calls' outputs, and their dq, by copying both whole tensors."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        padding: RightPadding,
        options: dict[str, Any],
    ) -> Tensor:
        out, lse, _ = attention_forward(q, k, v, sinks=sinks, **padding.real_call(), **options)
        pad_q, all_k, all_v = q[padding.places], k.flatten(0, 1), v.flatten(0, 1)
        pad_out, pad_lse, _ = attention_forward(
            pad_q, all_k, all_v, sinks=sinks, **padding.padded_call(), **options
        )
        out[padding.places] = pad_out
        ctx.save_for_backward(q, k, v, sinks, out, lse, pad_lse)
        ctx.padding, ctx.options = padding, options
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse, pad_lse = ctx.saved_tensors
        padding, places, options = ctx.padding, ctx.padding.places, ctx.options | {"sinks": sinks}
        dq, dk, dv, dsinks = attention_backward(
            dout, q, k, v, out, lse, **padding.real_call(), **options
        )
        pad_dout, pad_q, pad_out = dout[places], q[places], out[places]
        all_k, all_v = k.flatten(0, 1), v.flatten(0, 1)
        pad_dq, pad_dk, pad_dv, pad_dsinks = attention_backward(
            pad_dout, pad_q, all_k, all_v, pad_out, pad_lse, **padding.padded_call(), **options
        )
        dq[places] = pad_dq
        dk += pad_dk.view_as(dk)
        dv += pad_dv.view_as(dv)
        if dsinks is not None and pad_dsinks is not None:
            dsinks += pad_dsinks
        return dq, dk, dv, dsinks, None, None
