"""Appending to a KV cache. `check` holds every slot of the caches to the reference, bit for bit."""

import pytest
import torch
from support import storage
from support.accuracy import assert_equal, assert_identical, assert_within
from support.inference import MASKS, cached

from flashattn_ext import flash_attn_with_kvcache

BF16 = torch.bfloat16

LAYOUTS = {
    "rows": {},
    "chosen rows": {"cache_batch_idx": [2, 0]},
    "left padding": {"cache_leftpad": [7, 0]},
    "pages of 1": {"page_size": 1},
    "pages of 16": {"page_size": 16},
    "chosen, padded pages": {"page_size": 16, "cache_batch_idx": [2, 0], "cache_leftpad": [7, 0]},
}


@pytest.mark.smoke
@pytest.mark.memcheck
@pytest.mark.simulated
def test_one_decode_step(family):
    cached(family, BF16, 1, [47, 48], page_size=16, new=1, rotary=32, spare=0).check()


@pytest.mark.sweep(layout=LAYOUTS, before=(0, 10), num_splits=(0, 1, 2, 64))
def test_prefill_and_three_steps_match_one_causal_call(family, dtype, layout, before, num_splits):
    """After 10 keys, the steps cross the edge of a page of 16."""
    options = LAYOUTS[layout] | {"causal": True, "num_splits": num_splits}
    call = cached(family, dtype, 8, [before, 0], new=8, **options)
    whole, outs = call.after_append(), []
    for tokens in (slice(0, 5), slice(5, 6), slice(6, 7), slice(7, 8)):
        step = {name: call.options[name][:, tokens] for name in "kv"}
        step["cache_seqlens"] = call.options["cache_seqlens"] + tokens.start
        outs.append(call.on(q=call.q[:, tokens]).replace(**step).check()["out"])
    assert_identical(call.caches(), whole.caches())
    whole.assert_accurate({"out": torch.cat(outs, dim=1)})


@pytest.mark.sweep(
    layout=LAYOUTS, counts=((1, 1), (3, 5), (5, 2), (70, 70)), d=(8, 40, (192, 128), 256)
)
def test_shapes(family, dtype, layout, counts, d):
    queries, new = counts
    cached(family, dtype, queries, [61, 0], new=new, d=d, spare=0, **LAYOUTS[layout]).check()


@pytest.mark.sweep(
    interleaved=(True, False),
    mask=MASKS,
    channels=((16, 40), (48, 64), (128, 128)),
    layout=LAYOUTS,
    queries=(3, 40),
)
def test_rotary(family, dtype, interleaved, mask, channels, layout, queries):
    options = {"rotary": channels[0], "d": channels[1], "rotary_interleaved": interleaved}
    cached(
        family, dtype, queries, [46, 0], new=3, **options, **MASKS[mask], **LAYOUTS[layout]
    ).check()


@pytest.mark.memcheck
@pytest.mark.families("tiled", "sm80-99k")
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("rotary", "d"), [(2, 8), (6, 8), (20, 64), (24, 24), (62, 64), (250, 256)]
)
def test_rotary_of_any_even_width(family, interleaved, rotary, d):
    options = {"rotary": rotary, "d": d, "rotary_interleaved": interleaved, "causal": True}
    cached(family, BF16, 3, [46, 0], new=3, **options).check()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.simulated
def test_queries_advance_only_under_a_mask(family, causal):
    """Half a turn at every position after the first: a query that advances changes its sign."""
    call = cached(family, BF16, 3, [20], new=3, rotary=64, causal=causal)
    call.options["rotary_sin"].zero_()
    call.options["rotary_cos"].fill_(1)[21:] = -1
    results, q = call.run(), call.q.clone()
    if causal:
        q[:, 1:] *= -1
    options = {"cache_seqlens": 23, "causal": causal}
    out = flash_attn_with_kvcache(q, call.k, call.v, **options)
    assert_equal(results["out"], out, "out")


def test_float32_tables_are_not_rounded(family, dtype):
    call = cached(family, dtype, 1, [0], new=30, rotary=64)
    angles = family.randn(call.options["rotary_cos"].shape, torch.float32, 3)
    call.replace(rotary_cos=angles.cos(), rotary_sin=angles.sin()).run()
    tables = (angles[:30].cos().cpu(), angles[:30].sin().cpu())
    exact = storage.rotate(call.options["k"][0].double().cpu(), *tables, interleaved=True)
    one_rounding = torch.finfo(dtype).eps / 2 * exact.abs() + 1e-6
    assert_within(k_cache=(call.k[0, :30].cpu(), exact, one_rounding))


def test_tables_that_just_suffice(family):
    call = cached(family, BF16, 3, [20, 5], new=3, rotary=32, causal=True)
    call.replace(**{n: call.options[n][:23] for n in ("rotary_cos", "rotary_sin")}).check()


def test_an_int_for_cache_seqlens(family):
    cached(family, BF16, 2, [30, 30], new=2, rotary=16).replace(cache_seqlens=30).check()


@pytest.mark.parametrize("keys", [[], [30, 0]], ids=str)
def test_no_new_tokens(family, keys):
    call = cached(family, BF16, 2, keys, new=1, rotary=16)
    call.replace(k=call.options["k"][:, :0], v=call.options["v"][:, :0]).check()


def test_no_queries(family):
    cached(family, BF16, 0, [30, 0], new=4, rotary=16).check()


def test_autograd_sees_the_write(family):
    call = cached(family, BF16, 1, [30], new=1, spare=0)
    loss = (torch.ones((), device=family.device, requires_grad=True) * call.k).sum()
    call.run()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
