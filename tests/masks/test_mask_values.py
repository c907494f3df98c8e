"""Masks whose results are known in closed form, and masks that empty rows, columns and heads."""

import math

import pytest
import torch
from support import masks
from support.accuracy import assert_equal, assert_rounds_to
from support.calls import HEAD_SIZES
from support.masks import on_each_d64_kernel, on_each_gpu_kernel, on_each_kernel, with_forms

BF16 = torch.bfloat16

# One work tile in each pass; a few; and more than a GPU has SMs, so that a CTA takes several.
ONE_CTA = {"nq": 60, "nk": 64, "batch": 1, "heads": 1}
FEW_CTAS = {"nq": 270, "nk": 400, "batch": 1, "heads": 4, "kv_heads": 2}
MANY_CTAS = {"nq": 520, "nk": 630, "batch": 2, "heads": 28, "kv_heads": 14}


def ramp(family, dtype, n, heads=1, **options):
    return family.dense(dtype, n, batch=1, heads=heads, **options).ramp()


def with_grid(family, call, grid, block_size, form):
    if form == "blocks":
        return masks.with_blocks(family, call, grid, block_size)
    dense = masks.spread(grid, block_size, *call.scores_shape[2:])
    return masks.DENSE_FORMS[form](family, call, dense)


def heads_for(family, ctas):
    """At 512 tokens, 40 heads make more work tiles than a GPU has SMs."""
    return 1 if ctas == "few" else 40 if family.device.type == "cuda" else 3


@pytest.mark.sweep(form=("blocks", "bool", "from_dense"), ctas=("few", "many"))
def test_diagonal_blocks(family, dtype, form, ctas):
    call = ramp(family, dtype, 512, heads_for(family, ctas), deterministic=form == "bool")
    results = with_grid(family, call, torch.eye(4).bool()[None, None], 128, form).check()
    means = torch.tensor([64.5, 192.5, 320.5, 448.5]).repeat_interleave(128)
    assert_rounds_to(results["out"], means[:, None, None])
    assert_rounds_to(results["lse"], math.log(128), "lse")


@pytest.mark.sweep(form=("blocks", "bool", "from_dense"), ctas=("few", "many"))
def test_only_the_first_64_keys(family, dtype, form, ctas):
    call = ramp(family, dtype, 512, heads_for(family, ctas), deterministic=form == "blocks")
    grid = (torch.arange(8) == 0).expand(1, 1, 8, 8)
    results = with_grid(family, call, grid, 64, form).check()
    assert_rounds_to(results["out"], 32.5)
    assert_equal(results["dv"][:, 64:], 0, "dv")


@on_each_kernel
@pytest.mark.sweep(d=(32, *HEAD_SIZES), form=("from_dense", "ranges"), deterministic=(False, True))
def test_dv_under_a_causal_block_mask(family, dtype, d, form, deterministic):
    call = ramp(family, dtype, 512, d=d, deterministic=deterministic)
    call.dout.fill_(1)
    dv = masks.with_causal_mask(family, call, form).run()["dv"]
    assert_rounds_to(dv[:, 0], sum(1 / n for n in range(1, 513)), "dv")  # 6.8165
    assert_rounds_to(dv[:, 511] * 512, 1, "dv")


