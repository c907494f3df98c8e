"""torch.func: grad, vjp, vmap and their combinations, with each sample held to the reference."""

import dataclasses

import pytest
import torch
from support import reference
from support.accuracy import assert_identical
from support.inference import cached
from torch.autograd import forward_ad
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

import flashattn_ext as fae
from flashattn_ext import BlockMask, _backends, flash_attn_func
from flashattn_ext._pytorch import vmap as folding

pytestmark = pytest.mark.families("tiled", "sm90", "sm80")
on_cpu = pytest.mark.families("tiled")

BF16 = torch.bfloat16
SAMPLES = 3
GRADIENTS = {"q": "dq", "k": "dk", "v": "dv", "sinks": "dsinks", "attn_bias": "dbias"}


@pytest.fixture
def launches(monkeypatch):
    """The shape of q in each call of a backend, by pass."""
    shapes = {"forward": [], "backward": []}
    forward, backward = _backends.forward, _backends.backward

    def count_forward(problem, *rest):
        shapes["forward"].append(problem.q.shape)
        return forward(problem, *rest)

    def count_backward(inputs, problem, *rest):
        shapes["backward"].append(problem.q.shape)
        return backward(inputs, problem, *rest)

    monkeypatch.setattr(_backends, "forward", count_forward)
    monkeypatch.setattr(_backends, "backward", count_backward)
    return shapes


def dense(family, mask=None, bias=None, **options):
    """`mask` and `bias` are the axes before the queries and keys."""
    call = family.dense(BF16, 40, 56, **{"heads": 8, "kv_heads": 2, "dlse": True} | options)
    if mask is not None:
        call = call.replace(attn_mask=family.randn((*mask, 40, 56), BF16) > -0.5)
    if bias is not None:
        call = call.replace(attn_bias=family.randn((*bias, 40, 56), BF16))
    return call


def tensors_of(call):
    named = vars(call) | call.options
    return {name: x for name, x in named.items() if torch.is_tensor(x)}


def differing_in(names, calls):
    """Calls that are the first one but for those tensors, and those tensors stacked."""
    calls = [calls[0].replace(**{n: tensors_of(call)[n] for n in names}) for call in calls]
    return calls, {n: torch.stack([tensors_of(call)[n] for call in calls]) for n in names}


def attend(call, tensors):
    call = call.replace(**tensors)
    return call.function(*call.qkv, return_lse=True, **call.options)


def by_vjp(call, tensors):
    call = call.replace(**tensors)
    leaves = {name: x for name, x in tensors_of(call).items() if name in GRADIENTS}
    (out, lse), pull_back = vjp(lambda leaves: attend(call, leaves), leaves)
    (grads,) = pull_back((call.dout, call.dlse))
    return {"out": out, "lse": lse} | {GRADIENTS[name]: x for name, x in grads.items()}


def assert_each_accurate(calls, results):
    __tracebackhide__ = True
    for index, call in enumerate(calls):
        call.assert_accurate({name: x[index] for name, x in results.items()})


def check_vmap(names, calls):
    calls, stacked = differing_in(names.split(), calls)
    assert_each_accurate(calls, vmap(lambda tensors: by_vjp(calls[0], tensors))(stacked))


def test_vjp(family):
    call = dense(family, mask=(2, 1), bias=(8,), sinks=True, causal=True)
    call.assert_accurate(by_vjp(call, {}))


@pytest.mark.parametrize("name", GRADIENTS)
def test_grad_of_one_input(family, name):
    call = dense(family, bias=(8,), sinks=True, dlse=False)
    result = grad(lambda x: (attend(call, {name: x})[0] * call.dout).sum())(tensors_of(call)[name])
    call.assert_accurate({GRADIENTS[name]: result})


