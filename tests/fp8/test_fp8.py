"""fp8=True: quantize_fp8 and e4m3 attention in one call."""

import math

import pytest
import torch
from support.accuracy import assert_equal, assert_identical
from support.build import needs_build, skip_unless_built_for
from support.graphs import capture, synchronising_is_an_error
from support.guards import allocate_with
from support.inference import cached
from support.quantizer import Quantizing, quantize
from support.storage import E4M3
from support.tracing import RecordedOps
from torch.nn.functional import scaled_dot_product_attention

import flashattn_ext as fae
from benchmarks.perplexity import plain_fp8

BF16 = torch.bfloat16

with_e4m3_queries = pytest.mark.families("tiled", "sm90", "sm100")


def call_of(family, layout, dtype=BF16, **options):
    options = {"heads": 2, "kv_heads": 1, "causal": True} | options
    if layout == "dense":
        return family.dense(dtype, 140, 270, seqused_k=[270, 131], **options)
    return family.packed(dtype, [140, 0, 2], [270, 9, 131], spare=3, **options)


@with_e4m3_queries
class TestResults:
    @pytest.mark.sweep(layout=("dense", "packed"), d=(3, 59, 64, 72, 128, (192, 128), 256))
    def test_it_attends_to_what_quantize_fp8_gives(self, family, dtype, layout, d):
        if family.name == "sm100" and d == 256:
            pytest.skip("the sm100 kernels have no such head size")
        Quantizing.of(call_of(family, layout, dtype, d=d, sinks=True)).check()

    def test_an_fp16_out_is_rounded_once(self, family):
        """The mean of 448 and 0.5 needs ten bits, of which bf16 has eight."""
        call = family.dense(torch.float16, 1, 2)
        call.q.zero_()
        call.v[:, 0], call.v[:, 1] = 448, 0.5
        out = family.empty(call.q.shape, torch.float16)
        assert_equal(fae.flash_attn_func(*call.qkv, fp8=True), 224.25, "out")
        assert fae.flash_attn_func(*call.qkv, fp8=True, out=out) is out
        assert_equal(out, 224.25, "out")

    def test_stacked_inputs(self, family):
        call = family.dense(BF16, 140)
        q, kv, qkv = call.q, torch.stack(call.qkv[1:], 2), torch.stack(call.qkv, 2)
        offsets = family.offsets([140, 140])
        packed = (q.flatten(0, 1), kv.flatten(0, 1), offsets, offsets, 140, 140)
        expected = fae.flash_attn_func(*call.qkv, fp8=True)
        for out in (
            fae.flash_attn_qkvpacked_func(qkv, fp8=True),
            fae.flash_attn_kvpacked_func(q, kv, fp8=True),
            fae.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), offsets, 140, fp8=True),
            fae.flash_attn_varlen_kvpacked_func(*packed, fp8=True),
            fae.attention_forward(*call.qkv, fp8=True)[0],
        ):
            assert_equal(out.view_as(expected), expected, "out")

    def test_zeros_give_zeros(self, family):
        results = Quantizing.of(family.dense(BF16, 140, gain=0)).run()
        assert_equal(results["out"], 0, "out")
        assert (results["lse"] - math.log(140)).abs().max() < 1e-4

    def test_a_block_of_zeros_does_not_drown_small_values(self, family):
        call = family.dense(BF16, 70, 384, heads=1)
        call.q.zero_()
        call.v.zero_()[:, 128:256] = 3 * 2.0**-20
        assert_equal(Quantizing.of(call).run()["out"], 2.0**-20, "out")

    @pytest.mark.parametrize("junk", [1e30, math.nan])
    def test_padding_changes_no_bit(self, family, junk):
        call = call_of(family, "dense", seqused_q=[100, 140])
        before = Quantizing.of(call).run()
        call.q[0, 100:] = call.k[1, 131:] = call.v[1, 131:] = junk
        assert_identical(Quantizing.of(call).run(), before)

    def test_a_nan_reaches_only_the_rows_that_use_it(self, family):
        call = family.dense(BF16, 140, batch=1, heads=1, causal=True)
        call.q[0, 3, 0, 5], call.k[0, 100, 0, 9] = math.nan, math.inf
        rows = Quantizing.of(call).run()["out"][0, :, 0].isnan()
        assert rows.any(1).nonzero()[:, 0].tolist() == [3, *range(100, 140)]

    def test_later_tokens_reach_back_only_through_their_blocks_descales(self, family):
        call = family.dense(BF16, 256, causal=True)
        before = Quantizing.of(call).run()["out"]
        for x in call.qkv:
            x[:, 200:] *= 3
        after = Quantizing.of(call).run()["out"]
        assert_equal(after[:, :128], before[:, :128], "out")
        assert not torch.equal(after[:, 128:200], before[:, 128:200])

    def test_a_bound_that_is_too_small_is_an_error(self, family):
        with pytest.raises(ValueError, match="max_seqlen_k"):
            out = Quantizing.of(call_of(family, "packed", max_seqlen_k=256)).run()["out"]
            fae.check_errors()
        assert not family.on_gpu or out[139].isnan().all()


