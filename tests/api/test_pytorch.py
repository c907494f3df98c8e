"""Living inside PyTorch: autograd, autocast, checkpointing, compilation, streams and graphs."""

import weakref

import pytest
import torch
from support.accuracy import assert_identical
from support.calls import LAYOUTS
from support.graphs import capture, synchronising_is_an_error
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from flashattn_ext import flash_attn_func

BF16 = torch.bfloat16

each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def with_lse(function):
    return lambda q, k, v, **options: function(q, k, v, return_lse=True, **options)


@each_layout
@pytest.mark.parametrize("causal", [False, True])
def test_a_loss_on_out_and_lse(family, dtype, layout, causal):
    family.single(layout, dtype, 150, 270, kv_heads=2, causal=causal, dlse=True).check()


def test_a_loss_on_lse_alone(family, dtype):
    call = family.dense(dtype, 150, causal=True, dlse=True)
    q, k, v = (x.detach().requires_grad_() for x in call.qkv)
    flash_attn_func(q, k, v, causal=True, return_lse=True)[1].sum().backward()
    call.dout.zero_()
    call.dlse.fill_(1)
    call.assert_accurate({"dq": q.grad, "dk": k.grad})


@pytest.mark.parametrize("name", ["q", "k", "v", "sinks"])
def test_only_one_input_requires_grad(family, name):
    call = family.dense(BF16, 150, heads=8, sinks=True)
    inputs = {"q": call.q, "k": call.k, "v": call.v, "sinks": call.options["sinks"]}
    inputs[name] = leaf = inputs[name].detach().requires_grad_()
    flash_attn_func(**inputs).backward(call.dout)
    call.assert_accurate({f"d{name}": leaf.grad})


def test_inference_mode(family):
    call = family.dense(BF16, 150, causal=True)
    with torch.inference_mode():
        out = flash_attn_func(*(x.clone() for x in call.qkv), causal=True)
    call.assert_accurate({"out": out})


def test_double_backward_raises(family):
    q, k, v = (x.requires_grad_() for x in family.dense(BF16, 20).qkv)
    with pytest.raises(RuntimeError, match=r"(?i)twice|double|second"):
        (dq,) = torch.autograd.grad(flash_attn_func(q, k, v).sum(), q, create_graph=True)
        (dq.square().sum() + q.sum()).backward()


def test_forward_mode_raises_only_for_a_tangent(family):
    q, k, v = family.dense(BF16, 20).qkv
    with forward_ad.dual_level():
        flash_attn_func(q, k, v)
        with pytest.raises(NotImplementedError, match="k has a tangent"):
            flash_attn_func(q, forward_ad.make_dual(k, torch.ones_like(k)), v)


def test_slopes_that_require_grad_raise(family):
    call = family.dense(BF16, 20, alibi="H")
    slopes = call.options["alibi_slopes"].requires_grad_()
    with pytest.raises((ValueError, NotImplementedError), match="alibi_slopes"):
        flash_attn_func(*call.qkv, alibi_slopes=slopes).sum().backward()


def test_saved_tensor_hooks_can_take_every_tensor_away(family):
    """Offloading frees memory only if the graph holds no tensor but through the hooks."""
    call = family.dense(BF16, 70, causal=True, sinks=True)
    leaves = [x.detach().requires_grad_() for x in (*call.qkv, call.options["sinks"])]
    q, k, v, sinks = (x.clone() for x in leaves)
    seqused_k = torch.full(q.shape[:1], k.shape[1], dtype=torch.int32, device=q.device)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        out = flash_attn_func(q, k, v, causal=True, sinks=sinks, seqused_k=seqused_k)
    references = [weakref.ref(x) for x in (q, k, v, sinks, seqused_k)]
    del q, k, v, sinks, seqused_k
    assert all(reference() is None for reference in references)
    grads = torch.autograd.grad(out, leaves, call.dout)
    call.assert_accurate(dict(zip(("dq", "dk", "dv", "dsinks"), grads, strict=True)))


@pytest.mark.unguarded
@pytest.mark.gpu_families
@each_layout
def test_the_results_are_ordinary_tensors(family, layout):
    """The binding allocates them. FSDP, for one, frees a tensor by resizing its storage."""
    for result in family.single(layout, BF16, 70, kv_heads=2).check().values():
        assert result.is_contiguous()
        assert result.device == family.device
        assert result.untyped_storage().nbytes() == result.nbytes
        assert result.untyped_storage().resizable()


def test_changing_an_input_before_backward_raises(family):
    q, k, v = family.dense(BF16, 20).qkv
    out = flash_attn_func(q.requires_grad_(), k, v)
    k.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@each_layout
def test_autocast_casts_as_sdpa_does(family, layout):
    call = family.single(layout, BF16, 70, deterministic=True)

    def attend(q, k, v, **options):
        with torch.autocast(family.device.type, BF16):
            return call.function(q.float(), k.float(), v, return_lse=True, **options)

    results = call.differentiate(attend)
    assert results["out"].dtype == BF16
    assert_identical(results, call.run())


