"""This library, its peers and naive attention, behind one interface."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import flashattn_ext

from ..cases.inputs import Inputs
from ..cases.problem import Problem
from .masks import additive_mask, build_mask, flex_function

KERNELS_VARIABLE = "FLASHATTN_EXT_KERNELS"
OPTIONAL_PEER_MODULES = {"fa3": "flash_attn_interface", "fa4": "flash_attn.cute"}
# Each case compiles FlexAttention anew. Past torch's own limit of 8, it would run uncompiled.
FLEX_RECOMPILE_LIMIT = 256
# Of the peers that a run can time, only the memory-efficient kernel takes larger heads.
MAX_PEER_HEAD_DIM = 256


class Call(NamedTuple):
    """A function of q, k and v, with every other argument bound."""

    attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    heads_first: bool = False  # it takes and returns (batch, heads, tokens, head_dim)
    explain: Callable[[Tensor, Tensor, Tensor], flashattn_ext.Explanation] | None = None


@dataclass(frozen=True)
class Implementation:
    """One way to compute attention. `bind` turns a problem into the call that is timed."""

    name: str
    bind: Callable[[Problem, Inputs], Call]
    # `context` selects the backend. It is entered outside the timed loop, so it adds no host time.
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    supports: Callable[[Problem], bool] = lambda problem: True


def ours(family: str | None = None) -> Implementation:
    """This library, with one kernel family forced, or with its own choice."""
    if family is None:
        return Implementation("ours", _bind_ours)
    return Implementation(family, _bind_ours, partial(_forced_kernels, family))


def peer(name: str) -> Implementation:
    """Raises ImportError for FlashAttention-3 or -4 if it is not installed."""
    if name in OPTIONAL_PEER_MODULES:
        module = importlib.import_module(OPTIONAL_PEER_MODULES[name])
        if name == "fa3":
            return Implementation(name, partial(_bind_fa3, module), supports=_fa3_can_run)
        return Implementation(
            name,
            partial(_bind_fa4, module),
            supports=lambda each: _is_usual(each) and not each.fp8,
        )
    return {"cudnn": CUDNN, "fa2": FA2, "efficient": EFFICIENT, "flex": FLEX}[name]


def _lacks_mask_and_bias(problem: Problem) -> bool:
    return not (problem.mask or problem.bias)


def _is_wide(problem: Problem) -> bool:
    return problem.head_dim > MAX_PEER_HEAD_DIM


def _is_usual(problem: Problem) -> bool:
    return _lacks_mask_and_bias(problem) and not _is_wide(problem)


def _is_tiny(problem: Problem) -> bool:
    """Whether each sequence fits one tile of the memory-efficient kernel."""
    return max(*problem.lengths, *problem.key_lengths) <= 64


def _fa3_can_run(problem: Problem) -> bool:
    """FA3 takes an e4m3 cache only with e4m3 queries."""
    return _is_usual(problem) and problem.fp8 != "cache"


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
        cu_seqlens_k=inputs.cu_seqlens_k,
        max_seqlen_q=problem.length_bound,
        max_seqlen_k=problem.key_length_bound,
    )


def _our_function(problem: Problem, inputs: Inputs) -> Callable[..., Any]:
    if not problem.cache or not inputs.cache:
        function = _dense_or_packed(flashattn_ext, problem, inputs)
        return partial(function, dropout_p=problem.dropout, deterministic=problem.deterministic)
    if inputs.cu_seqlens is None:
        return partial(
            flashattn_ext.flash_attn_with_kvcache,
            cache_seqlens=inputs.cache.lengths,
            block_table=inputs.cache.block_table,
        )
    return partial(
        flashattn_ext.flash_attn_varlen_func,
        cu_seqlens_q=inputs.cu_seqlens,
        max_seqlen_q=problem.length_bound,
        max_seqlen_k=problem.cache.capacity,
        seqused_k=inputs.cache.lengths,
        block_table=inputs.cache.block_table,
    )


def _bind_sparse(lists: Tensor) -> Call:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out: Tensor = flashattn_ext.sparse_attention(q[:, 0], k, v, lists[:, None])
        return out[:, None]

    return Call(attend)


def _bind_ours(problem: Problem, inputs: Inputs) -> Call:
    if problem.cache and problem.cache.pool and inputs.cache:
        assert inputs.cache.block_table is not None
        return _bind_sparse(inputs.cache.block_table)
    attend = partial(
        _our_function(problem, inputs),
        causal=problem.causal,
        window_size=problem.window_size,
        softcap=problem.softcap,
        alibi_slopes=inputs.alibi_slopes,
        sinks=inputs.sinks,
        batch_invariant=problem.batch_invariant,
        fp8=problem.fp8 == "quantize",
    )
    if problem.mask and inputs.mask:
        attend = partial(attend, attn_mask=build_mask(inputs.mask, problem.mask.form))
    if problem.bias:
        attend = partial(attend, attn_bias=inputs.bias)
    return Call(attend, explain=partial(flashattn_ext.explain, **attend.keywords))


def _bind_fa3(module: Any, problem: Problem, inputs: Inputs) -> Call:
    if cache := inputs.cache:
        function: Callable[..., Any] = partial(
            module.flash_attn_with_kvcache,
            cache_seqlens=cache.lengths,
            page_table=cache.block_table,
        )
    else:
        function = _dense_or_packed(module, problem, inputs)
        if sum(problem.key_lengths) > sum(problem.lengths):
            function = partial(function, num_splits=0)  # FA3 splits the keys only if it is asked to
    return _bind_flash_package(function, problem, unbounded=(-1, -1))


def _bind_fa4(module: Any, problem: Problem, inputs: Inputs) -> Call:
    if cache := inputs.cache:
        function: Callable[..., Any] = partial(
            module.flash_attn_varlen_func, seqused_k=cache.lengths, page_table=cache.block_table
        )
    else:
        function = _dense_or_packed(module, problem, inputs)
    return _bind_flash_package(function, problem, unbounded=(None, None))


def _bind_flash_package(function: Callable[..., Any], problem: Problem, unbounded: Any) -> Call:
    """`unbounded` is the package's window_size for no window: FA3 and FA4 spell it differently."""
    window_size = problem.window_size if problem.window else unbounded
    options: dict[str, Any] = {"causal": problem.causal, "window_size": window_size}
    if not problem.cache:
        options["deterministic"] = problem.deterministic

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result = function(q, k, v, **options)
        return result[0] if isinstance(result, tuple) else result

    return Call(attend)


