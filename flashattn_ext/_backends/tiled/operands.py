"""The true values of q, k and v, a block of tokens at a time, however they are stored."""

import functools

import torch
from torch import Tensor

from ..._core.problem import E4M3, FP8_BLOCK, Problem
from . import cache
from .geometry import SeqlenInfo
from .mask import indices

E4M3_MAX = torch.finfo(E4M3).max


class Operand:
    """q, qv, k or v of a group of sequences, as (sequences, heads, tokens, channels) in `dtype`."""

    def __init__(self, problem: Problem, name: str, side: SeqlenInfo, dtype: torch.dtype) -> None:
        self.problem = problem
        self.side = side
        self.dtype = dtype
        self.stored: Tensor = getattr(problem, name)
        self.descale: Tensor | None = getattr(problem, f"{name}_descale", None)
        is_query = name in ("q", "qv")
        self.is_cached = problem.kv_cache and not is_query
        # Every tile of queries reads k and v again, so it pays to widen them once.
        self.is_kept = not is_query and not self.is_cached and self.stored.dtype is not E4M3

    @functools.cached_property
    def whole(self) -> Tensor:
        return self._read(slice(0, self.side.length))

    def block(self, span: slice) -> Tensor:
        return self.whole[:, :, span] if self.is_kept else self._read(span)

    def _read(self, span: slice) -> Tensor:
        sequences, device = self.side.sequences, self.stored.device
        if self.is_cached:
            places = cache.locate(self.problem, sequences, indices(span, device)[None])
            block = widen(cache.read(self.stored, places).transpose(1, 2), self.dtype)
        else:
            block = widen(self.side.view(self.stored)[:, :, span], self.dtype)
        if self.descale is None:
            return block
        positions = indices(span, device)[None]
        return block.mul_(descale_of(self.descale, sequences, block.shape[1], positions))


def widen(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous too, so that the caller's strides cannot change the order of a sum."""
    return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()


def to_e4m3(tensor: Tensor) -> Tensor:
    """Saturates, where the cast alone may give NaN."""
    return tensor.clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)


def descale_of(descale: Tensor, sequences: slice | Tensor, heads: int, positions: Tensor) -> Tensor:
    """For tokens at `positions`, (sequences or 1, tokens). Broadcasts as an Operand's blocks do."""
    if descale.numel() == 1:
        return descale.reshape(())
    descale = descale[sequences]
    if descale.ndim == 2:
        return descale.repeat_interleave(heads // descale.shape[1], dim=1)[..., None, None]
    return descale.take_along_dim(positions[:, None] // FP8_BLOCK, dim=2)[..., None]
