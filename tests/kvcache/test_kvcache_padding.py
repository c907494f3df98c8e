"""Padding in a cache call: new tokens past seqused_q, and rows whose length is -1."""

import math

import pytest
import torch
from support.accuracy import assert_equal, assert_identical, assert_rounds_to
from support.inference import cached

import flashattn_ext as fae
from flashattn_ext.compat import _public

pytestmark = pytest.mark.simulated

BF16 = torch.bfloat16
INT32_MAX = 2**31 - 1

LAYOUTS = {
    "rows": {},
    "chosen rows, left padding": {"cache_batch_idx": [2, 0, 1], "cache_leftpad": [7, 3, 0]},
    "pages": {"page_size": 16},
}


def assert_reports(call, name):
    with pytest.raises(ValueError, match=name):
        call.run()
        fae.check_errors()


class TestPaddedTokens:
    def test_three_of_eight_equal_a_call_with_three(self, family):
        padded = cached(family, BF16, 8, [20], new=8, rotary=32, causal=True, seqused_q=[3])
        for x in (padded.q, padded.options["k"], padded.options["v"]):
            x[:, 3:] = math.nan
        short = padded.copy()
        three = {name: short.options[name][:, :3] for name in "kv"}
        short = short.on(q=short.q[:, :3]).replace(**three, seqused_q=None)

        results = padded.check()
        short.after_append().assert_accurate(
            {"out": results["out"][:, :3], "lse": results["lse"][..., :3]}
        )
        short.run()
        assert_identical(padded.caches(), short.caches())
        assert_equal(results["out"][:, 3:], 0, "the padding")

    @pytest.mark.sweep(layout=LAYOUTS, tokens=(8, 40), causal=(False, True), rotary=(0, 32))
    def test_each_sequence_has_its_own_count(self, family, layout, tokens, causal, rotary):
        options = {"new": tokens, "seqused_q": [3, 0, tokens], "causal": causal, "rotary": rotary}
        cached(family, BF16, tokens, [14, 30, 0], **options, **LAYOUTS[layout]).check()

    def test_padding_needs_no_slot_page_or_rotary_position(self, family):
        options = {"page_size": 16, "rotary": 32, "causal": True, "seqused_q": [3, 2]}
        call = cached(family, BF16, 8, [29, 14], new=8, **options)
        table = call.options["block_table"][:, :2]
        table[1, 1] = -1
        tables = {name: call.options[name][:32] for name in ("rotary_cos", "rotary_sin")}
        call.replace(block_table=table, **tables).check()

    @pytest.mark.families("tiled", "sm90")
    def test_an_e4m3_cache_with_a_descale_for_each_block(self, family):
        options = {"e4m3": "kv", "descale": "block", "seqused_q": [2, 8], "causal": True}
        call = cached(family, BF16, 8, [126, 100], new=8, spare=0, **options)
        first = {name: call.options[name][..., :1] for name in ("k_descale", "v_descale")}
        call.on(k=call.k[:, :128], v=call.v[:, :128]).replace(**first).check()

    def test_another_number_of_keys_is_appended_whole(self, family):
        call = cached(family, BF16, 8, [20], new=5, seqused_q=[3], causal=True)
        call.check()
        assert_equal(call.k[:, 20:25], call.options["k"], "k_cache")

    @pytest.mark.parametrize("count", [-1, 9, INT32_MAX])
    def test_a_bad_count_appends_nothing(self, family, count):
        call = cached(family, BF16, 8, [20], new=8, rotary=32, seqused_q=[count])
        before = call.copy().caches()
        assert_reports(call, "seqused_q")
        assert_identical(call.caches(), before)

    @pytest.mark.families("tiled", "sm90")
    @pytest.mark.unguarded
    def test_compiled(self, family):
        torch.compiler.reset()
        call = cached(family, BF16, 8, [14, 30, 0], new=8, seqused_q=[3, 8, 1], causal=True)
        call.options["cache_seqlens"][1] = -1
        call.check(torch.compile(call.function, fullgraph=True, backend="aot_eager"))


class TestUnusedRows:
    @pytest.mark.memcheck
    @pytest.mark.sweep(
        layout=LAYOUTS, queries=(1, 40), append=(False, True), junk=(-1, INT32_MAX), causal=(0, 1)
    )
    def test_out_is_0_and_nothing_is_written(self, family, layout, queries, append, junk, causal):
        new = {"new": queries, "rotary": 32} if append else {}
        call = cached(family, BF16, queries, [70, 33, 50], causal=causal, **new, **LAYOUTS[layout])
        call.options["cache_seqlens"][1] = -1
        call.q[1] = math.nan
        for name in call.options.keys() & {"block_table", "cache_batch_idx", "cache_leftpad"}:
            call.options[name][1] = junk
        results = call.check()
        assert_equal(results["out"][1], 0, "out")
        assert_equal(results["lse"][1], -math.inf, "lse")
        fae.check_errors()

    @pytest.mark.parametrize("queries", [1, 40])
    def test_the_lse_is_the_sink(self, family, queries):
        call = cached(family, BF16, queries, [20], new=queries, sinks=True)
        before = call.copy().caches()
        results = call.replace(cache_seqlens=-1).run()
        assert_equal(results["out"], 0, "out")
        assert_rounds_to(results["lse"], call.options["sinks"][:, None], "lse")
        assert_identical(call.caches(), before)

    @pytest.mark.parametrize("batch_invariant", [False, True])
    def test_in_a_paged_varlen_call(self, family, batch_invariant):
        options = {"page_size": 16, "causal": True, "batch_invariant": batch_invariant}
        call = cached(family, BF16, [1, 40, 1, 40], [70, 50, 9, 45], **options)
        call.options["seqused_k"][1:3] = -1
        call.options["block_table"][1:3] = -1
        assert_equal(call.check()["out"][1:42], 0, "out")

    def test_a_padded_decode_batch_of_generate_batch(self, family):
        """transformers subtracts the new token from every length, and its padding has length 0."""
        call = cached(family, BF16, 1, [47, 16, 0, 0], new=1, page_size=16, causal=True)
        call.options["cache_seqlens"] = family.offsets([48, 17, 0, 0]).diff() - 1
        call.options["block_table"][2:] = -1
        out = call.check(_public.FUNCTIONS["flash_attn_with_kvcache"])["out"]
        assert_equal(out[2:], 0, "out")

    def test_offsets_that_fall_by_one_are_no_unused_row(self, family):
        call = cached(family, BF16, [1, 1], [20, 9], page_size=16)
        falling = family.ints([0, 20, 19])
        assert_reports(call.replace(seqused_k=None, cu_seqlens_k=falling), "seqused_k")

    def test_without_a_cache_it_is_an_error_in_decode_too(self, family):
        call = family.dense(BF16, 1, 512, kv_heads=2, seqused_k=[512, -1])
        with pytest.raises(ValueError, match="seqused_k"):
            call.run(backward=False)
            fae.check_errors()
