"""A cache call repeats bit for bit. With batch_invariant, a row's bits depend on nothing else."""

import itertools

import pytest
import torch
from support import storage
from support.accuracy import assert_identical
from support.inference import MASKS, cached

import flashattn_ext as fae
from flashattn_ext.integrations.sdpa._flash_ops import flash_forward

BF16 = torch.bfloat16
LENGTH = 270

VARIANTS = {
    "causal": {},
    "d=128": {"d": 128},
    "sliding": MASKS["sliding"],
    "chunks": MASKS["chunks"],
    "score changes": {"softcap": 9.0, "alibi": "H", "sinks": True},
    "e4m3": {"e4m3": "kv", "descale": "one"},
}


def test_a_split_decode_repeats(family, dtype):
    call = cached(family, dtype, [1, 4, 40], [700, 130, 90], page_size=16, kv_heads=1, causal=True)
    first = call.check()
    for _ in range(9 if family.on_gpu else 1):
        assert_identical(call.run(), first)


@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_it_works_under_autograd(family, dtype, layout):
    family.single(layout, dtype, 150, 200, causal=True, batch_invariant=True).check()


@pytest.mark.gpu_families
def test_nan_in_v_reaches_the_same_rows_in_every_round_of_items(family):
    q, k, v = family.randn((3, 1, 128, 1, 256), BF16)
    v[:, 100] = torch.nan
    copies = (x.expand(300, -1, -1, -1) for x in (q, k, v))
    out = fae.flash_attn_func(*copies, causal=True, batch_invariant=True)
    assert out[0, 100:].isnan().all()
    assert_identical({"out": out}, {"out": out[:1].expand_as(out)})


@pytest.mark.gpu_families
@pytest.mark.simulated
def test_the_descale_of_a_later_block_changes_no_bit(family):
    call = cached(
        family, BF16, 32, [144], e4m3="kv", descale="block", causal=True, batch_invariant=True
    )
    call.options["v_descale"][..., 1] = 3.1 * call.options["v_descale"][..., 0]
    whole = call.check()
    step = call.on(q=call.q[:, 8:9]).replace(cache_seqlens=121).run()
    assert_identical(step, {"out": whole["out"][:, 8:9], "lse": whole["lse"][..., 8:9]})


def through_varlen_attn(q, k, v, offsets, lengths, table):
    """The call of the aten op that `varlen_attn(..., num_splits=1)` makes."""
    options = {"seqused_k": lengths, "block_table": table, "num_splits": 1}
    return flash_forward(q, k, v, offsets, None, len(q), 4096, 0.0, True, False, **options)[0]


@pytest.mark.families("sm90")
@pytest.mark.simulated
def test_torchs_varlen_attn_promises_it(family):
    """The last token of a prefill in a batch, and then that token alone as a decode step."""
    call = cached(family, BF16, [1, 70], [90, 600], page_size=16, causal=True)
    offsets, lengths, table = map(call.options.get, ("cu_seqlens_q", "seqused_k", "block_table"))
    last = call.q[-1:], call.k, call.v, family.offsets([1]), lengths[1:], table[1:]
    batched = through_varlen_attn(*call.qkv, offsets, lengths, table)
    call.assert_accurate({"out": batched})
    assert_identical({"out": through_varlen_attn(*last)}, {"out": batched[-1:]})


def assert_split_keys_give_the_bits_of_whole_ones(family, keys, **options):
    """A lone decode step is split at the segments. A large batch of prefills is not."""
    options = {"causal": True, "batch_invariant": True, "kv_heads": 1, "group": 3} | options
    chunk = cached(family, BF16, 70, [keys], page_size=16, **options)
    step = chunk.on(q=chunk.q[:, -1:])
    copies = family.simulator.sm_count if family.simulator else 1000
    batch = chunk.on(q=chunk.q.expand(copies, -1, -1, -1)).replace(
        block_table=chunk.options["block_table"].expand(copies, -1), cache_seqlens=keys
    )
    assert fae.explain(*step.qkv, **step.options).forward.splits > 1
    assert fae.explain(*batch.qkv, **batch.options).forward.splits == 1
    whole = batch.run()
    assert_identical(step.check(), {"out": whole["out"][:1, -1:], "lse": whole["lse"][:1, :, -1:]})
    assert_identical(chunk.run(), {"out": whole["out"][:1], "lse": whole["lse"][:1]})