def squared_errors_with_outliers(device):
    """Of one scale per tensor and of fp8=True. Every family gets the same draws, from the CPU."""
    shape = (3, 1, 8192, 1, 128)
    qkv = torch.randn(shape) + 10 * torch.randn(shape) * (torch.rand(shape) < 0.001)
    qkv = qkv.to(device, torch.float16)
    exact = scaled_dot_product_attention(*qkv.double().transpose(2, 3)).transpose(1, 2)
    outs = plain_fp8(*qkv), fae.flash_attn_func(*qkv, fp8=True)
    return [float((out - exact).square().mean()) for out in outs]


@with_e4m3_queries
def test_outliers_cost_far_less_than_with_one_scale(family, request):
    """The ratio varies from head to head, so --full takes more of them."""
    if family.simulator:
        pytest.skip("too large for the simulator")
    heads = 16 if request.config.getoption("full") else 2
    squares = torch.tensor([squared_errors_with_outliers(family.device) for _ in range(heads)])
    plain, ours = squares.mean(0).sqrt()
    ratios = (squares[:, 0] / squares[:, 1]).sqrt()
    print(f"RMSE {plain:.4f} with one scale, {ours:.4f} with fp8=True: {plain / ours:.2f} times")
    print(f"By head, from {ratios.min():.2f} to {ratios.max():.2f} times")
    assert plain >= 2.3 * ours


@pytest.mark.simulated
@pytest.mark.memcheck
@pytest.mark.families("sm90")
@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_the_two_kernels_together(family, layout):
    Quantizing.of(call_of(family, layout, d=120)).check()


