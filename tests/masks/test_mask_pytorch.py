"""Masks and biases under torch.compile and in CUDA graphs."""

import pytest
import torch
from support import masks
from support.accuracy import assert_identical
from support.graphs import capture, synchronising_is_an_error
from support.masks import with_forms
from support.tracing import RecordedOps
from torch.utils._pytree import tree_map_only

from flashattn_ext import BlockMask, flash_attn_func

BF16 = torch.bfloat16
NQ, NK = 150, 272


def small_call(family, **options):
    return family.dense(BF16, NQ, NK, heads=2, kv_heads=1, deterministic=True, **options)


def attend(q, k, v, **options):
    return flash_attn_func(q, k, v, return_lse=True, **options)


class Chosen:
    """A mask that is built at each call from tensors whose contents change, as in video models."""

    def __init__(self, family, constructor):
        self.family, self.from_blocks = family, constructor == "from_blocks"
        self.source = self.draw()

    def draw(self):
        if self.from_blocks:
            return masks.random_grid((2, 2, NQ, NK), 64, 0.5).to(self.family.device)
        return torch.randint(NK + 1, (2, 2, NQ)).sort(dim=0).values.int().to(self.family.device)

    def attend(self, q, k, v, **options):
        if self.from_blocks:
            mask = BlockMask.from_blocks(self.source, 64, NQ, NK)
        else:
            mask = BlockMask.from_ranges(self.source[0], self.source[1], NK)
        return attend(q, k, v, attn_mask=mask, **options)

    def dense(self):
        if self.from_blocks:
            return masks.spread(self.source, 64, NQ, NK)
        return masks.ranges_to_dense(*self.source, NK)


each_constructor = pytest.mark.parametrize("constructor", ["from_blocks", "from_ranges"])


@pytest.mark.families("tiled", "sm90")
@pytest.mark.unguarded
class TestCompile:
    """The traced code is the same for every GPU family."""

    @pytest.fixture(autouse=True)
    def fresh_compiler(self):
        torch.compiler.reset()

    @pytest.mark.parametrize(
        ("mask", "bias"),
        [("key_padding", "shared"), ("from_dense", "float32"), ("wild_ranges", None)],
    )
    def test_fullgraph_matches_eager(self, family, mask, bias):
        call = with_forms(family, small_call(family, sinks=True), mask, bias)
        compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
        assert_identical(call.differentiate(compiled), call.run())

    @each_constructor
    def test_a_mask_that_is_built_in_the_graph(self, family, constructor):
        call, chosen = small_call(family), Chosen(family, constructor)
        compiled = torch.compile(chosen.attend, fullgraph=True, backend="aot_eager")
        call.masked(chosen.dense()).assert_accurate(call.differentiate(compiled))

    @pytest.mark.parametrize("mask", ["shared_bool", "random_ranges"])
    def test_dynamic_lengths_compile_once(self, family, mask):
        graphs = []

        def backend(graph, example_inputs):
            graphs.append(graph)
            return graph

        compiled = torch.compile(flash_attn_func, fullgraph=True, dynamic=True, backend=backend)
        for n in (100, 200, 300):
            call = with_forms(family, family.dense(BF16, n, n + 30), mask, "float32")
            call.assert_accurate({"out": compiled(*call.qkv, **call.options)})
        assert len(graphs) == 1

    @pytest.mark.parametrize("mask", ["shared_bool", "from_dense"])
    def test_opcheck(self, family, mask):
        call = with_forms(family, small_call(family, sinks=True), mask, "float32")
        with RecordedOps() as recorded:
            call.run()
        forward, backward = recorded.calls
        torch.library.opcheck(*forward)
        torch.library.opcheck(*tree_map_only(torch.Tensor, torch.Tensor.detach, backward))


@masks.on_each_gpu_kernel
class TestCuda:
    @pytest.mark.parametrize("bias", ["shared", "float32"])
    def test_a_graph_follows_a_new_mask_and_bias(self, family, bias):
        call = with_forms(family, small_call(family), "bool", bias)
        graph, results = capture(call.run)
        for _ in range(3):
            call.options["attn_mask"].copy_(masks.patchy(call.scores_shape))
            call.options["attn_bias"].normal_()
            graph.replay()
            assert_identical(results, call.check())

    @each_constructor
    def test_a_mask_that_is_built_during_capture(self, family, constructor):
        call, chosen = small_call(family), Chosen(family, constructor)
        graph, results = capture(lambda: call.differentiate(chosen.attend))
        for _ in range(3):
            chosen.source.copy_(chosen.draw())
            graph.replay()
            call.masked(chosen.dense()).assert_accurate(results)

    @pytest.mark.filterwarnings("ignore:Synchronization debug mode")
    @pytest.mark.parametrize(
        ("mask", "bias"), [("bool", "aligned"), ("key_padding", "odd"), ("from_dense", "float32")]
    )
    def test_neither_pass_synchronises(self, family, mask, bias):
        call = with_forms(family, small_call(family), mask, bias)
        with synchronising_is_an_error():
            results = call.run()
        call.assert_accurate(results)

    @each_constructor
    @pytest.mark.filterwarnings("ignore:Synchronization debug mode")
    def test_nor_does_building_from_blocks_or_ranges(self, family, constructor):
        call, chosen = small_call(family), Chosen(family, constructor)
        with synchronising_is_an_error():
            results = call.differentiate(chosen.attend)
        call.masked(chosen.dense()).assert_accurate(results)
