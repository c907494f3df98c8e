"""Ring and head-parallel attention. Functions whose names start with `check` run on every rank."""

import pytest
import torch
import torch.distributed as dist
from support import accuracy
from support.calls import Family
from support.guards import Guards
from support.world import PEER_TIMEOUT, World
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from flashattn_ext import check_errors, explain
from flashattn_ext.distributed import (
    head_parallel_attention,
    ring_attention,
    shard_sequence,
    unshard_sequence,
)

FORMS = (ring_attention, head_parallel_attention)
each_form = pytest.mark.parametrize("form", FORMS)
pytestmark = pytest.mark.xdist_group("distributed")


@pytest.fixture(scope="module", params=[2, 4], ids="{}-ranks".format)
def world(request, tmp_path_factory):
    world = World(request.param, lambda: tmp_path_factory.mktemp("world"))
    yield world
    world.stop()


def dense(dtype=torch.float32, nq=136, nk=None, **rest):
    """The same call on every rank."""
    return Family("tiled", "cpu", Guards()).dense(dtype, nq, nk, **{"heads": 8, "d": 32} | rest)


def packed(lengths, dtype=torch.float32, **rest):
    return Family("tiled", "cpu", Guards()).packed(dtype, lengths, **{"heads": 8, "d": 32} | rest)


def assert_accurate(form, call, group=None):
    sharding = {"dim": 0 if call.packed else 1, "group": group}
    leaves = [shard_sequence(x, **sharding).requires_grad_() for x in call.qkv]
    options = {name: x for name, x in call.options.items() if "seqlen" not in name}
    if call.packed:
        options["cu_seqlens"] = call.options["cu_seqlens_q"]
    if "sinks" in options:
        options["sinks"] = options["sinks"].clone().requires_grad_()
    out = form(*leaves, group=group, **options)
    out.backward(shard_sequence(call.dout, **sharding))

    shards = zip(("out", "dq", "dk", "dv"), (out.detach(), *(x.grad for x in leaves)), strict=True)
    results = {name: unshard_sequence(x, **sharding) for name, x in shards}
    if "sinks" in options:
        results["dsinks"] = options["sinks"].grad
        dist.all_reduce(results["dsinks"], group=group)
    call.assert_accurate(results)


def check_accuracy(form, **call):
    assert_accurate(form, dense(**call))


@each_form
@pytest.mark.sweep(
    causal=[False, True],
    dtype=[torch.float16, torch.bfloat16, torch.float32],
    kv_heads=[8, 4, 2, 1],
)
def test_matches_the_reference(world, form, causal, dtype, kv_heads):
    world.run(check_accuracy, form, causal=causal, dtype=dtype, kv_heads=kv_heads)


@each_form
@pytest.mark.parametrize(
    "call",
    [
        {"causal": True, "softmax_scale": 0.3, "softcap": 2.0, "deterministic": True},
        {"causal": True, "heads": 12, "kv_heads": 3},
        {"causal": True, "d": (48, 24)},
        {"causal": True, "nq": 8},
        {"causal": True, "nq": 0},
        {"nq": 40, "nk": 72},
    ],
    ids=str,
)
def test_shapes_and_options(world, form, call):
    world.run(check_accuracy, form, **call)


@pytest.mark.parametrize(
    "call",
    [
        {"window_size": (20, 3), "alibi": "H"},
        {"causal": True, "sinks": True, "alibi": "BH"},
        {"causal": True, "nq": 40, "nk": 72},
    ],
    ids=str,
)
def test_what_only_head_parallel_takes(world, call):
    world.run(check_accuracy, head_parallel_attention, kv_heads=2, **call)


def check_packed(form, lengths, **call):
    assert_accurate(form, packed(lengths, **call))


# Each has 96 tokens, so that a chunk has 24 with two ranks, and 12 with four.
DOCUMENTS = {
    "one": [96],
    "ragged": [5, 0, 41, 1, 30, 19],
    "whole chunks": [24, 24, 48],
    "within chunks": [3, 9] * 8,
    "long in the middle": [2, 91, 3],
}


@each_form
@pytest.mark.sweep(
    documents=list(DOCUMENTS), causal=[False, True], dtype=[torch.bfloat16, torch.float32]
)
def test_packed_documents(world, form, documents, causal, dtype):
    world.run(check_packed, form, DOCUMENTS[documents], causal=causal, dtype=dtype, kv_heads=2)


@each_form
@pytest.mark.parametrize("lengths", [[30, 17], [0, 1]], ids=str)
def test_tokens_after_the_last_document(world, form, lengths):
    world.run(check_packed, form, lengths, spare=96 - sum(lengths), causal=True, softcap=2.0)