class TestErrors:
    @pytest.mark.parametrize(
        ("option", "pattern"),
        [
            ({"dropout_p": 0.1}, r"^dropout_p is 0\.1.*fp8=True"),
            ({"batch_invariant": True}, "^fp8 and batch_invariant"),
            ({"v_descale": torch.ones(1)}, "^v_descale is given, but fp8=True"),
            ({"fp8": "e5m2"}, "^fp8 is 'e5m2'"),
        ],
        ids=["dropout", "batch_invariant", "descale", "no flag"],
    )
    def test_options_that_do_not_combine(self, family, option, pattern):
        with pytest.raises(ValueError, match=pattern):
            Quantizing.of(family.dense(BF16, 5)).replace(**option).run()

    @pytest.mark.parametrize("queries", [1, [1, 3]], ids=["append", "paged"])
    def test_a_cache_is_refused_and_left_alone(self, family, queries):
        options = {"new": 1} if queries == 1 else {"page_size": 16}
        call = cached(family, BF16, queries, [20, 9], **options)
        before = call.caches()
        with pytest.raises(ValueError, match=r"^fp8 is True with a KV cache.*float8_e4m3fn"):
            call.replace(fp8=True).run()
        assert_identical(call.caches(), before)

    def test_inputs_that_are_e4m3_already(self, family):
        call = Quantizing.of(family.dense(BF16, 5))
        with pytest.raises(ValueError, match=r"^k has dtype torch.float8_e4m3fn, which fp8=True"):
            call.on(k=call.k.to(E4M3), v=call.v.to(E4M3)).run()

    def test_there_is_no_gradient(self, family):
        with pytest.raises(NotImplementedError, match=r"fp8=True is forward only.*no_grad"):
            family.dense(BF16, 5, fp8=True).run(backward=True)

    @pytest.mark.simulated
    @pytest.mark.families("sm80-99k")
    def test_a_gpu_without_e4m3_kernels_launches_nothing(self, family, monkeypatch):
        call, buffers = Quantizing.of(family.dense(BF16, 5)), []

        def allocate(*arguments):
            buffers.append(family.guards.allocate(*arguments))
            return buffers[-1]

        allocate_with(allocate, family.device, monkeypatch)
        with pytest.raises(NotImplementedError, match=r"^fp8 is True.*fp8=False.*compute capab"):
            call.run()
        assert all(buffer.float().isnan().all() for buffer in buffers)


@with_e4m3_queries
@pytest.mark.unguarded
@pytest.mark.parametrize("layout", ["dense", "packed"])
class TestTracing:
    def test_opcheck(self, family, layout):
        call = call_of(family, layout, torch.float16)
        with RecordedOps() as recorded:
            Quantizing.of(call).run()
            quantize(call)
        assert len(recorded.calls) == 2
        for op_call in recorded.calls:
            torch.library.opcheck(*op_call)

    def test_fullgraph_matches_eager(self, family, layout):
        torch.compiler.reset()
        call = Quantizing.of(call_of(family, layout, torch.float16))
        compiled = torch.compile(call.function, fullgraph=True, dynamic=True, backend="aot_eager")
        assert_identical(call.run(compiled), call.run())


@pytest.mark.families("sm90", "sm100")
class TestOnTheGpu:
    def test_a_graph_follows_new_values_and_lengths(self, family):
        call = Quantizing.of(call_of(family, "packed"))
        graph, out = capture(lambda: call.function(*call.qkv, **call.options))
        call.v.mul_(100)
        call.options["cu_seqlens_k"].copy_(family.ints([0, 150, 150, 410]))
        graph.replay()
        assert_equal(out, call.run()["out"], "out")

    def test_it_does_not_synchronise(self, family):
        call = Quantizing.of(call_of(family, "packed"))
        expected = call.run()
        with synchronising_is_an_error():
            results = call.run()
        assert_identical(results, expected)


class TestExplain:
    @staticmethod
    def plan(dtype=torch.float16, d=128, **options):
        x = torch.empty((), dtype=dtype).expand(2, 4096, 8, d)
        return fae.explain(x, x, x, **options)

    def test_the_tiled_path(self, monkeypatch):
        monkeypatch.delenv("FLASHATTN_EXT_KERNELS", raising=False)
        assert self.plan(fp8=True) == self.plan(E4M3)

    @needs_build
    @pytest.mark.parametrize("d", [59, 72, 128])
    def test_hopper_plans_the_e4m3_kernel(self, monkeypatch, d):
        monkeypatch.delenv("FLASHATTN_EXT_KERNELS", raising=False)
        skip_unless_built_for(90)
        explanation = self.plan(d=d, fp8=True, compute_capability=90)
        assert explanation.forward.kernel.startswith("sm90_fp8_")
        assert "fp16" in explanation.forward.kernel and explanation.backward is None

    @needs_build
    def test_ampere_refuses(self, monkeypatch):
        monkeypatch.delenv("FLASHATTN_EXT_KERNELS", raising=False)
        skip_unless_built_for(80)
        with pytest.raises(NotImplementedError, match=r"^fp8 is True.*8\.0"):
            self.plan(fp8=True, compute_capability=80)
