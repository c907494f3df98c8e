"""Masks and biases too large for the reference, and the memory that they take. These need a GPU."""

import itertools
import math

import pytest
import torch
from support import masks
from support.accuracy import assert_equal
from support.memory import (
    FIXED_BYTES,
    backward_allowance,
    extra_bytes_of_each_pass,
    extra_gpu_bytes,
)

import flashattn_ext
from flashattn_ext import attention_backward, attention_forward

BF16 = torch.bfloat16
MILLION = 2**20

pytestmark = masks.on_each_gpu_kernel
on_each_architecture = pytest.mark.families("sm90", "sm80")  # tile sizes do not change offsets


def run(call):
    """`Call.run` without its copies of the inputs."""
    return call.differentiate(lambda **arguments: call.function(**arguments, return_lse=True))


def check_document(call, results, tokens, **options):
    """These tokens of a square call see only one another, as `options` say."""
    tensors = {name: getattr(call, name)[:, tokens] for name in ("q", "k", "v", "dout")}
    sliced = {name: results[name][:, tokens] for name in ("out", "dq", "dk", "dv")}
    sliced["lse"] = results["lse"][..., tokens]
    if "dbias" in results:
        sliced["dbias"] = results["dbias"][..., tokens, tokens]
    call.replace(**tensors, **options).assert_accurate(sliced)


@pytest.mark.big
@on_each_architecture
@pytest.mark.parametrize("kind", ["mask", "transposed mask", "bias", "transposed bias"])
def test_more_than_2_31_elements(family, kind):
    """Only the first and the last corner keep any key."""
    n, corners = 46600, (slice(200), slice(-200, None))
    is_mask = kind.endswith("mask")
    name = "attn_mask" if is_mask else "attn_bias"
    whole = family.empty((1, 1, n, n), torch.bool if is_mask else BF16)
    whole.fill_(False if is_mask else -math.inf)
    whole = whole.mT if kind.startswith("transposed") else whole
    for corner in corners:
        values = masks.patchy((200, 200)) if is_mask else torch.randn(200, 200)
        whole[0, 0, corner, corner] = values.to(family.device)

    call = family.dense(BF16, n, batch=1, heads=1, **{name: whole})
    results = run(call)
    for corner in corners:
        check_document(call, results, corner, **{name: whole[..., corner, corner]})
    for result in ("out", "dq", "dk", "dv"):
        assert_equal(results[result][:, 200:-200], 0, result)
    if not is_mask:
        assert [float(x) for x in results["dbias"][0, 0, 200:-200].aminmax()] == [0, 0]


@pytest.mark.big
@on_each_architecture
@pytest.mark.parametrize("axis", range(4), ids=["batch", "heads", "queries", "keys"])
def test_small_views_with_offsets_past_2_31(family, axis):
    def far_apart(x):
        strides = list(x.stride())
        strides[axis] = (2**31 // (x.shape[axis] - 1) // 16 + x.numel()) * 16
        buffer = family.empty((strides[axis] * (x.shape[axis] - 1) + x.numel(),), x.dtype)
        return buffer.as_strided(x.shape, strides).copy_(x)

    call = masks.with_forms(family, family.dense(BF16, 130, 144, heads=3), "bool", "aligned")
    views = {name: far_apart(call.options[name]) for name in ("attn_mask", "attn_bias")}
    call.assert_accurate(run(call.replace(**views)))


@pytest.mark.big
@pytest.mark.unguarded
def test_documents_in_a_million_tokens(family):
    lengths = [700, 37, 2048, 1311] * 256
    offsets = [0, *itertools.accumulate(lengths)]
    starts, repeats = (torch.tensor(x, device=family.device) for x in (offsets[:-1], lengths))
    begin = starts.repeat_interleave(repeats).int()[None]
    end = torch.arange(1, MILLION + 1, dtype=torch.int32, device=family.device)[None]

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mask = flashattn_ext.BlockMask.from_ranges(begin, end, MILLION)
    assert torch.cuda.max_memory_allocated() - before <= 64 << 20

    call = family.dense(BF16, MILLION, batch=1, heads=1)
    results = run(call.masked(mask))
    for document in (0, 1, 66, 515, 1022, 1023):
        check_document(call, results, slice(*offsets[document : document + 2]), causal=True)


@pytest.mark.big
@pytest.mark.parametrize("bias", [None, BF16, torch.float32], ids=str)
def test_no_drift_over_a_million_keys(family, bias):
    """Tensor cores truncate their sums, which only the promotion of long sums makes up for."""
    call = family.dense(BF16, 64, MILLION, batch=1, heads=1, d=128)
    call.v += 1 + torch.rand(128, device=family.device)  # or all of out would round to 1
    call = masks.with_blocks(family, call, (torch.arange(8192) % 8 != 3).view(1, 1, 1, -1), 128)
    if bias:
        call = call.replace(attn_bias=family.randn((1, 1, 64, MILLION), bias))
    out, exact = call.run(backward=False)["out"], call.expected(backward=False)["out"]
    assert abs((out - exact).mean() / exact.mean()) < 1e-3


@pytest.mark.unguarded
class TestBroadcastAxesTakeNoMemory:
    """A 16-bit value for each score would take 2 GiB, and two bits for each 256 MiB."""

    @pytest.fixture
    def call(self, family):
        return family.dense(BF16, 4096, batch=8, heads=8, d=32)

    @pytest.mark.parametrize("expand", [False, True])
    @pytest.mark.parametrize("axes", ["11QK", "B11K"])
    def test_of_a_mask(self, family, call, axes, expand):
        mask = torch.rand(masks.shape_of(call, axes), device=family.device) < 0.5
        call = call.masked(mask.expand(call.scores_shape) if expand else mask)
        forward, backward = extra_bytes_of_each_pass(call)
        assert forward <= FIXED_BYTES
        assert backward <= backward_allowance(call.q) + FIXED_BYTES

    @pytest.mark.parametrize("axes", ["11QK", "1H1K", "BHQ1"])
    def test_of_a_bias_and_its_gradient(self, family, call, axes):
        bias = family.randn(masks.shape_of(call, axes), BF16)
        dbias = family.empty(bias.shape, BF16)
        expanded = bias.expand(call.scores_shape)
        forward, (out, lse, _) = extra_gpu_bytes(
            lambda: attention_forward(*call.qkv, attn_bias=expanded)
        )
        backward, _ = extra_gpu_bytes(
            lambda: attention_backward(call.dout, *call.qkv, out, lse, attn_bias=bias, dbias=dbias)
        )
        assert forward <= FIXED_BYTES
        assert backward <= backward_allowance(call.q) + FIXED_BYTES
        assert dbias.isfinite().all()
