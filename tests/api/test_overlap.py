"""A buffer that a call writes must not overlap its other arguments. Interleaved views do not."""

import random

import pytest
import torch
from support.accuracy import assert_equal, assert_identical
from support.calls import LAYOUTS
from support.inference import cached
from support.overlap import bytes_of, random_view

import flashattn_ext as fae
from flashattn_ext._backends.cuda import extension
from flashattn_ext._core.overlap import check_overlap

BF16 = torch.bfloat16
MODES = ("eager", "compiled")


@pytest.fixture
def wrap(mode):
    torch.compiler.reset()
    if mode == "eager":
        return lambda function: function
    return lambda function: torch.compile(function, fullgraph=True, backend="aot_eager")


def assert_refused(pattern, function, *args, **kwargs):
    """torch.compile puts our ValueError's message into a RuntimeError of its own."""
    tensors = [x for x in (*args, *kwargs.values()) if torch.is_tensor(x)]
    before = {str(i): x.clone() for i, x in enumerate(tensors)}
    is_compiled = hasattr(function, "_torchdynamo_orig_callable")
    with pytest.raises(RuntimeError if is_compiled else ValueError, match=pattern):
        function(*args, **kwargs)
    assert_identical({str(i): x for i, x in enumerate(tensors)}, before)


def shifted_pair(family, like):
    """Two copies of `like` in one buffer, which share all tokens but one."""
    buffer = family.randn((like.shape[0], like.shape[1] + 1, *like.shape[2:]), like.dtype)
    return buffer[:, 1:], buffer[:, :-1]


def inside(buffer, like):
    """A copy of `like` in the first bytes of `buffer`."""
    return buffer.view(-1).view(like.dtype)[: like.numel()].view(like.shape).copy_(like)


@pytest.mark.simulated
@pytest.mark.families("tiled", "sm90")
def test_the_verdict_is_exact_for_random_views(family):
    rng, buffer, verdicts = random.Random(0), torch.zeros(4096, dtype=torch.uint8), []
    for _ in range(1500):
        a, b = random_view(rng, buffer), random_view(rng, buffer)
        written = bytes_of(a)
        expected = "a overlaps b" if set(written) & set(bytes_of(b)) else None
        expected = "a has strides" if len(set(written)) < len(written) else expected
        verdicts.append(expected)
        if family.on_gpu:
            assert extension.load().overlaps((a, None), (3, b)) == bool(expected)
        elif expected:
            with pytest.raises(ValueError, match=expected):
                check_overlap({"a": a}, {"b": b})
        else:
            check_overlap({"a": a}, {"b": b})
    assert min(map(verdicts.count, (None, "a overlaps b", "a has strides"))) > 150


