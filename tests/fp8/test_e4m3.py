"""e4m3 keys and values with 16-bit queries, and e4m3 queries too."""

import contextlib

import pytest
import torch
from support.accuracy import assert_equal, assert_identical, assert_within
from support.inference import DESCALES, MASKS, cached, quantised
from support.storage import E4M3

import flashattn_ext as fae

BF16 = torch.bfloat16

HEAD_SIZES = (16, 64, 96, 128, (192, 128), 192, 256)
SHARED_DESCALES = [name for name in DESCALES if name != "block"]


def uncached(family, dtype, layout, queries, keys, **options):
    if layout == "dense":
        return family.dense(dtype, queries, keys, kv_heads=2, **options)
    return family.packed(dtype, [queries, 0, 2], [keys, 9, 131], kv_heads=2, **options)


def refused_by_sm100(family, when):
    if when and family.name == "sm100":
        return pytest.raises(NotImplementedError, match=r"e4m3fn.*sm100.*Give 16-bit queries")
    return contextlib.nullcontext()


class TestKeysAndValues:
    @pytest.mark.smoke
    @pytest.mark.memcheck
    @pytest.mark.parametrize("queries", [1, 70], ids=["decode", "prefill"])
    @pytest.mark.simulated
    def test_the_simplest_calls(self, family, queries):
        options = {"e4m3": "kv", "descale": "head", "page_size": 16, "causal": True, "spare": 0}
        cached(family, BF16, queries, [150, 77], **options).check()

    @pytest.mark.sweep(
        d=HEAD_SIZES,
        queries=(1, 5, 16, 70),
        descale=SHARED_DESCALES,
        page_size=(1, 16, 48),
        group=(1, 6),
    )
    def test_paged(self, family, dtype, d, queries, descale, page_size, group):
        options = {"d": d, "descale": descale, "page_size": page_size, "group": group}
        cached(family, dtype, queries, [150, 65], e4m3="kv", causal=True, **options).check()

    @pytest.mark.sweep(descale=DESCALES, queries=(1, 5, 70), mask=MASKS, softcap=(0.0, 5.0))
    def test_unpaged(self, family, dtype, descale, queries, mask, softcap):
        """Blocks count from a sequence's start, and descales go by sequence, not by row."""
        options = {"cache_batch_idx": [2, 0], "cache_leftpad": [50, 0], "softcap": softcap}
        options |= {"e4m3": "kv", "descale": descale, "sinks": True} | MASKS[mask]
        cached(family, dtype, queries, [300, 129], **options).check()

    def test_a_mixed_batch(self, family, dtype):
        options = {"e4m3": "kv", "descale": "head", "page_size": 16, "causal": True, "alibi": "BH"}
        cached(family, dtype, [1, 140, 0, 3], [200, 150, 7, 64], **options).check()

    @pytest.mark.sweep(
        layout=("dense", "packed"), descale=DESCALES, queries=(2, 140), d=(24, 59, 128)
    )
    def test_without_a_cache(self, family, dtype, layout, descale, queries, d):
        call = uncached(family, dtype, layout, queries, 270, d=d, causal=True)
        quantised(family, call, "kv", descale).check()

    @pytest.mark.sweep(descale=DESCALES, rotary=(0, 32), new=(1, 20), d=(48, (192, 128)))
    def test_append(self, family, dtype, descale, rotary, new, d):
        layout = {"cache_leftpad": [9, 0]} if descale == "block" else {"page_size": 16}
        options = {"e4m3": "kv", "descale": descale, "rotary": rotary, "new": new, "d": d}
        cached(family, dtype, new, [120, 128], causal=True, **options, **layout).check()

    def test_appended_values_saturate_and_nan_stays(self, family):
        call = cached(family, BF16, 1, [0], new=1, e4m3="kv")
        values = torch.tensor([1e4, -1e4, torch.inf, -torch.inf, 464, 448, torch.nan, 0])
        for name in "kv":
            call.options[name][..., :8] = values
        call.run()
        expected = torch.tensor([448, -448, 448, -448, 448, 448, torch.nan, 0])
        for name, cache in call.caches().items():
            assert_equal(cache[0, 0, :, :8], expected, name)

    def test_every_value_is_read_exactly(self, family, dtype):
        call = cached(family, dtype, 1, [1], d=256, e4m3="kv")
        codes = torch.arange(256, dtype=torch.uint8, device=family.device)
        codes[codes % 128 == 127] = 0  # NaN
        call.v.view(torch.uint8)[0, 0] = codes
        assert_equal(call.run()["out"], codes.view(E4M3).to(dtype), "out")

    def test_descales_with_any_strides(self, family):
        call = cached(family, BF16, 3, [200, 140], e4m3="kv", descale="block")
        k_descale = call.options["k_descale"].permute(2, 1, 0).contiguous().permute(2, 1, 0)
        call.replace(k_descale=k_descale, v_descale=call.options["v_descale"][0, 0, 0]).check()

    def test_stacked_in_one_tensor(self, family):
        def attend(q, k, v, **options):
            kv = torch.stack([k.view(torch.uint8), v.view(torch.uint8)], dim=2).view(E4M3)
            return fae.flash_attn_kvpacked_func(q, kv, **options)

        quantised(family, family.dense(BF16, 70, 90), "kv", "head").check(attend)


