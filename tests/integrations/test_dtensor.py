"""Calls on DTensors. Functions whose names start with `check` run on every rank."""

import functools

import pytest
import torch
import torch.distributed as dist
from support.calls import Family
from support.guards import Guards
from support.world import World
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import flashattn_ext as fae

pytestmark = pytest.mark.xdist_group("distributed")

RANKS = 4
BATCH, TOKENS, HEADS, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()
GRADIENTS = {"q": "dq", "k": "dk", "v": "dv", "sinks": "dsinks", "attn_bias": "dbias"}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    world = World(RANKS, lambda: tmp_path_factory.mktemp("world"))
    yield world
    world.stop()


@functools.cache
def mesh_of(ndim):
    if ndim == 1:  # beside a GPU, init_device_mesh would make an NCCL group of the whole world
        return DeviceMesh.from_group(dist.group.WORLD, "cpu")
    return init_device_mesh("cpu", (2, 2))


def distribute(x, placements):
    return distribute_tensor(x, mesh_of(len(placements)), placements, src_data_rank=None)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def dense(mask=None, bias=None, **options):
    """The same call on every rank. `mask` and `bias` are the axes before the queries and keys."""
    family = Family("tiled", "cpu", Guards())
    call = family.dense(torch.float32, 20, 24, **{"batch": 4, "heads": 8, "d": 16} | options)
    if mask is not None:
        call = call.replace(attn_mask=family.randn((*mask, 20, 24), torch.float32) > -0.5)
    if bias is not None:
        call = call.replace(attn_bias=family.randn((*bias, 20, 24), torch.float32))
    return call


def assert_accurate(call, placements, function=None, **others):
    """`others` has the placements of any tensors that are not to be plain, or placed as q."""
    tensors = dict(zip("qkv", call.qkv, strict=True)) | call.options
    for name, placed in (dict.fromkeys("qkv", placements) | others).items():
        tensors[name] = distribute(tensors[name], placed)
    leaves = {n: x.detach().requires_grad_() for n, x in tensors.items() if n in GRADIENTS}
    out, lse = (function or call.function)(**tensors | leaves, return_lse=True)
    results = {"out": out.full_tensor(), "lse": lse.full_tensor()}
    seeds = call.dout, torch.zeros_like(results["lse"]) if call.dlse is None else call.dlse
    torch.autograd.backward(list(results.values()), seeds)
    results |= {GRADIENTS[name]: whole(x.grad) for name, x in leaves.items()}
    call.assert_accurate({name: x.detach() for name, x in results.items()})
    return out


def check_accuracy(placements, others, **options):
    assert assert_accurate(dense(**options), placements, **others).placements == placements


@pytest.mark.sweep(
    placements=[(BATCH,), (HEADS,), (BATCH, HEADS), (HEADS, HEADS), (WHOLE, HEADS)],
    kv_heads=[8, 2, 1],
    axes=[(), (8,), (4, 1)],
)
def test_with_plain_masks_biases_and_sinks(world, placements, kv_heads, axes):
    options = {"sinks": True, "alibi": "BH", "seqused_k": [24, 20, 17, 22], "dlse": True}
    others = dict.fromkeys("kv", (WHOLE,) * len(placements)) if kv_heads == 1 else {}
    options |= {"kv_heads": kv_heads, "mask": axes, "bias": axes}
    world.run(check_accuracy, placements, others, **options)


def test_with_sharded_masks_biases_and_sinks(world):
    others = {
        "attn_mask": (BATCH, WHOLE),
        "attn_bias": (WHOLE, Shard(0)),
        "sinks": (WHOLE, Shard(0)),
    }
    world.run(check_accuracy, (BATCH, HEADS), others, mask=(4, 1), bias=(8,), sinks=True)


def test_a_rank_whose_queries_read_parts_of_two_groups(world):
    world.run(check_accuracy, (HEADS,), {}, heads=12, kv_heads=3, causal=True)


def check_gathered(placement, **options):
    assert assert_accurate(dense(**options), (placement,)).placements == (WHOLE,)


@pytest.mark.parametrize(
    ("placement", "options"), [(TOKENS, {}), (HEADS, {"heads": 6}), (BATCH, {"batch": 3})], ids=str
)
def test_other_shardings_are_gathered(world, placement, options):
    world.run(check_gathered, placement, causal=True, **options)


