"""write_kvcache. Every slot of the caches is held to a loop over the tokens, bit for bit."""

import pytest
import torch
from support.accuracy import assert_identical
from support.graphs import capture
from support.storage import E4M3
from support.tracing import RecordedOps

from flashattn_ext import check_errors, write_kvcache

# The kernel is the same in every family, and every GPU runs this one.
pytestmark = [pytest.mark.families("tiled", "sm80-99k"), pytest.mark.simulated]

BF16 = torch.bfloat16
HEADS = 3
SLOTS = [34, -1, 0, 7, 6, -1, 20, 13, 14]

# A view of 35 slots in a buffer of (2, 5, 7, HEADS, d).
LAYOUTS = {
    "pages": lambda x: x[0],
    "flat": lambda x: x[0].flatten(0, 1),
    "head-major pages": lambda x: x[0].view(5, HEADS, 7, -1).transpose(1, 2),
    "every other page": lambda x: x.flatten(0, 1)[::2],
}


def arguments(family, layout="pages", d=(64, 64), dtype=BF16, stored=None, slots=SLOTS):
    named = {"slots": family.ints(slots)}
    for name, size in zip("kv", d, strict=True):
        named[name] = family.randn((len(slots), HEADS, size), dtype, 100)
        pool = family.randn((2, 5, 7, HEADS, size), dtype).to(stored or dtype)
        named[f"{name}_cache"] = LAYOUTS[layout](family.guards.copy(pool))
    return named


def caches(named):
    return {name: named[name].float().cpu().clone() for name in ("k_cache", "v_cache")}


def written(named):
    expected = caches(named)
    for name in "kv":
        cache, x = expected[f"{name}_cache"], named[name].float().cpu()
        if named["k_cache"].dtype == E4M3 != named["k"].dtype:
            descale = named.get(f"{name}_descale", torch.ones(1)).cpu().reshape(-1, 1)
            x = (x / descale).clamp(-448, 448).to(E4M3).float()
        for token, slot in enumerate(named["slots"].tolist()):
            if 0 <= slot < 35:
                cache[slot if cache.ndim == 3 else divmod(slot, 7)] = x[token]
    return expected


def check(named, function=write_kvcache):
    expected = written(named)
    assert function(**named) is None
    assert_identical(caches(named), expected)


@pytest.mark.memcheck
@pytest.mark.sweep(
    layout=LAYOUTS,
    d=((16, 16), (192, 128), (48, 80), (576, 512)),
    source=(torch.float16, BF16),
    stored=(None, E4M3),
    index=(torch.int32, torch.int64),
)
def test_layouts_and_dtypes(family, layout, d, source, stored, index):
    named = arguments(family, layout, d, source, stored)
    check(named | {"slots": named["slots"].to(index)})


@pytest.mark.parametrize("shape", [(), (1, 1), (HEADS,), (1, HEADS)], ids=str)
def test_descales(family, shape):
    named = arguments(family, stored=E4M3)
    named["k"][0, 0, :3] = torch.tensor([torch.nan, torch.inf, -1e30])
    for name in ("k_descale", "v_descale"):
        named[name] = torch.rand(shape, device=family.device) + 0.1
    check(named)


@pytest.mark.parametrize("stored", [BF16, E4M3], ids=str)
def test_tokens_of_the_caches_dtype_are_copied(family, stored):
    named = arguments(family, stored=stored)
    tokens = {name: (named[name] / 8).to(stored) for name in "kv"}
    check(named | tokens | {"k_descale": torch.tensor(3.0), "v_descale": 2.0})


@pytest.mark.parametrize("offset", [0, 3], ids=["aligned", "not aligned"])
def test_views_of_one_projection(family, offset):
    _, k, v = family.randn((9, 3, HEADS, 72), BF16)[..., offset : offset + 64].unbind(1)
    slots = family.ints([[slot, 1] for slot in SLOTS])[:, 0]
    check(arguments(family) | {"k": k, "v": v, "slots": slots})