@pytest.mark.families("tiled", "sm90", "sm100")
class TestQueriesToo:
    @pytest.mark.sweep(
        layout=("dense", "packed"),
        descale=DESCALES,
        d=(24, *HEAD_SIZES[1:]),
        mask=("full", "causal", "sliding"),
    )
    def test_without_a_cache(self, family, layout, descale, d, mask):
        call = uncached(family, BF16, layout, 140, 270, d=d, **MASKS[mask])
        with refused_by_sm100(family, when=d in (192, 256)):
            quantised(family, call, "qkv", descale).check()

    @pytest.mark.simulated
    @pytest.mark.parametrize("size", [224, 240])
    def test_large_scores_do_not_scale_the_output(self, family, size):
        call = family.dense(BF16, 70, 130, batch=1, heads=1, d=128)
        for x, value in zip(call.qkv, (size, size, 1.5), strict=True):
            x.fill_(value)
        assert_equal(quantised(family, call, "qkv").run()["out"], 1.5, "out")

    @pytest.mark.sweep(queries=(5, 70, [1, 140]), page_size=(3, 16, 256), descale=SHARED_DESCALES)
    def test_paged(self, family, queries, page_size, descale):
        options = {"page_size": page_size, "descale": descale, "causal": True, "group": 4}
        with refused_by_sm100(family, when=queries != 5):
            cached(family, BF16, queries, [270, 150], e4m3="qkv", **options).check()

    def test_score_changes(self, family):
        call = family.dense(BF16, 140, 270, softcap=5.0, alibi="BH", sinks=True, causal=True)
        quantised(family, call, "qkv", "head").check()

    @pytest.mark.sweep(keys=(127, 128, 129, 257), step=(2.5, -2.5))
    def test_scores_that_step_at_each_block(self, family, keys, step):
        """Rounded by a stale maximum, the weights would saturate."""
        call = family.dense(BF16, 70, keys, softmax_scale=1 / 8)
        call.q[..., 0] = 8
        call.k[..., 0] = (torch.arange(keys, device=family.device) // 128 * step)[:, None]
        quantised(family, call, "qkv").check()

    def test_a_long_sum_keeps_its_small_terms(self, family):
        call = family.dense(BF16, 1, 131072, batch=1, heads=1, num_splits=1)
        call.q.zero_()
        call.v.fill_(1.5)
        out = quantised(family, call, "qkv").run()["out"]
        assert_within(out=(out, torch.full_like(out, 1.5), 0.015))

    def test_later_tokens_change_no_bit_under_fixed_descales(self, family):
        call = quantised(family, family.dense(BF16, 200, causal=True), "qkv", "head")
        before = call.run()["out"]
        for x in (call.k, call.v):
            x[:, 150:] = family.randn(x[:, 150:].shape, BF16, 50).to(E4M3)
        assert_equal(call.run()["out"][:, :150], before[:, :150], "out")


@pytest.mark.families("tiled", "sm90")
def test_weights_are_rounded_against_the_largest_of_their_tile(family):
    """Key 0 outweighs each other key 2^20 times. Only those of its own tile vanish."""
    call = family.dense(BF16, 1, 256, batch=1, heads=1, softmax_scale=20 * 0.6931471805599453)
    for x in call.qkv:
        x.zero_()
    call.q[..., 0] = call.k[:, 0, :, 0] = 1
    call.v[:, 1:] = 1
    out = quantised(family, call, "qkv").run()["out"]
    assert_equal(out, 128 / 2**20, "out")


def test_descales_of_16_bit_tensors_are_ignored(family):
    call = cached(family, BF16, 1, [70, 9], new=1)
    descale = torch.full((1,), torch.nan, device=family.device).expand(7, 5)
    ignoring = call.replace(q_descale=descale, k_descale=descale, v_descale=descale)
    assert_identical(ignoring.run(), call.check())


@pytest.mark.parametrize("name", ["k_descale", "v_descale"])
@pytest.mark.parametrize("shape", [(2,), (2, 4), (3, 2), (2, 2, 1), (2, 4, 2)], ids=str)
def test_a_descale_of_the_wrong_shape(family, name, shape):
    call = quantised(family, family.dense(BF16, 5, 200, kv_heads=2), "kv")
    with pytest.raises(ValueError, match=rf"^{name} has shape \({shape[0]},"):
        call.replace(**{name: torch.ones(shape, device=family.device)}).run()


def test_pages_have_no_descales_per_block(family):
    call = cached(family, BF16, 1, [70, 9], page_size=16, e4m3="kv", descale="block")
    with pytest.raises(ValueError, match=r"^k_descale "):
        call.run()


@pytest.mark.simulated
@pytest.mark.parametrize("blocks", [0, 1])
def test_too_few_blocks_for_a_packed_sequence(family, blocks):
    call = quantised(family, family.packed(BF16, [5, 5], [129, 3]), "kv", "block")
    call = call.replace(v_descale=call.options["v_descale"][..., :blocks])
    if family.name == "tiled":
        with pytest.raises(ValueError, match=r"^v_descale .*129"):
            call.run()
        return
    family.guards.fill = 0
    assert_equal(call.run()["out"][:5], torch.nan, "out")
    with pytest.raises(ValueError, match="v_descale had too few blocks"):
        fae.check_errors()


@pytest.mark.parametrize("names", ["q", "k", "v", "qk"])
def test_other_mixes_of_dtypes(family, names):
    with pytest.raises(ValueError, match="e4m3"):
        quantised(family, family.dense(BF16, 5), names).run()


def test_there_is_no_gradient_and_no_dropout(family):
    call = quantised(family, family.dense(BF16, 5), "kv")
    results = call.run()
    with pytest.raises(ValueError, match=r"^dropout_p is 0\.1"):
        call.replace(dropout_p=0.1).run()
    with pytest.raises(NotImplementedError, match=r"e4m3.*forward only"):
        fae.attention_backward(call.q, *call.qkv, results["out"], results["lse"])
    with pytest.raises(NotImplementedError, match=r"e4m3.*forward only"):
        call.on(q=call.q.requires_grad_()).run()


@pytest.mark.families("tiled", "sm90")
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("queries", [2, 70])
def test_a_float16_out_is_not_rounded_to_bfloat16(family, queries, compiled):
    """Each value of v is 1 times its descale, which bfloat16 cannot hold."""
    call = cached(family, BF16, queries, [90, 33], page_size=16, e4m3="qkv", sinks=True)
    value, out = 1 + 2**-9, family.empty(call.q.shape, torch.float16)
    options = {
        "v_descale": torch.tensor(value, device=family.device),
        "sinks": torch.full_like(call.options["sinks"], -1e4, dtype=torch.float16),
    }
    q, v = (
        torch.full(x.shape, n, device=family.device).to(E4M3) for x, n in ((call.q, 0), (call.v, 1))
    )
    function = call.function
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert function(q, call.k, v, out=out, **call.options | options) is out
    assert (out == value).all()
