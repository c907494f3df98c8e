"""The public functions: their signatures, what they return, and the stacked-tensor forms."""

import inspect

import pytest
import torch

import flashattn_ext as fae

BF16 = torch.bfloat16

OPTIONS = {
    "dropout_p": 0.0,
    "softmax_scale": None,
    "causal": False,
    "window_size": (-1, -1),
    "softcap": 0.0,
    "alibi_slopes": None,
    "deterministic": False,
    "return_attn_probs": False,
}
KEYWORDS = {
    "return_lse": False,
    "out": None,
    "sinks": None,
    "seqused_q": None,
    "seqused_k": None,
    "attention_chunk": 0,
    "q_descale": None,
    "k_descale": None,
    "v_descale": None,
    "fp8": False,
    "num_splits": 0,
    "batch_invariant": False,
    "qv": None,
}
CACHE_MASKS = {"tree_mask": None, "key_ranges": None}
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
LEADING = {
    "flash_attn_func": "q k v",
    "flash_attn_qkvpacked_func": "qkv",
    "flash_attn_kvpacked_func": "q kv",
    "flash_attn_varlen_func": f"q k v {LENGTHS}",
    "flash_attn_varlen_qkvpacked_func": "qkv cu_seqlens max_seqlen",
    "flash_attn_varlen_kvpacked_func": f"q kv {LENGTHS}",
}
FEATURES = {"causal": True, "window_size": (50, 0), "softcap": 9.0, "alibi": "H", "sinks": True}


@pytest.mark.parametrize("name", LEADING)
def test_signatures_follow_flash_attention_2(name):
    """Callers pass these by position, and libraries inspect them."""
    parameters = inspect.signature(getattr(fae, name)).parameters
    positional = [n for n, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD]
    paging = ["block_table"] if name == "flash_attn_varlen_func" else []
    assert positional == [*LEADING[name].split(), *OPTIONS, *paging]
    assert {n: parameters[n].default for n in OPTIONS} == OPTIONS
    keywords = KEYWORDS if "varlen" in name else KEYWORDS | {"attn_mask": None, "attn_bias": None}
    if paging:
        keywords = keywords | CACHE_MASKS
    assert {n: p.default for n, p in parameters.items() if p.kind == p.KEYWORD_ONLY} == keywords


def test_the_cache_signature_follows_flash_attention_2():
    parameters = inspect.signature(fae.flash_attn_with_kvcache).parameters
    tensors = "k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table"
    options = dict.fromkeys(tensors.split()) | {
        "softmax_scale": None,
        "causal": False,
        "window_size": (-1, -1),
        "softcap": 0.0,
        "rotary_interleaved": True,
        "alibi_slopes": None,
        "num_splits": 0,
        "return_softmax_lse": False,
    }
    positional = [n for n, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert positional == ["q", "k_cache", "v_cache", *options]
    varlen = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k_new", "max_seqlen_q", "max_seqlen_k"])
    keywords = KEYWORDS | CACHE_MASKS | varlen
    assert {n: p.default for n, p in list(parameters.items())[3:]} == options | keywords


def test_the_default_result_is_out_alone(family, dtype):
    call = family.dense(dtype, 70, 90)
    call.assert_accurate({"out": fae.flash_attn_func(*call.qkv)})


def test_qkvpacked(family, dtype):
    call = family.dense(dtype, 150, heads=8, **FEATURES)

    def attend(q, k, v, **options):
        return fae.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), return_lse=True, **options)

    call.assert_accurate(call.differentiate(attend))


def test_kvpacked(family, dtype):
    call = family.dense(dtype, 150, 200, heads=8, kv_heads=2, **FEATURES)

    def attend(q, k, v, **options):
        return fae.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), return_lse=True, **options)

    call.assert_accurate(call.differentiate(attend))


def test_varlen_qkvpacked(family, dtype):
    call = family.packed(dtype, [150, 0, 33], heads=8, **FEATURES)

    def attend(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
        qkv = torch.stack([q, k, v], 1)
        function = fae.flash_attn_varlen_qkvpacked_func
        return function(qkv, cu_seqlens_q, max_seqlen_q, return_lse=True, **options)

    call.assert_accurate(call.differentiate(attend))


def test_varlen_kvpacked(family, dtype):
    call = family.packed(dtype, [150, 0, 33], [70, 5, 200], heads=8, kv_heads=2, **FEATURES)

    def attend(q, k, v, **options):
        kv = torch.stack([k, v], 1)
        return fae.flash_attn_varlen_kvpacked_func(q, kv, return_lse=True, **options)

    call.assert_accurate(call.differentiate(attend))


@pytest.mark.parametrize("d", [59, 64, (192, 128)], ids=str)
@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_out_is_filled_and_returned(family, dtype, layout, d):
    call = family.single(layout, dtype, 150, 70, d=d, causal=True)
    buffer = family.empty(call.dout.shape, dtype)
    out, lse = call.function(*call.qkv, out=buffer, return_lse=True, **call.options)
    assert out is buffer
    call.assert_accurate({"out": out, "lse": lse})


def test_attn_probs_are_empty_without_dropout(family):
    call = family.dense(BF16, 70, 90)
    out, lse, probs = fae.flash_attn_func(*call.qkv, return_attn_probs=True)
    call.assert_accurate({"out": out, "lse": lse})
    assert probs.numel() == 0


def test_attn_probs_carry_the_dropout_mask_in_their_sign(family):
    call = family.dense(BF16, 70, 90, dropout_p=0.5)
    out, lse, probs = fae.flash_attn_func(*call.qkv, dropout_p=0.5, return_attn_probs=True)
    assert probs.shape == (2, 4, 70, 90)
    call.keep = ~probs.signbit()
    call.assert_accurate({"out": out, "lse": lse})


@pytest.mark.sweep(
    queries=(1, 5, 16),
    d=(40, 128, (192, 128)),
    kv_heads=(1, 4),
    option=("causal", "window_size", "softcap", "alibi", "sinks"),
)
def test_few_queries_over_many_keys(family, dtype, queries, d, kv_heads, option):
    """On the GPU the decode kernel finds out, and the lse that backward reads."""
    values = {"causal": True, "window_size": (300, 2), "softcap": 5.0, "alibi": "BH", "sinks": True}
    family.dense(dtype, queries, 700, kv_heads=kv_heads, d=d, **{option: values[option]}).check()


@pytest.mark.parametrize("num_splits", [1, 2, 64])
def test_num_splits_is_only_an_upper_bound(family, num_splits):
    family.dense(BF16, 3, 600, num_splits=num_splits, window_size=(100, 0)).check()


@pytest.mark.families("tiled")
def test_float64_on_the_cpu(family):
    options = {"heads": 4, "kv_heads": 2, **FEATURES}
    call = family.packed(torch.float64, [150, 33], [70, 200], **options)
    results, expected = call.run(), call.expected()
    torch.testing.assert_close(results, expected, check_dtype=False, atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(results["out"], expected["out"], atol=1e-12, rtol=1e-12)


@pytest.mark.families("tiled")
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True, "alibi": "H"}, {"window_size": (700, 100), "dropout_p": 0.1}],
    ids=["full", "causal", "window"],
)
def test_many_blocks_on_the_cpu(family, options):
    """The tiled path's blocks are far larger than the kernels' tiles."""
    family.dense(torch.float32, 1300, 2100, batch=1, heads=2, d=16, **options).check()
