"""The attention implementations, behind one interface."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import flashattn_ext

from .inputs import Inputs
from .problem import Problem

KERNELS_VARIABLE = "FLASHATTN_EXT_KERNELS"
OPTIONAL_PEER_MODULES = {"fa3": "flash_attn_interface", "fa4": "flash_attn.cute"}


class Call(NamedTuple):
    """A function of q, k and v, with every other argument bound."""

    attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    heads_first: bool = False  # it takes and returns (batch, heads, tokens, head_dim)


@dataclass(frozen=True)
class Contestant:
    name: str
    bind: Callable[[Problem, Inputs], Call]
    # Selects the backend. It is entered outside the timed loop, so it adds no host time.
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    supports: Callable[[Problem], bool] = lambda problem: True


def ours(family: str | None = None) -> Contestant:
    """This library, with one kernel family forced, or with its own choice."""
    if family is None:
        return Contestant("ours", _bind_ours)
    return Contestant(family, _bind_ours, partial(_forced_kernels, family))


def peer(name: str) -> Contestant:
    """Raises ImportError for FlashAttention-3 or -4 if it is not installed."""
    if name in OPTIONAL_PEER_MODULES:
        module = importlib.import_module(OPTIONAL_PEER_MODULES[name])
        unbounded = (-1, -1) if name == "fa3" else (None, None)
        return Contestant(name, partial(_bind_flash_package, module, unbounded))
    return {"cudnn": CUDNN, "fa2": FA2}[name]


@contextmanager
def _forced_kernels(family: str) -> Iterator[None]:
    previous = os.environ.get(KERNELS_VARIABLE)
    os.environ[KERNELS_VARIABLE] = family
    try:
        yield
    finally:
        if previous is None:
            del os.environ[KERNELS_VARIABLE]
        else:
            os.environ[KERNELS_VARIABLE] = previous


def _dense_or_packed(module: Any, problem: Problem, inputs: Inputs) -> Callable[..., Any]:
    if not problem.packed:
        return module.flash_attn_func
    return partial(
        module.flash_attn_varlen_func,
        cu_seqlens_q=inputs.cu_seqlens,
        cu_seqlens_k=inputs.cu_seqlens,
        max_seqlen_q=problem.length_bound,
        max_seqlen_k=problem.length_bound,
    )


def _bind_ours(problem: Problem, inputs: Inputs) -> Call:
    attend = partial(
        _dense_or_packed(flashattn_ext, problem, inputs),
        dropout_p=problem.dropout,
        causal=problem.causal,
        window_size=problem.window_size,
        softcap=problem.softcap,
        alibi_slopes=inputs.alibi_slopes,
        deterministic=problem.deterministic,
        sinks=inputs.sinks,
    )
    return Call(attend)


def _bind_flash_package(module: Any, unbounded: Any, problem: Problem, inputs: Inputs) -> Call:
    function = partial(
        _dense_or_packed(module, problem, inputs),
        causal=problem.causal,
        window_size=problem.window_size if problem.window else unbounded,
        deterministic=problem.deterministic,
    )

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result = function(q, k, v)
        return result[0] if isinstance(result, tuple) else result

    return Call(attend)


def _sdpa_can_express(problem: Problem) -> bool:
    return not (problem.packed or problem.window or problem.deterministic)


def _bind_sdpa(problem: Problem, inputs: Inputs) -> Call:
    attend = partial(
        F.scaled_dot_product_attention,
        dropout_p=problem.dropout,
        is_causal=problem.causal,
        enable_gqa=problem.heads != problem.kv_heads,
    )
    return Call(attend, heads_first=True)


def _bind_fa2(problem: Problem, inputs: Inputs) -> Call:
    if _sdpa_can_express(problem):
        return _bind_sdpa(problem, inputs)

    # The differentiable operator under SDPA also takes packed sequences and windows.
    offsets, bound = inputs.cu_seqlens, problem.length_bound
    left, right = problem.window_size if problem.window else (None, None)
    operator = partial(
        torch.ops.aten._flash_attention_forward, window_size_left=left, window_size_right=right
    )
    arguments = (offsets, offsets, bound, bound, problem.dropout, problem.causal, False)
    return Call(lambda q, k, v: operator(q, k, v, *arguments)[0])


def _bind_naive(problem: Problem, inputs: Inputs) -> Call:
    length = problem.lengths[0]
    future = torch.ones(length, length, dtype=torch.bool, device=inputs.q.device).triu_(1)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # In place where it can be, which gives naive attention its best time and memory.
        scores = (q @ k.mT).mul_(problem.head_dim**-0.5)
        if problem.causal:
            scores.masked_fill_(future, -torch.inf)
        return scores.softmax(-1) @ v

    return Call(attend, heads_first=True)


CUDNN = Contestant(
    "cudnn", _bind_sdpa, partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION), _sdpa_can_express
)
FA2 = Contestant(
    "fa2",
    _bind_fa2,
    partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION),
    lambda problem: not problem.deterministic,
)
SDPA = Contestant("sdpa", _bind_sdpa)
NAIVE = Contestant("naive", _bind_naive)
