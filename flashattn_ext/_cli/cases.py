"""The calls that `check` makes. Each can name its kernels, and measure their errors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from .. import FP8_BLOCK, explain, flash_attn_func, flash_attn_with_kvcache, quantize_fp8
from .._backends.cuda import extension
from .._core.families import Family, forced_family
from .._core.problem import E4M3, MAX_HEAD_DIM
from .naive import allowed_error, max_error, naive_attention, naive_scores

EXTRA_KEYS = 19
HEADS_Q, HEADS_KV = 2, 1

CACHE_SLOTS, CACHED_KEYS = 416, 403
DESCALE = 0.25  # a power of two, so that naive attention starts from the same values
LSE_TOLERANCE = 1e-4

# The kernels that load a bias in tiles take only q's dtype.
Bias = Literal["q's dtype", "float32"] | None


@dataclass(frozen=True)
class Case:
    family: Family
    head_dims: tuple[int, int]
    dtype: torch.dtype
    softcap: float  # a cap selects the general kernels

    def kernels(self, device: torch.device) -> list[str]:
        raise NotImplementedError

    def error_ratios(self, device: torch.device) -> list[float]:
        """Each kernel's error, as a fraction of the tolerance. NaN stays NaN."""
        raise NotImplementedError

    def _name(self, kernel: str, variant: str = "") -> str:
        """The tiled path has one name for all its variants, and each deserves a check."""
        if self.family is not Family.TILED:
            return kernel
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{kernel}_{dtype}_{'general' if self.softcap else 'plain'}{variant}"


