"""Our kernels behind torch's aten flash ops.

On the tiled path the same functions are registered for CPU tensors, where those ops have no kernel
of their own. That puts them under torch's real dispatcher and derivative formulas without a GPU.
"""

import inspect

import pytest
import torch
from support import accuracy
from torch.nn import attention
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_map_only

import flashattn_ext
from flashattn_ext import _backends
from flashattn_ext.integrations import sdpa
from flashattn_ext.integrations.sdpa import _flash_ops

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")


@pytest.fixture
def passes(family, monkeypatch):
    """Switches the override on, and lists the passes that reach our kernels."""
    seen = []

    def record(name, run):
        monkeypatch.setattr(_backends, name, lambda *args: seen.append(name) or run(*args))

    record("forward", _backends.forward)
    record("backward", _backends.backward)
    if family.on_gpu:
        sdpa.register()
        attention.activate_flash_attention_impl(sdpa.NAME)
        with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
            yield seen
        attention.restore_flash_attention_impl()
    else:
        override = _flash_ops.Override("CPU")
        yield seen
        override.remove()


def check(call, attend, passes):
    """Holds `attend(q, k, v) -> out`, on the call's own layout, to the tolerance."""
    q, k, v = (x.detach().requires_grad_() for x in call.qkv)
    passes.clear()
    out = attend(q, k, v)
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), call.dout)
    assert passes == ["forward", "backward"]
    call.assert_accurate({"out": out.detach(), "dq": dq, "dk": dk, "dv": dv})


def heads_first(function, *args, **kwargs):
    def attend(*qkv):
        result = function(*(x.transpose(1, 2) for x in qkv), *args, **kwargs)
        return (result if torch.is_tensor(result) else result[0]).transpose(1, 2)

    return attend


def test_activation_replaces_four_kernels_and_restoring_undoes_it():
    def overridden():
        dumps = {op: torch._C._dispatch_dump(f"aten::{op}") for op in _flash_ops.KERNELS}
        return {op for op, dump in dumps.items() if "_flash_ops.py" in dump}

    sdpa.register()
    assert not overridden()
    attention.activate_flash_attention_impl("flashattn_ext")
    try:
        assert attention.current_flash_attention_impl() == "flashattn_ext"
        assert len(overridden()) == 4
    finally:
        attention.restore_flash_attention_impl()
    assert not overridden()


@pytest.mark.parametrize("op", _flash_ops.KERNELS)
def test_kernels_take_every_argument_of_the_schema(op):
    parameters = list(inspect.signature(_flash_ops.KERNELS[op]).parameters.values())
    arguments = getattr(aten, op).default._schema.arguments
    assert len(parameters) >= len(arguments)  # later versions of torch add keywords
    for ours, theirs in zip(parameters, arguments, strict=False):
        assert (ours.name, ours.kind is ours.KEYWORD_ONLY) == (theirs.name, theirs.kwarg_only)
        if theirs.has_default_value():
            assert ours.default == theirs.default_value


