"""A number may come as a 0-d tensor or from numpy, and a pair as a tensor or an array of two."""

import numpy as np
import pytest
import torch
from support.accuracy import assert_identical
from support.inference import cached

import flashattn_ext as fae

BF16 = torch.bfloat16

FORMS = {
    "tensor": lambda value, device: torch.tensor(value, device=device),
    "cpu tensor": lambda value, _: torch.tensor(value),
    "numpy scalar": lambda value, _: np.array(value)[()],
    "numpy array": lambda value, _: np.array(value),
}
# float32 holds these exactly.
OPTIONS = {
    "dropout_p": 0.25,
    "softmax_scale": 0.1875,
    "softcap": 3.0,
    "causal": True,
    "deterministic": True,
    "window_size": (9, 0),
    "attention_chunk": 16,
    "num_splits": 1,
    "max_seqlen_q": 30,
    "max_seqlen_k": 30,
}


@pytest.mark.simulated
@pytest.mark.families("tiled", "sm90")
@pytest.mark.parametrize("form", FORMS)
class TestAccepted:
    @pytest.fixture
    def convert(self, family, form):
        return lambda value: FORMS[form](value, family.device)

    def test_every_option(self, family, convert):
        call = family.packed(BF16, [30, 20], **OPTIONS)
        torch.manual_seed(0)
        expected = call.check()
        torch.manual_seed(0)
        assert_identical(
            call.replace(**{n: convert(x) for n, x in OPTIONS.items()}).run(), expected
        )

    def test_the_sides_of_a_window(self, family, convert):
        call = family.dense(BF16, 30, window_size=(-1, 3))
        converted = call.replace(window_size=(convert(-1), convert(3)))
        assert_identical(converted.run(backward=False), call.check(backward=False))

    @pytest.mark.parametrize("length", [20, -1])
    def test_cache_seqlens(self, family, convert, length):
        call = cached(family, BF16, 2, [20, 20], new=2).replace(cache_seqlens=length)
        converted = call.copy().replace(cache_seqlens=convert(length))
        assert_identical(converted.run(), call.run())
        assert_identical(converted.caches(), call.caches())

    def test_the_quantisers_options(self, family, convert):
        qkv = family.dense(BF16, 30).qkv
        q, *_ = fae.quantize_fp8(*qkv, seed=convert(2**40), hadamard=convert(True))
        assert_identical({"q": q.float()}, {"q": fae.quantize_fp8(*qkv, seed=2**40)[0].float()})


@pytest.mark.families("tiled")
@pytest.mark.parametrize("form", FORMS)
def test_a_compiled_call_follows_their_values(family, form):
    torch.compiler.reset()
    qkv, compiled = family.dense(BF16, 30).qkv, torch.compile(fae.flash_attn_func, backend="eager")
    for options in ({"softmax_scale": x / 8, "window_size": (x, 0)} for x in (1, 3)):
        out = compiled(*qkv, **{n: FORMS[form](x, "cpu") for n, x in options.items()})
        assert_identical({"out": out}, {"out": fae.flash_attn_func(*qkv, **options)})


@pytest.mark.families("tiled")
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("softmax_scale", torch.ones(2)),
        ("softmax_scale", torch.tensor(torch.nan)),
        ("softcap", np.float32(-1)),
        ("attention_chunk", torch.tensor(1.5)),
        ("causal", torch.ones(2, dtype=torch.bool)),
        ("causal", np.ones(2)),
        ("window_size", torch.tensor(4)),
        ("window_size", torch.tensor([1, 2, 3])),
        ("window_size", torch.tensor([1.5, 2])),
        ("window_size", np.array([-2, 0])),
    ],
    ids=str,
)
def test_a_bad_value_is_named(family, name, value):
    with pytest.raises(ValueError, match=f"^{name}"):
        fae.flash_attn_func(*family.dense(BF16, 4).qkv, **{name: value})


@pytest.mark.families("tiled")
def test_the_gradient_of_a_learned_scale_is_not_dropped(family):
    call, scale = family.dense(BF16, 4, softmax_scale=0.5), torch.nn.Parameter(torch.tensor(0.5))
    with pytest.raises(NotImplementedError, match=r"^softmax_scale requires grad"):
        call.function(*call.qkv, softmax_scale=scale)
    with torch.no_grad():
        call.assert_accurate({"out": call.function(*call.qkv, softmax_scale=scale)})
