"""A mask that is prepared once, for any number of calls."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from .. import _backends
from .._backends.tiled.attn_mask import ALL, Blocks, Ranges
from .._backends.tiled.mask import tile_size, tiles
from .._core import scalars
from .._core.masks import SCORES, blocks_in, broadcasts, unexpanded
from .._core.problem import MASK_BLOCK
from .._core.validate import check_tensor
from . import build, flex, summary
from .mask_mod import MaskMod, axes_read, rule_of

Device = torch.device | str | int

_TENSORS = ("_blocks", "_patterns", "_ranges")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BlockMask:
    """Which keys each query sees, in a form that lets the kernels skip the empty tiles.

    Make one with `create_block_mask` or a `from_*` method, and pass it as `attn_mask`. It serves
    any number of calls with its lengths, at any head size, forward and backward. It is a snapshot:
    a later change to the tensors that it was made from does not reach it. `print` draws it.

    Attributes:
        shape: (B, H, Nq, Nk). A B or H of 1 serves every sequence or head.
    """

    shape: build.Shape
    # These are the fields of a Problem whose names start with mask_.
    _blocks: Tensor | None = None
    _patterns: Tensor | None = None
    _ranges: Tensor | None = None
    _block_size: tuple[int, int] = (MASK_BLOCK, MASK_BLOCK)
    # Whether a B of 1, and an H of 1, does serve every sequence or head: see `from_flex`.
    _broadcasts: tuple[bool, bool] = (True, True)

    @staticmethod
    @torch._disable_dynamo
    def from_dense(mask: Tensor) -> "BlockMask":
        """The mask of a bool tensor. Synchronises once.

        A call takes such a tensor too, but then has to read all of it each time.

        Args:
            mask: bool (B or 1, H or 1, Nq, Nk), with any strides. True keeps a key.
        """
        _check("mask", mask, torch.bool, 4, "(B or 1, H or 1, Nq, Nk)")
        batch, heads, queries, keys = mask.shape
        distinct = unexpanded(mask).expand(-1, -1, queries, keys)
        grid = _backends.pack_mask(distinct)
        patterns = build.pack_partial_blocks_(grid, build.rule_of_tensor(distinct), queries, keys)
        return BlockMask((batch, heads, queries, keys), grid, patterns)

    @staticmethod
    def from_blocks(
        grid: Tensor, block_size: int | tuple[int, int], Nq: int, Nk: int
    ) -> "BlockMask":
        """A mask of whole blocks. It never synchronises, and may be compiled or captured.

        Args:
            grid: bool (B or 1, H or 1, rows, columns). True keeps a block. The last row and column
                of blocks may reach past the lengths.
            block_size: A multiple of 64, or a pair of them: a block's queries and its keys.
            Nq: The number of queries.
            Nk: The number of keys.
        """
        _check("grid", grid, torch.bool, 4, "(B or 1, H or 1, rows, columns)")
        block_q, block_k = _block_size(block_size)
        queries, keys = _size("Nq", Nq), _size("Nk", Nk)
        rows, columns = blocks_in(queries, block_q), blocks_in(keys, block_k)
        if grid.shape[2] != rows or grid.shape[3] != columns:
            raise ValueError(
                f"grid has shape {tuple(grid.shape)}, but Nq={queries} and Nk={keys} make {rows} "
                f"rows and {columns} columns of {block_q} x {block_k} blocks. Give grid those."
            )
        blocks = grid.to(torch.int32, memory_format=torch.contiguous_format)
        shape = (grid.shape[0], grid.shape[1], queries, keys)
        return BlockMask(shape, blocks, _block_size=(block_q, block_k))

    @staticmethod
    def from_ranges(begin: Tensor, end: Tensor, Nk: int) -> "BlockMask":
        """Query i keeps the keys begin[i] <= j < end[i], in every head.

        It takes 8 bytes for a query, never synchronises, and may be compiled or captured. The
        ranges need not rise from query to query. One may be empty, or reach outside the keys.

        Args:
            begin: int32 (B or 1, Nq).
            end: The same.
            Nk: The number of keys.
        """
        _check("begin", begin, torch.int32, 2, "(B or 1, Nq)")
        _check("end", end, torch.int32, 2, "(B or 1, Nq)", begin.device)
        keys = _size("Nk", Nk)
        if begin.shape != end.shape:
            if begin.shape[1] != end.shape[1] or 1 not in (begin.shape[0], end.shape[0]):
                raise ValueError(
                    f"end has shape {tuple(end.shape)}, but begin has {tuple(begin.shape)}. Pass "
                    "both as (B or 1, Nq)."
                )
            begin, end = torch.broadcast_tensors(begin, end)
        ranges = torch.stack((begin, end), dim=2).clamp(0, keys)
        return BlockMask((begin.shape[0], 1, begin.shape[1], keys), _ranges=ranges)

    @staticmethod
    @torch._disable_dynamo
    def from_flex(block_mask: Any, B: int | None = None, H: int | None = None) -> "BlockMask":
        """The mask that compiled FlexAttention applies for `block_mask`. Synchronises once.

        Its `mask_mod` is evaluated here, and only where its lists have a partial block.

        Args:
            block_mask: A `torch.nn.attention.flex_attention.BlockMask`, of any BLOCK_SIZE.
            B: The batch size of the calls to come. Only a `block_mask` that was made for a batch
                of 1 or None, and whose `mask_mod` reads b all the same, needs it: Flex then passes
                each sequence's own b. Without B, the result refuses a larger batch.
            H: The same for the query heads.
        """
        if not flex.is_flex_mask(block_mask):
            raise ValueError(
                f"block_mask is of type {type(block_mask).__name__}. Pass a BlockMask of "
                "torch.nn.attention.flex_attention."
            )
        listed = flex.shape_of(block_mask)
        batch = listed[0] if B is None else _size("B", B)
        heads = listed[1] if H is None else _size("H", H)
        shape = (batch, heads, *listed[2:])
        if not broadcasts(listed, shape):
            raise ValueError(
                f"B and H are {B} and {H}, but block_mask has {SCORES} = {listed}. Leave them None "
                "unless its own is 1."
            )
        source = flex.FlexMask(block_mask, batch, heads)
        grid = source.classify()
        patterns = build.pack_partial_blocks_(grid, source.rule, *shape[2:])
        shared = tuple(patterns is None or not is_read for is_read in source.reads)
        return BlockMask(shape, grid, patterns, _broadcasts=(shared[0], shared[1]))

    @property
    def device(self) -> torch.device:
        return self._form[0].device

    def to(self, device: Device) -> "BlockMask":
        """The same mask on `device`."""
        target = torch.device(device)
        moved: BlockMask = _pytree.tree_map(lambda tensor: tensor.to(target), self)
        return moved

    def to_dense(self) -> Tensor:
        """A bool tensor of this mask's shape, with one value for each query and key."""
        dense = torch.empty(self.shape, dtype=torch.bool, device=self.device)
        if dense.numel() > 0:
            for rows in tiles(0, self.shape[2], tile_size()):
                dense[:, :, rows] = self._form.keeps(ALL, rows, slice(0, self.shape[3]))
        return dense

    def sparsity(self) -> float:
        """The percentage of the blocks, of 64 x 64 scores, that keep no key. Synchronises."""
        return summary.sparsity(self._form, self.shape)

    def __repr__(self) -> str:
        return f"BlockMask(shape={self.shape}, device='{self.device}')"

    def __str__(self) -> str:
        title = f"BlockMask(shape={self.shape}, sparsity={self.sparsity():.2f}%)"
        return f"{title}\n{summary.picture(self._form, self.shape)}".rstrip()

    @property
    def _form(self) -> Blocks | Ranges:
        if self._ranges is not None:
            return Ranges(self._ranges, self.shape[3])
        assert self._blocks is not None
        return Blocks(self._blocks, self._patterns, *self._block_size, self.shape[3])


