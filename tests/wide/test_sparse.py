"""sparse_attention: each token attends to a list of slots of its own."""

import dataclasses
import math

import pytest
import torch
from support.accuracy import assert_equal, assert_identical, assert_rounds_to
from support.graphs import capture
from support.mla import MLA, sparse

import flashattn_ext as fae

BF16 = torch.bfloat16

# The sm100 and sm80 families run the same kernels for this as sm80-99k does.
pytestmark = pytest.mark.families("tiled", "sm90", "sm80-99k")


@pytest.mark.families("tiled", "sm90", "sm80", "sm80-99k", "sm100")
def test_every_family(family, dtype):
    sparse(family, dtype, 3, 100).check()


@pytest.mark.sweep(
    group=(1, 16, 20, 128), listed=(1, 64, 200), d=(MLA, 128, 512), e4m3=(False, True)
)
def test_sizes(family, dtype, group, listed, d, e4m3):
    sparse(family, dtype, 3, listed, group=group, d=d, e4m3=e4m3, sinks=listed == 64).check()


@pytest.mark.memcheck
@pytest.mark.parametrize(("d", "group"), [(MLA, 3), (MLA, 40), ((72, 40), 3)], ids=str)
def test_each_kv_head_has_its_own_lists(family, d, group):
    call = sparse(family, BF16, 5, 37, d=d, group=group, kv_heads=2, softmax_scale=0.2)
    call.indices = call.indices.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    call.check()


def test_many_tokens(family):
    sparse(family, BF16, 300, 20, group=2, d=64).check()


@pytest.mark.parametrize("group", [2, 64])
def test_lists_by_hand(family, group):
    call = sparse(family, BF16, 4, 200, slots=4, group=group)
    call.q.zero_()
    call.k.copy_(torch.arange(1, 5)[:, None, None])
    call.indices.fill_(-1)
    call.indices[1, 0, [0, 199]] = family.ints([0, 2])
    call.indices[2, 0, :3] = family.ints([3, 0, 3])
    call.indices[3, 0, 150] = 1
    results = call.run()
    assert_rounds_to(results["out"], torch.tensor([0, 2, 3, 2])[:, None, None])
    assert_rounds_to(results["lse"], [-math.inf, math.log(2), math.log(3), 0], "lse")


@pytest.mark.parametrize(("tokens", "slots", "listed"), [(0, 5, 3), (2, 0, 3), (2, 5, 0)])
def test_nothing_to_attend_to(family, tokens, slots, listed):
    q, k = family.randn((tokens, 4, 576), BF16), family.empty((slots, 1, 576), BF16)
    indices = family.empty((tokens, 1, listed), torch.int32).fill_(-1)
    out, lse = fae.sparse_attention(q, k, k[..., :512], indices, return_lse=True)
    assert (out.shape, lse.shape) == ((tokens, 4, 512), (4, tokens))
    assert_equal(out, 0)
    assert_equal(lse, -math.inf)


@pytest.mark.memcheck
@pytest.mark.parametrize("group", [8, 64])
@pytest.mark.parametrize("slot", [-2, 150, 2**31 - 1])
def test_a_bad_slot(family, slot, group):
    call = sparse(family, BF16, 2, 40, slots=150, group=group)
    good = call.run()["out"]
    call.indices[1, 0, 33] = slot
    with pytest.raises(ValueError, match="indices"):
        out = call.run()["out"]
        fae.check_errors()
    if family.on_gpu:
        assert_equal(out[0], good[0])
        assert_equal(out[1], math.nan)


BAD_ARGUMENTS = {
    "int64": ("indices", lambda x: x.indices.long(), r"^indices .*int64"),
    "no axis of heads": ("indices", lambda x: x.indices[:, 0], r"^indices .*\(2, 5\)"),
    "too few lists": ("indices", lambda x: x.indices[:1], r"^indices .*\(1, 1, 5\)"),
    "no lists": ("indices", lambda x: None, r"^indices .*None"),
    "a batch of queries": ("q", lambda x: x.q[None], r"^q .*\(1, 2, 8, 576\)"),
    "pages": ("k", lambda x: x.k[:, None], r"^k .*\(150, 1, 1, 576\)"),
}


@pytest.mark.parametrize("fault", BAD_ARGUMENTS)
def test_a_bad_argument_is_named(family, fault):
    name, spoil, pattern = BAD_ARGUMENTS[fault]
    call = sparse(family, BF16, 2, 5)
    with pytest.raises(ValueError, match=pattern):
        dataclasses.replace(call, **{name: spoil(call)}).run()


def test_a_gradient_is_refused(family):
    call = sparse(family, BF16, 2, 5, d=64)
    call.q.requires_grad_()
    with pytest.raises(NotImplementedError, match=r"sparse_attention is forward only"):
        call.run()


def test_out_is_written(family):
    call = sparse(family, BF16, 2, 20)
    out = call.options["out"] = family.empty((8, 2, 512), BF16).transpose(0, 1)
    assert call.check()["out"] is out


@pytest.mark.families("tiled", "sm90")
@pytest.mark.unguarded
def test_compiled(family):
    torch.compiler.reset()
    compiled = torch.compile(fae.sparse_attention, fullgraph=True, backend="aot_eager")
    sparse(family, BF16, 2, 20, sinks=True).check(compiled)


@pytest.mark.families("sm90", "sm80-99k")
@pytest.mark.unguarded
def test_a_graph_reads_new_lists(family):
    call = sparse(family, BF16, 3, 50)
    graph, results = capture(call.run)
    call.indices.copy_(call.indices.flip(0))
    graph.replay()
    assert_identical(results, call.check())
