"""tree_mask and key_ranges, in decode and in prefill."""

import pytest
import torch
from support.accuracy import assert_identical, assert_rounds_to
from support.graphs import capture
from support.inference import MASKS, cached

import flashattn_ext as fae

BF16 = torch.bfloat16

EXTRAS = {
    "rows": {},
    "pages": {"page_size": 16},
    "one-token pages": {"page_size": 1, "sinks": True},
    "left padding": {"cache_leftpad": [7, 0], "alibi": "H"},
    "e4m3 cache": {"e4m3": "kv", "descale": "block"},
    "invariant": {"batch_invariant": True, "softcap": 3.0},
}


def with_tree(family, call, batch, side):
    """Any flags will do, and their strides are not the usual ones."""
    flags = family.guards.copy(family.randn((batch, side, side), BF16) > 0)
    return call.replace(tree_mask=flags.mT)


def with_ranges(family, call, keys):
    """Runs of 100 queries share a range, and a few have any other, or the widest there is."""
    generator = torch.Generator().manual_seed(keys)
    tokens = call.q.shape[:-2]
    ranges = torch.randint(-20, keys + 20, (tokens.numel(), 2), generator=generator)
    shared = ranges[::100].sort().values.repeat_interleave(100, 0)[: len(ranges)]
    shared[::3][:9], shared[1:2] = (
        ranges[:9][: len(shared[::3])],
        torch.tensor([-(2**31), 2**31 - 1]),
    )
    return call.replace(key_ranges=family.ints(shared.view(*tokens, 2).tolist()))


def ramp(family, queries, keys, **options):
    """Each row's out is the mean of j + 1 over the keys j that it sees."""
    call = cached(family, BF16, queries, [keys], spare=0, **options)
    call.q.zero_()
    call.v.copy_(torch.arange(1, keys + 1)[:, None, None])
    return call


def assert_rows(call, means):
    assert_rounds_to(call.run()["out"], torch.tensor(means)[:, None, None])


def test_a_tree_by_hand(family):
    tree = family.ints([[[1, 0, 0], [1, 1, 0], [0, 0, 1]]]).bool()
    assert_rows(ramp(family, 3, 5, tree_mask=tree), [2, 2.5, 8 / 3])


def test_a_range_passes_the_diagonal_but_not_the_left_of_the_window(family):
    ranges = [[[0, 8], [7, 8], [-1, -1], [0, 1]]]
    call = ramp(family, 4, 8, window_size=(1, 0), key_ranges=ranges)
    assert_rows(call, [6, 19 / 3, 6.5, 7.5])


@pytest.mark.sweep(queries=(1, 7, 33, 64), mask=MASKS, extra=EXTRAS, d=(64, 128, 256))
def test_trees(family, queries, mask, extra, d):
    call = cached(family, BF16, queries, [270, 30], d=d, **MASKS[mask], **EXTRAS[extra])
    with_tree(family, call, 2, queries).check()


@pytest.mark.sweep(queries=(5, 32, 290), mask=MASKS, extra=EXTRAS, d=(64, 128, 256))
def test_key_ranges(family, queries, mask, extra, d):
    call = cached(family, BF16, queries, [420, 140], d=d, **MASKS[mask], **EXTRAS[extra])
    with_ranges(family, call, 420).check()


@pytest.mark.memcheck
@pytest.mark.parametrize("mask", ["causal", "sliding"])
def test_a_mixed_batch(family, dtype, mask):
    queries, keys = [3, 270, 0, 50, 20], [133, 300, 9, 160, 11]
    call = cached(family, dtype, queries, keys, page_size=16, **MASKS[mask])
    with_ranges(family, with_tree(family, call, 5, 57), 300).check()


def test_an_image_of_whole_tiles(family):
    call = cached(family, BF16, 520, [530], kv_heads=1, page_size=16, causal=True)
    call.replace(key_ranges=family.ints([[[10, 410]] * 400 + [[0, 0]] * 120])).check()


@pytest.mark.parametrize("queries", [8, 60])
def test_appended_keys_and_padding(family, queries):
    call = cached(family, BF16, queries, [125, 0], new=queries, seqused_q=[5, queries], causal=True)
    with_ranges(family, with_tree(family, call, 2, queries), 140).check()


@pytest.mark.families("tiled", "sm90")
def test_e4m3_queries(family):
    options = {"page_size": 16, "causal": True, "e4m3": "qkv", "descale": "head"}
    call = cached(family, BF16, [3, 270, 50], [133, 300, 160], **options)
    with_ranges(family, with_tree(family, call, 3, 50), 300).check()


@pytest.mark.gpu_families
def test_batch_invariance(family):
    """A row's bits depend neither on its neighbours' ranges nor on how the prompt is cut."""
    call = cached(family, BF16, 300, [400], kv_heads=1, causal=True, batch_invariant=True)
    call = call.replace(key_ranges=family.ints([[[100, 390]] * 300]))
    whole = call.check()["out"]
    call.options["key_ranges"][:, 1::2] = 0
    assert_identical({"out": call.run()["out"][:, ::2]}, {"out": whole[:, ::2]})
    chunk = call.on(q=call.q[:, 70:]).replace(key_ranges=call.options["key_ranges"][:, 70:])
    assert_identical({"out": chunk.run()["out"][:, ::2]}, {"out": whole[:, 70::2]})


@pytest.mark.gpu_families
def test_a_graph_reads_the_masks_at_each_replay(family):
    call = cached(family, BF16, [9, 140], [70, 200], page_size=16, causal=True)
    call = with_ranges(family, with_tree(family, call, 2, 9), 200)
    graph, results = capture(call.run)
    call.options["tree_mask"].logical_not_()
    call.options["key_ranges"].floor_divide_(2)
    graph.replay()
    assert_identical(results, call.check())


@pytest.mark.families("tiled", "sm90")
@pytest.mark.unguarded
def test_compiled(family):
    torch.compiler.reset()
    call = cached(family, BF16, 6, [70, 20], new=6, causal=True)
    call = with_ranges(family, with_tree(family, call, 2, 6), 76)
    call.check(torch.compile(call.function, fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize(
    ("queries", "name", "shape", "kind"),
    [
        (4, "tree_mask", (2, 4, 4), torch.int32),
        (4, "tree_mask", (2, 5, 5), torch.bool),
        (4, "tree_mask", (4, 4), torch.bool),
        (65, "tree_mask", (2, 65, 65), torch.bool),
        ([1, 3], "tree_mask", (2, 3, 4), torch.bool),
        (4, "key_ranges", (2, 4, 2), torch.int64),
        ([1, 3], "key_ranges", (2, 3, 2), torch.int32),
    ],
    ids=str,
)
def test_a_bad_shape_or_dtype(family, queries, name, shape, kind):
    call = cached(family, BF16, queries, [70, 80], page_size=16)
    with pytest.raises(ValueError, match=f"^{name} has"):
        call.replace(**{name: torch.zeros(shape, dtype=kind, device=family.device)}).run()


def test_a_cache_is_needed():
    x, offsets = torch.ones(2, 1, 8), torch.tensor([0, 2], dtype=torch.int32)
    with pytest.raises(ValueError, match="key_ranges is given without a KV cache"):
        fae.flash_attn_varlen_func(x, x, x, offsets, offsets, key_ranges=offsets.expand(2, 2))


def test_a_tree_takes_no_rotary(family):
    call = cached(family, BF16, 4, [20], new=4, rotary=32)
    with pytest.raises(ValueError, match="rotary_cos is given with tree_mask"):
        with_tree(family, call, 1, 4).run()
