"""`flash_attn_2_cuda`, FlashAttention 2's compiled module, which xformers calls by position."""

from typing import Any

import torch
from torch import Tensor

from .. import attention_backward
from ._private import Forward, forward, refuse_leftpad

# dq, dk and dv, and an empty tensor in place of the row sums of dout * out
Backward = tuple[Tensor, Tensor, Tensor, Tensor]


def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    return_softmax: bool,
    generator: None,
) -> Forward:
    window_size = (window_size_left, window_size_right)
    options = _options(alibi_slopes, dropout_p, softmax_scale, causal, window_size, softcap)
    _refuse_generator(generator)
    return forward((q, k, v), return_softmax, out=out, **options)


def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor | None,
    leftpad_k: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    return_softmax: bool,
    generator: None,
) -> Forward:
    window_size = (window_size_left, window_size_right)
    options = _options(alibi_slopes, dropout_p, softmax_scale, causal, window_size, softcap)
    options |= _packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options |= {"seqused_k": seqused_k, "block_table": block_table}
    refuse_leftpad(leftpad_k)
    _refuse_generator(generator)
    return forward((q, k, v), return_softmax, out=out, **options)


def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    generator: None,
    rng_state: Tensor | None,
) -> Backward:
    window_size = (window_size_left, window_size_right)
    options = _options(alibi_slopes, dropout_p, softmax_scale, causal, window_size, softcap)
    options |= {"dq": dq, "dk": dk, "dv": dv, "deterministic": deterministic}
    return _backward((dout, q, k, v, out, softmax_lse), rng_state, options)


def varlen_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    generator: None,
    rng_state: Tensor | None,
) -> Backward:
    window_size = (window_size_left, window_size_right)
    options = _options(alibi_slopes, dropout_p, softmax_scale, causal, window_size, softcap)
    options |= _packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options |= {"dq": dq, "dk": dk, "dv": dv, "deterministic": deterministic}
    return _backward((dout, q, k, v, out, softmax_lse), rng_state, options)


def _options(*values: Any) -> dict[str, Any]:
    names = ("alibi_slopes", "dropout_p", "softmax_scale", "causal", "window_size", "softcap")
    return dict(zip(names, values, strict=True))


def _packing(*values: Any) -> dict[str, Any]:
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    return dict(zip(names, values, strict=True))


def _backward(
    tensors: tuple[Tensor, ...], rng_state: Tensor | None, options: dict[str, Any]
) -> Backward:
    rng_state = rng_state if options["dropout_p"] else None
    dq, dk, dv, _ = attention_backward(*tensors, rng_state=rng_state, **options)
    return dq, dk, dv, dq.new_empty(0, dtype=torch.float32)


def _refuse_generator(generator: object) -> None:
    if generator is not None:
        raise NotImplementedError(
            "generator is given, but flashattn_ext draws dropout from the default generator of q's "
            "device. Pass None, and seed that one."
        )


FUNCTIONS = {function.__name__: function for function in (fwd, varlen_fwd, bwd, varlen_bwd)}
