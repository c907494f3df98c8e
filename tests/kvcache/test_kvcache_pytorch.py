"""Cache calls inside PyTorch: autograd, autocast, the ops, compilation, streams and graphs."""

import pytest
import torch
from support.accuracy import assert_equal, assert_identical
from support.graphs import capture, synchronising_is_an_error
from support.inference import cached
from support.tracing import RecordedOps
from torch.autograd import forward_ad

from flashattn_ext import explain, flash_attn_func, flash_attn_with_kvcache

BF16 = torch.bfloat16

CALLS = {
    "decode": {"queries": 1, "cache_batch_idx": [2, 0], "cache_leftpad": [3, 0], "sinks": True},
    "append": {"queries": 2, "page_size": 16, "new": 2, "rotary": 32, "alibi": "H"},
    "e4m3 append": {"queries": 2, "new": 2, "e4m3": "kv", "descale": "head", "num_splits": 2},
    "mixed": {"queries": [40, 1], "page_size": 16, "batch_invariant": True},
}
each_call = pytest.mark.parametrize("kind", CALLS)


def call_of(family, kind, keys=(70, 47)):
    return cached(family, BF16, keys=list(keys), causal=True, **CALLS[kind])


@pytest.mark.parametrize("name", ["q", "k_cache", "k", "v", "rotary_cos"])
def test_a_gradient_is_refused_before_anything_is_written(family, name):
    call = call_of(family, "append")
    before = call.copy().caches()
    leaf = ({"q": call.q, "k_cache": call.k} | call.options)[name].requires_grad_()
    with pytest.raises(NotImplementedError, match=r"KV cache.*no_grad"):
        call.run()
    with torch.no_grad():
        assert_identical(call.caches(), before)
        assert not call.check()["out"].requires_grad
    assert leaf.grad is None


def test_a_paged_varlen_call_has_no_gradient(family):
    call = call_of(family, "mixed")
    with pytest.raises(NotImplementedError, match="KV cache"):
        call.on(q=call.q.requires_grad_()).run()


def test_a_tangent_on_new_keys_raises(family):
    call = call_of(family, "append")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="k has a tangent"):
        k = call.options["k"]
        call.replace(k=forward_ad.make_dual(k, torch.ones_like(k))).run()


def test_inference_mode(family):
    with torch.inference_mode():
        call_of(family, "append").check()


def test_autocast_casts_all_but_the_caches(family):
    def attend(q, *caches, k, v, **options):
        with torch.autocast(family.device.type, BF16):
            return flash_attn_with_kvcache(q.float(), *caches, k.float(), v, **options)

    call = call_of(family, "append")
    call.check(attend)
    with pytest.raises(ValueError, match=r"^k_cache .*float16"):
        call.on(k=call.k.half(), v=call.v.half()).run(attend)


def test_explain_gives_no_backward(family):
    call = call_of(family, "decode")
    plans = explain(*call.qkv, **call.options)
    assert plans.backward is None
    assert ("_decode_" if family.on_gpu else "tiled") in plans.forward.kernel
    assert "backward: none" in str(plans)


@pytest.mark.gpu_families
@pytest.mark.parametrize(
    ("queries", "options", "word"),
    [
        (16, {}, "_decode_"),
        ([1, 16], {}, "_decode_"),
        (1, {"e4m3": "kv"}, "_e4m3"),
        (200, {}, "_prefill_"),
        ([1, 200], {}, "_prefill_"),
        (1, {"batch_invariant": True}, "_prefill_"),
    ],
    ids=str,
)
def test_explain_names_the_kernel(family, queries, options, word):
    call = cached(family, BF16, queries, [200, 200], page_size=16, **options)
    assert word in explain(*call.qkv, **call.options).forward.kernel


