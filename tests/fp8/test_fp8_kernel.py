"""The kernel for e4m3 queries: its tiles, its rings and the range of its numbers.

test_e4m3.py has the interface. Here q and k lie on a coarse grid, so that their scores are exact
even in the 14 bits that Hopper's e4m3 sums keep.
"""

import itertools

import pytest
import torch
from support.accuracy import assert_equal, assert_identical
from support.inference import DESCALES, MASKS, cached, quantised

import flashattn_ext as fae

pytestmark = pytest.mark.families("tiled", "sm90")

BF16 = torch.bfloat16
TILE = fae.FP8_BLOCK
HEAD_SIZES = (32, 64, 128, (192, 128), 160, 256)
EDGES = (1, 63, 65, 127, 128, 129, 257)
# The kernel overlaps PV with softmax at the first, and computes it in pieces at the second.
both_schedules = pytest.mark.parametrize("d", [128, 256])


def coarse(call):
    step = 4 if "q_descale" in call.options else 1 / 4
    for x in (call.q, call.k):
        x.copy_((x.float() / step).round() * step)
    return call


def e4m3(family, call, descale=None):
    return coarse(quantised(family, call, "qkv", descale))


def e4m3_cache(family, queries, keys, **options):
    """batch_invariant keeps short sequences from the decode kernel."""
    return coarse(cached(family, BF16, queries, keys, e4m3="qkv", batch_invariant=True, **options))


def one_head(family, queries, keys, **options):
    return family.dense(BF16, queries, keys, **{"batch": 1, "heads": 1, "d": 128} | options)


class TestShapes:
    @pytest.mark.simulated(sm_count=1)
    @pytest.mark.memcheck
    @both_schedules
    def test_items_of_0_to_6_tiles_follow_each_other(self, family, d):
        keys = [0, 1, 2 * TILE, 0, 3 * TILE - 1, 5 * TILE + 1, 7, 5 * TILE, 0]
        call = family.packed(BF16, [70, 1, 130, 2, 5, 64, 9, 3, 1], keys, d=d, heads=2, kv_heads=1)
        e4m3(family, call, "block").check()

    @pytest.mark.simulated(sm_count=2)
    @both_schedules
    @pytest.mark.parametrize("keys", [9, 4 * TILE + 9])
    def test_neighbouring_items_that_walk_the_same_keys(self, family, d, keys):
        e4m3(family, family.dense(BF16, 130, keys, d=d, heads=2, kv_heads=1), "block").check()

    @pytest.mark.sweep(
        d=HEAD_SIZES,
        queries=EDGES,
        keys=(*EDGES, 640),
        mask=MASKS,
        group=(1, 3),
        layout=("dense", "packed"),
        descale=DESCALES,
    )
    def test_sweep(self, family, d, queries, keys, mask, group, layout, descale):
        options = {"d": d, "heads": 2 * group, "kv_heads": 2} | MASKS[mask]
        if layout == "dense":
            call = family.dense(BF16, queries, keys, **options)
        else:
            call = family.packed(BF16, [3, queries, 0, 20], [0, keys, 9, 131], **options)
        e4m3(family, call, descale).check()

    @pytest.mark.sweep(
        d=(64, 128, (192, 128), 256),
        descale=(None, "block"),
        softcap=(0.0, 5.0),
        alibi=(None, "BH"),
        softmax_scale=(None, 0.0, -0.1),
        mask=("full", "causal"),
    )
    def test_score_changes(self, family, d, descale, mask, softcap, alibi, softmax_scale):
        options = {"softcap": softcap, "alibi": alibi, "softmax_scale": softmax_scale}
        call = family.dense(BF16, 140, 400, d=d, heads=2, sinks=True, **options, **MASKS[mask])
        e4m3(family, call, descale).check()

    @pytest.mark.simulated
    @both_schedules
    @pytest.mark.parametrize("page_size", [3, 16], ids=["by rows", "by boxes"])
    def test_pages(self, family, d, page_size):
        options = {"d": d, "page_size": page_size, "descale": "head", "kv_heads": 1, "causal": True}
        e4m3_cache(family, [140, 0, 3], [400, 9, 129], **options).check()

    @pytest.mark.sweep(d=HEAD_SIZES, page_size=(None, 1, 8, 48, 256), mask=MASKS)
    def test_caches(self, family, d, page_size, mask):
        unpaged = {"cache_batch_idx": [2, 0], "cache_leftpad": [50, 0], "descale": "block"}
        layout = {"page_size": page_size, "descale": "head"} if page_size else unpaged
        e4m3_cache(family, 70, [400, 129], d=d, **layout, **MASKS[mask]).check()

    @pytest.mark.simulated
    def test_descales_of_more_tiles_than_a_warp_has_lanes(self, family):
        e4m3(family, one_head(family, 3, 34 * TILE + 5), "block").check()