@pytest.mark.parametrize("offset", [0, 3], ids=["aligned", "not aligned"])
def test_values_that_are_channels_of_the_keys(family, offset):
    named = arguments(family)
    k = family.randn((9, HEADS, 72), BF16)[..., offset : offset + 64]
    check(named | {"k": k, "v": k[..., 8:40], "v_cache": named["k_cache"][..., 8:40]})


def test_no_tokens(family):
    check(arguments(family, slots=[]))


@pytest.mark.memcheck
@pytest.mark.parametrize("slot", [-2, 35, 2**32 + 1, -(2**63)])
def test_a_bad_slot_is_not_written(family, slot):
    """The CPU raises before it writes. A GPU writes the other tokens, and raises later."""
    named = arguments(family)
    named["slots"] = named["slots"].long()
    named["slots"][3] = slot
    expected = written(named) if family.on_gpu else caches(named)
    with pytest.raises(ValueError, match="slots"):
        write_kvcache(**named)
        check_errors()
    assert_identical(caches(named), expected)


BAD_ARGUMENTS = {
    "dense k": ("k", lambda x: x["k"][None], r"^k .*\(1, 9, 3, 64\)"),
    "k of another dtype": ("k", lambda x: x["k"].half(), "^k .*float16"),
    "too few heads": ("v", lambda x: x["v"][:, :2], r"^v .*\(9, 2, 64\)"),
    "too few slots": ("slots", lambda x: x["slots"][1:], r"^slots .*\(8,\)"),
    "float slots": ("slots", lambda x: x["slots"].float(), "^slots .*float32"),
    "slots in a list": ("slots", lambda x: SLOTS, "^slots .*list"),
    "slots elsewhere": ("slots", lambda x: x["slots"].to("meta"), "^slots .*meta"),
    "caches that differ": ("v_cache", lambda x: x["v_cache"][1:], r"^v_cache .*\(4, 7, 3, 64\)"),
    "one cache twice": ("v_cache", lambda x: x["k_cache"], "^k_cache overlaps v_cache"),
    "k in the cache": ("k", lambda x: x["k_cache"].flatten(0, 1)[:9], "^k_cache overlaps k,"),
}


@pytest.mark.parametrize("fault", BAD_ARGUMENTS)
def test_a_bad_argument_is_named_and_nothing_is_written(family, fault):
    name, spoil, pattern = BAD_ARGUMENTS[fault]
    named = arguments(family)
    before = caches(named)
    with pytest.raises(ValueError, match=pattern):
        write_kvcache(**named | {name: spoil(named)})
    assert_identical(caches(named), before)


def test_a_descale_for_each_sequence_is_refused(family):
    descale = torch.ones(2, HEADS, device=family.device)
    with pytest.raises(ValueError, match=r"^k_descale .*\(2, 3\)"):
        write_kvcache(**arguments(family, stored=E4M3), k_descale=descale)


def test_autograd_refuses_a_gradient_and_sees_the_write(family):
    named = arguments(family)
    loss = (torch.ones((), device=family.device, requires_grad=True) * named["v_cache"]).sum()
    named["k"].requires_grad_()
    with pytest.raises(NotImplementedError, match=r"^k requires grad"):
        write_kvcache(**named)
    with torch.no_grad():
        check(named)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_opcheck(family):
    named = arguments(family)
    with RecordedOps() as recorded:
        write_kvcache(**named)
    (op_call,) = recorded.calls
    torch.library.opcheck(*op_call)


@pytest.mark.parametrize("stored", [BF16, E4M3], ids=str)
def test_fullgraph_writes_through_views_of_one_buffer(family, stored):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def layer(k, v, pool, slots):
        write_kvcache(k, v, pool[0], pool[1], slots)

    torch.compiler.reset()
    pool = family.randn((2, 5, 7, HEADS, 64), BF16).to(stored)
    named = arguments(family) | {"k_cache": pool[0], "v_cache": pool[1]}
    check(named, lambda k, v, slots, **_: layer(k, v, pool, slots))


@pytest.mark.families("sm80-99k")
def test_a_graph_reads_the_slots_at_each_replay(family):
    named = arguments(family)
    graph, _ = capture(lambda: write_kvcache(**named))
    named["slots"].copy_(named["slots"].flip(0))
    check(named, lambda **_: graph.replay())
