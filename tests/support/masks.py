"""Seeded masks and biases for a Call, in every form that the library takes.

Each mask is made together with the bool tensor that it stands for, so the reference never depends
on `BlockMask.to_dense`. Values are drawn on the CPU, from torch's generator, which the `family`
fixture seeds. So a case that fails on a GPU has the same mask in the simulator.
"""

import functools
import itertools
import math

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import flashattn_ext

# For masks and biases the sm100 family uses the sm80 kernels, so most tests leave it out.
on_each_kernel = pytest.mark.families("tiled", "sm90", "sm80", "sm80-99k")
on_each_gpu_kernel = pytest.mark.families("sm90", "sm80", "sm80-99k")
# Up to head size 64, so does sm80-99k.
on_each_d64_kernel = pytest.mark.families("tiled", "sm90", "sm80")

# The sizes of (B, H, Nq, Nk) that a tensor has. A 1 marks an axis along which it is broadcast.
BROADCASTS = tuple(map("".join, itertools.product("B1", "H1", "Q1", "K1")))
FEWER_AXES = ("HQK", "QK", "K", "")


def shape_of(call, axes):
    sizes = dict(zip("BHQK", call.scores_shape, strict=True))
    return tuple(sizes.get(axis, 1) for axis in axes)


def on_device(family, x):
    return family.guards.copy(x.to(family.device))


def contiguous(family, x):
    return on_device(family, x)


def aligned_rows(family, x):
    """Rows start at multiples of 16 bytes, as TMA needs, and the gaps between them hold NaN."""
    keys = x.shape[-1]
    return family.empty((*x.shape[:-1], math.ceil(keys / 16) * 16), x.dtype)[..., :keys].copy_(x)


def odd_rows(family, x):
    keys = x.shape[-1]
    return family.empty((*x.shape[:-1], keys | 1), x.dtype)[..., :keys].copy_(x)


def odd_address(family, x):
    return family.empty((x.numel() + 1,), x.dtype)[1:].view(x.shape).copy_(x)


def every_other_key(family, x):
    return family.empty((*x.shape, 2), x.dtype)[..., 0].copy_(x)


def transposed(family, x):
    return on_device(family, x.mT).mT


def heads_last(family, x):
    """As a pair bias comes out of a linear layer."""
    return on_device(family, x.movedim(1, -1)).movedim(-1, 1)


def queries_before_heads(family, x):
    return aligned_rows(family, x.transpose(1, 2)).transpose(1, 2)


def expanded(family, x):
    return aligned_rows(family, x[:1, :1]).expand(x.shape)


def expanded_rows(family, x):
    return aligned_rows(family, x[:, :, :1]).expand(x.shape)


def toeplitz(family, x):
    """Rows overlap in one vector of relative positions. Strides are positive, so queries flip."""
    return on_device(family, torch.cat([x[..., 0, :], x[..., 1:, -1]], -1)).unfold(
        -1, x.shape[-1], 1
    )


# Each takes a 4-d tensor, and gives one of the same shape. The last three repeat some values.
VIEWS = (
    *(contiguous, aligned_rows, odd_rows, odd_address, every_other_key, transposed, heads_last),
    *(queries_before_heads, expanded, expanded_rows, toeplitz),
)


def spread(grid, block_size, nq, nk):
    """Each value of `grid` over its block of scores."""
    rows, columns = block_size if isinstance(block_size, tuple) else (block_size, block_size)
    return grid.repeat_interleave(rows, -2)[..., :nq, :].repeat_interleave(columns, -1)[..., :nk]


def random_grid(shape, block_size, density):
    *leading, nq, nk = shape
    rows, columns = block_size if isinstance(block_size, tuple) else (block_size, block_size)
    return torch.rand(*leading, math.ceil(nq / rows), math.ceil(nk / columns)) < density


def patchy(shape):
    """Random bits, with empty and full blocks of 64 and of 128 among them."""
    mask = torch.rand(shape) < 0.5
    if len(shape) < 2:
        return mask | (mask.numel() == 1)
    for size in (64, 128):
        chosen, full = (spread(random_grid(shape, size, p), size, *shape[-2:]) for p in (0.4, 0.6))
        mask = torch.where(chosen, full, mask)
    mask.view(-1)[0] = True  # however few values there are, the call is not all zeros
    return mask


def ranges_to_dense(begin, end, nk):
    keys = torch.arange(nk, device=begin.device)
    return ((begin[..., None] <= keys) & (keys < end[..., None]))[:, None]


def with_bool(family, call, mask, view=contiguous):
    return call.masked(view(family, mask))


def with_dense(family, call, mask):
    mask = on_device(family, mask)
    return call.masked(flashattn_ext.BlockMask.from_dense(mask), mask)


def with_blocks(family, call, grid, block_size):
    nq, nk = call.scores_shape[2:]
    grid = on_device(family, grid)
    mask = flashattn_ext.BlockMask.from_blocks(grid, block_size, nq, nk)
    return call.masked(mask, spread(grid, block_size, nq, nk))


