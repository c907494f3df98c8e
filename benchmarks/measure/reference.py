"""The check that a result must pass before its time counts.

It is a guard against timing a broken call, not an accuracy test: every element must be finite,
and two sampled (sequence, KV head) slices must agree with attention in float32. So must the
last head of dbias.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ..cases.inputs import Inputs
from ..cases.problem import Fp8, Problem

RESULT_NAMES = ("out", "dq", "dk", "dv", "dbias")
# A few times the rounding error of bf16 attention, and far below that of a missed tile.
TOLERANCE = 0.02
# Rounding a tensor to e4m3 costs a relative error of about 0.027. With e4m3 inputs only P is
# rounded, since the reference reads the same inputs. With fp8=True, q, k and v are rounded too.
FP8_TOLERANCES: dict[Fp8 | None, float] = {"inputs": 0.06, "quantize": 0.12}
# The first rows of a causal result average few values and so are large. In one norm over all rows
# they would hide errors in the rest, so each block of rows is judged alone.
BLOCK_ROWS = 64
SCORES_PER_CHUNK = 2**26  # keeps the reference's score matrix to about 256 MiB


class WrongResult(Exception):
    """A result differs from the reference."""


class Sample(NamedTuple):
    sequence: int
    kv_head: int


class Reference:
    """The inputs of a problem, and the expected results for the sampled slices."""

    def __init__(self, problem: Problem, inputs: Inputs) -> None:
        self.problem = problem
        self.inputs = inputs

    def check(self, results: Mapping[str, Tensor]) -> None:
        """Raises WrongResult unless each result is right. The keys are from RESULT_NAMES."""
        for name, result in results.items():
            if not result.sum(dtype=torch.float32).isfinite():
                raise WrongResult(f"{name} is not finite, or was not written in full")
        if self.problem.dropout:
            return  # each library draws its own mask
        for sample, expected in self._expected.items():
            for name, wanted in zip(RESULT_NAMES, expected, strict=False):
                if name in results:
                    slice_of = self._slice_keys if name in ("dk", "dv") else self._slice_queries
                    self._compare(name, slice_of(results[name], sample), wanted, str(sample))
        if "dbias" in results:
            found = results["dbias"][:, -1].float()
            self._compare("dbias", found, self._expected_dbias, "the last head")

    def _compare(self, name: str, found: Tensor, wanted: Tensor, where: str) -> None:
        error = _worst_block_error(found, wanted)
        if not error <= FP8_TOLERANCES.get(self.problem.fp8, TOLERANCE):
            raise WrongResult(f"{name} has relative error {error:.3g} in {where}")

    @cached_property
    def _expected_dbias(self) -> Tensor:
        """A shared bias collects the gradient of every sequence, so this attends over them all.

        It holds for a bias that comes with no other option, as in the benchmarks.
        """
        inputs = self.inputs
        assert inputs.bias is not None and inputs.dout is not None
        q, k, v, dout = (x[:, :, -1].float() for x in (inputs.q, inputs.k, inputs.v, inputs.dout))
        bias = inputs.bias.detach()[:, -1].float().requires_grad_()
        out = (q * self.problem.head_dim**-0.5 @ k.mT + bias).softmax(-1) @ v
        return torch.autograd.grad(out, bias, dout)[0]

    @cached_property
    def _expected(self) -> dict[Sample, list[Tensor]]:
        lengths = list(zip(self.problem.lengths, self.problem.key_lengths, strict=True))
        longest = Sample(lengths.index(max(lengths)), 0)
        last = Sample(len(lengths) - 1, self.problem.kv_heads - 1)
        return {sample: self._attend(sample) for sample in dict.fromkeys((longest, last))}

    def _slice(self, tensor: Tensor, sample: Sample, lengths: tuple[int, ...]) -> Tensor:
        """The sample's part of a tensor, as float32 (heads, tokens, head_dim)."""
        if self.problem.packed:
            begin = sum(lengths[: sample.sequence])
            tokens = tensor[begin : begin + lengths[sample.sequence]]
        else:
            tokens = tensor[sample.sequence]
        heads = self._group(tokens.transpose(0, 1), sample)
        return heads.detach().float()

    def _slice_queries(self, tensor: Tensor, sample: Sample) -> Tensor:
        return self._slice(tensor, sample, self.problem.lengths)

    def _slice_keys(self, tensor: Tensor, sample: Sample) -> Tensor:
        if not self.problem.cache:
            return self._slice(tensor, sample, self.problem.key_lengths)
        if self.problem.cache.pool and self.inputs.cache:
            assert self.inputs.cache.block_table is not None
            slots = self.inputs.cache.block_table[sample.sequence]
            return tensor[slots, sample.kv_head].float()[None]
        keys = self.problem.cache.keys[sample.sequence]
        return tensor[sample.sequence, :keys, sample.kv_head].float()[None]

    def _group(self, per_head: Tensor, sample: Sample) -> Tensor:
        return per_head.chunk(self.problem.kv_heads)[sample.kv_head]

    def _attend(self, sample: Sample) -> list[Tensor]:
        inputs = self.inputs
        q = self._slice_queries(inputs.q, sample)
        k, v = self._slice_keys(inputs.k, sample), self._slice_keys(inputs.v, sample)
        for leaf in (q, k, v):
            leaf.requires_grad_(self.problem.backward)
        dout = None if inputs.dout is None else self._slice_queries(inputs.dout, sample)
        out = q.new_empty(*q.shape[:2], v.shape[2])
        keys_per_row = inputs.mask.longest_range() if inputs.mask else k.shape[1]
        chunk_rows = max(1, SCORES_PER_CHUNK // (q.shape[0] * keys_per_row))
        for begin in range(0, q.shape[1], chunk_rows):
            rows = slice(begin, begin + chunk_rows)
            keys = inputs.mask.keys_of(rows) if inputs.mask else slice(0, k.shape[1])
            part = self._probabilities(q, k, rows, keys, sample) @ v[0, keys]
            out[:, rows] = part.detach()
            if dout is not None:
                part.backward(dout[:, rows])
        return [out, *(leaf.grad for leaf in (q, k, v) if leaf.grad is not None)]

    def _probabilities(
        self, q: Tensor, k: Tensor, rows: slice, keys: slice, sample: Sample
    ) -> Tensor:
        problem, inputs = self.problem, self.inputs
        query = torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=q.device)[rows, None]
        key = torch.arange(k.shape[1], device=q.device)[keys]

        scores = (q[:, rows] * problem.head_dim**-0.5) @ k[0, keys].T
        if problem.softcap:
            scores = problem.softcap * torch.tanh(scores / problem.softcap)
        if inputs.alibi_slopes is not None:
            slopes = self._group(inputs.alibi_slopes, sample)[:, None, None]
            scores = scores - slopes * (query - key).abs()
        if inputs.bias is not None:
            bias = inputs.bias.detach()[sample.sequence if len(inputs.bias) > 1 else 0]
            scores = scores + self._group(bias, sample)[:, rows, keys]
        if inputs.mask:
            heads = self._group(torch.arange(problem.heads, device=q.device), sample)[:, None, None]
            kept = inputs.mask.mask_mod(key.new_tensor([sample.sequence]), heads, query, key)
            scores = scores.masked_fill(~kept, -torch.inf)
        if problem.causal:
            scores = scores.masked_fill(key > query, -torch.inf)
        if problem.window:
            scores = scores.masked_fill(key <= query - problem.window, -torch.inf)
        if inputs.sinks is None:
            return scores.softmax(-1)
        sinks = self._group(inputs.sinks.detach(), sample)[:, None, None].expand(-1, len(query), 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def _worst_block_error(result: Tensor, expected: Tensor) -> float:
    """The largest relative root-mean-square error over blocks of rows."""
    row_energy = torch.stack([result - expected, expected]).square().sum((1, 3))
    rows = expected.shape[1]
    blocks = max(1, rows // BLOCK_ROWS)
    block_of_row = torch.arange(rows, device=expected.device) * blocks // rows
    error, size = row_energy.new_zeros(2, blocks).index_add_(1, block_of_row, row_energy)
    return (error / size.clamp_min(1e-20)).max().sqrt().item()
