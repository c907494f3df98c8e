"""The backward pass for head sizes over 256, whose kernels work in rounds (schedule/rounds.h).

The size of a round follows the number of SMs. The simulator's small GPU takes many rounds for the
small calls here, and a real GPU for those of TestManyRounds.
"""

import math

import pytest
import torch
from support import masks
from support.accuracy import assert_equal, assert_identical
from support.build import needs_build, skip_unless_built_for
from support.flash import assert_as_accurate_as_flash
from support.graphs import capture
from support.scores import with_copying_head, with_sink

import flashattn_ext

BF16 = torch.bfloat16
WINDOWS = {
    "full": {},
    "causal": {"causal": True},
    "window": {"window_size": (100, 20)},
    "chunk": {"attention_chunk": 150},
}

# The other two families run the same kernel as sm80-99k.
both_kernels = pytest.mark.families("sm90", "sm80-99k")


def gradients(call, forward=None):
    """The backward pass alone. Its out and lse are by default those of the reference."""
    forward = forward or call.expected(backward=False)
    out, lse = forward["out"].to(call.q.dtype), forward["lse"].float()
    results = flashattn_ext.attention_backward(
        call.dout, *call.qkv, out, lse, dlse=call.dlse, **call.options
    )
    named = zip(("dq", "dk", "dv", "dsinks"), results, strict=True)
    return {name: x for name, x in named if x is not None}


def check(call):
    __tracebackhide__ = True
    results = gradients(call)
    call.assert_accurate(results)
    return results


@pytest.mark.sweep(d=(264, 320, 512, (512, 64), (72, 384)), window=WINDOWS, kv_heads=(1, 2))
def test_dense(family, dtype, d, window, kv_heads):
    options = {"heads": 2, "kv_heads": kv_heads, "d": d, **WINDOWS[window]}
    check(family.dense(dtype, 200, 330, batch=1, **options))


@both_kernels
@pytest.mark.memcheck
class TestRagged:
    @pytest.mark.simulated
    def test_more_queries_than_keys(self, family):
        check(family.dense(BF16, 290, 141, batch=1, heads=2, kv_heads=1, d=328, causal=True))

    @pytest.mark.simulated(sm_count=13)  # enough for a round to hold several sequences
    def test_packed(self, family):
        options = {"heads": 2, "kv_heads": 1, "d": (264, 136), "spare": 3}
        check(family.packed(BF16, [17, 0, 67, 130], [25, 4, 0, 131], **options))

    def test_packed_with_every_option(self, family, dtype):
        options = {
            "seqused_q": [60, 129],
            "seqused_k": [19, 141],
            "window_size": (90, 9),
            "softcap": 9.0,
            "alibi": "BH",
            "sinks": True,
            "dlse": True,
        }
        check(family.packed(dtype, [65, 129], [23, 141], heads=4, kv_heads=2, d=512, **options))


@both_kernels
@pytest.mark.parametrize(
    ("batch", "nq", "nk"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)], ids=["batch", "queries", "keys"]
)
def test_empty(family, batch, nq, nk):
    call = family.dense(BF16, nq, nk, batch=batch, d=512)
    for gradient in gradients(call).values():
        assert_equal(gradient, 0)


@both_kernels
@pytest.mark.parametrize("scale", [-0.05, 0.0, 30.0])
def test_any_scale(family, scale):
    check(family.dense(BF16, 140, batch=1, heads=1, d=512, softmax_scale=scale))


@both_kernels
def test_bad_offsets_give_nan(family):
    call = family.packed(BF16, [100, 200], heads=1, d=512)
    forward = call.expected(backward=False)
    results = gradients(call.replace(cu_seqlens_k=family.ints([0, 100, 301])), forward)
    with pytest.raises(ValueError, match="cu_seqlens_k"):
        flashattn_ext.check_errors()
    assert all(x.isnan().all() for x in results.values())


