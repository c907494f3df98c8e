"""`scaled_dot_product_attention` has torch's meaning."""

import math
import random

import pytest
import torch
from support import accuracy, graphs
from support.sdpa import expectation, inputs, math_backend, on_jagged
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from flashattn_ext import _backends, flash_attn_func
from flashattn_ext import scaled_dot_product_attention as ours

pytestmark = pytest.mark.filterwarnings("ignore:Lower right causal bias")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_call(rng):
    """The tensors and the options of a call that torch's math backend accepts."""

    def broadcast(shape, least=0):
        shape = [1 if rng.random() < 0.25 else size for size in shape]
        return shape[rng.randint(0, len(shape) - least) :] if rng.random() < 0.25 else shape

    def normal(shape):
        layout = list(range(len(shape)))
        if rng.random() < 0.4:
            rng.shuffle(layout)
        return torch.empty_permuted(shape, layout, dtype=torch.float64).normal_()

    leading = [rng.randint(1, 3) for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 4]))]
    nq, nk, d, dv = (rng.choice([1, 2, 5, 8]) for _ in range(4))
    options = {"scale": rng.choice([None, None, 0.3, -1.0])}
    if leading and rng.random() < 0.3:
        options["enable_gqa"] = True
        heads = [6, *rng.choices([1, 2, 3, 6], k=2)]
        q, k, v = ([*broadcast(leading[:-1]), count] for count in heads)
        scores = torch.broadcast_shapes(q, [*k[:-1], 1])
    else:
        q, k, v = (broadcast(leading) for _ in range(3))
        scores = torch.broadcast_shapes(q, k)
    shapes = {"query": [*q, nq, d], "key": [*k, nk, d], "value": [*v, nk, dv]}
    tensors = {name: normal(shape) for name, shape in shapes.items()}

    kind = rng.choice(["none", "is_causal", "bool", "float", "float", "CausalBias"])
    mask = normal(broadcast([*scores, nq, nk]))
    if kind == "is_causal":
        options["is_causal"] = True
    elif kind == "CausalBias":
        options["attn_mask"] = rng.choice([causal_upper_left, causal_lower_right])(nq, nk)
    elif kind != "none":
        mask = mask > -0.3 if kind == "bool" else mask.masked_fill(mask < -0.3, -math.inf)
        tensors["attn_mask"] = mask.expand(*scores, nq, nk) if rng.random() < 0.2 else mask
    for x in tensors.values():
        x.requires_grad_(x.is_floating_point() and rng.random() < 0.5)
    return tensors, options


@pytest.mark.parametrize("seed", range(8))
def test_random_calls_match_the_math_backend(seed):
    rng = random.Random(seed)
    for _ in range(60):
        tensors, options = random_call(rng)
        expectation(tensors, **options)(ours)


@pytest.mark.families("tiled", "sm90")
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("case", ["plain", "wide", "tall", "lower_right", "gqa", "bool", "float"])
def test_on_the_kernels(family, case, grad):
    nq, nk = (200, 90) if case == "tall" else (90, 200)
    like = {"dtype": torch.bfloat16, "device": family.device}
    tensors = inputs((2, 4, nq, 64), (2, 2 if case == "gqa" else 4, nk, 64), grad=grad, **like)
    options = {"is_causal": case in ("wide", "tall"), "enable_gqa": case == "gqa"}
    if case == "bool":
        tensors["attn_mask"] = torch.rand(2, 1, 1, nk, device=family.device) < 0.7
    if case == "float":
        tensors["attn_mask"] = torch.randn(nq, nk, requires_grad=grad, **like)
    if case == "lower_right":
        kept = causal_lower_right(nq, nk)._materialize(family.device)
        check = expectation(tensors, lambda **qkv: math_backend(**qkv, attn_mask=kept))
        check(lambda **qkv: ours(**qkv, attn_mask=causal_lower_right(nq, nk)))
    else:
        expectation(tensors, **options)(ours)


@pytest.mark.parametrize(("nq", "nk"), [(3, 7), (7, 3)])
def test_is_causal_and_a_mask_combine_as_in_torchs_fused_kernels(nq, nk):
    tensors, mask = inputs((2, 2, nq, 8), (2, 2, nk, 8)), torch.rand(2, 1, nq, nk) < 0.7
    check = expectation(tensors, lambda **qkv: math_backend(**qkv, attn_mask=mask.tril()))
    check(lambda **qkv: ours(**qkv, attn_mask=mask, is_causal=True))