@dataclass(frozen=True)
class TrainingCase(Case):
    """Split-KV is off, since it would take so small a call to the prefill kernels."""

    seqlen: int
    causal: bool
    masked: bool = False
    bias: Bias = None
    batch: int = 1  # copies of one sequence, so that naive attention holds the scores only once

    def kernels(self, device: torch.device) -> list[str]:
        element = torch.empty((), dtype=self.dtype, device=device)
        q, k, v, _ = (element.expand(self.batch, *shape[1:]) for shape in self._shapes())
        options = self._options(device)
        for bias in self._biases(device):
            options["attn_bias"] = bias.requires_grad_()
        plans = explain(q, k, v, num_splits=1, **options)
        assert plans.backward is not None
        variant = "_mask" * self.masked + "_bias" * (self.bias is not None)
        names = (plans.forward.kernel, plans.backward.kernel, plans.dbias_kernel)
        return [self._name(name, variant) for name in names if name]

    def error_ratios(self, device: torch.device) -> list[float]:
        torch.manual_seed(0)
        tensors = [torch.randn(shape, dtype=self.dtype, device=device) for shape in self._shapes()]
        tensors += [bias.normal_() for bias in self._biases(device)]
        attention, reference = (
            partial(function, **self._options(device))
            for function in (partial(flash_attn_func, num_splits=1), naive_attention)
        )
        results = zip(
            _out_and_gradients(attention, tensors, self.batch),
            _out_and_gradients(reference, tensors),
            _out_and_gradients(reference, [tensor.double() for tensor in tensors]),
            strict=True,
        )
        ratios = torch.tensor([_error_ratio(*versions) for versions in results])
        return [ratios[0].item(), ratios[1:4].max().item(), *ratios[4:].tolist()]

    @property
    def _keys(self) -> int:
        return self.seqlen + min(EXTRA_KEYS, self.seqlen // 2)

    def _shapes(self) -> list[tuple[int, ...]]:
        """Those of q, k, v and dout."""
        rows, keys = (1, self.seqlen, HEADS_Q), (1, self._keys, HEADS_KV)
        d, dv = self.head_dims
        return [(*rows, d), (*keys, d), (*keys, dv), (*rows, dv)]

    def _biases(self, device: torch.device) -> list[Tensor]:
        """None, or an uninitialised one that the heads share."""
        if self.bias is None:
            return []
        dtype = torch.float32 if self.bias == "float32" else self.dtype
        return [torch.empty(self.seqlen, self._keys, dtype=dtype, device=device)]

    def _options(self, device: torch.device) -> dict[str, Any]:
        options: dict[str, Any] = {"causal": self.causal, "softcap": self.softcap}
        if self.masked:  # tiles of 128 are full on the diagonal, partial below and empty above
            i = torch.arange(self.seqlen, device=device)[:, None]
            j = torch.arange(self._keys, device=device)
            options["attn_mask"] = (j // 128 == i // 128) | ((j < i) & ((i + 2 * j) % 5 < 3))
        return options


@dataclass(frozen=True)
class CacheCase(Case):
    """One sequence appends its last token and attends. Its pages lie in reverse order."""

    rows: tuple[int, int]  # queries, and heads per KV head
    page_size: int | None
    e4m3: bool
    kv_heads: int = HEADS_KV

    def kernels(self, device: torch.device) -> list[str]:
        q, k, v = (torch.empty(shape, dtype=self.dtype, device=device) for shape in self._shapes())
        k, v = (x.new_empty(self._paged(x).shape, dtype=self._cache_dtype) for x in (k, v))
        plan = explain(q, *self._shared(k, v), **self._options(device)).forward
        return [self._name(plan.kernel, "_e4m3_cache" if self.e4m3 else "_cache")]

    def error_ratios(self, device: torch.device) -> list[float]:
        torch.manual_seed(0)
        q, *stored = (torch.randn(shape, device=device) for shape in self._shapes())
        q, stored = q.to(self.dtype), [x.to(self._cache_dtype).to(self.dtype) for x in stored]
        k, v = self._shared(*(x[:, :CACHED_KEYS] * (DESCALE if self.e4m3 else 1) for x in stored))
        for x in stored:
            x[:, CACHED_KEYS - 1 :] = torch.nan
        caches = self._shared(*(self._paged(x).flip(0).to(self._cache_dtype) for x in stored))
        options = self._options(device)
        out = flash_attn_with_kvcache(q, *caches, k[:, -1:], v[:, -1:], **options)
        reference = partial(naive_attention, causal=True, softcap=self.softcap)
        exact = reference(q.double(), k.double(), v.double())
        return [_error_ratio(out, reference(q, k, v), exact)]

    @property
    def _cache_dtype(self) -> torch.dtype:
        return E4M3 if self.e4m3 else self.dtype

    def _shapes(self) -> list[tuple[int, ...]]:
        (queries, group), (d, dv) = self.rows, self.head_dims
        slots = (1, CACHE_SLOTS, self.kv_heads)
        return [(1, queries, group * self.kv_heads, d), (*slots, d), (*slots, dv)]

    def _shared(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """At the head sizes of absorbed MLA, v is replaced by the first channels of k."""
        return k, k[..., : v.shape[-1]] if k.shape[-1] > MAX_HEAD_DIM else v

    def _paged(self, x: Tensor) -> Tensor:
        return x.view(-1, self.page_size or CACHE_SLOTS, *x.shape[2:])

    def _options(self, device: torch.device) -> dict[str, Any]:
        table = None
        if self.page_size is not None:
            pages = CACHE_SLOTS // self.page_size
            table = torch.arange(pages, dtype=torch.int32, device=device).flip(0)[None]
        descale = torch.full((1,), DESCALE, device=device)
        return {
            "cache_seqlens": CACHED_KEYS - 1,
            "block_table": table,
            "causal": True,
            "softcap": self.softcap,
            "k_descale": descale,
            "v_descale": descale,
        }


@dataclass(frozen=True)
class Fp8Case(Case):
    """`fp8=True`. The tiled path quantises for the reference, and sets the error to expect."""

    def kernels(self, device: torch.device) -> list[str]:
        q, k, v = (torch.empty(shape, dtype=self.dtype, device=device) for shape in self._shapes())
        kernel = explain(q, k, v, fp8=True, **self._options()).forward.kernel
        # On Hopper the lse comes from a second kernel, with the same head sizes and tiles.
        prefix = kernel.replace("_fp8_", "_lse_").rsplit("_", 3)[0]
        of_lse = [name for name in extension.load().kernel_names() if name.startswith(prefix)]
        return [kernel, *of_lse] if "_fp8_" in kernel else [kernel]

    def error_ratios(self, device: torch.device) -> list[float]:
        torch.manual_seed(0)
        q, k, v = (torch.randn(shape, dtype=self.dtype) for shape in self._shapes())
        options = self._options()
        out = flash_attn_func(q.to(device), k.to(device), v.to(device), fp8=True, **options)
        with forced_family(Family.TILED):
            tiled, quantized = flash_attn_func(q, k, v, fp8=True, **options), quantize_fp8(q, k, v)
        q, k, v = map(_dequantized, quantized[:3], quantized[3:])
        exact = naive_attention(q, k, v, **options)
        ratios = [_error_ratio(out.cpu(), tiled, exact), _lse_error_ratio(quantized, device)]
        return ratios[: len(self.kernels(device))]

    def _shapes(self) -> list[tuple[int, ...]]:
        d, dv = self.head_dims
        keys = (1, CACHED_KEYS, HEADS_KV)
        return [(1, CACHED_KEYS - EXTRA_KEYS, HEADS_Q, d), (*keys, d), (*keys, dv)]

    def _options(self) -> dict[str, Any]:
        return {"causal": True, "softcap": self.softcap}


def _dequantized(stored: Tensor, descale: Tensor) -> Tensor:
    by_token = descale.repeat_interleave(FP8_BLOCK, dim=-1)[..., : stored.shape[1]]
    return stored.double() * by_token.transpose(1, 2)[..., None]


def _lse_error_ratio(quantized: Sequence[Tensor], device: torch.device) -> float:
    """`quantized` is what `quantize_fp8` returns."""
    q, k, v, q_descale, k_descale, _ = (x.to(device) for x in quantized)
    _, lse = flash_attn_func(
        q, k, v, causal=True, q_descale=q_descale, k_descale=k_descale, return_lse=True
    )
    scores = naive_scores(_dequantized(q, q_descale), _dequantized(k, k_descale), causal=True)
    return max_error(lse, scores.logsumexp(-1)) / LSE_TOLERANCE


def _error_ratio(ours: Tensor, naive: Tensor, exact: Tensor) -> float:
    return max_error(ours, exact) / allowed_error(naive, exact)


def _out_and_gradients(
    attention: Callable[..., Tensor], tensors: list[Tensor], batch: int = 1
) -> list[Tensor]:
    """`tensors` are q, k, v, dout and perhaps a bias. The first four are copied `batch` times."""
    q, k, v, dout = (tensor.repeat(batch, 1, 1, 1) for tensor in tensors[:4])
    biases = tensors[4:]
    inputs = [tensor.detach().requires_grad_() for tensor in (q, k, v, *biases)]
    out = attention(*inputs[:3], attn_bias=inputs[3] if biases else None)
    dq, dk, dv, *dbiases = torch.autograd.grad(out, inputs, dout)
    return [out.detach(), dq, dk, dv, *(dbias / batch for dbias in dbiases)]