def hidden_rows(b, h, i, j):
    return (i % 7 != 3) & (i // 128 != 1)


def hidden_columns(b, h, i, j):
    return (j % 7 != 3) & (j // 128 != 1)


def hidden_heads(b, h, i, j):
    """Under GQA, some groups lose one head, and some lose both."""
    return (h + 2 * b) % 4 == 3


def a_global_key(b, h, i, j):
    return (j == 41) | (i // 32 == j // 32)


def gaps(b, h, i, j):
    return (i // 128 + j // 128) % 2 == 0


def a_band_per_head(b, h, i, j):
    return (j - i - 90 * (h % 4)).abs() < 30


def everything(b, h, i, j):
    return i + j >= 0


def nothing(b, h, i, j):
    return i + j < 0


RULES = (
    *(hidden_rows, hidden_columns, hidden_heads, a_global_key, gaps, a_band_per_head),
    *(everything, nothing),
)


def check_rule(family, dtype, rule, sizes, deterministic):
    call = family.dense(dtype, **sizes, deterministic=deterministic)
    b, h, i, j = torch.meshgrid(*map(torch.arange, call.scores_shape), indexing="ij")
    mask = rule(b[:, :1, :1, :1], h[:1, :, :1, :1], i[:1, :1, :, :1], j[:1, :1, :1])
    call = masks.with_bool(family, call, mask)
    results = call.check()

    seen = call.options["attn_mask"].expand(call.scores_shape)
    empty_rows = ~seen.any(dim=3).transpose(1, 2)
    unseen_keys = ~seen.any(dim=2).unflatten(1, (call.k.shape[2], -1)).any(dim=2).transpose(1, 2)
    for name in ("out", "dq", "dk", "dv"):
        hidden = empty_rows if name in ("out", "dq") else unseen_keys
        assert_equal(results[name] * hidden[..., None], 0, name)


@on_each_d64_kernel
@pytest.mark.sweep(rule=RULES, deterministic=(False, True))
def test_with_one_cta(family, dtype, rule, deterministic):
    check_rule(family, dtype, rule, ONE_CTA, deterministic)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_with_a_few_ctas(family, rule, deterministic):
    check_rule(family, BF16, rule, FEW_CTAS, deterministic)


@on_each_gpu_kernel
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_with_many_ctas(family, rule, deterministic):
    check_rule(
        family, torch.float16, rule, FEW_CTAS if family.simulator else MANY_CTAS, deterministic
    )


@on_each_d64_kernel
@pytest.mark.parametrize("key", [0, 200, 332])
def test_a_lone_key_gives_its_value_exactly(family, key):
    call = family.dense(BF16, 150, 333, batch=1, heads=2)
    call = masks.with_bool(family, call, torch.arange(333) == key)
    out = call.check(identical_keys=True)["out"]
    assert_equal(out, call.v[:, key : key + 1], "out")


@on_each_kernel
@pytest.mark.parametrize(("nq", "nk"), [(0, 70), (70, 0)])
def test_no_queries_or_no_keys(family, nq, nk):
    call = family.dense(BF16, nq, nk)
    call = masks.with_bool(family, call, torch.ones(nq, nk, dtype=torch.bool))
    masks.with_bias(family, call, "1HQK", masks.contiguous).check()


@on_each_kernel
class TestNaNInSkippedTiles:
    """The results are held to those of the call before NaN was put in."""

    axes = pytest.mark.sweep(
        form=("blocks", "bool", "from_dense", "ranges"),
        d=(64, 128, 256),
        bias=(None, "aligned", "float32"),
        deterministic=(False, True),
    )

    @staticmethod
    def call_and_results(family, dtype, tiles_of_rows, form, d, bias, deterministic):
        """Each 64 queries see one tile of 128 keys, or for -1 none. Key tile 1 holds NaN."""
        options = {"batch": 1, "heads": 2, "kv_heads": 1, "d": d, "deterministic": deterministic}
        call = family.dense(dtype, 64 * len(tiles_of_rows) - 9, 370, **options)
        tiles = torch.tensor(tiles_of_rows)
        if form == "ranges":
            begin = 128 * tiles.repeat_interleave(64)[None, :-9]
            call = masks.with_ranges(family, call, begin, begin + 128)
        else:
            grid = (tiles[:, None] == torch.arange(3))[None, None]
            call = with_grid(family, call, grid, (64, 128), form)
        call = with_forms(family, call, bias=bias)
        k, v = call.k.clone(), call.v.clone()
        k[:, 128:256] = v[:, 128:256] = math.nan
        return call, call.replace(k=k, v=v).run()

    @axes
    def test_that_no_query_sees(self, family, dtype, form, d, bias, deterministic):
        tiles = (0, -1, -1, -1, -1, 2, 2)
        call, results = self.call_and_results(family, dtype, tiles, form, d, bias, deterministic)
        call.assert_accurate(results)

    @pytest.mark.parametrize("deterministic", [False, True])
    def test_between_the_ranges_of_neighbours(self, family, deterministic):
        """Only a query in the middle of its tile sees the last keys."""
        call = family.dense(BF16, 150, 370, batch=1, heads=2, deterministic=deterministic)
        begin = torch.where(torch.arange(150) % 64 == 9, 256, 0)[None]
        call = masks.with_ranges(family, call, begin, begin + 100)
        k, v = call.k.clone(), call.v.clone()
        k[:, 128:256] = v[:, 128:256] = math.nan
        call.assert_accurate(call.replace(k=k, v=v).run())

    @axes
    def test_that_other_queries_see(self, family, dtype, form, d, bias, deterministic):
        tiles = (-1, 0, 1, 1, 2, -1)
        call, results = self.call_and_results(family, dtype, tiles, form, d, bias, deterministic)
        assert results["out"][:, 128:256].isnan().all()
        expected = call.expected()
        for name, x in results.items():  # those queries, and those keys, are the 128 from 128 on
            axis = 2 if name in ("lse", "dbias") else 1
            x.narrow(axis, 128, 128).copy_(expected[name].narrow(axis, 128, 128))
        call.assert_accurate(results)