def test_head_parallel_counts_positions_within_each_document(world):
    options = {"window_size": (9, 2), "alibi": "BH", "sinks": True}
    world.run(check_packed, head_parallel_attention, DOCUMENTS["ragged"], **options)


def check_wrappers_and_tensor_options(form):
    call = dense(causal=True, softmax_scale=0.25)
    shards = [shard_sequence(x, dim=torch.tensor(1)) for x in call.qkv]
    q, k, v = (AsyncCollectiveTensor(x).requires_grad_() for x in shards)
    out = form(q, k, v, causal=torch.tensor(True), softmax_scale=torch.tensor(0.25))
    out.backward(AsyncCollectiveTensor(shard_sequence(call.dout)))
    results = {"out": out.detach(), "dq": q.grad, "dk": k.grad, "dv": v.grad}
    call.assert_accurate({name: unshard_sequence(x) for name, x in results.items()})


@each_form
def test_wrapper_subclasses_and_tensors_as_options(world, form):
    world.run(check_wrappers_and_tensor_options, form)


def check_subgroups(form):
    """Even and odd ranks: a rank's number in its group differs from that in the world."""
    ranks = range(dist.get_world_size())
    groups = [dist.new_group(list(ranks[parity::2]), PEER_TIMEOUT) for parity in (0, 1)]
    parity = dist.get_rank() % 2
    assert_accurate(form, dense(causal=True, kv_heads=2, gain=1 + parity), groups[parity])
    with pytest.raises(ValueError, match="this rank belongs to"):
        form(*dense().qkv, group=groups[1 - parity])


@each_form
def test_subgroups(world, form):
    world.run(check_subgroups, form)


def check_strides_and_autocast(form):
    def results(q, k, v, autocast):
        v = v.detach().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            out = form(q, k, v, causal=True)
        out.sum().backward()  # dout has strides of 0
        return {"out": out.detach(), "dv": v.grad}

    shards = [shard_sequence(x) for x in dense(torch.bfloat16, kv_heads=4).qkv]
    head_major = [x.float().transpose(1, 2).contiguous().transpose(1, 2) for x in shards]
    accuracy.assert_identical(results(*head_major, True), results(*shards, False))


@each_form
def test_strides_and_autocast(world, form):
    world.run(check_strides_and_autocast, form)


def check_sharding():
    rank, size = dist.get_rank(), dist.get_world_size()
    positions = torch.arange(4 * size)
    shard = shard_sequence(positions, dim=0)
    early, late = 2 * rank, 2 * (2 * size - 1 - rank)
    assert shard.tolist() == [early, early + 1, late, late + 1]
    assert torch.equal(unshard_sequence(shard, dim=-1), positions)

    leaf = shard.float().requires_grad_()
    unshard_sequence(leaf, dim=0).backward((rank + 1.0) * positions)
    accuracy.assert_equal(leaf.grad, shard * sum(range(1, size + 1)))

    with pytest.raises(ValueError, match=f"multiple of {2 * size}"):
        shard_sequence(positions[:-size], dim=0)
    with pytest.raises(ValueError, match="dim is 1"):
        shard_sequence(positions)
    with pytest.raises(ValueError, match=r"x's shape is \(2,\) on rank 1"):
        unshard_sequence(shard[:2] if rank == 1 else shard, dim=0)


def test_sharding(world):
    world.run(check_sharding)


def arguments(tokens=8, heads=4, kv_heads=2, dtype=torch.float32, grad=False, **changes):
    q = torch.ones(1, tokens, heads, 16, dtype=dtype, requires_grad=grad)
    kv = torch.ones(1, tokens, kv_heads, 16, dtype=dtype)
    return {"q": q, "k": kv, "v": kv} | changes


def check_refused(form, message, common, on_rank_1):
    changes = common | (on_rank_1 if dist.get_rank() == 1 else {})
    with pytest.raises(ValueError, match=message):
        changes.pop("form", form)(**arguments(**changes))
    # The ranks are still in step.
    accuracy.assert_rounds_to(form(**arguments()), 1.0)


MISMATCHES = {
    r"q's shape is \(1, 12, 4, 16\) on rank 1, but \(1, 8, 4, 16\) on rank 0": {"tokens": 12},
    r"q's shape is \(1, 8, 8, 16\) on rank 1": {"heads": 8},
    r"k's shape is \(1, 8, 1, 16\) on rank 1": {"kv_heads": 1},
    "q's dtype is torch.float16 on rank 1": {"dtype": torch.float16},
    "q.requires_grad .* is True on rank 1": {"grad": True},
    "causal is True on rank 1": {"causal": True},
    "softmax_scale is 0.5 on rank 1": {"softmax_scale": 0.5},
    "softcap is 5.0 on rank 1": {"softcap": 5.0},
    "deterministic is True on rank 1": {"deterministic": True},
    # Rank 1 alone can see that these are wrong.
    "k has 3 heads": {"kv_heads": 3},
    "q has 7 tokens": {"tokens": 7},
    "q is of type NoneType": {"q": None},
    "softcap is '": {"softcap": "\N{RING BUOY}" * 5000},
}


