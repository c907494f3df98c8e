"""Which calls get the kernel for short sequences. No GPU is needed."""

import itertools

import pytest
import torch
from support.build import needs_build, skip_unless_built_for
from support.calls import HALF_DTYPES, HEAD_SIZES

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


def plan(layout, batch, queries, keys, heads=(8, 2), d=(64, 64), dtype=BF16, **options):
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
    return explain(q, k, v, **{"compute_capability": 90} | options).forward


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
        (("packed", 4096, 4, 4), False),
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


def test_every_kernel_can_be_reached():
    reached = {
        plan("packed", 2, 9, keys, d=d, dtype=dtype).kernel
        for d, dtype, keys in itertools.product(HEAD_SIZES, HALF_DTYPES, (9, 100))
    }
    assert reached == {name for name in extension.load().kernel_names() if "_short_" in name}