def test_the_lowest_float_hides_a_key():
    tensors = inputs((2, 4, 8), dtype=torch.float32, grad=False)
    hidden = torch.ones(4, 4, dtype=torch.bool).triu()
    out = ours(**tensors, attn_mask=hidden * torch.finfo(torch.float32).min)
    torch.testing.assert_close(out, math_backend(**tensors, attn_mask=~hidden))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("query", "key"),
    [((0, 2, 3, 8), None), ((2, 0, 3, 8), None), ((2, 0, 8), (2, 3, 8)), ((2, 3, 8), (2, 0, 8))],
)
def test_empty_tensors(query, key, is_causal):
    expectation(inputs(query, key, grad=False), is_causal=is_causal)(ours)


def test_dropout():
    tensors = inputs((2, 3, 64, 8), value=(2, 3, 64, 64), grad=False)
    tensors["value"][:] = torch.eye(64)  # out is then the weights
    weights, dropped = math_backend(**tensors), ours(**tensors, dropout_p=0.25)
    kept = dropped != 0
    assert abs(kept.double().mean() - 0.75) < 0.02
    torch.testing.assert_close(dropped, weights * kept / 0.75)
    expectation(inputs((2, 3, 4, 8)), dropout_p=1.0)(ours)


def test_dropout_is_the_same_with_and_without_a_gradient():
    """Reentrant checkpointing runs a layer in both ways."""
    outs = []
    for grad in False, True:
        torch.manual_seed(0)
        outs.append(ours(**inputs((2, 3, 20, 8), grad=grad), dropout_p=0.5))
    accuracy.assert_equal(*outs)


def test_autocast_casts_the_mask_too():
    tensors = inputs((2, 2, 20, 8), dtype=torch.float32) | {"attn_mask": torch.randn(20, 20)}
    tensors["key"] = tensors["key"].half()
    with torch.autocast("cpu", torch.bfloat16):
        out = ours(**tensors)
    assert out.dtype == torch.bfloat16
    accuracy.assert_equal(out, ours(**{name: x.bfloat16() for name, x in tensors.items()}))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("kv_heads", [2, 4])
@pytest.mark.parametrize("heads_first", [False, True])
def test_the_result_is_laid_out_as_query_and_no_input_is_copied(
    heads_first, kv_heads, grad, monkeypatch
):
    def laid_out(x):
        return x if heads_first else x.transpose(1, 2).contiguous().transpose(1, 2)

    qkv = [laid_out(x) for x in inputs((2, 4, 5, 8), (2, kv_heads, 7, 8), grad=grad).values()]
    mask, forward, seen = torch.randn(5, 7), _backends.forward, []

    def recorded(problem, *args):
        out, lse = forward(problem, *args)
        seen.extend(x.data_ptr() for x in (*problem[:3], problem.attn_bias, out))
        return out, lse

    monkeypatch.setattr(_backends, "forward", recorded)
    out = ours(*qkv, mask.expand(2, 4, 5, 7), enable_gqa=True)
    assert out.stride() == qkv[0].stride()
    assert seen[:4] == [x.data_ptr() for x in (*qkv, mask)]
    assert (seen[4] != out.data_ptr()) == (heads_first and grad and kv_heads == 2)


@pytest.mark.families("tiled", "sm90")
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("k_lengths", [None, [90, 20, 33, 40]], ids=["self", "cross"])
def test_jagged(family, k_lengths, is_causal):
    q_lengths = [40, 150, 0, 40]
    shapes = (sum(q_lengths), 4, 64), (sum(k_lengths or q_lengths), 2, 64)
    tensors = inputs(*shapes, dtype=torch.bfloat16, device=family.device)
    nested, one_by_one = on_jagged(ours, q_lengths, k_lengths, family.device)
    expectation(tensors, one_by_one, is_causal=is_causal, enable_gqa=True)(nested)