@pytest.mark.parametrize(
    ("names", "options"),
    [
        ("q k v dout dlse", {"causal": True, "alibi": "BH", "seqused_k": [56, 30]}),
        ("q", {"batch": 1}),
        ("k v", {"mask": (2, 1)}),
        ("dout", {"batch": 1, "bias": (8,)}),  # as in jacrev
        ("q k v", {"sinks": True, "alibi": "H", "mask": (8,), "seqused_k": [56, 30]}),
        ("sinks", {"sinks": True}),
        ("alibi_slopes", {"alibi": "H"}),
        ("attn_mask", {"mask": ()}),
        ("attn_bias", {"bias": (2, 1)}),
        ("q attn_mask attn_bias", {"mask": (2, 8), "bias": ()}),
    ],
    ids=str,
)
def test_vmap_is_one_call_for_each_pass(family, launches, names, options):
    check_vmap(names, [dense(family, **options) for _ in range(SAMPLES)])
    assert (len(launches["forward"]), len(launches["backward"])) == (1, 1)


@on_cpu
@pytest.mark.sweep(
    **dict.fromkeys(("q", "k", "v", "sinks", "attn_mask", "attn_bias"), (False, True)),
    axes=[(), (8,), (2, 1), (2, 8)],
)
def test_vmap_over_any_subset(family, q, k, v, sinks, attn_mask, attn_bias, axes):
    chosen = dict(
        zip([*GRADIENTS, "attn_mask"], (q, k, v, sinks, attn_bias, attn_mask), strict=True)
    )
    names = " ".join(["dlse", *(name for name, is_mapped in chosen.items() if is_mapped)])
    check_vmap(names, [dense(family, mask=axes, bias=axes, sinks=True) for _ in range(SAMPLES)])


def test_lengths_for_each_sample(family, launches):
    check_vmap("seqused_k", [dense(family, seqused_k=[n, 56 - n]) for n in (20, 28, 37)])
    assert len(launches["forward"]) == 1


@pytest.mark.parametrize(("names", "calls"), [("q k v", 1), ("q cu_seqlens_q", 2)])
def test_packed_sequences(family, launches, names, calls):
    options = {"max_seqlen_q": 70, "kv_heads": 2, "causal": True, "dlse": True}
    check_vmap(names, [family.packed(BF16, [n, 70 - n], [50, 60], **options) for n in (20, 45)])
    assert len(launches["backward"]) == calls


@pytest.mark.parametrize("batch", [1, 2])
def test_a_shared_block_mask(family, batch):
    mask = dense(family, mask=(batch, 8)).options["attn_mask"]
    calls = [dense(family).masked(BlockMask.from_dense(mask), mask) for _ in range(SAMPLES)]
    check_vmap("q k v", calls)


