"""merge_attention on the merge kernel: layouts, derivatives and tracing, against float64."""

import math

import pytest
import torch
from support.accuracy import assert_identical, assert_rounds_to
from support.graphs import capture
from support.tracing import RecordedOps
from torch.autograd import forward_ad

from flashattn_ext import merge_attention

# The kernel is the same in every family, and every GPU runs this one.
pytestmark = [pytest.mark.families("tiled", "sm80-99k"), pytest.mark.simulated]

BF16 = torch.bfloat16


def parts(family, count=3, shape=(2, 5, 3, 16), dtype=torch.float32):
    """Some rows of each part but the first see no key, and hold NaN."""
    *batch, tokens, heads, _ = shape
    outs = family.randn((count, *shape), dtype)
    lses = family.randn(
        (count, *batch, heads, tokens), torch.promote_types(dtype, torch.float32), 3
    )
    lses[1:].masked_fill_(lses[1:] < -2, -math.inf)
    outs[lses.isinf().transpose(-1, -2)] = math.nan
    return [x.clone() for x in outs], [x.clone() for x in lses]


def reference(outs, lses):
    outs, lses = torch.stack(outs).double(), torch.stack(lses).double()
    weights = lses.softmax(0).transpose(-1, -2)[..., None]
    return (weights * outs.nan_to_num()).sum(0), lses.logsumexp(0)


def assert_merged(results, expected):
    assert_rounds_to(results[0], expected[0])
    assert_rounds_to(results[1], expected[1], "lse")


def gradients(function, outs, lses, create_graph=False):
    leaves = [x.requires_grad_() for x in (*outs, *lses)]
    out, lse = function(outs, lses)
    loss = out.sin().sum() + lse.cos().sum()
    return torch.autograd.grad(loss, leaves, create_graph=create_graph)


@pytest.mark.memcheck
@pytest.mark.sweep(
    count=(1, 2, 17, 35),
    shape=((2, 5, 3, 128), (11, 2, 59), (3, 1, 2, 520), (0, 2, 8), (3, 2, 1)),
    part_dtype=(torch.float16, BF16, torch.float32),
    in_place=(False, True),
)
def test_counts_shapes_and_dtypes(family, count, shape, part_dtype, in_place):
    outs, lses = parts(family, count, shape, part_dtype)
    expected = reference(outs, lses)
    out, lse = merge_attention(outs, lses, out=outs[-1] if in_place else None)
    assert out.dtype == part_dtype and (out is outs[-1]) == in_place
    assert out.is_contiguous() and lse.is_contiguous()
    assert_merged((out, lse), expected)


def test_float64_keeps_its_precision(family):
    outs, lses = parts(family, dtype=torch.float64)
    torch.testing.assert_close(
        merge_attention(outs, lses), reference(outs, lses), rtol=0, atol=1e-13
    )


def test_strided_parts_and_out(family):
    outs, lses = parts(family, dtype=BF16)
    outs[0] = outs[0][:1].expand_as(outs[0])
    outs[1], lses[2] = outs[1].mT.contiguous().mT, lses[2].mT.contiguous().mT
    out = family.empty((2, 5, 3, 32), BF16)[..., ::2]
    assert_merged(merge_attention(outs, lses, out=out), reference(outs, lses))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_gradients(family, compiled):
    torch.compiler.reset()
    function = merge_attention
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    outs, lses = parts(family)
    torch.testing.assert_close(gradients(function, outs, lses), gradients(reference, outs, lses))


def test_second_derivatives(family):
    outs, lses = parts(family)
    lses = [lse.clamp(min=-9) for lse in lses]
    outs = [out.nan_to_num() for out in outs]

    def second(function):
        first = gradients(function, outs, lses, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), [*outs, *lses])

    torch.testing.assert_close(second(merge_attention), second(reference), rtol=1e-4, atol=1e-4)


def test_forward_mode_and_vmap(family):
    outs, lses = parts(family)
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(out, torch.ones_like(out)) for out in outs]
        tangent = forward_ad.unpack_dual(merge_attention(duals, lses)[0]).tangent
    assert_rounds_to(tangent, 1)
    assert_merged(torch.vmap(merge_attention)(outs, lses), reference(outs, lses))


@pytest.mark.unguarded
def test_opcheck(family):
    outs, lses = parts(family)
    outs = [out.nan_to_num().requires_grad_() for out in outs]
    with RecordedOps() as recorded:
        merge_attention(outs, [lse.mT.contiguous().mT for lse in lses])
    (op_call,) = recorded.calls
    torch.library.opcheck(*op_call)


@pytest.mark.families("sm80-99k")
def test_a_graph_gives_the_bits_of_an_eager_call(family):
    outs, lses = parts(family, dtype=BF16)
    graph, (out, lse) = capture(lambda: merge_attention(outs, lses))
    lses[0] += 1
    graph.replay()
    expected = merge_attention(outs, lses)
    assert_identical({"out": out, "lse": lse}, dict(zip(("out", "lse"), expected, strict=True)))
