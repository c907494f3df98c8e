"""Which calls get the kernels for short sequences. No GPU is needed."""

import itertools

import pytest
import torch
from support.build import needs_build, skip_unless_built_for
from support.calls import HALF_DTYPES, KERNEL_HEAD_SIZES

from flashattn_ext import explain
from flashattn_ext._backends.cuda import extension

pytestmark = needs_build

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def built_for_hopper(monkeypatch):
    skip_unless_built_for(90)
    monkeypatch.delenv("FLASHATTN_EXT_KERNELS", raising=False)


def unallocated(dtype, *shape):
    return torch.empty((), dtype=dtype).expand(shape)


def plans(layout, batch, queries, keys, heads=(8, 2), d=(64, 64), dtype=BF16, **options):
    """A packed call has these lengths as its means."""
    q_rows, k_rows = (batch, queries), (batch, keys)
    if layout == "packed":
        q_rows, k_rows = (batch * queries,), (batch * keys,)
        offsets = unallocated(torch.int32, batch + 1)
        options = {"max_seqlen_q": queries, "max_seqlen_k": keys} | options
        options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    elif layout == "paged":
        k_rows = (99, 16)
        options["block_table"] = unallocated(torch.int32, batch, -(-keys // 16))
        options["cache_seqlens"] = unallocated(torch.int32, batch)
    q = unallocated(dtype, *q_rows, heads[0], d[0])
    k, v = (unallocated(dtype, *k_rows, heads[1], size) for size in d)
    return explain(q, k, v, **{"compute_capability": 90} | options)


def plan(*arguments, **options):
    return plans(*arguments, **options).forward


def is_short(*arguments, **options):
    return "_short_" in plan(*arguments, **options).kernel


@pytest.mark.parametrize("capability", [80, 86, 90, 120])
@pytest.mark.parametrize("layout", ["dense", "packed", "paged"])
def test_a_short_call_needs_no_workspace(capability, layout):
    skip_unless_built_for(capability)
    chosen = plan(layout, 4, 20, 50, compute_capability=capability)
    assert chosen.kernel.startswith("sm80_short_")
    assert (chosen.splits, chosen.workspace_bytes) == (1, 0)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (("paged", 4096, 1, 64), True),
        (("paged", 1, 1, 1024), False),
        (("paged", 256, 1, 256, (32, 8), (128, 128)), False),
        (("packed", 230, 143, 143, (32, 8), (128, 128)), False),
        (("packed", 8, 100, 100), True),
        (("packed", 4096, 4, 4), True),
        (("packed", 4096, 40, 40), False),
        (("dense", 128, 197, 197, (12, 12)), False),
        (("dense", 8, 4096, 77, (20, 20)), False),
    ],
    ids=str,
)
def test_calls_with_many_keys_or_much_work_get_other_kernels(shape, expected):
    assert is_short(*shape) == expected


@pytest.mark.parametrize("bound", [4000, None])
def test_so_do_those_in_which_one_sequence_may_be_long(bound):
    assert not is_short("packed", 200, 30, 30, max_seqlen_q=bound, max_seqlen_k=bound)


def test_max_seqlen_k_counts_in_a_large_cache():
    assert is_short("paged", 8, 1, 65536, max_seqlen_k=100)


@pytest.mark.parametrize(
    "options",
    [{"dropout_p": 0.1}, {"batch_invariant": True}, {"attn_bias": torch.zeros(9, dtype=BF16)}],
    ids=lambda options: next(iter(options)),
)
def test_a_feature_that_it_lacks_is_no_error(monkeypatch, options):
    monkeypatch.setenv("FLASHATTN_EXT_KERNELS", "short")
    assert not is_short("dense", 1, 9, 9, **options)


@pytest.mark.parametrize("forced", ["sm90", "sm80", "sm80-99k"])
def test_a_forced_family_keeps_to_its_own_kernels(monkeypatch, forced):
    monkeypatch.setenv("FLASHATTN_EXT_KERNELS", forced)
    assert not is_short("dense", 1, 9, 9)


def test_it_can_be_forced_on_long_sequences(monkeypatch):
    monkeypatch.setenv("FLASHATTN_EXT_KERNELS", "short")
    assert is_short("dense", 8, 8192, 8192)


def test_the_larger_kv_tiles_are_for_one_wave():
    assert [plan("paged", batch, 1, 64).tile_kv for batch in (8, 800)] == [64, 32]


@pytest.mark.parametrize(
    ("shape", "tile"),
    [
        (("dense", 8192, 16, 16, (8, 8)), 16),
        (("packed", 8192, 16, 16, (8, 8)), 16),
        (("dense", 500, 25, 25, (8, 8)), 32),
        (("dense", 4096, 49, 49, (6, 6), (32, 32)), 64),
    ],
    ids=str,
)
def test_tiny_sequences_get_tiles_of_their_size(shape, tile):
    both = plans(*shape)
    for chosen in (both.forward, both.backward):
        assert "_short_" in chosen.kernel and (chosen.tile_q, chosen.tile_kv) == (tile, tile)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (("packed", 9, 38, 38), True),
        (("dense", 999, 16, 16, (64, 1)), True),
        (("dense", 999, 65, 65), False),
        (("dense", 32, 4096, 64, (8, 8)), False),
        (("dense", 999, 49, 49, (8, 8), (256, 256)), False),
    ],
    ids=str,
)
def test_backward_is_short_with_one_tile_of_keys_and_few_steps(shape, expected):
    assert ("_short_" in plans(*shape).backward.kernel) == expected


def test_backward_splits_a_large_group_if_sms_would_idle():
    assert [plans("dense", b, 17, 17, (8, 2)).backward.splits for b in (1, 999)] == [4, 1]


def test_every_kernel_can_be_reached():
    reached = set()
    for layout, d, dtype, n in itertools.product(
        ("dense", "packed"), KERNEL_HEAD_SIZES, HALF_DTYPES, (9, 30, 50)
    ):
        both = plans(layout, 2, n, n, (2, 2), d, dtype)
        reached |= {both.forward.kernel, both.backward.kernel}
    names = [name for name in extension.load().kernel_names() if "_short_" in name]
    assert reached >= {name for name in names if not name.endswith(("_mask", "_bias"))}