def test_a_block_mask_for_each_sample(family):
    call = dense(family)
    begin = family.ints([[0] * 40])
    ends = family.ints([[[n + i // 4 for i in range(40)]] for n in (17, 30, 45)])

    def sample(end):
        return by_vjp(call.masked(BlockMask.from_ranges(begin, end, 56)), {})

    keys = torch.arange(56, device=family.device)
    calls = [call.masked(keys < end[:, None, :, None]) for end in ends]
    assert_each_accurate(calls, vmap(sample)(ends))


@pytest.mark.unguarded
def test_a_block_mask_that_is_made_inside_grad(family):
    call = dense(family, mask=(2, 1), dlse=False)

    def loss(q):
        mask = BlockMask.from_dense(call.options["attn_mask"])
        return (flash_attn_func(q, call.k, call.v, attn_mask=mask) * call.dout).sum()

    call.assert_accurate({"dq": grad(loss)(call.q)})


@on_cpu
class TestFolding:
    @pytest.mark.parametrize(("bias", "shape"), [((2, 1), (2, 40, 24, 64)), ((8,), (6, 40, 8, 64))])
    def test_takes_the_axis_along_which_a_bias_is_broadcast(self, family, launches, bias, shape):
        calls, stacked = differing_in("qkv", [dense(family, bias=bias) for _ in range(SAMPLES)])
        vmap(lambda tensors: attend(calls[0], tensors))(stacked)
        assert launches["forward"] == [shape]

    def test_gives_way_to_a_loop_rather_than_copy_much(self, family, launches, monkeypatch):
        monkeypatch.setattr(folding, "MAX_REPEATED_BYTES", 1000)
        check_vmap("q", [dense(family, bias=(8,)) for _ in range(SAMPLES)])
        assert len(launches["forward"]) == len(launches["backward"]) == SAMPLES

    @pytest.mark.parametrize("dropout_p", [0.0, 0.5])
    def test_no_samples(self, family, dropout_p):
        call = dense(family, dropout_p=dropout_p)
        results = vmap(lambda q: by_vjp(call, {"q": q}), randomness="same")(call.q[None][:0])
        assert results["out"].shape == (0, *call.q.shape)
        assert results["dk"].shape == (0, *call.k.shape)


def small(*samples):
    """float64 q, k, v, sinks and a bias."""
    shapes = (2, 3, 2, 4), (2, 5, 1, 4), (2, 5, 1, 4), (2,), (3, 5)
    return [torch.randn(*samples, *shape, dtype=torch.float64) for shape in shapes]


def ours(q, k, v, sinks, bias):
    return flash_attn_func(q, k, v, sinks=sinks, attn_bias=bias, causal=True)


def plain(q, k, v, sinks, bias):
    return reference.attention(q, k, v, sinks=sinks, attn_bias=bias, causal=True)[0]


def squared(function):
    return lambda *inputs: function(*inputs).square().sum()


ALL = (0, 1, 2, 3, 4)
COMBINATIONS = {
    "jacrev": lambda f: jacrev(f, ALL)(*small()),
    "vmap of jacrev": lambda f: vmap(jacrev(f, ALL))(*small(2)),
    "vmap of grad": lambda f: vmap(grad(squared(f), ALL))(*small(3)),
    "grad of vmap": lambda f: grad(squared(vmap(f)), ALL)(*small(3)),
    "grad of vmap over q": lambda f: grad(squared(vmap(f, (0, None, None, None, None))), ALL)(
        small(3)[0], *small()[1:]
    ),
    "vmap of vmap": lambda f: vmap(vmap(f, (0, None, None, 0, None)), (None, 0, 0, None, 0))(
        *small(3)
    ),
    "other in_dims": lambda f: vmap(grad(squared(f), ALL), -1)(
        *(x.movedim(0, -1) for x in small(3))
    ),
    "autograd over vmap": lambda f: torch.autograd.grad(
        squared(vmap(f))(*(leaves := [x.requires_grad_() for x in small(3)])), leaves
    ),
}


@on_cpu
class TestCombinations:
    @pytest.mark.parametrize("name", COMBINATIONS)
    def test_match_plain_attention(self, family, name):
        results = []
        for function in (ours, plain):
            torch.manual_seed(0)
            results.append(COMBINATIONS[name](function))
        torch.testing.assert_close(*results)

    def test_functionalize(self, family):
        inputs = small(3)
        torch.testing.assert_close(vmap(functionalize(ours))(*inputs), vmap(plain)(*inputs))

    @pytest.mark.unguarded
    def test_compiled_per_sample_gradients(self, family):
        torch.compiler.reset()
        inputs = small(3)
        compiled = torch.compile(
            vmap(grad(squared(ours), ALL)), fullgraph=True, backend="aot_eager"
        )
        torch.testing.assert_close(compiled(*inputs), vmap(grad(squared(plain), ALL))(*inputs))

    def test_vmap_over_the_backward_pass_of_an_eager_packed_call(self, family):
        qkv = torch.randn(2, 5, 3, 2, 4, dtype=torch.float64, requires_grad=True)
        douts = torch.randn(3, 2, 5, 2, 4, dtype=torch.float64)

        def gradients(out):
            return vmap(lambda dout: torch.autograd.grad(out, qkv, dout))(douts)

        expected = gradients(reference.attention(*qkv.unbind(2))[0])
        torch.testing.assert_close(gradients(fae.flash_attn_qkvpacked_func(qkv)), expected)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_vmaps_randomness(family, randomness):
    call = dense(family, dropout_p=0.3, dlse=False)

    def loss(q):
        out, _, probs = flash_attn_func(q, call.k, call.v, 0.3, return_attn_probs=True)
        return (out * call.dout).sum(), (out, probs)

    queries = call.q.expand(2, *call.q.shape)
    dq, (out, probs) = vmap(grad(loss, has_aux=True), randomness=randomness)(queries)
    keep = ~probs.signbit()
    assert torch.equal(keep[0], keep[1]) == (randomness == "same")
    assert_each_accurate([dataclasses.replace(call, keep=x) for x in keep], {"out": out, "dq": dq})


@on_cpu
class TestInference:
    def test_queries_over_one_cache(self, family):
        call = cached(family, BF16, 2, [20, 4], page_size=16)
        queries = family.randn((SAMPLES, *call.q.shape), BF16)
        out = vmap(lambda q: call.function(q, call.k, call.v, **call.options))(queries)
        assert_each_accurate([dataclasses.replace(call, q=q) for q in queries], {"out": out})

    @pytest.mark.parametrize(
        "function",
        [lambda x: flash_attn_func(x, x, x, fp8=True), lambda x: fae.quantize_fp8(x, x, x)[3]],
        ids=["fp8=True", "quantize_fp8"],
    )
    def test_fp8(self, family, function):
        samples = family.randn((SAMPLES, 2, 20, 2, 64), BF16)
        expected = torch.stack([function(x) for x in samples])
        assert_identical({"result": vmap(function)(samples)}, {"result": expected})


@on_cpu
class TestErrors:
    @pytest.fixture
    def x(self, family):
        return torch.randn(1, 3, 2, 4)

    def test_forward_mode(self, x):
        def of_k(k):
            return flash_attn_func(x, k, x)

        def of_dual(k):
            with forward_ad.dual_level():
                return vmap(of_k)(forward_ad.make_dual(k, k))

        for transformed in (
            lambda: jvp(of_k, (x,), (x,)),
            lambda: jvp(vmap(of_k), (x[None],), (x[None],)),
            lambda: jacfwd(of_k)(x),
            lambda: hessian(squared(of_k))(x),
            lambda: of_dual(x[None]),
        ):
            with pytest.raises(NotImplementedError, match=r"k has a tangent.*forward-mode"):
                transformed()
        with pytest.raises(NotImplementedError, match="dout has a tangent"):
            jvp(vjp(of_k, x)[1], (x,), (x,))

    def test_forward_mode_that_does_not_reach_the_call(self, x):
        _, tangent = jvp(lambda y: y * flash_attn_func(x, x, x), (x,), (torch.ones_like(x),))
        torch.testing.assert_close(tangent, flash_attn_func(x, x, x))

    def test_second_derivatives(self, x):
        first = grad(squared(lambda q: flash_attn_func(q, x, x)))
        for second in (jacrev(first), grad(squared(first))):
            with pytest.raises(NotImplementedError, match="no second derivative"):
                second(x)

    def test_gradients_that_vmap_hides(self, x):
        with pytest.raises(NotImplementedError, match="alibi_slopes requires grad"):
            grad(squared(vmap(lambda s: flash_attn_func(x, x, x, alibi_slopes=s))))(x[0, :, :, 0])
        with pytest.raises(NotImplementedError, match="forward only"):
            grad(squared(vmap(lambda q: flash_attn_func(q, x, x, fp8=True))))(x[None])

    def test_writes(self, x):
        with pytest.raises(NotImplementedError, match="writes to out"):
            vmap(lambda q: flash_attn_func(q, x, x, out=x.clone()))(x[None])
        caches = x.clone(), x.clone()
        with pytest.raises(NotImplementedError, match="writes to k_cache"):
            vmap(lambda k: fae.flash_attn_with_kvcache(x, *caches, k, k, cache_seqlens=0))(x[None])

    def test_a_message_has_the_shapes_of_one_sample(self, x):
        with pytest.raises(ValueError, match="k has batch size 2, but q has 1"):
            vmap(lambda k: flash_attn_func(x, k, k))(x.expand(5, 2, -1, -1, -1))