@pytest.mark.parametrize("lengths", [None, [2, 3, 1]], ids=["packed", "holes"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((9, 8), 1), ((2, 9, 8), 2), ((3, 2, 9, 8), 3), ((9, 2, 5, 8), 1)]
)
def test_jagged_of_other_shapes(shape, axis, lengths):
    layout = torch.tensor([0, 2, 7, 9]), lengths and torch.tensor(lengths), axis
    values = inputs(shape, grad=False).values()
    qkv = [torch.nested.nested_tensor_from_jagged(x, *layout) for x in values]
    out = ours(*qkv, is_causal=True)
    assert out.shape == qkv[0].shape
    for result, *sequence in zip(*(x.unbind() for x in (out, *qkv)), strict=True):
        torch.testing.assert_close(result, math_backend(*sequence, is_causal=True))


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def test_compiled_with_dynamic_shapes():
    function = compiled(ours, dynamic=True)
    for nq, nk in (5, 9), (6, 11), (9, 5):
        expectation(inputs((2, 4, nq, 8), (2, 4, nk, 8)), is_causal=True)(function)


def test_compiled_with_masks_and_leading_axes():
    tensors = inputs((2, 3, 4, 5, 8), (3, 2, 7, 8))
    mask = torch.randn(3, 1, 5, 7, dtype=torch.float64, requires_grad=True)
    expectation(tensors | {"attn_mask": mask}, enable_gqa=True)(compiled(ours))
    expectation(tensors, attn_mask=causal_lower_right(5, 7), enable_gqa=True)(compiled(ours))


def test_compiled_jagged():
    nested, one_by_one = on_jagged(compiled(ours), [4, 7], [6, 3])
    expectation(inputs((11, 2, 8), (9, 2, 8)), one_by_one, is_causal=True)(nested)


@pytest.mark.families("sm90")
@pytest.mark.unguarded
def test_nothing_synchronises(family):
    tensors = inputs((2, 4, 90, 64), dtype=torch.bfloat16, device=family.device, grad=False)
    mask = torch.rand(90, 90, device=family.device) < 0.5
    graph, out = graphs.capture(lambda: ours(**tensors, attn_mask=mask))
    tensors["query"].normal_()
    graph.replay()
    expected = flash_attn_func(*(x.transpose(1, 2) for x in tensors.values()), attn_mask=mask)
    accuracy.assert_equal(out.transpose(1, 2), expected)


def jagged(*lengths):
    return torch.nested.nested_tensor([torch.zeros(n, 8) for n in lengths], layout=torch.jagged)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": None}, "key is of type NoneType"),
        ({"key": torch.zeros(2, 4, 5, 8).half()}, "Give all three one dtype"),
        ({"query": torch.zeros(2, 4, 3, 8).int()}, "query has dtype torch.int32"),
        ({"query": torch.zeros(8)}, r"shapes \(8,\)"),
        ({"value": torch.zeros(2, 4, 6, 8)}, "value has key's tokens"),
        ({"value": torch.zeros(2, 4, 5, 520)}, "value has head size 520"),
        ({"key": torch.zeros(2, 2, 5, 8)}, "enable_gqa=True"),
        ({"key": torch.zeros(2, 3, 5, 8), "enable_gqa": True}, "key has 3 heads"),
        ({"attn_mask": torch.zeros(5, 3)}, r"attn_mask has shape \(5, 3\)"),
        ({"attn_mask": torch.zeros(3, 5).long()}, "attn_mask has dtype torch.int64"),
        ({"attn_mask": causal_lower_right(3, 6)}, "3 queries and 5 keys"),
        ({"attn_mask": causal_upper_left(3, 5), "is_causal": True}, "Pass only one"),
        ({"dropout_p": 1.5}, "dropout_p is 1.5"),
        ({"scale": math.nan}, "scale is nan"),
        ({"query": jagged(2, 3)}, "key has layout torch.strided"),
        ({"query": jagged(2), "key": jagged(2, 3), "value": jagged(2, 3)}, "key has 2 sequences"),
        (dict.fromkeys(["query", "key", "value", "attn_mask"], jagged(2)), "which take none"),
    ],
)
def test_errors(changes, message):
    with pytest.raises(ValueError, match=message):
        ours(**inputs((2, 4, 3, 8), (2, 4, 5, 8), dtype=torch.float32) | changes)
