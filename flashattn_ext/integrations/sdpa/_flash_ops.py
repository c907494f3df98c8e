"""Our kernels as the flash backend of `torch.nn.functional.scaled_dot_product_attention`.

The four functions below replace the CUDA kernels of four aten ops, and so take those ops'
arguments. Autograd and tracing stay torch's: results must have the shapes, strides and dtypes that
its meta kernels promise. As in torch's own kernels, `is_causal` aligns bottom right.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import register_flash_attention_impl

from ... import attention_backward, attention_forward

NAME = "flashattn_ext"


def register() -> None:
    """Makes us a choice for `torch.nn.attention.activate_flash_attention_impl("flashattn_ext")`."""
    register_flash_attention_impl(NAME, register_fn=Override)


class Override:
    """Replaces torch's kernels from its creation until `remove`."""

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        self._library = torch.library.Library("aten", "IMPL")
        for op, kernel in KERNELS.items():
            self._library.impl(op, kernel, dispatch_key)

    def remove(self) -> None:
        self._library._destroy()  # at once, whoever still holds a reference


def flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """On (B, N, H, d), or varlen (T, H, d). Returns (out, lse, rng_state, unused, debug mask)."""
    if return_debug_mask:
        raise NotImplementedError(
            "return_debug_mask is True, but that mask is laid out by torch's own tiles. "
            "Call flashattn_ext.flash_attn_func with return_attn_probs=True instead."
        )
    if torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value)):
        _refuse_forward_only(seqused_k=seqused_k, alibi_slopes=alibi_slopes)
    with torch._C._DisableAutocast():  # below the dispatcher, the dtypes are settled
        out, lse, rng_state = attention_forward(
            query,
            key,
            value,
            out=torch.empty_like(query),
            dropout_p=dropout_p,
            softmax_scale=scale,
            causal=is_causal,
            window_size=(window_size_left, window_size_right),
            seqused_k=seqused_k,
            alibi_slopes=alibi_slopes,
            block_table=block_table,
            num_splits=num_splits or 0,
            batch_invariant=num_splits == 1,  # which torch's varlen_attn promises
            **_packing(cum_seq_q, cum_seq_k, max_q, max_k),
        )
    if rng_state is None:
        rng_state = query.new_empty(2, dtype=torch.int64)  # never read without dropout
    unused = query.new_empty((), dtype=torch.uint64)
    return out, lse, rng_state.view(torch.uint64), unused, query.new_empty(0)


def flash_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    grad_logsumexp: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    with torch._C._DisableAutocast():
        dq, dk, dv, _ = attention_backward(
            grad_out,
            query,
            key,
            value,
            out,
            logsumexp,
            dlse=grad_logsumexp,
            dq=torch.empty_like(query),
            dk=torch.empty_like(key),
            dv=torch.empty_like(value),
            rng_state=rng_state.view(torch.int64) if dropout_p > 0 else None,
            dropout_p=dropout_p,
            softmax_scale=scale,
            causal=is_causal,
            window_size=(window_size_left, window_size_right),
            **_packing(cum_seq_q, cum_seq_k, max_q, max_k),
        )
    return dq, dk, dv


def sdpa_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, None, None, int, int, Tensor, Tensor, Tensor]:
    """`flash_forward` on (B, H, N, d). It also returns the offsets, None, and the lengths."""
    q, k, v = _swap_heads_and_tokens(query, key, value)
    layout = (None, None, q.shape[1], k.shape[1])
    out, lse, rng_state, unused, debug_mask = flash_forward(
        q, k, v, *layout, dropout_p, is_causal, return_debug_mask, scale=scale
    )
    return _strided_like(query, out), lse, *layout, rng_state, unused, debug_mask


def sdpa_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    philox_seed: Tensor,
    philox_offset: Tensor,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    dout, q, k, v, out = _swap_heads_and_tokens(grad_out, query, key, value, out)
    dq, dk, dv = flash_backward(
        dout, q, k, v, out, logsumexp, None, None, max_q, max_k,
        dropout_p, is_causal, philox_seed, philox_offset, scale=scale,
    )  # fmt: skip
    return _strided_like(query, dq), _strided_like(key, dk), _strided_like(value, dv)


KERNELS: dict[str, Any] = {
    "_flash_attention_forward": flash_forward,
    "_flash_attention_backward": flash_backward,
    "_scaled_dot_product_flash_attention": sdpa_forward,
    "_scaled_dot_product_flash_attention_backward": sdpa_backward,
}


def _swap_heads_and_tokens(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _strided_like(given: Tensor, result: Tensor) -> Tensor:
    """`result`, which is (B, N, H, d), in the layout of `empty_like(given)`.

    That is a view, unless `given` is expanded: its strides then leave the order of its axes open.
    """
    result = result.transpose(1, 2)
    if 0 in given.stride():
        return torch.empty_like(given).copy_(result)
    return result


def _packing(
    cum_seq_q: Tensor | None, cum_seq_k: Tensor | None, max_q: int, max_k: int
) -> dict[str, Any]:
    if cum_seq_q is None and cum_seq_k is None:
        return {}
    return {
        "cu_seqlens_q": cum_seq_q,
        "cu_seqlens_k": cum_seq_k,
        "max_seqlen_q": max_q,
        "max_seqlen_k": max_k,
    }


def _refuse_forward_only(**arguments: Tensor | None) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(
                f"{name} is given and an input requires grad, but torch does not pass {name} to "
                "its backward op. Call flashattn_ext's own functions, which differentiate it."
            )