def assert_matches_meta(op, *args):
    def layout(x):
        return x.shape, x.stride(), x.dtype

    def meta(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    results = op(*args)
    promised = op(*tree_map_only(torch.Tensor, meta, args))
    ours, theirs = (tree_map_only(torch.Tensor, layout, list(x)) for x in (results, promised))
    assert ours == theirs
    return results


STRIDES = {
    "heads_first": lambda x: x.transpose(1, 2).contiguous(),
    "tokens_first": lambda x: x.transpose(1, 2),
    "sliced": lambda x: torch.cat([x, x], -1)[..., :64].transpose(1, 2),
    "expanded": lambda x: x[:, :, :1].expand_as(x).transpose(1, 2),
}


@pytest.mark.families("tiled", "sm90")
@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
@pytest.mark.parametrize("strides", STRIDES)
def test_sdpa_ops_match_torchs_meta_kernels(family, passes, strides, dropout_p):
    call = family.dense(torch.bfloat16, 20, 33, kv_heads=2)
    q, k, v, dout = map(STRIDES[strides], (*call.qkv, call.dout))
    out, lse, *layout, rng_state, unused, _ = assert_matches_meta(
        aten._scaled_dot_product_flash_attention, q, k, v, dropout_p
    )
    assert_matches_meta(
        aten._scaled_dot_product_flash_attention_backward,
        dout, q, k, v, out, lse, *layout, dropout_p, False, rng_state, unused,
    )  # fmt: skip
    assert passes == ["forward", "backward"]


@pytest.mark.families("tiled", "sm90")
@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_flash_ops_with_a_window(family, passes, layout):
    call = family.single(layout, torch.float16, 40, 70, kv_heads=2, window_size=(9, 3))
    rest = (*map(call.options.get, ("cu_seqlens_q", "cu_seqlens_k")), 40, 70, 0.0, False)
    forward, window = aten._flash_attention_forward, {"window_size_left": 9, "window_size_right": 3}
    check(call, lambda *qkv: forward(*qkv, *rest, False, **window)[0], passes)

    out, lse, *rng, _ = assert_matches_meta(forward, *call.qkv, *rest, False)
    assert_matches_meta(aten._flash_attention_backward, call.dout, *call.qkv, out, lse, *rest, *rng)


@pytest.mark.families("tiled")
def test_backward_takes_the_gradient_of_the_lse(family, passes):
    backward = aten._flash_attention_backward.default
    if "grad_logsumexp" not in [x.name for x in backward._schema.arguments]:
        backward = _flash_ops.flash_backward  # this torch's op cannot pass it on
    call = family.dense(torch.float16, 20)
    rest = (None, None, 20, 20, 0.0, False)
    out, lse, *rng, _ = aten._flash_attention_forward(*call.qkv, *rest, False)
    dlse = torch.randn_like(lse)
    ours = backward(call.dout, *call.qkv, out, lse, *rest, *rng, grad_logsumexp=dlse)
    qkv = [x.detach().requires_grad_() for x in call.qkv]
    results = flashattn_ext.flash_attn_func(*qkv, return_lse=True)
    for x, expected in zip(ours, torch.autograd.grad(results, qkv, (call.dout, dlse)), strict=True):
        accuracy.assert_equal(x, expected)


@pytest.mark.families("tiled", "sm90")
def test_sdpa_op_is_causal_from_the_bottom_right(family, passes):
    call = family.dense(torch.float16, 20, 50, kv_heads=2, causal=True, softmax_scale=0.2)
    op = aten._scaled_dot_product_flash_attention
    check(call, heads_first(op, is_causal=True, scale=0.2), passes)


@pytest.mark.families("tiled", "sm90")
def test_backward_redraws_the_dropout_mask(family, passes):
    call = family.dense(torch.float16, 40, dropout_p=0.3)
    torch.manual_seed(1)
    call.run(backward=False)  # learns the mask that this seed gives
    torch.manual_seed(1)
    function = aten._scaled_dot_product_flash_attention
    if family.on_gpu:
        function = scaled_dot_product_attention
    check(call, heads_first(function, dropout_p=0.3), passes)


@pytest.mark.families("tiled")
def test_autocast_does_not_reach_below_the_dispatcher(family, passes):
    call = family.dense(torch.float16, 20)
    with torch.autocast("cpu", torch.bfloat16):
        out = heads_first(aten._scaled_dot_product_flash_attention)(*call.qkv)
    accuracy.assert_equal(out, flashattn_ext.flash_attn_func(*call.qkv))


@pytest.mark.families("tiled")
def test_what_cannot_be_honoured_raises(family, passes):
    q, k, v = family.dense(torch.float16, 20).qkv
    args = (q.requires_grad_(), k, v, None, None, 20, 20, 0.0, False)
    with pytest.raises(NotImplementedError, match="return_debug_mask"):
        aten._flash_attention_forward(*args, True)
    for name, value in (("alibi_slopes", torch.ones(4)), ("seqused_k", family.ints([3, 4]))):
        with pytest.raises(NotImplementedError, match=name):
            aten._flash_attention_forward(*args, False, **{name: value})


@pytest.mark.families("sm90")
@pytest.mark.parametrize(
    ("d", "causal", "kv_heads"), [(64, False, 4), (128, True, 2), (59, True, 4)]
)
def test_scaled_dot_product_attention(family, passes, dtype, d, causal, kv_heads):
    call = family.dense(dtype, 130, d=d, causal=causal, kv_heads=kv_heads)
    options = {"is_causal": causal, "enable_gqa": kv_heads != 4}
    check(call, heads_first(scaled_dot_product_attention, **options), passes)


@pytest.mark.families("sm90")
def test_causal_lower_right(family, passes):
    call = family.dense(torch.bfloat16, 40, 130, causal=True)
    check(call, heads_first(scaled_dot_product_attention, causal_lower_right(40, 130)), passes)


@pytest.mark.families("sm90")
def test_compiled_sdpa(family, passes):
    call = family.dense(torch.bfloat16, 130, causal=True)
    attend = heads_first(scaled_dot_product_attention, is_causal=True)
    check(call, torch.compile(attend, backend="aot_eager", fullgraph=True), passes)
