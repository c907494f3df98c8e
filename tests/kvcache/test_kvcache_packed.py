"""Appending with packed queries, packed new keys, or both."""

import pytest
import torch
from support.accuracy import assert_equal, assert_identical
from support.graphs import capture
from support.inference import MASKS, cached

import flashattn_ext

BF16 = torch.bfloat16
KEYS = [47, 0, 16, 30]
QUERIES = [40, 1, 0, 3]

LAYOUTS = {
    "rows": {"cache_batch_idx": [2, 0, 5, 1], "cache_leftpad": [7, 0, 0, 1]},
    "pages": {"page_size": 16},
    "padded pages": {
        "page_size": 16,
        "cache_batch_idx": [2, 0, 5, 1],
        "cache_leftpad": [7, 0, 0, 1],
    },
}


def appending(family, queries, new, dtype=BF16, **options):
    """A list of counts makes that side packed, with a spare token before it and two after it."""

    def longest(counts):
        return counts if isinstance(counts, int) else max(counts)

    def packed(x, counts):
        parts = [x[0, :1], *(x[b, :n] for b, n in enumerate(counts)), x[1, :1], x[2, :1]]
        return family.guards.copy(torch.cat(parts))

    call = cached(family, dtype, longest(queries), KEYS, new=longest(new), **options)
    if isinstance(new, list):
        tokens = {name: packed(call.options[name], new) for name in "kv"}
        call = call.replace(cu_seqlens_k_new=family.offsets(new) + 1, **tokens)
    if isinstance(queries, list):
        call = call.on(q=packed(call.q, queries))
        call = call.replace(cu_seqlens_q=family.offsets(queries) + 1, max_seqlen_q=max(queries))
    return call


@pytest.mark.memcheck
@pytest.mark.simulated
def test_a_mixed_step(family):
    options = {"page_size": 16, "rotary": 20, "rotary_interleaved": False, "causal": True}
    appending(family, QUERIES, QUERIES, **options).check()


@pytest.mark.sweep(
    counts=((QUERIES, QUERIES), (QUERIES, [2, 1, 5, 0]), (3, [3, 0, 9, 1]), (QUERIES, 3)),
    layout=LAYOUTS,
    mask=("full", "causal"),
    rotary=(0, 32),
    padded=(False, True),
)
def test_either_side_may_be_packed(family, counts, layout, mask, rotary, padded):
    options = LAYOUTS[layout] | MASKS[mask] | ({"seqused_q": [2, 1, 0, 1]} if padded else {})
    appending(family, *counts, rotary=rotary, **options).check()


@pytest.mark.parametrize("descale", ["one", "head", "block"])
def test_into_an_e4m3_cache(family, descale):
    appending(family, QUERIES, QUERIES, torch.float16, e4m3="kv", descale=descale).check()


def test_an_unused_row(family):
    call = appending(family, QUERIES, QUERIES, page_size=16, rotary=32)
    call.options["cache_seqlens"][0] = -1
    call.check()


def test_offsets_without_new_keys_are_ignored(family):
    call = cached(family, BF16, 2, KEYS)
    assert_identical(call.replace(cu_seqlens_k_new=family.offsets(KEYS)).run(), call.run())


@pytest.mark.memcheck
@pytest.mark.parametrize("name", ["cu_seqlens_k_new", "cu_seqlens_q"])
@pytest.mark.parametrize("value", [-1, 2, 2**31 - 1])
def test_a_bad_offset_appends_nothing(family, name, value):
    call = appending(family, QUERIES, QUERIES, page_size=16, rotary=32)
    before = call.copy().caches()
    call.options[name][2] = value
    family.guards.fill = 0
    with pytest.raises(ValueError, match=name):
        out = call.run()["out"]
        assert_equal(out[1:-2], torch.nan, "out")
        flashattn_ext.check_errors()
    assert_identical(call.caches(), before)


@pytest.mark.parametrize(
    ("name", "change", "pattern"),
    [
        ("cu_seqlens_k_new", lambda x: x[1:], r"^cu_seqlens_k_new .*\(4,\)"),
        ("cu_seqlens_k_new", torch.Tensor.long, "^cu_seqlens_k_new .*int64"),
        ("cache_seqlens", torch.Tensor.long, "^cache_seqlens .*int64"),
        ("v", lambda x: x[1:], r"^v .*\(46, 2, 64\)"),
    ],
    ids=["too few offsets", "int64 offsets", "int64 lengths", "fewer v than k"],
)
def test_a_bad_argument_is_named(family, name, change, pattern):
    call = appending(family, QUERIES, QUERIES)
    with pytest.raises(ValueError, match=pattern):
        call.replace(**{name: change(call.options[name])}).run()


@pytest.mark.families("tiled", "sm90")
def test_fullgraph(family):
    torch.compiler.reset()
    call = appending(family, QUERIES, QUERIES, rotary=32, causal=True, **LAYOUTS["padded pages"])
    call.check(torch.compile(call.function, fullgraph=True, backend="aot_eager"))


@pytest.mark.gpu_families
def test_one_graph_appends_any_mix(family):
    call = appending(family, QUERIES, QUERIES, page_size=16, rotary=32, causal=True)
    graph, results = capture(call.run)
    for counts in ([1, 1, 1, 1], [0, 37, 9, 0]):
        for name in ("cu_seqlens_q", "cu_seqlens_k_new"):
            call.options[name].copy_(family.offsets(counts))
        after = call.after_append()
        graph.replay()
        assert_identical(call.caches(), after.caches())
        after.assert_accurate(results)