@pytest.mark.simulated
@pytest.mark.unguarded
@pytest.mark.families("tiled", "sm90")
@pytest.mark.parametrize("mode", MODES)
class TestRefused:
    @pytest.mark.parametrize("d", [64, 59])
    @pytest.mark.parametrize("name", ["k", "v"])
    def test_out_is_an_input(self, family, wrap, name, d):
        call = family.dense(BF16, 20, d=d)
        out = getattr(call, name)
        assert_refused(f"out overlaps {name},", wrap(call.function), *call.qkv, out=out)

    def test_out_is_q_which_is_also_k(self, family, wrap):
        q, _, v = family.dense(BF16, 20).qkv
        assert_refused("out overlaps k,", wrap(fae.flash_attn_func), q, q, v, out=q)

    def test_out_is_a_token_off_q(self, family, wrap):
        call = family.dense(BF16, 20)
        q, out = shifted_pair(family, call.q)
        assert_refused("out overlaps q,", wrap(call.function), q, call.k, call.v, out=out)

    def test_out_is_q_transposed(self, family, wrap):
        call = family.dense(BF16, 4, heads=4)
        assert_refused(
            "out overlaps q,", wrap(call.function), *call.qkv, out=call.q.transpose(1, 2)
        )

    @pytest.mark.parametrize("name", ["cu_seqlens_k", "seqused_q", "alibi_slopes", "sinks"])
    def test_out_holds_a_small_input(self, family, wrap, name):
        call = family.packed(BF16, [9, 20], seqused_q=[9, 11], alibi="H", sinks=True)
        out = family.randn(call.q.shape, BF16)
        options = call.options | {name: inside(out, call.options[name]), "out": out}
        assert_refused(f"out overlaps {name},", wrap(call.function), *call.qkv, **options)

    def test_out_is_part_of_a_packed_input(self, family, wrap):
        qkv = family.randn((2, 20, 3, 4, 64), BF16)
        function = wrap(fae.flash_attn_qkvpacked_func)
        assert_refused("out overlaps v,", function, qkv, out=qkv[:, :, 2])

    def test_out_overlaps_itself(self, family, wrap):
        call = family.dense(BF16, 20)
        out = family.randn(call.q.shape, BF16).as_strided(call.q.shape, (256, 256, 64, 1))
        assert_refused(r"out has strides \(256, 256,", wrap(call.function), *call.qkv, out=out)

    @pytest.mark.parametrize(
        ("name", "other"),
        [("dq", "q"), ("dq", "dout"), ("dk", "out"), ("dv", "v"), ("dq", "dk"), ("dk", "dv")],
    )
    def test_a_gradient_buffer(self, family, wrap, name, other):
        call = family.dense(BF16, 20)
        names = ("dout", "q", "k", "v", "out", "dq", "dk", "dv")
        tensors = {name: family.randn(call.q.shape, BF16) for name in names}
        tensors |= {"lse": family.randn((2, 4, 20), torch.float32), name: tensors[other]}
        assert_refused(f"{name} overlaps {other},", wrap(fae.attention_backward), **tensors)

    def test_merge_into_a_token_off_a_part(self, family, wrap):
        first = family.randn((2, 20, 4, 64), BF16)
        second, out = shifted_pair(family, first)
        lses = family.randn((2, 2, 4, 20), torch.float32).unbind()
        merge = wrap(fae.merge_attention)
        assert_refused(r"out overlaps outs\[1\],", merge, [first, second], lses, out=out)

    @pytest.mark.parametrize(
        ("pattern", "spoil"),
        [
            ("k_cache overlaps v_cache,", lambda call: call.on(v=call.k)),
            (
                "k_cache overlaps v_cache, and",
                lambda call: call.on(v=call.k[..., :32]).replace(v=call.options["k"][..., 32:]),
            ),
            ("k_cache overlaps k,", lambda call: call.replace(k=call.k[:, 8:10])),
            ("v_cache overlaps q,", lambda call: call.on(q=call.v[:, 9:11])),
            ("out overlaps v_cache,", lambda call: call.replace(out=call.v[:, :2])),
            ("out overlaps k,", lambda call: call.replace(out=call.options["k"])),
            (
                "v_cache has strides",
                lambda call: call.on(v=call.v.as_strided(call.v.shape, (128, 128, 64, 1))),
            ),
        ],
        ids=lambda value: value if isinstance(value, str) else "",
    )
    def test_an_append(self, family, wrap, pattern, spoil):
        call = spoil(cached(family, BF16, 2, [9, 4], new=2, group=1))
        assert_refused(pattern, wrap(call.function), *call.qkv, **call.options)


def test_two_storages_over_the_same_memory(family):
    call = family.dense(BF16, 20)
    out = torch.from_dlpack(call.k)
    assert_refused("out overlaps k,", call.function, *call.qkv, out=out)


@pytest.mark.families("tiled")
def test_a_compiled_append_checks_the_caches_of_every_call(family):
    torch.compiler.reset()
    call = cached(family, BF16, 2, [9, 4], new=2)
    compiled = torch.compile(call.function, fullgraph=True, backend="eager")
    call.check(compiled)
    with pytest.raises(ValueError, match="k_cache overlaps v_cache,"):
        call.on(v=call.k.detach()).run(compiled)


