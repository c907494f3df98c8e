"""Absorbed MLA: one latent row of 576 channels for each key, whose first 512 are its value."""

import math

import pytest
import torch
from support import masks
from support.accuracy import assert_equal, assert_identical, assert_rounds_to
from support.graphs import capture
from support.inference import MASKS
from support.mla import FORMS, MLA, in_form, mla
from support.storage import E4M3

import flashattn_ext as fae
from flashattn_ext._cli.cases import CacheCase
from flashattn_ext._core.families import requested_family

BF16 = torch.bfloat16

# The sm100 and sm80 families run the same kernels for MLA as sm80-99k does.
pytestmark = pytest.mark.families("tiled", "sm90", "sm80-99k")
on_gpus = pytest.mark.families("sm90", "sm80-99k")
each_form = pytest.mark.parametrize("form", FORMS)


@pytest.mark.families("tiled", "sm90", "sm80", "sm80-99k", "sm100")
def test_every_family(family, dtype):
    mla(family, dtype, 1, [200, 31], heads=16, page_size=64).check()


@pytest.mark.sweep(heads=(1, 8, 16, 20, 64, 128), page_size=(1, 16, 64), queries=(1, 2), form=FORMS)
def test_decode(family, dtype, heads, page_size, queries, form):
    mla(family, dtype, queries, [210, 0, 17], form, heads, page_size=page_size, causal=True).check()


@pytest.mark.sweep(heads=(8, 20), queries=(1, 35), descale=(None, "head", "block"), form=FORMS)
def test_an_e4m3_cache(family, dtype, heads, queries, descale, form):
    """k and v have different descales, even where they share their channels."""
    pages = None if descale == "block" else 16
    rest = {"e4m3": "kv", "descale": descale, "page_size": pages, "causal": True}
    mla(family, dtype, queries, [280, 40], form, heads, **rest).check()


@pytest.mark.sweep(mask=MASKS, form=FORMS)
def test_prefill_chunks_among_decodes(family, mask, form):
    rest = {"page_size": 16, "sinks": True, "softcap": 5.0, **MASKS[mask]}
    mla(family, BF16, [1, 45, 0, 3], [150, 170, 9, 3], form, heads=3, **rest).check()


@pytest.mark.memcheck
@pytest.mark.parametrize("queries", [3, 37])
@pytest.mark.parametrize(
    ("d", "form"), [(MLA, "view"), ((296, 264), "view"), ((72, 40), "qv apart")], ids=str
)
def test_ragged(family, queries, d, form):
    mla(family, BF16, queries, [77, 41], form, 3, d, page_size=7, kv_heads=2, causal=True).check()


@pytest.mark.parametrize("layout", ["dense", "packed"])
@each_form
def test_without_a_cache(family, layout, form):
    call = family.single(layout, BF16, 40, 70, d=MLA, heads=2, kv_heads=1, causal=True, alibi="H")
    in_form(family, call, form).check()


@pytest.mark.parametrize("form", ["view", "qv apart"])
def test_under_a_mask(family, form):
    call = family.dense(BF16, 70, 200, batch=1, d=MLA, heads=2, kv_heads=1)
    in_form(family, masks.with_forms(family, call, "bool", "shared"), form).check()


def test_v_may_be_all_of_k(family):
    mla(family, BF16, 2, [100, 30], d=512, page_size=16).check()


@pytest.mark.parametrize("invariant", [False, True])
def test_trees_and_ranges(family, invariant):
    call = mla(family, BF16, 7, [100, 30], heads=5, causal=True, batch_invariant=invariant)
    tree = family.guards.copy(family.randn((2, 7, 7), BF16) > 0)
    call.replace(tree_mask=tree).check()
    call.replace(key_ranges=family.ints([[[20, 98]] * 7, [[0, 29]] * 7])).check()


@pytest.mark.parametrize("e4m3", ["", "kv"])
@each_form
def test_append(family, form, e4m3):
    call = mla(family, BF16, 2, [40, 0], form, new=2, page_size=16, e4m3=e4m3, descale="one")
    if e4m3:
        call = call.replace(v_descale=call.options["k_descale"])
    call.check()


def test_rotary_turns_only_the_channels_beside_qv(family):
    mla(family, BF16, 2, [40, 0], "qv views", new=2, rotary=64, causal=True).check()


def test_shared_channels_take_one_descale_when_written(family):
    call = mla(family, BF16, 1, [4], new=1, e4m3="kv", descale="one")
    with pytest.raises(ValueError, match="k_cache overlaps v_cache"):
        call.run()


def test_write_kvcache_fills_an_e4m3_cache(family):
    cache, tokens = family.empty((6, 1, 576), E4M3), family.randn((2, 1, 576), BF16)
    descale = family.guards.copy(torch.tensor([0.5], device=family.device))
    arguments = tokens, tokens[..., :512], cache, cache[..., :512], family.ints([4, 1])
    fae.write_kvcache(*arguments, k_descale=descale, v_descale=descale)
    assert_equal(cache.float()[[4, 1]], (tokens.float() * 2).to(E4M3).float())


