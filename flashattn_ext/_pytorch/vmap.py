"""Runs the samples of a vmap as one call, with more sequences or more heads, or else in a loop."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree

from .axes import AXES, BATCH, HEADS, own_axis

# A tensor that the samples share may have to be repeated for each of them. Beyond this size a loop
# is better: it copies nothing, and its calls are long enough to hide their launches.
MAX_REPEATED_BYTES = 2**28

# These are large, and the kernels read them with any strides. The others are made contiguous.
_STRIDED = ("q", "k", "v", "out", "dout", "attn_mask", "attn_bias")


class Samples(NamedTuple):
    """The arguments of a call under vmap, by name."""

    count: int  # type: ignore[assignment]
    tensors: dict[str, Tensor]  # those that differ between samples have them as their first axis
    mapped: frozenset[str]  # the names of those

    def shape(self, name: str) -> tuple[int, ...]:
        """As one sample sees it."""
        return tuple(self.tensors[name].shape[name in self.mapped :])


def samples_of(
    count: int,
    names: Sequence[str],
    arguments: Sequence[Any],
    in_dims: Sequence[int | None],
    differentiated: Sequence[str] = (),
) -> Samples:
    """A `differentiated` tensor counts as mapped, since each sample has its own gradient of it."""
    tensors, mapped = {}, set(differentiated)
    for name, argument, dim in zip(names, arguments, in_dims, strict=True):
        if dim is not None:
            tensors[name] = argument.movedim(dim, 0)
            mapped.add(name)
        elif name in differentiated:
            tensors[name] = argument.expand(count, *argument.shape)
        elif isinstance(argument, Tensor):
            tensors[name] = argument
    return Samples(count, tensors, frozenset(mapped))


class Fold(NamedTuple):
    """Puts the samples one after another along BATCH or HEADS.

    Query heads and KV heads are both folded in that order, which keeps the groups of GQA.
    """

    samples: Samples
    kind: int

    def is_possible(self) -> bool:
        tensors, mapped = self.samples.tensors, self.samples.mapped
        if self.kind == BATCH and "cu_seqlens_q" in tensors:
            return False
        # The dropout mask depends on the index of a sequence and of a head, which a fold changes.
        # So rng_state is one of the tensors that AXES leaves out.
        return tensors.keys() <= AXES.keys() and all(AXES[n][self.kind] is not None for n in mapped)

    def repeated_bytes(self) -> int:
        return sum(self._repeated_bytes(name) for name in self.samples.tensors)

    def tensors(self) -> dict[str, Tensor]:
        return {name: self._folded(name) for name in self.samples.tensors}

    def result(self, name: str, folded: Tensor) -> Tensor:
        """The part of each sample, along a new first axis. `folded` is laid out as `name` is."""
        axis = self._axis(name)
        return folded.unflatten(axis, (self.samples.count, self._size(name))).movedim(axis - 1, 0)

    def gradient(self, name: str, folded: Tensor) -> Tensor:
        """`result`, summed over any axis along which the fold has repeated the tensor."""
        tensor = self.samples.tensors[name]
        summed = self.result(name, folded).sum_to_size(self._with_axis(name, tensor).shape)
        return summed.reshape(tensor.shape)

    def _axis(self, name: str) -> int:
        axis = AXES[name][self.kind]
        assert axis is not None
        return axis

    def _size(self, name: str) -> int:
        """The sequences or heads of one sample."""
        return self.samples.shape("k" if name in ("k", "v") else "q")[self._axis("q")]

    def _is_broadcast(self, name: str) -> bool:
        return own_axis(name, self.samples.shape(name), self.kind) is None

    def _with_axis(self, name: str, mapped: Tensor) -> Tensor:
        while mapped.ndim <= -self._axis(name):
            mapped = mapped.unsqueeze(1)
        return mapped

    def _folded(self, name: str) -> Tensor:
        tensor = self.samples.tensors[name]
        if name not in self.samples.mapped:
            if self._is_broadcast(name):
                return tensor
            tensor = tensor.expand(self.samples.count, *tensor.shape)
        tensor, axis = self._with_axis(name, tensor), self._axis(name)
        shape = list(tensor.shape)
        shape[axis] = self._size(name)
        folded = tensor.expand(shape).movedim(0, axis - 1).flatten(axis - 1, axis)
        return folded if name in _STRIDED else folded.contiguous()

    def _repeated_bytes(self, name: str) -> int:
        is_mapped, is_broadcast = name in self.samples.mapped, self._is_broadcast(name)
        # Such a tensor is whole already, or is left alone. With a size of 1, a view serves.
        if is_mapped != is_broadcast or self._size(name) == 1:
            return 0
        copies = self.samples.count * (self._size(name) if is_broadcast else 1)
        return copies * math.prod(self.samples.shape(name)) * self.samples.tensors[name].itemsize


def cheapest_fold(samples: Samples) -> Fold | None:
    """In a tie BATCH wins, because it leaves contiguous samples where they are."""
    folds = [fold for kind in (BATCH, HEADS) if (fold := Fold(samples, kind)).is_possible()]
    best = min(folds, key=Fold.repeated_bytes, default=None)
    return best if best is not None and best.repeated_bytes() <= MAX_REPEATED_BYTES else None


def loop(
    function: Callable[..., Sequence[Tensor]], info: Any, in_dims: Any, *arguments: Any
) -> tuple[tuple[Tensor, ...], int]:
    """A vmap rule that calls `function` once for each sample."""
    leaves, structure = _pytree.tree_flatten(arguments)
    dims = structure.flatten_up_to(in_dims)
    columns = [_each_sample(x, dim, info.batch_size) for x, dim in zip(leaves, dims, strict=True)]
    results = [function(*structure.unflatten(row)) for row in zip(*columns, strict=True)]
    return tuple(torch.stack(parts)[: info.batch_size] for parts in zip(*results, strict=True)), 0


def _each_sample(argument: Any, dim: int | None, count: int) -> Sequence[Any]:
    """Without any sample, one of zeros stands in, to give the shapes of the results."""
    if dim is None:
        return [argument] * max(count, 1)
    mapped = argument.movedim(dim, 0)
    return mapped.unbind() if count > 0 else [mapped.new_zeros(mapped.shape[1:])]  # type: ignore[no-any-return]