@pytest.mark.families("tiled")
def test_the_check_neither_fixes_sizes_nor_stays_in_the_graph(family):
    torch.compiler.reset()
    graphs = []

    def record(graph, example_inputs):
        graphs.append(graph.code)
        return graph

    def attend(both, k, v):
        return fae.flash_attn_func(both[:, :, 0], k, v, out=both[:, :, 1])

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=record)
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=backend)
    for n in (20, 30, 40):
        call = family.dense(BF16, n, batch=3)
        both = torch.stack([call.q, call.q], dim=2)
        compiled(both, call.k, call.v)
        call.assert_accurate({"out": both[:, :, 1]})
    assert len(graphs) == 1 and "check_overlap" not in graphs[0]


@pytest.mark.simulated
class TestAllowed:
    @pytest.mark.sweep(layout=LAYOUTS, causal=(False, True), kv_heads=(4, 1))
    def test_out_is_q(self, family, layout, causal, kv_heads):
        call = family.single(layout, BF16, 300, 330, causal=causal, kv_heads=kv_heads)
        expected, q = call.check(backward=False)["out"], family.guards.copy(call.q)
        assert call.function(q, call.k, call.v, out=q, **call.options) is q
        assert_equal(q, expected, "out")

    @pytest.mark.parametrize("queries", [1, 150, [1, 150, 0, 20]], ids=str)
    def test_out_is_q_over_a_cache(self, family, queries):
        """The longest sequence is split among the decode kernel's blocks."""
        call = cached(family, BF16, queries, [900, 160, 0, 70], page_size=16, causal=True)
        expected, q = call.check()["out"], family.guards.copy(call.q)
        call.function(q, call.k, call.v, out=q, **call.options)
        assert_equal(q, expected, "out")

    def test_out_beside_q(self, family):
        call = family.dense(BF16, 70)
        q, out = family.empty((2, 70, 4, 128), BF16).split(64, dim=-1)
        call.function(q.copy_(call.q), call.k, call.v, out=out)
        call.assert_accurate({"out": out})

    def test_the_gradients_of_a_packed_qkv(self, family):
        call = family.dense(BF16, 70, causal=True)
        out, lse, _ = fae.attention_forward(*call.qkv, **call.options)
        packed = family.empty((2, 70, 3, 4, 64), BF16)
        buffers = dict(zip(("dq", "dk", "dv"), packed.unbind(2), strict=True))
        fae.attention_backward(call.dout, *call.qkv, out, lse, **buffers, **call.options)
        call.assert_accurate(buffers)

    @pytest.mark.parametrize("axis", range(5))
    def test_an_append_to_one_pool(self, family, axis):
        call = cached(family, BF16, 2, [20, 4], new=2, page_size=16)
        if axis == 4:
            k, v = torch.cat([call.k, call.v], dim=-1).split(64, dim=-1)
        else:
            k, v = torch.stack([call.k, call.v], dim=axis).unbind(axis)
        call.on(k=k, v=v).check()

    @pytest.mark.parametrize("channels", [slice(64), slice(32), slice(16, 64)], ids=str)
    def test_an_append_where_the_values_are_channels_of_the_keys(self, family, channels):
        call = cached(family, BF16, 2, [20, 4], new=2)
        call.on(v=call.k[..., channels]).replace(v=call.options["k"][..., channels]).check()

    @pytest.mark.families("tiled")
    @pytest.mark.parametrize(("mode", "index"), [(mode, i) for mode in MODES for i in (0, 1)])
    def test_merge_into_a_part(self, family, wrap, index):
        outs = [family.randn((20, 4, 64), BF16) for _ in range(2)]
        lses = [family.randn((4, 20), torch.float32) for _ in outs]
        expected, _ = fae.merge_attention(outs, lses)
        wrap(fae.merge_attention)(outs, lses, out=outs[index])
        assert_equal(outs[index], expected, "out")