@both_kernels
class TestMasks:
    @pytest.mark.parametrize("form", ["bool", "key_padding", "blocks_64x192", "wild_ranges"])
    @pytest.mark.parametrize("causal", [False, True])
    def test_forms(self, family, form, causal):
        call = family.dense(BF16, 270, 300, batch=1, heads=2, kv_heads=1, d=264, causal=causal)
        check(masks.with_forms(family, call, mask=form))

    @pytest.mark.parametrize("form", ["shared", "per_key", "float32"])
    def test_a_bias_and_its_gradient(self, family, form):
        call = family.dense(BF16, 70, 140, heads=2, kv_heads=1, d=512, causal=True)
        call = masks.with_forms(family, call, bias=form)
        dbias = family.empty(call.options["attn_bias"].shape, call.options["attn_bias"].dtype)
        results = gradients(call.replace(dbias=dbias), call.expected(backward=False))
        call.assert_accurate(results | {"dbias": dbias})

    @pytest.mark.simulated
    def test_nan_in_a_skipped_tile(self, family):
        """Only a query in the middle of its tile sees the last keys."""
        call = family.dense(BF16, 150, 370, batch=1, heads=1, d=264)
        begin = torch.where(torch.arange(150) % 64 == 9, 256, 0)[None]
        call = masks.with_ranges(family, call, begin, begin + 100)
        k, v = call.k.clone(), call.v.clone()
        k[:, 128:256] = v[:, 128:256] = math.nan
        call.assert_accurate(gradients(call.replace(k=k, v=v), call.expected(backward=False)))


@both_kernels
class TestAfterTheForwardKernel:
    def test_dropout(self, family, dtype):
        options = {"heads": 2, "kv_heads": 1, "d": 512, "causal": True, "dropout_p": 0.3}
        family.packed(dtype, [150, 40], [170, 33], **options).check()

    def test_each_replay_of_a_graph_starts_from_zero(self, family):
        call = family.dense(BF16, 140, batch=1, heads=1, d=264)
        forward = call.run(backward=False)
        expected = gradients(call, forward)
        graph, results = capture(lambda: gradients(call, forward))
        for _ in range(2):
            graph.replay()
            assert_identical(results, expected)

    @pytest.mark.parametrize("scores", ["normal", "peaked", "sink", "copying"])
    def test_as_accurate_as_torch(self, family, dtype, scores):
        if family.simulator:
            pytest.skip("torch's efficient backend needs a GPU")
        call = family.dense(dtype, 2048, batch=1, heads=2, d=512, causal=True)
        if scores == "peaked":
            call.q *= 4
        elif scores == "sink":
            with_sink(call, 0, 13)
        elif scores == "copying":
            with_copying_head(call, family.generator)
        assert_as_accurate_as_flash(call)


@both_kernels
class TestManyRounds:
    """Each gradient is also the same in every run, without `deterministic`."""

    @staticmethod
    def check_twice(call):
        assert_identical(check(call), gradients(call))

    @pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (700, 0)], ids=str)
    def test_a_long_sequence(self, family, window):
        options = {"batch": 1, "heads": 1, "d": 512, "window_size": window}
        self.check_twice(family.dense(BF16, 4200, 8300, **options))

    def test_a_large_group(self, family):
        self.check_twice(family.dense(BF16, 700, heads=24, kv_heads=2, d=320, causal=True))

    def test_many_sequences(self, family):
        lengths = [1500, *range(16, 400, 7), 900]
        self.check_twice(family.packed(BF16, lengths, heads=8, d=264, causal=True))


@both_kernels
@pytest.mark.big
def test_no_bias_over_a_million_queries(family, dtype):
    """The tensor cores truncate their sums. With q = 0, dv is the sum of dout over 64."""
    call = family.dense(dtype, 2**20, 64, batch=1, heads=1, d=512)
    call.q.zero_()
    call.dout += 1 + torch.rand(512, device=family.device)
    lse = torch.full((1, 1, 2**20), math.log(64), device=family.device)
    out = call.v.mean(1, keepdim=True).expand_as(call.dout)
    dv = gradients(call, {"out": out, "lse": lse})["dv"]
    exact = call.dout.sum(1, keepdim=True, dtype=torch.float64) / 64
    assert abs(float((dv - exact).mean() / exact.mean())) < 1e-3


@needs_build
@pytest.mark.parametrize("forced", ["sm90", "sm80-99k"])
@pytest.mark.parametrize("n", [8192, 2**20])
def test_the_workspace_beyond_the_sums_is_bounded(monkeypatch, forced, n):
    skip_unless_built_for(90)
    monkeypatch.setenv("FLASHATTN_EXT_KERNELS", forced)
    q, k = (torch.empty((), dtype=BF16).expand(1, n, heads, 512) for heads in (16, 2))
    plan = flashattn_ext.explain(q, k, k, compute_capability=90).backward
    assert plan.workspace_bytes <= 4 * (q.numel() + 2 * k.numel()) + (256 << 20)
