"""Attention on DTensors: each rank attends to its own sequences and heads.

q's placements divide the work, and the other tensors are redistributed to match. Importing DTensor
is slow, so route.py imports this module only once it has met one.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._core.problem import Problem
from .._core.validate import validate
from . import ops
from .axes import AXES, BATCH, HEADS, given_tensors, own_axis


class _Division(NamedTuple):
    mesh: DeviceMesh
    kinds: list[int | None]  # what each dimension of the mesh divides: BATCH, HEADS or nothing

    def shard(self, *kinds: int) -> tuple[int, int]:
        """This rank's index among the shards of those kinds, and their number."""
        index, count = 0, 1
        for dim, kind in enumerate(self.kinds):
            if kind in kinds:
                size = self.mesh.size(dim)
                index, count = index * size + self.mesh.get_local_rank(dim), count * size
        return index, count

    def placements(self, name: str, tensor: Tensor, whole: int | None = None) -> list[Placement]:
        """`whole` is a kind along which the tensor is to stay replicated."""
        placements: list[Placement] = []
        for kind in self.kinds:
            axis = None if kind is None or kind == whole else own_axis(name, tensor.shape, kind)
            placements.append(Replicate() if axis is None else Shard(tensor.ndim + axis))
        return placements


def forward(
    problem: Problem, out: Tensor | None, run: Callable[[Problem], tuple[Tensor, Any]]
) -> tuple[Tensor, Tensor]:
    """out and lse as DTensors. `run` computes them, differentiably, for this rank's problem."""
    tensors = given_tensors(problem)
    _check_served(problem, tensors, out)
    validate(problem)  # so that an error has the global shapes, and every rank raises it
    division = _division_of(problem.q)
    local: dict[str, Any] = {}
    for name, tensor in tensors.items():
        if name == "rng_state":
            local[name] = _local_rng_state(division, tensor)
        elif name in ("k", "v") and tensor.shape[-2] % division.shard(HEADS)[1] != 0:
            local[name] = _local_kv_heads(division, name, tensor)
        else:
            local[name] = _local(division, name, tensor)
    result, lse = run(problem._replace(**local))
    return (
        DTensor.from_local(result, division.mesh, division.placements("out", result)),
        DTensor.from_local(lse, division.mesh, division.placements("lse", lse)),
    )


def _check_served(problem: Problem, tensors: dict[str, Tensor], out: Tensor | None) -> None:
    refused = [name for name in tensors if name not in AXES and name != "rng_state"]
    if problem.kv_cache or out is not None or refused:
        ops.refuse_dtensors("a KV cache" if problem.kv_cache else [*refused, "out"][0], problem)
    for name, tensor in tensors.items():
        if not isinstance(tensor, DTensor):
            continue
        if not isinstance(problem.q, DTensor):
            raise ValueError(
                f"{name} is a DTensor, but q is not. Pass {name}.to_local(), or q as a DTensor."
            )
        if tensor.device_mesh != problem.q.device_mesh:
            raise ValueError(
                f"{name} is on {tensor.device_mesh}, but q is on {problem.q.device_mesh}. "
                "Give them one mesh."
            )


def _division_of(q: Any) -> _Division:
    """q is gathered along a dimension of the mesh that gives no equal shards of either kind."""
    kinds: list[int | None] = []
    local_shape = list(q.shape)
    for dim, placement in enumerate(q.placements):
        size, found = q.device_mesh.size(dim), None
        for kind in (BATCH, HEADS):
            axis = own_axis("q", q.shape, kind)
            if axis is None or type(placement) is not Shard or placement.dim != q.ndim + axis:
                continue
            if local_shape[axis] % size == 0:
                found, local_shape[axis] = kind, local_shape[axis] // size
        kinds.append(found)
    return _Division(q.device_mesh, kinds)


def _local(division: _Division, name: str, tensor: Tensor, whole: int | None = None) -> Tensor:
    """A plain tensor stands for the whole, and is the same on every rank."""
    placements = division.placements(name, tensor, whole)
    if not isinstance(tensor, DTensor):
        if not tensor.requires_grad and all(x.is_replicate() for x in placements):
            return tensor
        tensor = DTensor.from_local(tensor, division.mesh, [Replicate()] * len(placements))
    # Ranks that use one tensor for different work each get a term of its gradient.
    grad_placements = [
        Partial() if kind is not None and placement.is_replicate() else placement
        for kind, placement in zip(division.kinds, placements, strict=True)
    ]
    return tensor.redistribute(placements=placements).to_local(grad_placements=grad_placements)


def _local_kv_heads(division: _Division, name: str, tensor: Tensor) -> Tensor:
    """Where the KV heads do not divide among the ranks, each takes those that its queries read."""
    index, count = division.shard(HEADS)
    heads = tensor.shape[-2]
    # With each head repeated this often they do divide, and their number divides the query heads.
    repeats = count // math.gcd(heads, count)
    share = heads * repeats // count
    whole = _local(division, name, tensor, whole=HEADS)
    if share == 1:
        return whole.narrow(-2, index // repeats, 1)
    positions = torch.arange(index * share, (index + 1) * share, device=whole.device)
    return whole.index_select(-2, positions // repeats)


def _local_rng_state(division: _Division, drawn: Tensor) -> Tensor:
    """Replicas must drop the same weights and shards different ones, however ranks are seeded."""
    placements = [Partial("max")] * len(division.kinds)
    agreed = DTensor.from_local(drawn, division.mesh, placements).full_tensor()
    return agreed ^ division.shard(BATCH, HEADS)[0]