def _torch_can_read(problem: Problem) -> bool:
    """torch's operators know no FP8, and take a cache only if it is contiguous and full."""
    cache = problem.cache
    if cache and (
        cache.page_size or cache.pool or min(cache.keys) < cache.capacity or problem.causal
    ):
        return False
    return not (problem.fp8 or problem.deterministic)


def _sdpa_can_express(problem: Problem) -> bool:
    if problem.mask and problem.mask.kind == "blocks":
        return False  # as a tensor, a mask for each head would take tens of gigabytes
    return _torch_can_read(problem) and not (problem.packed or problem.window)


def _cudnn_can_run(problem: Problem) -> bool:
    """Through SDPA, cuDNN gives a bias no gradient."""
    needs_dbias = problem.bias and problem.backward
    return _sdpa_can_express(problem) and not (needs_dbias or _is_wide(problem))


def _bind_sdpa(problem: Problem, inputs: Inputs) -> Call:
    attend = partial(
        F.scaled_dot_product_attention,
        attn_mask=additive_mask(inputs),
        dropout_p=problem.dropout,
        is_causal=problem.causal,
        enable_gqa=problem.heads != problem.kv_heads,
    )
    return Call(attend, heads_first=True)


def _bind_repeated_heads(problem: Problem, inputs: Inputs) -> Call:
    """The memory-efficient kernel has no GQA, so its users repeat the heads of k and v."""
    group = problem.heads // problem.kv_heads
    call = _bind_sdpa(replace(problem, kv_heads=problem.heads), inputs)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return call.attend(q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))

    return call if group == 1 else Call(attend, heads_first=True)


def _bind_fa2(problem: Problem, inputs: Inputs) -> Call:
    if _sdpa_can_express(problem):
        return _bind_sdpa(problem, inputs)
    return bind_flash_operator(problem, inputs)


def bind_flash_operator(problem: Problem, inputs: Inputs) -> Call:
    """The differentiable operator under SDPA's flash backend.

    It also takes packed sequences and windows, and it aligns a causal mask bottom right.
    """
    offsets = inputs.cu_seqlens, inputs.cu_seqlens_k
    bounds = problem.length_bound, problem.key_length_bound
    left, right = problem.window_size if problem.window else (None, None)
    operator = partial(
        torch.ops.aten._flash_attention_forward, window_size_left=left, window_size_right=right
    )
    arguments = (*offsets, *bounds, problem.dropout, problem.causal, False)
    return Call(lambda q, k, v: operator(q, k, v, *arguments)[0])


def _bind_naive(problem: Problem, inputs: Inputs) -> Call:
    length = problem.lengths[0]
    future = torch.ones(length, length, dtype=torch.bool, device=inputs.q.device).triu_(1)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # The scale and the mask work in place, to give naive attention its best time and memory.
        scores = (q @ k.mT).mul_(problem.head_dim**-0.5)
        if problem.causal:
            scores.masked_fill_(future, -torch.inf)
        return scores.softmax(-1) @ v

    return Call(attend, heads_first=True)


CUDNN = Implementation(
    "cudnn", _bind_sdpa, partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION), _cudnn_can_run
)
FA2 = Implementation(
    "fa2",
    _bind_fa2,
    partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION),
    lambda problem: _torch_can_read(problem) and _is_usual(problem),
)
# These two are peers only for masks and biases, and the first for wide heads and tiny sequences.
# Elsewhere the others are far faster.
EFFICIENT = Implementation(
    "efficient",
    _bind_repeated_heads,
    partial(sdpa_kernel, SDPBackend.EFFICIENT_ATTENTION),
    lambda problem: _sdpa_can_express(problem) and (_is_tiny(problem) or not _is_usual(problem)),
)
FLEX = Implementation(
    "flex",
    lambda problem, inputs: Call(flex_function(inputs), heads_first=True),
    lambda: torch._dynamo.config.patch(recompile_limit=FLEX_RECOMPILE_LIMIT),
    lambda problem: not _lacks_mask_and_bias(problem),
)
SDPA = Implementation("sdpa", _bind_sdpa)
NAIVE = Implementation("naive", _bind_naive)
