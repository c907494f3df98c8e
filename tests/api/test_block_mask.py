"""BlockMask's constructors and methods. tests/masks has the attention that uses one.

A GPU packs masks with one kernel whatever its family, so sm80-99k, which every GPU runs, stands
for them all.
"""

import io
import warnings

import pytest
import torch
from support.graphs import synchronising_is_an_error
from torch.nn.attention import flex_attention as flex
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from flashattn_ext import BlockMask, create_block_mask, flash_attn_func
from flashattn_ext._masks import build

on_cpu_and_gpu = pytest.mark.families("tiled", "sm80-99k")

B, H, NQ, NK = 2, 3, 150, 200


def causal(b, h, i, j):
    return j <= i


def random_bools(*shape, device="cpu", density=0.5):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(0)) < density).to(device)


def mixed(nq, nk, device="cpu"):
    """Has empty, full and partial blocks, and differs by sequence and by head."""
    mask = random_bools(B, H, nq, nk, device=device)
    mask[0, :, :64] = False
    mask[:, 1, :, 64:] = True
    return mask


def mask_mods(device):
    """Their tables have no spare entries, so an index past the end raises."""
    keep = mixed(NQ, NK, device)
    document = torch.stack([torch.arange(NK) // 90, torch.arange(NK) // 70]).to(device)
    bounds = torch.tensor([[10, 140], [70, 200]], device=device)

    def documents(b, h, i, j):
        return document[b, i] == document[b, j]

    return {
        "causal": causal,
        "documents": documents,
        "table": lambda b, h, i, j: keep[b, h, i, j],
        "chained indices": lambda b, h, i, j: keep[b][h][i][j],
        "int indices": lambda b, h, i, j: (bounds[b, 0] <= j) & (j < bounds[-1][1] - 50 * h),
        "a row as a whole": lambda b, h, i, j: (bounds[b] <= j).sum() == 1,
        "and_masks": flex.and_masks(causal, documents),
        "or_masks": flex.or_masks(causal, lambda b, h, i, j: j == 199 - h),
        "noop": flex.noop_mask,
        "only the head": lambda b, h, i, j: h == 1,
        "scalar style": lambda b, h, i, j: torch.stack([i, j]).max() < 100,
        "beyond int32": lambda b, h, i, j: (i * 2**31 + j) % 7 < 3,
    }


def dense_of_ranges(begin, end, keys):
    key = torch.arange(keys, device=begin.device)
    return ((begin[..., None] <= key) & (key < end[..., None]))[:, None]


def random_ranges(queries, keys, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    begin = torch.randint(-50, keys + 50, (B, queries), generator=generator, dtype=torch.int32)
    end = begin + torch.randint(-150, 70, begin.shape, generator=generator, dtype=torch.int32)
    return begin.to(device), end.to(device)


def sparsity_of(dense):
    kept = torch.nn.functional.max_pool2d(dense.float(), 64, ceil_mode=True)
    return 100 * (1 - kept.mean().item())


def assert_is(mask, dense):
    assert mask.shape == dense.shape
    assert mask.device == dense.device
    assert torch.equal(mask.to_dense(), dense)
    assert mask.sparsity() == pytest.approx(sparsity_of(dense), abs=1e-4)


class LargestTensor(TorchDispatchMode):
    """The most elements in the storage of any result that is not a view."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        for x in _pytree.tree_leaves(results):
            if torch.is_tensor(x) and not func.is_view and not x.is_meta:
                self.elements = max(self.elements, x.untyped_storage().nbytes() // x.itemsize)
        return results


@pytest.fixture(params=[1, 3, 1000], ids="{} blocks at once".format)
def chunks(request, monkeypatch):
    monkeypatch.setattr(build, "CPU_CHUNK_BLOCKS", request.param)
    monkeypatch.setattr(build, "GPU_CHUNK_BLOCKS", request.param)


@on_cpu_and_gpu
class TestConstructors:
    @pytest.mark.parametrize("lengths", [(1, 1), (64, 128), (63, 65), (NQ, NK)], ids=str)
    def test_from_dense(self, family, chunks, lengths):
        dense = mixed(*lengths, family.device)
        assert_is(BlockMask.from_dense(dense), dense)

    def test_from_dense_of_any_strides(self, family):
        transposed = mixed(NK, NQ, family.device).mT
        expanded = mixed(1, NK, family.device)[:, :1].expand(B, H, NQ, NK)
        for dense in (transposed, expanded, transposed[:, :, 1::2, 3:]):
            assert_is(BlockMask.from_dense(dense), dense)

    def test_every_device_has_one_format(self, family, monkeypatch):
        here = BlockMask.from_dense(mixed(NQ, NK, family.device)).to("cpu")
        monkeypatch.setenv("FLASHATTN_EXT_KERNELS", "tiled")
        on_cpu = BlockMask.from_dense(mixed(NQ, NK))
        assert torch.equal(here._blocks, on_cpu._blocks)
        assert torch.equal(here._patterns, on_cpu._patterns)
        assert_is(on_cpu.to(family.device), mixed(NQ, NK, family.device))

    @pytest.mark.parametrize("name", mask_mods("cpu"))
    def test_create_block_mask(self, family, name):
        mask_mod = mask_mods(family.device)[name]
        mask = create_block_mask(mask_mod, B, H, NQ, NK, family.device)
        assert_is(mask, flex.create_mask(mask_mod, B, H, NQ, NK, family.device))

    def test_create_block_mask_in_chunks(self, family, chunks):
        mask_mod = mask_mods(family.device)["table"]
        dense = mixed(NQ, NK, family.device)
        assert_is(create_block_mask(mask_mod, B, H, NQ, NK, family.device), dense)
        assert_is(create_block_mask(mask_mod, None, None, NQ, NK, family.device), dense[:1, :1])

    @pytest.mark.parametrize("block_size", [64, 128, (192, 64), 1024], ids=str)
    def test_from_blocks(self, family, block_size):
        rows, columns = block_size if isinstance(block_size, tuple) else (block_size, block_size)
        grid = random_bools(B, H, -(-NQ // rows), -(-NK // columns), device=family.device)
        dense = grid.repeat_interleave(rows, 2).repeat_interleave(columns, 3)[:, :, :NQ, :NK]
        assert_is(BlockMask.from_blocks(grid, block_size, NQ, NK), dense)

    def test_from_ranges(self, family):
        begin, end = random_ranges(NQ, 3000, family.device)
        assert_is(BlockMask.from_ranges(begin, end, 3000), dense_of_ranges(begin, end, 3000))
        shared = torch.zeros_like(begin[:1])
        assert_is(BlockMask.from_ranges(shared, end, 3000), dense_of_ranges(shared, end, 3000))

    @pytest.mark.parametrize("block_size", [16, 48, 128, (256, 100)], ids=str)
    @pytest.mark.parametrize("name", ["and_masks", "table", "noop"])
    def test_from_flex(self, family, name, block_size):
        arguments = mask_mods(family.device)[name], B, H, NQ, NK, family.device
        theirs = flex.create_block_mask(*arguments, BLOCK_SIZE=block_size)
        assert_is(BlockMask.from_flex(theirs), flex.create_mask(*arguments))

    @pytest.mark.parametrize("mask_mod", [None, causal], ids=["noop", "causal"])
    def test_from_flex_follows_the_lists(self, family, mask_mod):
        """Each row lists one block of each kind, and then junk."""

        def lists(columns):
            indices = torch.tensor([[[[c, 77] for c in columns]]], device=family.device)
            return torch.ones_like(indices[..., 0]).int(), indices.int()

        theirs = flex.BlockMask.from_kv_blocks(
            *lists([0, 1]), *lists([2, 0]), 96, mask_mod, (NQ, NK), compute_q_blocks=False
        )
        dense = torch.zeros(1, 1, NQ, NK, dtype=torch.bool, device=family.device)
        dense[..., :96, :96] = dense[..., 96:, 96:192] = True
        dense = dense.tril() if mask_mod else dense
        dense[..., :96, 192:] = dense[..., 96:, :96] = True
        assert_is(BlockMask.from_flex(theirs), dense)

    @pytest.mark.parametrize("shape", [(0, 1, 70, 70), (1, 1, 0, 70), (1, 1, 70, 0)], ids=str)
    def test_without_scores(self, family, shape):
        dense = torch.ones(shape, dtype=torch.bool, device=family.device)
        ends = torch.ones(shape[0], shape[2], dtype=torch.int32, device=family.device)
        for mask in (
            BlockMask.from_dense(dense),
            BlockMask.from_blocks(dense[:, :, ::64, ::64], 64, *shape[2:]),
            BlockMask.from_ranges(ends, ends, shape[3]),
            create_block_mask(causal, *shape, family.device),
        ):
            assert mask.shape == mask.to_dense().shape == shape
            assert str(mask) == f"BlockMask(shape={shape}, sparsity=0.00%)"


@pytest.mark.simulated
@pytest.mark.families("sm80-99k")
def test_the_kernel_packs_what_the_cpu_unpacks(family):
    dense = mixed(70, 130, family.device)
    assert_is(BlockMask.from_dense(dense), dense)


def test_a_pattern_has_the_layout_of_an_accumulator():
    dense = torch.zeros(1, 1, 64, 64, dtype=torch.bool)
    dense[0, 0, 16 * 1 + 8 * 1 + 3, 8 * 5 + 2 * 2 + 0] = True
    expected = torch.zeros(1, 256, dtype=torch.int32)
    expected[0, 32 * 1 + 4 * 3 + 2] = 1 << (16 * 1 + 2 * 5 + 0)
    # In the transpose it is row 44 = 16 * 2 + 8 * 1 + 4, and column 27 = 8 * 3 + 2 * 1 + 1.
    expected[0, 128 + 32 * 2 + 4 * 4 + 1] = 1 << (16 * 1 + 2 * 3 + 1)
    assert torch.equal(BlockMask.from_dense(dense)._patterns, expected)


def test_a_mask_is_a_snapshot():
    dense, (begin, end) = mixed(NQ, NK), random_ranges(NQ, NK)
    masks = [
        BlockMask.from_dense(dense),
        BlockMask.from_blocks(dense[:, :, ::64, ::64], 64, NQ, NK),
        BlockMask.from_ranges(begin, end, NK),
        create_block_mask(lambda b, h, i, j: dense[b, h, i, j], B, H, NQ, NK, "cpu"),
    ]
    before = [mask.to_dense() for mask in masks]
    dense.logical_not_()
    end.add_(9)
    assert all(map(torch.equal, before, (mask.to_dense() for mask in masks)))
    with pytest.raises(AttributeError):
        masks[0].shape = (1, 1, 1, 1)


class TestFlexListsThatAllHeadsShare:
    """Flex gives mask_mod the true head in the partial blocks, even so."""

    @staticmethod
    def by_head(b, h, i, j):
        return (i + j + h) % 3 == 0

    def test_are_converted_for_the_heads_that_are_named(self):
        theirs = flex.create_block_mask(self.by_head, None, None, NQ, NK, "cpu")
        dense = flex.create_mask(self.by_head, B, H, NQ, NK, "cpu")
        assert_is(BlockMask.from_flex(theirs, B, H), dense)

    def test_refuse_other_heads(self):
        mask = BlockMask.from_flex(flex.create_block_mask(self.by_head, None, None, 9, 9, "cpu"))
        x = torch.ones(B, 9, H, 8)
        with pytest.raises(ValueError, match=r"reads h.*from_flex\(block_mask, H=3\)"):
            flash_attn_func(x, x, x, attn_mask=mask)
        one_head = x[:, :, :1]
        assert torch.allclose(flash_attn_func(*[one_head] * 3, attn_mask=mask), one_head)

    def test_serve_every_head_if_mask_mod_reads_none(self):
        mask_mod = flex.or_masks(flex.and_masks(causal, flex.noop_mask))
        mask = BlockMask.from_flex(flex.create_block_mask(mask_mod, None, None, 9, 9, "cpu"))
        x = torch.randn(B, 9, H, 8)
        expected = flash_attn_func(x, x, x, causal=True)
        assert torch.allclose(flash_attn_func(x, x, x, attn_mask=mask), expected, atol=1e-6)


class TestMemory:
    @pytest.mark.parametrize("name", ["from_dense", "create_block_mask", "from_flex"])
    def test_building_holds_a_chunk_at_a_time(self, monkeypatch, name):
        monkeypatch.setattr(build, "CPU_CHUNK_BLOCKS", 8)
        dense = torch.ones(1, 1, 1024, 1024, dtype=torch.bool).tril()
        arguments = (lambda b, h, i, j: dense[b][h][i][j]), 1, 1, 1024, 1024, "cpu"
        theirs = flex.create_block_mask(*arguments)
        with LargestTensor() as largest:
            if name == "create_block_mask":
                create_block_mask(*arguments)
            else:
                getattr(BlockMask, name)(dense if name == "from_dense" else theirs)
        assert 0 < largest.elements <= 8 * 64 * 64

    def test_a_million_tokens_from_ranges_stay_linear(self):
        tokens, document = 2**20, 2**15
        begin = (torch.arange(tokens, dtype=torch.int32) // document * document)[None]
        with LargestTensor() as largest:
            printed = str(BlockMask.from_ranges(begin, begin + document, tokens))
        assert largest.elements <= 2 * tokens
        title, _, *rows = printed.splitlines()
        assert "sparsity=96.88%" in title
        assert rows == ["··" * row + "██" + "··" * (31 - row) for row in range(32)]


@pytest.mark.families("sm80-99k")
@pytest.mark.unguarded
class TestSynchronising:
    def test_from_blocks_and_from_ranges_never_do(self, family):
        grid = random_bools(B, H, 3, 4, device=family.device)
        begin, end = random_ranges(NQ, NK, family.device)
        with synchronising_is_an_error():
            masks = BlockMask.from_blocks(grid, 64, NQ, NK), BlockMask.from_ranges(begin, end, NK)
        assert [mask.shape for mask in masks] == [(B, H, NQ, NK), (B, 1, NQ, NK)]

    @pytest.mark.parametrize("name", ["from_dense", "create_block_mask", "from_flex"])
    def test_the_others_do_once(self, family, chunks, name):
        arguments = mask_mods(family.device)["int indices"], B, H, NQ, NK, family.device
        dense, theirs = flex.create_mask(*arguments), flex.create_block_mask(*arguments)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                if name == "create_block_mask":
                    create_block_mask(*arguments)
                else:
                    getattr(BlockMask, name)(dense if name == "from_dense" else theirs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(each.message) for each in caught) == 1


class TestPrinting:
    def test_draws_the_blocks(self):
        ends = torch.arange(1, NQ + 1, dtype=torch.int32)[None]
        by_ranges = BlockMask.from_ranges(torch.zeros_like(ends), ends, NK)
        for mask in (create_block_mask(causal, None, None, NQ, NK, "cpu"), by_ranges):
            assert str(mask).splitlines() == [
                "BlockMask(shape=(1, 1, 150, 200), sparsity=50.00%)",
                "cells of 64 queries x 64 keys: ██ full, ░░ partial, ·· empty",
                "░░······",
                "██░░····",
                "████░░··",
            ]

    def test_is_bounded(self):
        grid = random_bools(5, 8, 100, 300, density=0.01)
        lines = str(BlockMask.from_blocks(grid, 128, 12800, 38400)).splitlines()
        assert len(lines) < 140 and max(map(len, lines)) < 80
        assert lines[2] == "batch 0, head 0" and lines[-1] == "and 36 more"


def test_a_mask_is_a_pytree_and_can_be_saved():
    dense = mixed(NQ, NK)
    tensors, spec = _pytree.tree_flatten(BlockMask.from_dense(dense))
    file = io.BytesIO()
    torch.save(_pytree.tree_unflatten([x.clone() for x in tensors], spec), file)
    file.seek(0)
    assert_is(torch.load(file, weights_only=True), dense)


BOOLS, INTS = torch.ones(1, 1, 2, 2, dtype=torch.bool), torch.ones(2, 5, dtype=torch.int32)


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (BlockMask.from_dense, (BOOLS.int(),), "mask has dtype torch.int32"),
        (BlockMask.from_dense, (BOOLS[0],), r"mask has shape \(1, 2, 2\)"),
        (BlockMask.from_dense, ([True],), "mask is of type list"),
        (BlockMask.from_blocks, (BOOLS.float(), 64, 128, 128), "grid has dtype torch.float32"),
        (BlockMask.from_blocks, (BOOLS, 64, 128, 129), "grid has shape .* 2 rows and 3 columns"),
        (BlockMask.from_blocks, (BOOLS, 96, 128, 128), "block_size is 96"),
        (BlockMask.from_blocks, (BOOLS, (64, 0), 128, 128), "block_size is 0"),
        (BlockMask.from_blocks, (BOOLS, 64, -1, 128), "Nq is -1"),
        (BlockMask.from_ranges, (INTS.long(), INTS, 5), "begin has dtype torch.int64"),
        (BlockMask.from_ranges, (INTS, INTS[:, :4], 5), r"end has shape \(2, 4\)"),
        (BlockMask.from_ranges, (INTS, INTS.to("meta"), 5), "end is on meta"),
        (BlockMask.from_ranges, (INTS, INTS, 2.5), "Nk is 2.5"),
        (BlockMask.from_flex, (BOOLS,), "block_mask is of type Tensor"),
        (create_block_mask, (BOOLS, 1, 1, 2, 2, "cpu"), "mask_mod is of type Tensor"),
        (create_block_mask, (causal, 1, -2, 2, 2, "cpu"), "H is -2"),
        (
            create_block_mask,
            (lambda b, h, i, j: i - j, 1, 1, 2, 2, "cpu"),
            "returned a torch.int64",
        ),
        (create_block_mask, (lambda *_: True, 1, 1, 2, 2, "cpu"), "returned a value of type bool"),
    ],
)
def test_a_bad_argument_is_named(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(*arguments)