def check_block_masks():
    call = dense(mask=(4, 8))
    mask = call.options["attn_mask"]
    assert_accurate(call.masked(fae.BlockMask.from_dense(mask), mask), (BATCH, HEADS))
    end = torch.tensor([24, 17, 20, 22], dtype=torch.int32)[:, None].expand(4, 20)
    ranges = fae.BlockMask.from_ranges(torch.zeros_like(end), end, 24)
    assert_accurate(call.masked(ranges, ranges.to_dense()), (BATCH, HEADS))


def check_packed_sequences():
    call = Family("tiled", "cpu", Guards()).packed(torch.float32, [20, 17], heads=8, kv_heads=4)
    assert assert_accurate(call, (Shard(1),)).placements == (Shard(1),)


def check_stacked_inputs():
    def attend(q, k, v, **options):
        return fae.flash_attn_kvpacked_func(q, torch.stack([k, v], dim=2), **options)

    assert_accurate(dense(), (BATCH, HEADS), attend)


def check_no_communication():
    leaves = [distribute(x, (BATCH, HEADS)).requires_grad_() for x in dense(kv_heads=2).qkv]
    with CommDebugMode() as mode:
        out = fae.flash_attn_func(*leaves, attn_mask=dense(mask=(4, 1)).options["attn_mask"])
        out.backward(torch.ones_like(out))
    assert mode.get_total_counts() == 0


def check_dropout():
    """Every head has the same inputs, so only the masks can make their results differ."""
    x = distribute(dense(heads=1).q.repeat(1, 1, 2, 1), (WHOLE, HEADS))
    for seed in (0, dist.get_rank()):
        torch.manual_seed(seed)
        local = fae.flash_attn_func(x, x, x, dropout_p=0.5).to_local()
        parts = [torch.empty_like(local) for _ in range(RANKS)]
        dist.all_gather(parts, local)
        assert torch.equal(parts[0], parts[2]) and not torch.equal(parts[0], parts[1])


def check_errors():
    call = dense(sinks=True)
    q, k, v = (distribute(x, (HEADS,)) for x in call.qkv)
    with pytest.raises(ValueError, match="sinks is a DTensor, but q is not"):
        fae.flash_attn_func(*call.qkv, sinks=distribute(call.options["sinks"], (WHOLE,)))
    with pytest.raises(ValueError, match=r"k is on .* Give them one mesh"):
        fae.flash_attn_func(q, distribute(call.k, (BATCH, HEADS)), v)
    with pytest.raises(NotImplementedError, match="with out"):
        fae.flash_attn_func(q, k, v, out=torch.empty_like(q))
    with pytest.raises(NotImplementedError, match="with a KV cache"):
        fae.flash_attn_with_kvcache(q, k, v)
    with pytest.raises(NotImplementedError, match="with a KV cache"):
        fae.flash_attn_with_kvcache(q, k, v, k, v, cache_seqlens=0)
    out, lse, _ = fae.attention_forward(q, k, v)
    with pytest.raises(NotImplementedError, match="with attention_backward"):
        fae.attention_backward(out, q, k, v, out, lse)
    with pytest.raises(NotImplementedError, match="with return_attn_probs"):
        fae.flash_attn_func(q, k, v, 0.5, return_attn_probs=True)


@pytest.mark.parametrize(
    "check",
    [
        check_block_masks,
        check_packed_sequences,
        check_stacked_inputs,
        check_no_communication,
        check_dropout,
        check_errors,
    ],
    ids=lambda check: check.__name__.removeprefix("check_"),
)
def test_on_every_rank(world, check):
    world.run(check)


@pytest.mark.families("tiled", "sm90")
@pytest.mark.unguarded
class TestOneRankOfAFakeGroup:
    """Such a group sends nothing, so this process alone can check its shard, on any device."""

    @pytest.fixture
    def mesh(self, family):
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        yield DeviceMesh.from_group(dist.group.WORLD, family.device.type)
        dist.destroy_process_group()

    @pytest.mark.parametrize("compiled", [False, True])
    def test_its_heads(self, family, mesh, compiled):
        call = family.dense(torch.bfloat16, 70, kv_heads=2, causal=True, dlse=True)
        function = fae.flash_attn_func
        if compiled:
            torch.compiler.reset()
            function = torch.compile(function, fullgraph=True, backend="aot_eager")

        def attend(q, k, v, **options):
            shards = [DTensor.from_local(x, mesh, [HEADS]) for x in (q, k, v)]
            out, lse = function(*shards, return_lse=True, **options)
            assert out.shape == (2, 70, 8, 64) and lse.placements == (Shard(1),)
            return out.to_local(), lse.to_local()

        call.assert_accurate(call.differentiate(attend))