@pytest.mark.families("tiled", "sm90")
@pytest.mark.unguarded
class TestTracing:
    """The traced code is the same for every GPU family."""

    @pytest.fixture(autouse=True)
    def fresh_compiler(self):
        torch.compiler.reset()

    @pytest.mark.parametrize("kind", ["decode", "append", "mixed"])
    def test_opcheck(self, family, kind):
        call = call_of(family, kind)
        # opcheck takes a NaN in an input for a change to it.
        q = call.q.transpose(-3, -2).contiguous().transpose(-3, -2)
        call = call.on(q=q, k=call.k.nan_to_num(), v=call.v.nan_to_num())
        with RecordedOps() as recorded:
            call.run()
        (op_call,) = recorded.calls
        torch.library.opcheck(*op_call)

    @each_call
    def test_fullgraph_matches_eager(self, family, kind):
        call = call_of(family, kind)
        eager = call.copy().run()
        compiled = torch.compile(call.function, fullgraph=True, backend="aot_eager")
        assert_identical(call.check(compiled), eager)

    def test_fullgraph_writes_through_views_of_one_buffer(self, family):
        @torch.compile(fullgraph=True, backend="aot_eager")
        def layer(q, pool, **options):
            return flash_attn_with_kvcache(q, pool[0], pool[1], **options)

        call = call_of(family, "append")
        pool = torch.stack([call.k, call.v])
        call.on(k=pool[0], v=pool[1]).check(lambda q, *_, **options: layer(q, pool, **options))

    def test_growing_lengths_compile_once(self, family):
        graphs = []

        def backend(graph, example_inputs):
            graphs.append(graph)
            return graph

        options = {"fullgraph": True, "dynamic": True, "backend": backend}
        compiled = torch.compile(flash_attn_with_kvcache, **options)
        for n in (100, 200, 300):
            call = cached(family, BF16, 3, [n] * 5, new=3, rotary=32, causal=True)
            call.replace(cache_seqlens=n).check(compiled)
        assert len(graphs) == 1

    def test_a_program_exported_by_version_0_1_0_still_runs(self, family):
        """It passes every argument that the op had then, and none of those added since."""

        def attend(q, k, v, **options):
            tensors, scalars = [None] * 7, (None, 0.0, 0.0, -1, 0, 0, None, None, True)
            cache = False, *[None] * 6, 0, False, False
            return torch.ops.flashattn_ext.forward([q, k, v], *tensors, *scalars, *cache)

        call = family.dense(BF16, 70, causal=True, deterministic=True)
        assert_identical(call.differentiate(attend), call.run())

    def test_batch_invariant_has_a_gradient_when_traced(self, family):
        call = family.dense(BF16, 70, causal=True, batch_invariant=True, num_splits=1)
        compiled = torch.compile(flash_attn_func, fullgraph=True, backend="aot_eager")
        call.assert_accurate(call.differentiate(lambda **x: compiled(**x, return_lse=True)))


@pytest.mark.gpu_families
class TestCuda:
    @pytest.mark.simulated
    def test_one_graph_serves_any_mix_of_prefill_and_decode(self, family):
        bounds = {"max_seqlen_q": 200, "max_seqlen_k": 300, "page_size": 16, "causal": True}
        call = cached(family, BF16, [1, 1, 1, 197], [300] * 4, spare=0, **bounds)
        graph, results = capture(call.run)
        for queries, keys in (
            ([1, 1, 1, 1], [300, 17, 1, 130]),
            ([200, 0, 0, 0], [200, 0, 0, 0]),
            ([3, 150, 0, 17], [70, 290, 5, 17]),
            ([0, 0, 0, 0], [0, 0, 0, 0]),
        ):
            call.q.copy_(family.randn(call.q.shape, BF16))
            call.options["cu_seqlens_q"].copy_(family.offsets(queries))
            call.options["seqused_k"].copy_(family.ints(keys))
            call.options["block_table"].copy_(call.options["block_table"].roll(1, 0))
            graph.replay()
            assert_identical(results, call.check())

    def test_a_graph_of_a_decode_step_appends_at_each_replay(self, family):
        call = cached(family, BF16, 1, [62, 0], new=1, rotary=32, causal=True)
        graph, results = capture(call.run)
        for _ in range(4):
            for x in (call.q, call.options["k"], call.options["v"]):
                x.copy_(family.randn(x.shape, BF16))
            after = call.after_append()
            graph.replay()
            assert_identical(call.caches(), after.caches())
            after.assert_accurate(results)
            call.options["cache_seqlens"] += 1

    @each_call
    @pytest.mark.filterwarnings("ignore:Synchronization debug mode")
    def test_nothing_synchronises(self, family, kind):
        call = call_of(family, kind)
        after = call.after_append()
        with synchronising_is_an_error():
            results = call.run()
        after.assert_accurate(results)

    def test_new_keys_that_arrive_late_on_a_side_stream(self, family):
        call = call_of(family, "append")
        expected = call.copy().run()  # loading a kernel synchronises, which would hide a fault
        late = call.replace(k=family.empty(call.options["k"].shape, BF16))
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(40_000_000)  # about 20 ms
            late.options["k"].copy_(call.options["k"])
            out = late.run()["out"]
        stream.synchronize()
        assert_equal(out, expected["out"], "out")