def test_two_chunks_merge(family):
    q, kv = (family.empty(shape, BF16).zero_() for shape in ((1, 1, 1, 576), (2, 1, 1, 576)))
    q[..., 512] = 1
    kv[0, ..., :512], kv[1, ..., :512], kv[1, ..., 512] = 1, 2, 8
    outs, lses = zip(
        *(
            fae.flash_attn_with_kvcache(q, x, x[..., :512], softmax_scale=0.1352, return_lse=True)
            for x in kv.split(1)
        ),
        strict=True,
    )
    assert_rounds_to(torch.cat(lses).flatten(), [0, 1.0816], "lse")
    assert_rounds_to(fae.merge_attention(outs, lses)[0], 1.7468)


@on_gpus
@pytest.mark.parametrize("e4m3", ["", "kv"])
def test_batch_invariance(family, e4m3):
    rest = {"page_size": 16, "causal": True, "batch_invariant": True, "e4m3": e4m3}
    call = mla(family, BF16, 40, [90, 2100], heads=5, gain=2, **rest)
    whole = call.check()["out"]
    for end in (1, 23, 40):
        lengths = call.options["cache_seqlens"][1:] - (40 - end)
        alone = call.on(q=call.q[1:, end - 1 : end])
        alone = alone.replace(cache_seqlens=lengths, block_table=call.options["block_table"][1:])
        assert_equal(alone.run()["out"], whole[1:, end - 1 : end])


@on_gpus
def test_a_bad_page_spoils_only_its_sequence(family):
    call = mla(family, BF16, 1, [40, 40], page_size=16)
    good = call.run()["out"]
    call.options["block_table"][1, 1] = 2**30
    out = call.run()["out"]
    with pytest.raises(ValueError, match="block_table"):
        fae.check_errors()
    assert_equal(out[0], good[0])
    assert_equal(out[1], math.nan)


@on_gpus
@pytest.mark.parametrize("heads", [8, 16])
def test_few_heads_take_a_small_tile(family, heads):
    call = mla(family, BF16, 1, [200], heads=heads, page_size=64)
    plans = fae.explain(*call.qkv, **call.options)
    assert plans.forward.tile_q == 16 and plans.backward is None


@pytest.mark.parametrize("e4m3", [False, True])
def test_the_check_command_has_a_case(family, e4m3):
    case = CacheCase(requested_family(), MLA, BF16, 0.0, rows=(1, 4), page_size=16, e4m3=e4m3)
    assert case.error_ratios(family.device)[0] <= 1


@pytest.mark.parametrize(("form", "name"), [("view", "q"), ("qv apart", "q"), ("qv apart", "qv")])
def test_a_gradient_is_refused(family, form, name):
    call = in_form(family, family.dense(BF16, 3, d=MLA), form)
    (call.q if name == "q" else call.options["qv"]).requires_grad_()
    with pytest.raises(NotImplementedError, match=r"MLA is forward only.*no_grad"):
        call.run()


BAD_ARGUMENTS = {
    "qv of another size": (lambda x: x.replace(qv=x.options["qv"][..., :256]), r"^qv .*256"),
    "qv of another dtype": (lambda x: x.replace(qv=x.options["qv"].half()), r"^qv .*float16"),
    "a wide q": (lambda x: x.on(q=x.options["qv"], k=x.v), r"^q .*512.*64"),
    "only q is absent": (lambda x: x.on(q=None), r"^q .*None"),
    "dropout": (lambda x: x.replace(dropout_p=0.5), r"^dropout_p .*MLA"),
    "fp8": (lambda x: x.replace(fp8=True), "fp8"),
    "out is qv": (lambda x: x.replace(out=x.options["qv"]), "^out overlaps qv"),
}


@pytest.mark.parametrize("fault", BAD_ARGUMENTS)
def test_a_bad_argument_is_named(family, fault):
    spoil, pattern = BAD_ARGUMENTS[fault]
    call = spoil(in_form(family, family.dense(BF16, 3, d=MLA), "qv apart"))
    with pytest.raises(ValueError, match=pattern):
        fae.flash_attn_func(*call.qkv, **call.options)


@pytest.mark.families("tiled", "sm90")
@pytest.mark.unguarded
@pytest.mark.parametrize(("form", "new"), [("view", 0), ("qv apart", 1), ("qv alone", 0)])
def test_compiled(family, form, new):
    torch.compiler.reset()
    call = mla(family, BF16, 1, [40, 9], form, page_size=16, new=new)
    call.check(torch.compile(call.function, fullgraph=True, backend="aot_eager"))


@on_gpus
@pytest.mark.unguarded
def test_a_graph_reads_new_lengths(family):
    call = mla(family, BF16, 1, [200, 90], page_size=16)
    graph, results = capture(lambda: call.function(*call.qkv, return_lse=True, **call.options))
    call.options["cache_seqlens"] -= 50
    graph.replay()
    assert_identical(dict(zip(("out", "lse"), results, strict=True)), call.check())
