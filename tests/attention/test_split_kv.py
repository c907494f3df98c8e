"""Calls with too few work tiles to fill the GPU, whose keys the prefill kernels split."""

import pytest
import torch
from support.accuracy import assert_identical
from support.inference import MASKS, cached, quantised

import flashattn_ext as fae

BF16 = torch.bfloat16

pytestmark = [pytest.mark.families("sm90", "sm80", "sm80-99k")]

OPTIONS = {
    "none": {},
    "causal": {"causal": True},
    "window": {"window_size": (1500, 30)},
    "chunks": {"causal": True, "attention_chunk": 1900},
    "scores": {"causal": True, "softcap": 9.0, "alibi": "H", "sinks": True},
}


def plan_of(call):
    return fae.explain(*call.qkv, **call.options).forward


def assert_splits(call):
    plan = plan_of(call)
    assert "_prefill_" in plan.kernel and plan.splits > 1, plan


@pytest.mark.sweep(d=(40, 96, 128, (192, 128), 256), options=OPTIONS)
def test_dense(family, dtype, d, options):
    call = family.dense(dtype, 115, 7001, batch=1, heads=1, d=d, **OPTIONS[options])
    assert_splits(call)
    call.check()


@pytest.mark.memcheck
@pytest.mark.simulated(sm_count=12)
@pytest.mark.parametrize("groups", [(1, 17), (3, 16)], ids=str)
def test_only_the_long_sequences_of_a_packed_batch(family, groups):
    group = groups[0] if family.simulator else groups[1]
    queries, keys = [250, 0, 3, 130], [5000, 40, 0, 130]
    call = family.packed(BF16, queries, keys, spare=5, heads=group, kv_heads=1, causal=True)
    assert_splits(call)
    call.check()


@pytest.mark.families("sm90")
@pytest.mark.simulated(sm_count=12)
@pytest.mark.parametrize("keys", [1300, 4001])
def test_the_prefetch_of_each_split_stays_inside_k_and_v(family, keys):
    """The simulator checks the addresses of a prefetch."""
    call = family.dense(BF16, 100, keys, batch=1, heads=2, d=128)
    assert_splits(call)
    call.check()


@pytest.mark.families("sm90")
def test_without_a_named_family_a_small_prompt_decodes(family, monkeypatch):
    if family.simulator:
        pytest.skip("needs a whole GPU")
    monkeypatch.delenv("FLASHATTN_EXT_KERNELS")
    call = cached(family, BF16, [130, 70], [2000, 900], d=64, page_size=16, causal=True)
    assert "_decode_" in plan_of(call).kernel
    call.check()


def test_with_dropout(family):
    call = family.dense(BF16, 100, 3000, batch=2, heads=1, dropout_p=0.2)
    assert_splits(call)
    call.check()


def test_early_queries_have_fewer_tiles_than_there_are_splits(family):
    call = family.dense(BF16, 2100, 2000, batch=1, heads=2, causal=True)
    assert_splits(call)
    call.check()


@pytest.mark.memcheck
@pytest.mark.parametrize("page_size", [None, 1, 16])
def test_a_chunk_beside_a_prompt_and_decodes(family, page_size):
    queries = [250, 1, 150, 2] if page_size else 250
    options = {"page_size": page_size, "kv_heads": 1, "group": 8, "causal": True}
    call = cached(family, BF16, queries, [9000, 900, 150, 70], **options)
    assert_splits(call)
    first = call.check()
    assert_identical(call.run(), first)


def test_num_splits_bounds_the_splits(family):
    call = cached(family, BF16, 128, [5000], kv_heads=1, group=1)
    assert plan_of(call.replace(num_splits=1)).splits == 1
    assert plan_of(call.replace(num_splits=3)).splits == 3
    split, whole = call.check(), call.replace(num_splits=1).check()
    assert not torch.equal(split["out"], whole["out"]), "the GPU should have split the keys"


def test_a_split_longer_than_a_segment(family):
    call = cached(family, BF16, 500, [40000], kv_heads=1, group=16, num_splits=2, sinks=True)
    assert_splits(call)
    call.check()


