"""Evaluates a `mask_mod` as FlexAttention does: it is written for scalars, and runs under vmap."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# Gives n tiles of a mask, as bool (n, rows, columns). It takes their batch and head indices, each
# of shape (n,), their queries, (n, rows), and their keys, (n, columns). All are int64, as in
# FlexAttention's create_block_mask are.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_DEFERRED = "_deferred_gather"  # the attribute that marks a stand-in: see `_index`


def rule_of(mask_mod: MaskMod) -> Rule:
    def rule(b: Tensor, h: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        over_keys = torch.vmap(mask_mod, (None, None, None, 0))
        over_tile = torch.vmap(over_keys, (None, None, 0, None))
        with _GatherMode():
            return torch.vmap(over_tile)(b, h, queries, keys)

    return rule


def axes_read(mask_mod: MaskMod, device: torch.device) -> tuple[bool, bool]:
    """Whether the result may depend on the batch, and on the head. This also checks its type.

    vmap expands a result along an axis that it does not depend on, which shows as a stride of 0.
    """

    def at_origin(b: Tensor, h: Tensor) -> Tensor:
        return _checked(mask_mod(b, h, zeros[0], zeros[1]))

    zeros = torch.zeros(2, dtype=torch.int64, device=device)
    with _ConstantsMode():
        result = torch.vmap(torch.vmap(at_origin, (None, 0)), (0, None))(zeros, zeros)
    return result.stride(0) != 0, result.stride(1) != 0


def _checked(result: Any) -> Tensor:
    if not isinstance(result, Tensor):
        found = f"a value of type {type(result).__name__}"
    elif result.dtype != torch.bool or result.ndim != 0:
        found = f"a {result.dtype} tensor of shape {tuple(result.shape)}"
    else:
        return result
    raise ValueError(
        f"mask_mod returned {found} for one query and key. Return a bool tensor of shape (), "
        "such as q_idx >= kv_idx."
    )


class _GatherMode(TorchFunctionMode):
    """torch reads a 0-d index on the host, which vmap cannot do. This makes `table[i]` a gather."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, args, kwargs or {})


class _ConstantsMode(TorchFunctionMode):
    """Also sees that `b.new_ones(())`, with which `and_masks` starts, does not depend on b."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.new_ones or func is Tensor.new_zeros:
            like = args[0] if torch.compiler.is_compiling() else _gathered(args[0])
            args = (torch.empty((), dtype=like.dtype, device=like.device), *args[1:])
        return _call(func, args, kwargs or {})


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    if func is Tensor.__getitem__:
        indices = tuple(args[1]) if isinstance(args[1], (tuple, list)) else (args[1],)
        if all(map(_is_one_index, indices)):
            return _index(args[0], indices)
    if not torch.compiler.is_compiling():
        args, kwargs = _pytree.tree_map_only(Tensor, _gathered, (args, kwargs))
    return func(*args, **kwargs)


def _is_one_index(index: Any) -> bool:
    if isinstance(index, Tensor):
        return index.ndim == 0 and index.dtype != torch.bool
    return type(index) is int


def _index(table: Tensor, indices: tuple[Any, ...]) -> Tensor:
    """Makes `table[b][i][j]` one gather. Alone, `table[b]` would be copied for every tile.

    A result that has axes left is a stand-in without memory, which remembers what it stands for.
    """
    if torch.compiler.is_compiling():  # the compiler fuses the gathers
        return _gather(table, indices)
    table, earlier = getattr(table, _DEFERRED, (table, ()))
    indices = earlier + indices
    if len(indices) >= table.ndim:
        return _gather(table, indices)
    stand_in = torch.empty(table.shape[len(indices) :], dtype=table.dtype, device="meta")
    setattr(stand_in, _DEFERRED, (table, indices))
    return stand_in


def _gathered(tensor: Tensor) -> Tensor:
    """`tensor`, or what it stands in for."""
    if not hasattr(tensor, _DEFERRED):
        return tensor
    values = _gather(*getattr(tensor, _DEFERRED))
    setattr(tensor, _DEFERRED, (values, ()))
    return values


def _gather(table: Tensor, indices: Any) -> Tensor:
    tensors: list[Tensor] = []
    for index in indices:
        if isinstance(index, Tensor):
            tensors.append(index)
        else:
            table = table.select(len(tensors), index)
    return torch.ops.aten.index(table, tensors) if tensors else table