@both_schedules
class TestRange:
    @pytest.mark.simulated
    def test_a_faint_tile_keeps_its_weights(self, family, d):
        """The last key, which comes first, outweighs each of the others 2^20 times."""
        call = one_head(family, 1, TILE + 1, d=d, softmax_scale=20 * 0.6931471805599453)
        for x in call.qkv:
            x.zero_()
        call.q[..., 0] = call.k[:, -1, :, 0] = 1
        call.v[:, :-1] = 1
        assert_equal(e4m3(family, call).run()["out"], TILE / 2**20, "out")

    def test_a_long_sum_of_positive_values(self, family, d):
        call = one_head(family, 2, 64 * TILE, d=d)
        call.v.uniform_(1, 2, generator=family.generator)
        e4m3(family, call).check()

    @pytest.mark.simulated
    @pytest.mark.parametrize("jump", [3, -3, 30, -30, 200])
    def test_scores_that_jump_at_each_tile(self, family, d, jump):
        """They also pass through 0, so some tiles hold only negative ones."""
        call = one_head(family, 70, 4 * TILE - 9, d=d, softmax_scale=abs(jump) / 64)
        levels = torch.arange(call.k.shape[1], device=family.device) // TILE - 2
        call.q[..., 0], call.k[..., 0] = 8, 8 * levels[:, None] * (1 if jump > 0 else -1)
        e4m3(family, call).check()

    @pytest.mark.parametrize("sign", [1, -1])
    def test_huge_scores(self, family, d, sign):
        call = one_head(family, 70, 2 * TILE + 2, d=d, causal=True, softmax_scale=64.0)
        call.q.fill_(256)
        call.k.fill_(sign * 256)
        e4m3(family, call).check()

    @pytest.mark.simulated
    @pytest.mark.parametrize(
        ("name", "factors"),
        [
            ("q", [0, -1]),
            ("k", [1, 0, -1, 1]),
            ("v", [0, 0, 0, 0]),
            ("v", [1, 0, -1, 0]),
            ("v", [1e34, 1, 1e-20, 1e-30]),
            ("v", [1e-30, 1e-20, 1, 1e34]),
        ],
        ids=str,
    )
    def test_any_finite_descale(self, family, d, name, factors):
        call = e4m3(family, one_head(family, 140, 4 * TILE - 9, d=d, causal=True), "block")
        call.options[f"{name}_descale"].mul_(torch.tensor(factors, device=family.device))
        call.check()

    @pytest.mark.simulated
    @pytest.mark.parametrize("name", ["k_descale", "v_descale"])
    @pytest.mark.parametrize("value", [1e36, torch.inf, torch.nan])
    def test_the_descale_of_a_masked_tile_changes_no_bit(self, family, d, name, value):
        """The first 28 queries do not see the second tile, but their neighbours do."""
        if not family.on_gpu:
            pytest.skip("the tiled path multiplies masked values by 0")
        call = e4m3(family, one_head(family, 100, 200, d=d, causal=True), "block")
        call.options["v_descale"].mul_(1e-12)
        before = call.run()["out"]
        call.options[name][..., 1] = value
        assert_equal(call.run()["out"][:, :28], before[:, :28], "out")

    def test_nan_reaches_just_the_rows_that_use_it(self, family, d):
        call = one_head(family, 200, 200, d=d, causal=True)
        call.q[0, 5, 0, 3], call.k[0, 150, 0, 7] = torch.nan, -torch.nan
        out = e4m3(family, call).run()["out"][0, :, 0]
        rows = torch.arange(200, device=family.device)[:, None]
        assert_equal(out.isnan().float(), ((rows == 5) | (rows >= 150)).float(), "out")


@pytest.mark.families("sm90")
class TestKernelOnly:
    @pytest.mark.simulated
    @both_schedules
    def test_it_rounds_as_the_tiled_path_does(self, family, monkeypatch, d):
        call = one_head(family, 140, 3 * TILE, d=d)
        call = e4m3(family, call, "head")
        kernel, exact = call.run()["out"].double(), call.expected()["out"]
        monkeypatch.setenv("FLASHATTN_EXT_KERNELS", "tiled")
        tiled = call.run()["out"].double()
        assert 0 < (kernel - tiled).norm() < 0.15 * (tiled - exact).norm()

    @pytest.mark.simulated
    @both_schedules
    def test_bits_do_not_depend_on_where_a_prefill_is_cut(self, family, d):
        options = {"d": d, "page_size": 16, "descale": "head", "group": 1, "kv_heads": 1}
        call = e4m3_cache(family, 400, [400], causal=True, window_size=(290, 0), **options)
        whole = call.check()
        for begin, end in itertools.pairwise([0, 1, 70, 127, 129, 300, 301, 400]):
            step = call.on(q=call.q[:, begin:end]).replace(cache_seqlens=end).run()
            rows = {"out": whole["out"][:, begin:end], "lse": whole["lse"][..., begin:end]}
            assert_identical(step, rows)

    @pytest.mark.parametrize("name", ["q_descale", "k_descale", "v_descale"])
    def test_too_few_blocks_spoil_only_their_sequence(self, family, name):
        call = e4m3(family, family.packed(BF16, [129, 5], [129, 128], d=128), "block")
        right = call.check()["out"]
        out = call.replace(**{name: call.options[name][..., :1]}).run()["out"]
        with pytest.raises(ValueError, match="too few blocks"):
            fae.check_errors()
        assert out[128].isnan().all()
        assert_equal(out[129:], right[129:], "out")