@each_layout
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_mask(family, layout, reentrant):
    call = family.single(layout, BF16, 150, dropout_p=0.3, deterministic=True)

    def attend(q, k, v):
        return call.function(q, k, v, **call.options)

    def gradients(function):
        torch.manual_seed(5)
        q, k, v = (x.detach().requires_grad_() for x in call.qkv)
        function(q, k, v).backward(call.dout)
        return {"dq": q.grad, "dk": k.grad, "dv": v.grad}

    recomputed = gradients(lambda *qkv: checkpoint(attend, *qkv, use_reentrant=reentrant))
    assert_identical(recomputed, gradients(attend))


@pytest.mark.families("tiled", "sm90")
@pytest.mark.unguarded
class TestCompile:
    """The traced code is the same for every GPU family."""

    @pytest.fixture(autouse=True)
    def fresh_compiler(self):
        torch.compiler.reset()

    @each_layout
    def test_fullgraph_matches_eager(self, family, layout):
        options = {"d": 59, "kv_heads": 2, "causal": True, "sinks": True, "dlse": True}
        call = family.single(layout, BF16, 70, 90, deterministic=True, **options)
        compiled = torch.compile(with_lse(call.function), fullgraph=True, backend="aot_eager")
        assert_identical(call.differentiate(compiled), call.run())

    @pytest.mark.families("tiled")
    def test_compiled_autograd_traces_an_eager_call(self, family):
        call = family.dense(BF16, 70, causal=True, sinks=True)
        sinks = call.options["sinks"].detach().requires_grad_()
        out = flash_attn_func(*call.qkv, causal=True, sinks=sinks)
        with torch._dynamo.compiled_autograd._enable(
            torch.compile(backend="eager", fullgraph=True)
        ):
            out.backward(call.dout)
        call.assert_accurate({"dsinks": sinks.grad})

    def test_autocast(self, family):
        call = family.dense(BF16, 70)
        compiled = torch.compile(flash_attn_func, fullgraph=True, backend="aot_eager")
        with torch.autocast(family.device.type, BF16):
            out = compiled(call.q.float(), call.k.float(), call.v)
        call.assert_accurate({"out": out})

    def test_dynamic_lengths_compile_once(self, family):
        graphs = []

        def backend(graph, example_inputs):
            graphs.append(graph)
            return graph

        compiled = torch.compile(flash_attn_func, fullgraph=True, dynamic=True, backend=backend)
        for n in (100, 200, 300):
            call = family.dense(BF16, n, causal=True)
            call.assert_accurate({"out": compiled(*call.qkv, causal=True)})
        assert len(graphs) == 1


@pytest.mark.gpu_families
class TestCuda:
    def test_a_graph_follows_new_inputs_and_lengths(self, family):
        options = {"causal": True, "kv_heads": 2, "max_seqlen_q": 500, "max_seqlen_k": 500}
        call = family.packed(BF16, [100, 300, 100], deterministic=True, **options)
        graph, results = capture(call.run)
        for lengths in ([100, 300, 100], [0, 490, 7], [250, 0, 250]):
            for x in (*call.qkv, call.dout):
                x.copy_(family.randn(x.shape, BF16))
            for name in ("cu_seqlens_q", "cu_seqlens_k"):
                call.options[name].copy_(family.offsets(lengths))
            graph.replay()
            assert_identical(results, call.check())

    @each_layout
    @pytest.mark.filterwarnings("ignore:Synchronization debug mode")
    def test_neither_pass_synchronises(self, family, layout):
        options = {"seqused_k": [90], "alibi": "H", "sinks": True, "d": 59, "causal": True}
        call = family.single(layout, BF16, 150, heads=8, **options)
        with synchronising_is_an_error():
            results = call.run()
            call.replace(dropout_p=0.1).differentiate(with_lse(call.function))
        call.assert_accurate(results)

    @each_layout
    def test_inputs_that_arrive_late_on_a_side_stream(self, family, layout):
        call = family.single(layout, BF16, 150, causal=True)
        call.run()  # loading a kernel synchronises, which would hide a wrong stream
        late = call.replace(q=family.empty(call.q.shape, BF16))
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(40_000_000)  # about 20 ms
            late.q.copy_(call.q)
            results = late.run()
        stream.synchronize()
        call.assert_accurate(results)

    def test_calls_on_two_streams_at_once(self, family):
        calls = [family.dense(BF16, n, causal=True, deterministic=True) for n in (900, 700)]
        streams = [torch.cuda.Stream() for _ in calls]
        torch.cuda.synchronize()
        results = []
        for call, stream in zip(calls, streams, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10_000_000)  # holds both back until both are queued
                results.append(call.run())
        torch.cuda.synchronize()
        for call, concurrent in zip(calls, results, strict=True):
            assert_identical(concurrent, call.run())

    @pytest.mark.second_gpu
    def test_tensors_on_a_device_that_is_not_current(self, family):
        if torch.cuda.get_device_capability(1) != torch.cuda.get_device_capability(0):
            pytest.skip("the forced family may not run on the second GPU")
        call = family.dense(BF16, 150, causal=True)
        moved = {name: getattr(call, name).to("cuda:1") for name in ("q", "k", "v", "dout")}
        call.replace(**moved).check()
        assert torch.cuda.current_device() == 0
