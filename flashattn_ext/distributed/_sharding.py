"""From a whole sequence to one rank's shard, and back."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from .._core.scalars import number
from .._core.validate import check_tensor
from . import _zigzag
from ._agreement import agreement, check_served, tensor_facts
from ._peers import Peers


def shard_sequence(x: Tensor, *, dim: int = 1, group: ProcessGroup | None = None) -> Tensor:
    """This rank's tokens, in the zigzag order that both forms of attention expect.

    Of 2 * W equal chunks, rank r gets chunk r and then chunk 2 * W - 1 - r. Shard positions and
    labels in the same way as tokens. Differentiable; nothing is sent.

    Args:
        x: The whole sequence, the same on every rank.
        dim: The axis of the tokens. Its length is a multiple of 2 * W.
        group: The W ranks that share the sequence. None is all ranks.
    """
    peers = Peers(group)
    dim = _token_axis(x, dim)
    if x.shape[dim] % (2 * peers.size):
        raise ValueError(
            f"x has {x.shape[dim]} tokens along dim {dim}. Pad it to a multiple of "
            f"{2 * peers.size}, which is twice the group's size."
        )
    return _own_shard(x, dim, peers)


def unshard_sequence(x: Tensor, *, dim: int = 1, group: ProcessGroup | None = None) -> Tensor:
    """The whole sequence in its own order, on every rank. Every rank of the group must call it.

    Differentiable: x's gradient is that of the sum of all the ranks' losses.

    Args:
        x: This rank's shard, as `shard_sequence` cuts it.
        dim: The axis of the tokens.
        group: The ranks that share the sequence. None is all ranks.
    """
    peers = Peers(group)
    with agreement("unshard_sequence", peers, x) as facts:
        dim = _token_axis(x, dim)
        check_served("x", x, peers)
        _zigzag.check_shard("x", x, dim)
        facts |= tensor_facts("x", x) | {"dim": dim}
    return _Unshard.apply(x, dim, peers)


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, peers: Peers) -> Tensor:
        ctx.dim, ctx.peers = dim, peers
        return _zigzag.join(peers.gather(x), dim)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _own_shard(ctx.peers.total(grad), ctx.dim, ctx.peers), None, None


def _own_shard(x: Tensor, dim: int, peers: Peers) -> Tensor:
    return torch.cat(_zigzag.split(x, peers.size, dim)[peers.rank], dim)


def _token_axis(x: Tensor, dim: int) -> int:
    check_tensor("x", x, None)
    dim = number("dim", dim)
    if not isinstance(dim, (int, Integral)) or not -x.ndim <= dim < x.ndim:
        raise ValueError(
            f"dim is {dim!r}, but x has shape {tuple(x.shape)}. Pass the axis of its tokens."
        )
    return int(dim) % x.ndim