@torch._disable_dynamo
def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Device | None = None,
) -> BlockMask:
    """The mask of a function, as FlexAttention's `create_block_mask` takes it. Synchronises once.

    The function is evaluated here, a chunk at a time, and never at an index past the end. That
    takes time quadratic in the lengths; `BlockMask.from_ranges` and `from_blocks` do not.

    Args:
        mask_mod: `mask_mod(b, h, q_idx, kv_idx)` says whether a query keeps a key. It takes 0-d
            int64 tensors, returns a 0-d bool tensor, and may index tensors that it captures.
        B: The batch size, or None for one mask, that of b = 0, for every sequence.
        H: The same for the query heads.
        Q_LEN: The number of queries.
        KV_LEN: The number of keys.
        device: By default the current GPU, or without one the CPU.
    """
    if not callable(mask_mod):
        raise ValueError(
            f"mask_mod is of type {type(mask_mod).__name__}. Pass a function of (b, h, q_idx, "
            "kv_idx). For a tensor, use BlockMask.from_dense."
        )
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    batch, heads = (1 if n is None else _size(name, n) for name, n in (("B", B), ("H", H)))
    queries, keys = _size("Q_LEN", Q_LEN), _size("KV_LEN", KV_LEN)
    shape = distinct = (batch, heads, queries, keys)
    if 0 not in shape:
        reads_batch, reads_head = axes_read(mask_mod, device)
        distinct = (batch if reads_batch else 1, heads if reads_head else 1, queries, keys)
    rule = rule_of(mask_mod)
    grid = build.classify(rule, distinct, device)
    return BlockMask(shape, grid, build.pack_partial_blocks_(grid, rule, queries, keys))