@each_form
@pytest.mark.parametrize("message", MISMATCHES)
def test_a_mismatch_raises_on_every_rank(world, form, message):
    world.run(check_refused, form, message, {}, MISMATCHES[message])


@pytest.mark.parametrize(
    ("form", "message", "common", "on_rank_1"),
    [
        (ring_attention, "the function is head_parallel", {}, {"form": head_parallel_attention}),
        (head_parallel_attention, r"window_size is \(3, 0\)", {}, {"window_size": (3, 0)}),
        (head_parallel_attention, "q has 3 heads", {"heads": 3, "kv_heads": 1}, {}),
    ],
)
def test_refusals_of_one_form(world, form, message, common, on_rank_1):
    world.run(check_refused, form, message, common, on_rank_1)


def check_offsets_refused(form, message, on_rank_1):
    call = {name: x[0] for name, x in arguments().items()}
    offsets = torch.tensor([0, 3, 16], dtype=torch.int32)
    changes = on_rank_1 if dist.get_rank() == 1 else {}
    with pytest.raises(ValueError, match=message):
        form(**call | {"cu_seqlens": offsets} | changes)
    form(**call, cu_seqlens=offsets)  # the ranks are still in step


BAD_OFFSETS = {
    "cu_seqlens is 3 offsets .* on rank 1": {"cu_seqlens": torch.tensor([0, 4, 16]).int()},
    "never fall": {"cu_seqlens": torch.tensor([0, 9, 3]).int()},
    r"lie from 0 to its \d+ tokens": {"cu_seqlens": torch.tensor([0, 3, 33]).int()},
    "dtype torch.int64": {"cu_seqlens": torch.tensor([0, 3, 16])},
    "cu_seqlens is of type list": {"cu_seqlens": [0, 3, 16]},
    r"q has shape \(1, 8, 4, 16\)": arguments(),
    r"k has \(4, 2, 16\)": {"k": torch.ones(4, 2, 16)},
}


@each_form
@pytest.mark.parametrize("message", BAD_OFFSETS)
def test_bad_offsets_raise_on_every_rank(world, form, message):
    world.run(check_offsets_refused, form, message, BAD_OFFSETS[message])


def check_ring_limits():
    with pytest.raises(ValueError, match="q has 4 tokens and k has 8"):
        ring_attention(**arguments(q=torch.ones(1, 4, 4, 16)), causal=True)
    call = arguments(grad=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(ring_attention(**call).sum(), call["q"], create_graph=True)


def test_ring_limits(world):
    world.run(check_ring_limits)


@each_form
def test_needs_a_process_group(form):
    with pytest.raises(ValueError, match="init_process_group"):
        form(**arguments())


@pytest.fixture
def world_of_one(family, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    backend = "nccl" if family.on_gpu else "gloo"
    dist.init_process_group(
        backend, timeout=PEER_TIMEOUT, store=dist.HashStore(), world_size=1, rank=0
    )
    yield
    dist.destroy_process_group()


@pytest.mark.families("tiled", "sm90")
def test_a_world_of_one(family, world_of_one):
    for form in FORMS:
        assert_accurate(form, family.dense(torch.bfloat16, 200, kv_heads=2, causal=True))
        assert_accurate(form, family.packed(torch.bfloat16, [150, 0, 7, 43], causal=True))


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    world = World(2, lambda: tmp_path_factory.mktemp("world"))
    yield world
    world.stop()


def check_on_the_gpu(form, lengths, causal):
    family, sizes = Family("default", "cuda:0", Guards()), {"heads": 4, "kv_heads": 2, "d": 128}
    if lengths is None:
        call = family.dense(torch.bfloat16, 1000, causal=causal, **sizes)
    else:
        call = family.packed(torch.bfloat16, lengths, causal=causal, **sizes)
    assert explain(*call.qkv, **call.options).family != "tiled"
    assert_accurate(form, call)
    check_errors()


@pytest.mark.gpu
@each_form
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [None, [300, 0, 21, 1100, 579], [125] * 8], ids=str)
def test_two_processes_that_share_the_gpu(two_ranks, form, lengths, causal):
    """On gloo, since NCCL takes one rank for each GPU."""
    two_ranks.run(check_on_the_gpu, form, lengths, causal)
