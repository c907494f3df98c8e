"""fae_pack_mask against the layout in block_mask.h. Its bad arguments are in c_api_masks.c."""

import ctypes

import pytest
import torch
from support.accuracy import assert_equal
from support.c_library import CTensor, library_for, run_on

# The kernel is the same in every family, and every GPU runs this one.
pytestmark = pytest.mark.families("sm80-99k")

BLOCK, PATTERN_WORDS = 64, 256


class PackMaskArgs(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("mask", CTensor),
        ("blocks", CTensor),
        ("patterns", CTensor),
    )


@pytest.fixture
def pack(family):
    library = ctypes.CDLL(library_for(family))
    library.fae_last_error.restype = ctypes.c_char_p

    def pack(mask, described=None, with_patterns=True):
        grid = *mask.shape[:2], *(-(-length // BLOCK) for length in mask.shape[2:])
        blocks = family.guards.allocate(grid, torch.int32, family.device)
        shape = blocks.numel(), PATTERN_WORDS
        patterns = family.guards.allocate(shape, torch.int32, family.device)
        results = CTensor.of(blocks), CTensor.of(patterns if with_patterns else None)
        args = PackMaskArgs(ctypes.sizeof(PackMaskArgs), described or CTensor.of(mask), *results)
        tensors = [mask, blocks, patterns]
        status = run_on(family, lambda: library.fae_pack_mask(ctypes.byref(args), None), tensors)
        assert status == 0, library.fae_last_error()
        return blocks, patterns

    return pack


def packed(mask):
    """The blocks and patterns of a mask, whose last row and column fill the blocks at its edges."""
    mask = mask.cpu().view(torch.uint8) != 0
    rows, cols = (torch.arange(n + -n % BLOCK).clamp(max=n - 1) for n in mask.shape[2:])
    tiles = mask[:, :, rows][..., cols].unfold(2, BLOCK, BLOCK).unfold(3, BLOCK, BLOCK)
    grid, tiles = tiles.shape[:4], tiles.flatten(0, 3)
    some, every = tiles.flatten(1).any(1), tiles.flatten(1).all(1)
    blocks = torch.where(some & ~every, torch.arange(len(tiles)) + 2, every.long())

    word, bit = torch.arange(128)[:, None], torch.arange(32)
    row = word // 32 * 16 + bit // 16 * 8 + word % 32 // 4
    col = bit % 16 // 2 * 8 + word % 4 * 2 + bit % 2
    bits = torch.cat([tiles[:, row, col], tiles[:, col, row]], dim=1)
    return blocks.view(grid).int(), (bits.long() << bit).sum(-1).int()


def assert_packs_to(results, mask):
    for name, actual, expected in zip(("blocks", "patterns"), results, packed(mask), strict=True):
        assert_equal(actual.cpu(), expected, name)


def random_mask(family, *shape):
    """Its blocks are empty, full, random, or a few values away from empty or full."""
    *planes, rows, cols = shape
    densities = torch.tensor([0, 1, 0.5, 0.5, 0.0005, 0.9995])
    density = densities[torch.randint(6, (*planes, rows // BLOCK + 1, cols // BLOCK + 1))]
    density = density.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)
    return family.guards.copy((torch.rand(shape) < density[..., :rows, :cols]).to(family.device))


@pytest.mark.simulated
@pytest.mark.memcheck
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        (2, 3, 128, 192),
        (1, 2, 70, 208),
        (2, 1, 145, 131),
        (5, 1, 1, 256),
        (5, 1, 1, 197),
        (1, 3, 150, 1),
        (3, 2, 1, 1),
        (0, 1, 64, 64),
    ],
    ids=str,
)
def test_matches_the_layout(family, pack, shape, transposed):
    mask = random_mask(family, *shape)
    mask = mask.mT if transposed else mask
    assert_packs_to(pack(mask), mask)


@pytest.mark.simulated
@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x[..., 1:130], id="misaligned"),
        pytest.param(lambda x: x[..., :100, 16:150], id="padded rows"),
        pytest.param(lambda x: x[..., ::2, ::3], id="steps"),
        pytest.param(lambda x: x[:1, :, :1].expand(3, 2, 100, 192), id="one row for all"),
        pytest.param(lambda x: x[:, :1, :, :1].expand(2, 3, 130, 100), id="one column for all"),
        pytest.param(lambda x: x.view(130, 96, 2, 4).permute(2, 3, 0, 1), id="heads innermost"),
    ],
)
def test_any_strides(family, pack, view):
    mask = view(random_mask(family, 2, 2, 130, 192))
    assert_packs_to(pack(mask), mask)


@pytest.mark.simulated
@pytest.mark.parametrize("axis", [2, 3])
def test_a_negative_stride(family, pack, axis):
    mask = random_mask(family, 1, 2, 100, 128)
    flipped = CTensor.of(mask)
    flipped.data += (mask.shape[axis] - 1) * mask.stride(axis)
    flipped.strides[axis] *= -1
    assert_packs_to(pack(mask, flipped), mask.flip(axis))


@pytest.mark.simulated
@pytest.mark.parametrize("keys", [64, 63])
def test_any_byte_but_0_is_true(family, pack, keys):
    values = torch.randint(256, (1, 1, 128, keys)) * torch.randint(2, (128, keys))
    values[..., :8, :32] = torch.arange(256).view(8, 32)
    mask = values.to(family.device, torch.uint8).view(torch.bool)
    assert_packs_to(pack(mask), mask)


@pytest.mark.simulated
def test_the_patterns_are_optional(family, pack):
    mask = random_mask(family, 1, 2, 130, 192)
    blocks, untouched = pack(mask, with_patterns=False)
    assert_equal(blocks.cpu(), packed(mask)[0])
    assert_equal(untouched, -1)


@pytest.mark.big
@pytest.mark.parametrize("stride", [1 << 25, (1 << 25) + 1])
def test_offsets_beyond_32_bits(family, pack, stride):
    storage = torch.empty(150 * stride, dtype=torch.bool, device=family.device)
    mask = storage.as_strided((1, 1, 150, 128), (0, 0, stride, 1))
    mask.copy_(random_mask(family, *mask.shape))
    assert_packs_to(pack(mask), mask)
