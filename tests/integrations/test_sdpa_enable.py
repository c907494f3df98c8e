"""`integrations.sdpa.enable`: whom it reaches, what stays with torch, and how it is undone."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import accuracy
from support.build import skip_unless_built_for
from support.sdpa import expectation, inputs, math_backend, on_jagged
from torch import nn
from torch.autograd import forward_ad
from torch.nn import attention
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as imported_before
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from flashattn_ext import _backends
from flashattn_ext.integrations import sdpa
from flashattn_ext.integrations.sdpa import _handle, _reasons

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


@pytest.fixture(autouse=True)
def forwards(monkeypatch):
    """The forward passes that reach our backends, which the handle's counts cannot fake."""
    torch.manual_seed(0)
    seen, forward = [], _backends.forward
    monkeypatch.setattr(_backends, "forward", lambda *args: seen.append(args[0]) or forward(*args))
    yield seen
    for handle in tuple(_handle.active):
        handle.remove()


def assert_served(check, function, forwards):
    forwards.clear()
    with sdpa.enable() as handle:
        check(function)
    assert (handle.served, handle.passed_on, len(forwards)) == (1, {}, 1)


@pytest.mark.families("tiled", "sm90")
@pytest.mark.parametrize("case", ["is_causal", "bool", "float", "upper_left", "lower_right"])
def test_calls_are_served(family, forwards, case):
    like = {"dtype": torch.bfloat16, "device": family.device}
    tensors = inputs((2, 4, 90, 64), (2, 4, 200, 64), **like)
    if case == "bool":
        tensors["attn_mask"] = torch.rand(2, 1, 90, 200, device=family.device) < 0.7
    if case == "float":
        tensors["attn_mask"] = torch.randn(4, 90, 200, requires_grad=True, **like)
    if case in ("upper_left", "lower_right"):
        bias = (causal_upper_left if case == "upper_left" else causal_lower_right)(90, 200)
        kept = bias._materialize(family.device)
        check = expectation(tensors, lambda **qkv: math_backend(**qkv, attn_mask=kept))
        assert_served(check, lambda **qkv: imported_before(**qkv, attn_mask=bias), forwards)
    else:
        check = expectation(tensors, is_causal=case == "is_causal", scale=0.1)
        assert_served(check, imported_before, forwards)


@pytest.mark.families("tiled", "sm90")
def test_jagged_calls_are_served(family, forwards):
    tensors = inputs((190, 4, 64), dtype=torch.bfloat16, device=family.device)
    nested, one_by_one = on_jagged(imported_before, [40, 150], device=family.device)
    assert_served(expectation(tensors, one_by_one, is_causal=True), nested, forwards)


def in_another_thread(*qkv):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(imported_before, *qkv).result()


class Attention(nn.Module):
    def forward(self, query, key, value):
        return imported_before(query, key, value)