def with_ranges(family, call, begin, end):
    nk = call.scores_shape[3]
    begin, end = (on_device(family, x.int()) for x in (begin, end))
    mask = flashattn_ext.BlockMask.from_ranges(begin, end, nk)
    return call.masked(mask, ranges_to_dense(begin, end, nk))


def with_mask_mod(family, call, mask, create=flashattn_ext.create_block_mask):
    """The mask_mod looks its answer up, so an index past the end is an error."""
    mask = on_device(family, mask)
    table = mask.expand(call.scores_shape)
    batch, heads = (None if size == 1 else size for size in mask.shape[:2])
    block_mask = create(
        lambda b, h, i, j: table[b, h, i, j], batch, heads, *mask.shape[2:], device=family.device
    )
    return call.masked(block_mask, mask)


with_flex = functools.partial(with_mask_mod, create=flex.create_block_mask)


def _patchy(attach, axes, **options):
    return lambda family, call: attach(family, call, patchy(shape_of(call, axes)), **options)


def _key_padding(family, call):
    batch, _, _, nk = call.scores_shape
    lengths = torch.randint(nk // 3, nk, (batch, 1, 1, 1)) + 1
    return with_bool(family, call, torch.arange(nk) < lengths)


def _blocks(block_size, axes):
    def attach(family, call):
        grid = random_grid(shape_of(call, axes), block_size, 0.6)
        grid[0, 0, -1, -1] = True
        return with_blocks(family, call, grid, block_size)

    return attach


def _rising_ranges(family, call):
    batch, _, nq, nk = call.scores_shape
    begin = torch.randint(nk // 2 + 1, (batch, nq)).sort().values
    return with_ranges(family, call, begin, (begin + nk // 2 + 1).clamp(max=nk))


def _random_ranges(family, call):
    _, _, nq, nk = call.scores_shape
    return with_ranges(family, call, *torch.randint(nk + 1, (2, 1, nq)).sort(dim=0).values)


def _wild_ranges(family, call):
    """Empty, reversed, negative and too large ranges, for single queries and for runs of 70."""
    batch, _, nq, nk = call.scores_shape
    ends = torch.tensor([-(2**31), -70, -1, 0, nk // 3, nk // 2, nk, nk + 1, nk + 200, 2**31 - 1])
    single, runs = ends[torch.randint(len(ends), (2, 2, batch, nq))]
    run = torch.arange(nq) // 70
    begin, end = torch.where(run % 2 == 0, single, runs[..., run])
    begin[:, 0], end[:, 0] = ends[0], ends[-1]
    return with_ranges(family, call, begin, end)


MASKS = {
    "bool": _patchy(with_bool, "BHQK"),
    "shared_bool": _patchy(with_bool, "11QK"),
    "transposed_bool": _patchy(with_bool, "B1QK", view=transposed),
    "key_padding": _key_padding,
    "from_dense": _patchy(with_dense, "BHQK"),
    "blocks_64": _blocks(64, "BHQK"),
    "blocks_128": _blocks(128, "1HQK"),
    "blocks_64x192": _blocks((64, 192), "B1QK"),
    "blocks_256x64": _blocks((256, 64), "11QK"),
    "rising_ranges": _rising_ranges,
    "random_ranges": _random_ranges,
    "wild_ranges": _wild_ranges,
    "mask_mod": _patchy(with_mask_mod, "1HQK"),
    "flex": _patchy(with_flex, "B1QK"),
}

# Axes, view and dtype, where None is q's. On sm90 the first three are loaded by TMA. So are copies
# of the next two, unless the test takes the `uncopied_biases` fixture.
BIASES = {
    "aligned": ("BHQK", aligned_rows, None),
    "shared": ("1HQK", aligned_rows, None),
    "per_key": ("B11K", aligned_rows, None),
    "odd": ("B1QK", odd_rows, None),
    "transposed": ("11QK", transposed, None),
    "float32": ("1HQK", contiguous, torch.float32),
}


def with_bias(family, call, axes, view=aligned_rows, dtype=None):
    """A standard normal bias, of q's dtype unless one is given."""
    values = torch.randn(shape_of(call, axes)).to(dtype or call.q.dtype)
    return call.replace(attn_bias=view(family, values))


def with_forms(family, call, mask=None, bias=None):
    """The call with a mask named in MASKS, a bias named in BIASES, or both."""
    if mask:
        call = MASKS[mask](family, call)
    return with_bias(family, call, *BIASES[bias]) if bias else call


def with_causal_mask(family, call, form):
    """A mask that keeps what causal=True would."""
    _, _, nq, nk = call.scores_shape
    end = torch.arange(1, nq + 1)[None] + nk - nq
    begin = torch.zeros_like(end)
    if form == "ranges":
        return with_ranges(family, call, begin, end)
    return DENSE_FORMS[form](family, call, ranges_to_dense(begin, end, nk))


# The forms that can hold any 4-d bool tensor.
DENSE_FORMS = {
    "bool": with_bool,
    "from_dense": with_dense,
    "mask_mod": with_mask_mod,
    "flex": with_flex,
}
CAUSAL_FORMS = (*DENSE_FORMS, "ranges")