def test_bounds_that_are_too_low_cost_only_time(family):
    call = cached(family, BF16, [120, 90], [4000, 300], page_size=16, kv_heads=1, causal=True)
    call.replace(max_seqlen_q=70, max_seqlen_k=1500).check()


def test_more_sequences_than_the_prepare_kernel_has_threads(family):
    queries, keys = [0] * 600 + [120] + [0, 70] * 3, [5] * 600 + [9000] + [0, 2000] * 3
    family.packed(BF16, queries, keys, heads=1).check()


@pytest.mark.families("sm90")
class TestE4m3Queries:
    @pytest.mark.memcheck
    @pytest.mark.simulated(sm_count=12)
    def test_packed(self, family):
        call = family.packed(BF16, [200, 0, 30], [2900, 7, 130], heads=1, causal=True, sinks=True)
        self.check(quantised(family, call, "qkv", "head"))

    @pytest.mark.sweep(d=(64, 128, 256), options=OPTIONS, queries=(100, 384))
    def test_dense(self, family, d, options, queries):
        call = family.dense(BF16, queries, 7001, batch=1, heads=2, d=d, **OPTIONS[options])
        self.check(quantised(family, call, "qkv", "block"))

    def test_sinks_allow_for_the_mean_that_quantising_takes_off_the_keys(self, family):
        call = family.dense(BF16, 100, 4000, batch=1, heads=2, sinks=True, fp8=True)
        call.k += 2 * family.randn((64,), BF16)
        assert plan_of(call).splits > 1
        split, whole = (
            fae.flash_attn_func(*call.qkv, num_splits=n, **call.options) for n in (0, 1)
        )
        torch.testing.assert_close(split, whole, rtol=2**-7, atol=1e-5)

    def check(self, call):
        plan = plan_of(call)
        assert "_fp8_" in plan.kernel and plan.splits > 1
        call.check()


@pytest.mark.families("sm90")
class TestInterleavedHeads:
    """A tile's rows are those of all heads of a group, query by query."""

    def call(self, family, dtype, group, **options):
        queries = [max(200 // group, 2), 0, max(70 // group, 1)]
        options = {
            "page_size": 16,
            "kv_heads": 2 if family.simulator else 16,
            "group": group,
        } | options
        call = cached(family, dtype, queries * 2, [1100, 20, 300, 130, 0, 257], **options)
        assert plan_of(call).kernel.startswith("sm90_prefill")
        return call

    @pytest.mark.memcheck
    @pytest.mark.simulated
    def test_an_odd_group(self, family):
        self.call(family, BF16, 7, causal=True).check()

    @pytest.mark.sweep(group=(3, 8, 20, 64, 130), mask=MASKS, d=(72, 128, (192, 128), 256))
    def test_groups_and_masks(self, family, dtype, group, mask, d):
        self.call(family, dtype, group, d=d, **MASKS[mask]).check()

    @pytest.mark.parametrize("group", [5, 16])
    def test_each_row_has_the_slope_and_sink_of_its_head(self, family, group):
        self.call(family, BF16, group, causal=True, alibi="H", sinks=True, softcap=12.0).check()

    def test_without_a_cache(self, family, dtype):
        call = family.dense(dtype, 3, 900, batch=5, heads=96, kv_heads=2, causal=True)
        assert plan_of(call).kernel.startswith("sm90_prefill")
        call.check()


@pytest.mark.simulated
@pytest.mark.families("sm90")
def test_the_same_call_on_a_larger_gpu_gets_a_larger_workspace(family):
    """The binding first tries the size that the call before needed."""
    if not family.simulator:
        pytest.skip("needs GPUs of two sizes")
    call, sizes = cached(family, BF16, 1, [1500], d=64), []
    for sm_count in (2, 8):
        family.simulator.sm_count = sm_count
        call.check()
        sizes.append(plan_of(call).workspace_bytes)
    assert sizes[0] < sizes[1]