def _check(
    name: str,
    tensor: Tensor,
    dtype: torch.dtype,
    ndim: int,
    axes: str,
    device: torch.device | None = None,
) -> None:
    check_tensor(name, tensor, device)
    if tensor.dtype != dtype:
        raise ValueError(f"{name} has dtype {tensor.dtype}. Convert it with {name}.to({dtype}).")
    if tensor.ndim != ndim:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}. Pass it as {axes}.")


def _size(name: str, value: Any) -> int:
    if type(value) in (int, torch.SymInt) and value >= 0:
        return value  # `integer` clamps to int32, which would put a guard on a symbolic length
    return scalars.integer(name, value, 0, "an int from 0 up")


def _block_size(value: Any) -> tuple[int, int]:
    expected = f"a positive multiple of {MASK_BLOCK}, or a pair of them"
    block_q, block_k = value if scalars.is_pair(value) else (value, value)
    block_q = scalars.integer("block_size", block_q, MASK_BLOCK, expected)
    block_k = scalars.integer("block_size", block_k, MASK_BLOCK, expected)
    if block_q % MASK_BLOCK != 0 or block_k % MASK_BLOCK != 0:
        raise ValueError(f"block_size is {value!r}. Pass {expected}.")
    return block_q, block_k


# As a pytree, a BlockMask can be an input of an exported program, and be moved by code that moves
# the tensors in a batch. The context holds only lists, because torch.export saves it as JSON.


def _flatten(mask: BlockMask) -> tuple[list[Tensor], list[Any]]:
    names = [name for name in _TENSORS if getattr(mask, name) is not None]
    context = [names, list(mask.shape), list(mask._block_size), list(mask._broadcasts)]
    return [getattr(mask, name) for name in names], context


def _flatten_with_keys(mask: BlockMask) -> tuple[list[Any], list[Any]]:
    tensors, context = _flatten(mask)
    return list(zip(map(_pytree.GetAttrKey, context[0]), tensors, strict=True)), context


def _unflatten(tensors: Iterable[Any], context: list[Any]) -> BlockMask:
    names, shape, block_size, shared = context
    fields = dict(zip(names, tensors, strict=True))
    return BlockMask(
        tuple(shape), **fields, _block_size=tuple(block_size), _broadcasts=tuple(shared)
    )


_pytree.register_pytree_node(
    BlockMask,
    _flatten,
    _unflatten,
    serialized_type_name="flashattn_ext.BlockMask",
    flatten_with_keys_fn=_flatten_with_keys,
)
# torch.load then reads one without trusting the file. A call checks the tensors that it holds.
torch.serialization.add_safe_globals([BlockMask])
