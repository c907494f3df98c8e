"""Seeded input tensors for a problem."""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from .mask_rules import MaskRule, make_rule
from .problem import Bias, Cache, Problem


@dataclass(frozen=True)
class StoredCache:
    """A KV cache as the kernels read it: in shuffled pages if there is a block table."""

    copies: list[tuple[Tensor, Tensor]]  # (k, v) pairs with equal contents, each in its own memory
    lengths: Tensor
    block_table: Tensor | None  # of a sparse call, each token's slots


@dataclass(frozen=True)
class Inputs:
    """q, k, v and dout are (batch, tokens, heads, head_dim), without the batch if packed.

    With a cache, k and v always have the batch dimension. They then hold the cache's contents in
    token order, for the reference to read. A sparse call's are its pool, (slots, heads, head_dim).
    """

    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor | None
    cu_seqlens: Tensor | None
    cu_seqlens_k: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None  # it requires grad in training
    cache: StoredCache | None
    mask: MaskRule | None
    bias: Tensor | None  # (batch or 1, heads, queries, keys); it requires grad in training


def make_inputs(problem: Problem, dtype: torch.dtype, device: torch.device) -> Inputs:
    generator = torch.Generator(device).manual_seed(0)
    batch, length = len(problem.lengths), problem.lengths[0]

    def normal(*shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=device)
        return tensor.normal_(std=problem.amplitude, generator=generator)

    def activations(lengths: tuple[int, ...], heads: int) -> Tensor:
        if problem.packed:
            return normal(sum(lengths), heads, problem.head_dim)
        if problem.transposed:
            return normal(batch, heads, lengths[0], problem.head_dim).transpose(1, 2)
        return normal(batch, lengths[0], heads, problem.head_dim)

    def offsets(lengths: tuple[int, ...]) -> Tensor | None:
        starts = [0, *accumulate(lengths)]
        return torch.tensor(starts, device=device).int() if problem.packed else None

    def keys_or_values() -> Tensor:
        if problem.cache and problem.cache.pool:
            return normal(problem.cache.pool, problem.kv_heads, problem.head_dim)
        if problem.cache:
            return normal(
                batch, _padded_capacity(problem.cache), problem.kv_heads, problem.head_dim
            )
        return activations(problem.key_lengths, problem.kv_heads)

    def bias(kind: Bias) -> Tensor:
        values = normal(batch if kind.per_sequence else 1, problem.heads, length, k.shape[1])
        return (values.float() if kind.float32 else values).requires_grad_(problem.backward)

    q, k = activations(problem.lengths, problem.heads), keys_or_values()
    v = k[..., : problem.latent_dim] if problem.latent_dim else keys_or_values()
    q *= problem.query_gain
    if problem.first_key_lead:
        _make_first_key_lead(q, k, problem.first_key_lead)
    if problem.fp8 == "inputs":
        q = q.to(torch.float8_e4m3fn)
    if problem.fp8 in ("inputs", "cache"):
        k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)

    slopes = [2 ** (-8 * (head + 1) / problem.heads) for head in range(problem.heads)]
    return Inputs(
        q,
        k,
        v,
        dout=activations(problem.lengths, problem.heads) if problem.backward else None,
        cu_seqlens=offsets(problem.lengths),
        cu_seqlens_k=offsets(problem.key_lengths),
        alibi_slopes=torch.tensor(slopes, device=device) if problem.alibi else None,
        sinks=normal(problem.heads).float().requires_grad_(problem.backward)
        if problem.sinks
        else None,
        cache=_store(problem, k, v, generator) if problem.cache else None,
        mask=make_rule(problem.mask.kind, problem, generator) if problem.mask else None,
        bias=bias(problem.bias) if problem.bias else None,
    )


def _padded_capacity(cache: Cache) -> int:
    """The capacity in tokens, rounded up to whole pages."""
    page_size = cache.page_size or 1
    return math.ceil(cache.capacity / page_size) * page_size


def _store(problem: Problem, k: Tensor, v: Tensor, generator: torch.Generator) -> StoredCache:
    """Pages are shuffled, as they are in an engine that has served requests for a while."""
    cache, latent_dim = problem.cache, problem.latent_dim
    assert cache is not None
    stored, block_table = [k] if latent_dim else [k, v], None
    if cache.pool:
        scores = torch.rand(len(cache.keys), cache.pool, generator=generator, device=k.device)
        block_table = scores.topk(cache.capacity).indices.int()
    elif cache.page_size:
        stored = [tensor.view(-1, cache.page_size, *tensor.shape[2:]) for tensor in stored]
        order = torch.randperm(len(stored[0]), generator=generator, device=k.device)
        stored = [tensor[order] for tensor in stored]
        block_table = order.argsort().view(len(cache.keys), -1).int()
    copies = [stored, *([tensor.clone() for tensor in stored] for _ in range(cache.copies - 1))]
    pairs = [(copy[0], copy[-1][..., :latent_dim]) for copy in copies]
    return StoredCache(pairs, torch.tensor(cache.keys, device=k.device).int(), block_table)


def _make_first_key_lead(q: Tensor, k: Tensor, lead: float) -> None:
    """Makes the first key an attention sink, as the first token is in trained models.

    Channel 0 is about 8 in every query, and zero in every key but the first. It therefore adds
    about `lead` to the first key's scaled score, and nothing to any other.
    """
    q[..., 0] = 8 + 0.3 * q[..., 0]
    k[..., 0] = 0
    k[:, 0, :, 0] = lead * math.sqrt(q.shape[-1]) / 8
