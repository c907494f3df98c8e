"""Which kernels a call with a KV cache gets, and how much workspace. No GPU is needed."""

import itertools

import pytest
import torch
from support.build import needs_build, skip_unless_built_for
from support.calls import HALF_DTYPES, HEAD_SIZES

from flashattn_ext import explain
from flashattn_ext._backends.cuda import extension

pytestmark = needs_build

BF16 = torch.bfloat16
E4M3 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def built_for_hopper(monkeypatch):
    skip_unless_built_for(90)
    monkeypatch.delenv("FLASHATTN_EXT_KERNELS", raising=False)


def unallocated(dtype, *shape):
    return torch.empty((), dtype=dtype).expand(shape)


def plan(queries, *, batch=32, keys=4096, group=4, d=(128, 128), dtype=BF16, cache=None, **options):
    """`queries` is a count for each sequence, or with `cu_seqlens_q` for all."""
    rows = (queries,) if "cu_seqlens_q" in options else (batch, queries)
    q = unallocated(dtype, *rows, 8 * group, d[0])
    k, v = (unallocated(cache or dtype, 99, 16, 8, size) for size in d)
    options.setdefault("compute_capability", 90)
    table = unallocated(torch.int32, batch, keys // 16)
    lengths = unallocated(torch.int32, batch)
    return explain(q, k, v, block_table=table, seqused_k=lengths, **options).forward


@pytest.mark.parametrize(
    ("queries", "group", "kernel"),
    [(1, 1, "decode"), (1, 8, "decode"), (4, 4, "decode"), (8, 8, "prefill"), (1, 128, "prefill")],
)
def test_few_rows_decode_and_more_run_on_wgmma(queries, group, kernel):
    assert f"_{kernel}_" in plan(queries, group=group).kernel


def test_without_gqa_packing_in_prefill_more_rows_decode(monkeypatch):
    monkeypatch.setenv("FLASHATTN_EXT_KERNELS", "sm80")
    assert "_decode_" in plan(16, group=8).kernel
    assert "_prefill_" in plan(256, group=8).kernel


@pytest.mark.parametrize("forced", ["sm90", "sm80", "sm80-99k"])
def test_a_named_family_decodes_only_a_step_of_decode(monkeypatch, forced):
    small = {"batch": 1, "keys": 2048, "group": 1, "d": (64, 64)}
    assert "_decode_" in plan(65, **small).kernel
    monkeypatch.setenv("FLASHATTN_EXT_KERNELS", forced)
    assert "_decode_" in plan(64, **small).kernel
    assert "_prefill_" in plan(65, **small).kernel


@pytest.mark.parametrize(("bound", "kernel"), [(1, "decode"), (99, "prefill"), (None, "prefill")])
def test_a_low_max_seqlen_q_spares_the_prefill_kernel(bound, kernel):
    offsets = unallocated(torch.int32, 33)
    assert f"_{kernel}_" in plan(400, cu_seqlens_q=offsets, max_seqlen_q=bound).kernel


@pytest.mark.parametrize(("queries", "work_tiles"), [(32, 8), (64, 16), (128, 32), (512, 128)])
def test_a_short_turn_over_a_long_cache_is_split_into_one_wave(queries, work_tiles):
    chosen = plan(queries, batch=1, keys=65536)
    assert chosen.kernel.startswith("sm90_prefill") and chosen.splits == 132 // work_tiles


@pytest.mark.parametrize(
    ("queries", "keys", "options", "kernel", "splits"),
    [
        (1, 65536, {}, "decode", True),
        (64, 65536, {}, "prefill", True),
        (64, 65536, {"num_splits": 1, "dropout_p": 0.1}, "forward", False),
        (1, 65536, {"dropout_p": 0.1}, "prefill", True),
        (1, 65536, {"batch_invariant": True}, "prefill", True),
        (400, 400, {}, "forward", False),
        (8192, 8192, {}, "forward", False),
    ],
)
def test_without_a_cache_too(queries, keys, options, kernel, splits):
    q, k = unallocated(BF16, 2, queries, 8, 128), unallocated(BF16, 2, keys, 2, 128)
    chosen = explain(q, k, k, compute_capability=90, **options).forward
    assert f"_{kernel}_" in chosen.kernel and (chosen.splits > 1) == splits


@pytest.mark.parametrize("capability", [80, 86, 100, 120])
def test_other_gpus_serve_with_the_sm80_kernels(capability):
    skip_unless_built_for(capability)
    for d, cache in itertools.product(HEAD_SIZES, (BF16, E4M3)):
        options = {"d": d, "cache": cache, "compute_capability": capability}
        assert plan(4, group=8, **options).kernel.startswith("sm80_decode")
        assert plan(512, **options).kernel.startswith("sm80_prefill")


def test_e4m3_queries_need_hopper():
    skip_unless_built_for(80)
    with pytest.raises(NotImplementedError, match=r"q has dtype float8_e4m3fn.*8\.0.*16-bit"):
        plan(1, dtype=E4M3, compute_capability=80)


def test_keys_are_split_only_to_fill_the_gpu():
    sms = 132 - 132 // 16  # decode leaves one SM in 16 to other streams
    assert plan(1, batch=1).splits == 2 * sms // 8
    assert plan(1, batch=1, num_splits=3).splits == 3
    assert plan(1, batch=128).splits == 1


def test_the_workspace_does_not_grow_with_the_keys():
    assert plan(4, keys=2**20).workspace_bytes == plan(4).workspace_bytes < 20 << 20
    assert plan(99, keys=2**20).workspace_bytes == plan(99).workspace_bytes < 33 << 20


@pytest.mark.parametrize("forced", ["sm90", "sm80", "sm80-99k"])
def test_batch_invariance_takes_one_kernel_for_every_call(monkeypatch, forced):
    monkeypatch.setenv("FLASHATTN_EXT_KERNELS", forced)
    for d in HEAD_SIZES:
        options = {"batch_invariant": True, "compute_capability": 90}
        dense = explain(*(unallocated(BF16, 2, 4096, 8, d[i]) for i in (0, 0, 1)), **options)
        plans = [dense.forward, *(plan(queries, d=d, **options) for queries in (1, 200, 4096))]
        assert len({each.kernel for each in plans}) == 1


def test_every_decode_and_prefill_kernel_can_be_reached(monkeypatch):
    reached = set()
    for forced, d, dtype, cache, softcap, queries in itertools.product(
        ("sm90", "sm80", "sm80-99k"), HEAD_SIZES, HALF_DTYPES, (None, E4M3), (0, 20), (1, 16, 512)
    ):
        monkeypatch.setenv("FLASHATTN_EXT_KERNELS", forced)
        reached.add(plan(queries, group=8, d=d, dtype=dtype, cache=cache, softcap=softcap).kernel)
    names = [name for name in extension.load().kernel_names() if "v512" not in name]
    assert reached == {name for name in names if name.split("_")[1] in ("decode", "prefill")}