@pytest.mark.gpu_families
@pytest.mark.simulated
def test_a_split_step_has_the_bits_of_a_whole_one(family):
    assert_split_keys_give_the_bits_of_whole_ones(family, 3100, sinks=True, group=2)


@pytest.mark.gpu_families
@pytest.mark.parametrize("keys", [4130, 35000])
@pytest.mark.parametrize(
    "options",
    [
        {"d": 128, "gain": 3},
        {"d": 256},
        {"window_size": (9500, 0)},
        VARIANTS["score changes"],
        VARIANTS["e4m3"],
    ],
    ids=["peaked", "d=256", "sliding", "score changes", "e4m3"],
)
def test_so_it_has_with_every_option(family, keys, options):
    assert_split_keys_give_the_bits_of_whole_ones(family, keys, **options)


@pytest.mark.gpu_families
@pytest.mark.parametrize("variant", VARIANTS)
class TestOneSequence:
    @pytest.fixture
    def call(self, family, variant):
        """The whole sequence, prefilled at once and alone."""
        options = {"causal": True, "batch_invariant": True, "kv_heads": 1} | VARIANTS[variant]
        return cached(family, BF16, LENGTH, [LENGTH], page_size=16, **options)

    def test_in_chunks_and_token_by_token(self, family, call):
        whole = call.check()
        cuts = [0, 1, 2, 70, 127, 128, 129, 135, 255, 256, 257, LENGTH]
        for begin, end in itertools.pairwise(cuts):
            step = call.on(q=call.q[:, begin:end]).replace(cache_seqlens=end).run()
            rows = {"out": whole["out"][:, begin:end], "lse": whole["lse"][..., begin:end]}
            assert_identical(step, rows)

    def test_in_a_batch_of_33(self, family, call):
        """The others are prefixes of it, and the bounds are loose."""
        alone = call.check()
        queries = [1, 0, 3] * 5 + [LENGTH] + [1] * 16 + [20]
        keys = [LENGTH if n == LENGTH else 20 + 7 * b for b, n in enumerate(queries)]
        options = {name: x for name, x in call.options.items() if name != "cache_seqlens"}
        options |= {"block_table": options["block_table"].expand(33, -1), "max_seqlen_q": 4096}
        q = torch.cat([call.q[0, :n] for n in queries])
        out, lse = fae.flash_attn_varlen_func(
            q,
            call.k,
            call.v,
            family.offsets(queries),
            seqused_k=family.ints(keys),
            return_lse=True,
            **options,
        )
        rows = slice(20, 20 + LENGTH)
        assert_identical({"out": out[None, rows], "lse": lse[None, :, rows]}, alone)

    @pytest.mark.parametrize("home", ["a larger cache", "pages of 1", "no cache"])
    def test_wherever_its_keys_lie(self, family, call, home):
        paged = call.check()
        places = storage.places(call.k, call.options, 0, 0, LENGTH)
        k, v = (x.view(torch.uint8)[places].view(x.dtype)[None] for x in (call.k, call.v))
        options = {
            n: x for n, x in call.options.items() if n not in ("block_table", "cache_seqlens")
        }
        function = fae.flash_attn_func if home == "no cache" else fae.flash_attn_with_kvcache
        if home == "a larger cache":
            options |= {"cache_leftpad": family.ints([37]), "cache_seqlens": 37 + LENGTH}
            rooms = [family.empty((1, 1000, *x.shape[2:]), x.dtype) for x in (k, v)]
            rooms[0][:, 37 : 37 + LENGTH], rooms[1][:, 37 : 37 + LENGTH] = k, v
            k, v = rooms
        elif home == "pages of 1":
            options["block_table"] = family.ints([list(range(LENGTH))])
            k, v = k.transpose(0, 1), v.transpose(0, 1)
        out, lse = function(call.q, k, v, return_lse=True, **options)
        assert_identical({"out": out, "lse": lse}, paged)
