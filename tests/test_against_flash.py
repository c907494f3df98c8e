"""The second accuracy rule: on the scores of real models, we are as accurate as FlashAttention.

For out, dq, dk and dv, the RMS error against float64 is at most 1.15 times that of torch's flash
backend, plus 1e-5. The first rule (support/accuracy.py) misses what this one finds, because plain
attention in 16 bits is itself poor on such scores.
"""

import pytest
import torch
from support.scores import with_copying_head, with_sink
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import flashattn_ext

TOKENS = 2048
PLACES = {"first": 0, "middle": TOKENS // 2, "last": TOKENS - 1}
LEADS = (7, 10, 13, 16, 20, 24)

pytestmark = pytest.mark.gpu_families


@pytest.fixture(autouse=True)
def needs_the_flash_backend(family):
    if family.simulator:
        pytest.skip("torch's flash backend needs a GPU")


def flash(q, k, v, causal=False):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        out = scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal, enable_gqa=True
        )
    return out.transpose(1, 2), out.new_empty(0)


def assert_as_accurate_as_flash(call, ours=None):
    __tracebackhide__ = True
    ours = call.run() if ours is None else ours
    backward = "dq" in ours
    exact, theirs = call.expected(backward), call.differentiate(flash, backward)
    errors = {
        name: [float((x[name] - exact[name]).square().mean().sqrt()) for x in (ours, theirs)]
        for name in ours.keys() - {"lse"}
    }
    worse = {name: pair for name, pair in errors.items() if not pair[0] <= 1.15 * pair[1] + 1e-5}
    assert not worse, f"our RMS error, and flash's: {worse}"


def square(family, dtype, d=128, causal=True):
    return family.dense(dtype, TOKENS, batch=1, heads=2, d=d, causal=causal)


@pytest.mark.parametrize("gain", [1, 1.5, 2, 4, 16, 64])
def test_peaked_rows(family, dtype, gain):
    call = square(family, dtype)
    call.q *= gain
    assert_as_accurate_as_flash(call)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("lead", LEADS)
def test_a_sink(family, dtype, lead, place):
    assert_as_accurate_as_flash(with_sink(square(family, dtype), PLACES[place], lead))


def test_a_copying_head(family, dtype):
    assert_as_accurate_as_flash(with_copying_head(square(family, dtype), family.generator))


@pytest.mark.parametrize("gain", [30, 100])
def test_huge_scores(family, dtype, gain):
    call = family.dense(dtype, 256, batch=1, heads=2, causal=True)
    call.q *= gain
    call.k.copy_(call.q)
    assert_as_accurate_as_flash(call)


@pytest.mark.sweep(
    d=(64, 96, 192, 256), causal=(False, True), scores=("peaked", "first", "middle", "last")
)
def test_other_head_sizes_and_no_mask(family, dtype, d, causal, scores):
    call = square(family, dtype, d, causal)
    if scores == "peaked":
        call.q *= 4
    else:
        with_sink(call, PLACES[scores], 13)
    assert_as_accurate_as_flash(call)


@pytest.mark.parametrize("scores", ["peaked", *PLACES])
@pytest.mark.parametrize("queries", [4, 300], ids=["decode", "prefill"])
def test_over_a_cache(family, dtype, queries, scores):
    call = family.dense(dtype, queries, TOKENS, batch=4, heads=8, kv_heads=2, d=128)
    if scores == "peaked":
        call.q *= 4
    else:
        with_sink(call, PLACES[scores], 13)
    assert_as_accurate_as_flash(call, {"out": flashattn_ext.flash_attn_with_kvcache(*call.qkv)})


def test_a_key_that_takes_all_weight_gives_its_value_exactly(family, dtype):
    call = with_sink(square(family, dtype), 0, 40)
    assert torch.equal(call.run(backward=False)["out"], call.v[:, :1].expand_as(call.v))