CALLERS = {
    "aten": lambda qkv: torch.ops.aten.scaled_dot_product_attention,
    "thread": lambda qkv: in_another_thread,
    "inference_mode": lambda qkv: torch.inference_mode()(imported_before),
    "math_backend": lambda qkv: math_backend,
    "exported": lambda qkv: torch.export.export(Attention(), qkv).module(),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_every_way_of_calling_is_reached(caller, forwards):
    tensors = inputs((2, 2, 5, 8), grad=False)
    function = CALLERS[caller](tuple(tensors.values()))
    assert_served(expectation(tensors), lambda **qkv: function(*qkv.values()), forwards)


@pytest.mark.families("tiled", "sm90")
def test_float32_under_autocast_is_served(family, forwards):
    tensors = inputs((2, 2, 40, 64), dtype=torch.float32, device=family.device)
    with sdpa.enable() as handle:
        expected = imported_before(*(x.bfloat16() for x in tensors.values()))
        with torch.autocast(family.device.type, torch.bfloat16):
            accuracy.assert_equal(imported_before(**tensors), expected)
    assert handle.served == len(forwards) == 2


def second_derivative(q):
    q = q.detach().requires_grad_()
    (dq,) = torch.autograd.grad(math_backend(q, q, q).square().sum(), q, create_graph=True)
    return torch.autograd.grad(dq.square().sum(), q)[0]


def tangent(q):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(math_backend(forward_ad.make_dual(q, q), q, q)).tangent


def strided_nested(q):
    nested = torch.nested.as_nested_tensor([q[0], q[1, :, :3]])
    return imported_before(nested, nested, nested).to_padded_tensor(0)


PASSED_ON = {
    "head size": lambda q: imported_before(*[q.repeat(1, 1, 1, 65)] * 3, scale=0.01),
    "meta device": lambda q: torch.tensor(imported_before(*[q.to("meta")] * 3).shape),
    "tensor subclass": lambda q: imported_before(*[TwoTensor(q, q)] * 3).a,
    "tensor layout": strided_nested,
    "torch.func": torch.func.grad(lambda q: imported_before(q, q, q).sum()),
    "forward-mode derivative": tangent,
    "training under SDPBackend.MATH": second_derivative,
}


@pytest.mark.parametrize("reason", PASSED_ON)
def test_what_we_cannot_serve_stays_with_torch(reason, forwards):
    q = torch.randn(2, 2, 5, 8)
    expected = PASSED_ON[reason](q)
    with sdpa.enable() as handle:
        assert torch.equal(PASSED_ON[reason](q), expected)
    assert (handle.served, handle.passed_on, forwards) == (0, {reason: 1}, [])


@pytest.mark.parametrize("backend", ["MATH", "FLASH_ATTENTION"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_mask(backend, reentrant):
    q, k, v = inputs((2, 2, 9, 8)).values()
    with sdpa.enable(), attention.sdpa_kernel(getattr(attention.SDPBackend, backend)):
        out = checkpoint(imported_before, q, k, v, None, 0.5, use_reentrant=reentrant)
        out.sum().backward()
    torch.testing.assert_close((v.grad * v).sum(), out.sum())  # out is linear in v


@pytest.mark.families("sm90")
def test_float32_on_a_gpu_stays_with_torch(family, forwards):
    tensors = inputs((2, 2, 40, 64), dtype=torch.float32, device=family.device)
    expected = imported_before(**tensors)
    with sdpa.enable() as handle:
        torch.testing.assert_close(imported_before(**tensors), expected)
    assert (handle.passed_on, forwards) == ({"torch.float32 on a GPU": 1}, [])


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
def test_only_gpus_with_kernels_are_served(capability, monkeypatch):
    if capability == (9, 0):
        skip_unless_built_for(90)
    monkeypatch.delenv("FLASHATTN_EXT_KERNELS", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    assert _reasons._can_plan.__wrapped__(0, _reasons.requested_family()) == (capability == (9, 0))


def test_torch_raises_its_own_errors():
    with sdpa.enable() as handle, pytest.raises(RuntimeError, match="must match the size"):
        imported_before(**inputs((2, 4, 5, 8), (2, 3, 5, 8)))
    assert handle.passed_on == {"invalid arguments": 1}


def test_handles_overlap_and_the_last_one_restores_torch(forwards):
    def torch_state():
        ops = "scaled_dot_product_attention", "_native_multi_head_attention"
        return (
            [torch._C._dispatch_dump(f"aten::{op}") for op in ops],
            attention.bias.CausalBias._dispatch,
            torch.nested._internal.ops.jagged_scaled_dot_product_attention,
            torch.compiler.config.cache_key_tag,
        )

    before, tensors = torch_state(), inputs((2, 5, 8))
    first, second = sdpa.enable(), sdpa.enable()
    for handle in first, first, second:
        imported_before(**tensors)
        handle.remove()
    imported_before(**tensors)
    assert (first.served, second.served, len(forwards)) == (1, 3, 3)
    assert repr(first) == "Handle(served=1, passed_on={})"
    assert torch_state() == before


def test_dropping_the_handle_changes_nothing(forwards):
    sdpa.enable()
    gc.collect()
    imported_before(**inputs((2, 5, 8)))
    assert len(forwards) == 1


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


@pytest.mark.families("tiled", "sm90")
def test_compiled_code_follows_the_switch(family, forwards):
    tensors = inputs((2, 2, 90, 64), dtype=torch.bfloat16, device=family.device)
    check, function = expectation(tensors), compiled(Attention())
    function(**tensors)
    with sdpa.enable() as handle:
        check(function)
        check(function)
    function(**tensors)
    assert len(forwards) == 2 and handle.served > 0 and not handle.passed_on


@pytest.mark.parametrize("case", ["dynamic", "inference_mode", "lower_right", "jagged"])
def test_compiled_calls_are_served(case, forwards):
    tensors = inputs((2, 2, 9, 8), (2, 2, 5, 8), grad=case != "inference_mode")
    function = compiled(lambda *a, **k: imported_before(*a, **k), dynamic=case == "dynamic")
    reference, options = math_backend, {"is_causal": True}
    if case == "lower_right":
        tensors = inputs((2, 2, 5, 8), (2, 2, 9, 8))
        options = {"attn_mask": causal_lower_right(5, 9)}
    if case == "jagged":
        tensors = inputs((11, 2, 8))
        function, reference = on_jagged(function, [4, 7])
    check = expectation(tensors, reference, **options)
    with sdpa.enable(), torch.inference_mode(case == "inference_mode"):
        check(function)
        with torch.compiler.set_stance("fail_on_recompile"):
            check(function)
    assert len(forwards) == 2


def test_compiled_calls_are_passed_on(forwards):
    check = expectation(inputs((1, 2, 5, 520)))
    with sdpa.enable() as handle:
        check(compiled(Attention()))
    assert set(handle.passed_on) == {"head size"} and not forwards


def assert_module_is_served(module, run, calls, family, forwards):
    """`run(module, x)` gives a tensor. torch's own 16-bit result sets the tolerance."""
    module = module.to(family.device, torch.bfloat16)
    x = torch.randn(3, 40, 128, dtype=torch.bfloat16, device=family.device)
    with torch.inference_mode(not module.training):
        exact, plain = run(copy.deepcopy(module).float(), x.float()).double(), run(module, x)
        with sdpa.enable() as handle:
            out = run(module, x)
    assert (handle.served, handle.passed_on, len(forwards)) == (calls, {}, calls)
    accuracy.assert_within(out=(out, exact, accuracy.bound(exact, plain, torch.bfloat16)))


def module_masks(kind, device):
    """The mask and the key padding of torch's modules, in which True hides a key."""
    token = torch.arange(40, device=device)
    padding = token >= torch.tensor([[40], [17], [33]], device=device)
    future = token > token[:, None] if kind in ("mask", "both") else None
    return future, padding if kind in ("padding", "both") else None


@pytest.mark.families("tiled", "sm90")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", ["none", "padding", "mask", "both"])
def test_multihead_attention(family, forwards, kind, training):
    mask, padding = module_masks(kind, family.device)

    def run(module, x):
        return module(x, x, x, padding, need_weights=False, attn_mask=mask)[0]

    module = nn.MultiheadAttention(128, 2, batch_first=True).train(training)
    nn.init.normal_(module.in_proj_bias)
    assert_module_is_served(module, run, 1, family, forwards)


@pytest.mark.families("tiled", "sm90")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", ["none", "padding", "both"])
def test_transformer_encoder(family, forwards, kind, training):
    """In inference, padding alone makes the encoder pass nested tensors to its layers."""
    masks = module_masks(kind, family.device)
    layer = nn.TransformerEncoderLayer(128, 2, 64, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).train(training)
    assert_module_is_served(encoder, lambda module, x: module(x, *masks), 2, family, forwards)
    assert (forwards[0].cu_seqlens_q is not None) == (kind == "padding" and not training)


@torch.no_grad()
def test_multihead_attention_that_returns_its_weights_stays_with_torch(forwards):
    module, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.randn(2, 5, 16)
    expected = module(x, x, x)
    with sdpa.enable() as handle:
        torch.testing.assert_close(module(x, x, x), expected, rtol=0, atol=0)
    assert (handle.passed_on, forwards) == ({"need_weights": 1}, [])
