"""quantize_fp8: its values and descales, the rotation, and bad inputs."""

import math

import pytest
import torch
from support.accuracy import assert_equal, assert_identical, assert_within
from support.graphs import capture, synchronising_is_an_error
from support.quantizer import MIN_DESCALE, assert_specified, quantize, quantize_tiled, widened

import flashattn_ext as fae

BF16 = torch.bfloat16

# The kernel is the same in every family, and every GPU runs this one.
pytestmark = pytest.mark.families("tiled", "sm80-99k")

LAYOUTS = {
    "dense": lambda family, dtype, **rest: family.dense(dtype, 70, 257, **rest),
    "dense, used in part": lambda family, dtype, **rest: family.dense(
        dtype, 130, 257, seqused_q=[0, 129], seqused_k=[128, 3], **rest
    ),
    "packed": lambda family, dtype, **rest: family.packed(
        dtype, [100, 0, 129, 1], [127, 130, 0, 256], spare=140, **rest
    ),
    "packed, used in part": lambda family, dtype, **rest: family.packed(
        dtype, [5, 300], seqused_q=[5, 100], seqused_k=[0, 129], max_seqlen_q=100, **rest
    ),
}


def call_of(family, layout, dtype=BF16, **rest):
    return LAYOUTS[layout](family, dtype, **{"heads": 2, "kv_heads": 1} | rest)


def check(family, call, **options):
    """Against the specification; and the kernel against the tiled path, bit for bit."""
    __tracebackhide__ = True
    results = quantize(call, **options)
    assert_specified(call, results, options.get("hadamard", True))
    if family.on_gpu:
        assert_identical(widened(results), widened(quantize_tiled(call, **options)))
    return results


@pytest.mark.simulated
@pytest.mark.memcheck
@pytest.mark.sweep(layout=LAYOUTS, d=(64, 120, (192, 128)))
def test_values_and_descales(family, dtype, layout, d):
    check(family, call_of(family, layout, dtype, d=d))


@pytest.mark.simulated
@pytest.mark.parametrize("d", [1, 7, 8, 24, 59, 96, 128, 248, 256])
def test_any_head_size(family, d):
    check(family, family.dense(BF16, 3, batch=1, heads=1, d=d))


@pytest.mark.parametrize("batch", [100, 150])
def test_a_large_call_takes_several_heads_at_a_time(family, batch):
    """Two and four of them, so that the last set is short."""
    used = [130 - sequence % 131 for sequence in range(batch)]
    check(family, family.dense(BF16, 130, batch=batch, heads=7, d=8, seqused_k=used))


@pytest.mark.simulated
def test_without_the_rotation(family):
    check(family, call_of(family, "dense"), hadamard=False)


@pytest.mark.parametrize("d", [20, 96, 128])
def test_the_rotation_keeps_the_scores(family, d):
    """Each row has one channel, whose image has entries of one size, which e4m3 holds exactly."""
    call = family.dense(BF16, 1, batch=d, heads=1, d=d)
    call.q.copy_(torch.eye(d)[:, None, None])
    results = quantize(call.replace(k=call.q), seed=12345)
    q, k = (results[n].double().view(d, d) * results[f"{n}_descale"].view(d, 1) for n in "qk")
    assert_within(scores=(q @ k.T, torch.eye(d, device=family.device), 1e-6))
    assert int(q[0].count_nonzero()) == 2 ** int(math.log2(d))


@pytest.mark.simulated
def test_the_seed_chooses_the_signs_of_q_and_k(family):
    call = family.dense(BF16, 5, heads=1, d=256)
    usual, other = (widened(quantize(call, seed=seed)) for seed in (0, 2**63 - 1))
    assert_identical(other, widened(quantize_tiled(call, seed=2**63 - 1)))
    assert [torch.equal(usual[name], other[name]) for name in "qkv"] == [False, False, True]


@pytest.mark.simulated
def test_any_strides(family):
    call = call_of(family, "dense")
    head_major = call.q.transpose(1, 2).contiguous().transpose(1, 2)
    strided = torch.stack([call.v, call.v], -1)[..., 0]
    results = check(family, call.replace(q=head_major, k=call.k[:1].expand_as(call.k), v=strided))
    assert all(x.is_contiguous() for x in results.values())


@pytest.mark.simulated
def test_rows_before_the_first_sequence_and_loose_bounds(family):
    call = family.packed(BF16, [300], heads=1, max_seqlen_q=None, max_seqlen_k=10**6)
    offsets = family.ints([131, 140, 290])
    results = check(family, call.replace(cu_seqlens_q=offsets, cu_seqlens_k=offsets))
    assert results["q_descale"].shape == results["v_descale"].shape == (2, 1, 3)


@pytest.mark.simulated
@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=str)
def test_nothing_to_quantise(family, lengths):
    check(family, family.packed(BF16, lengths, spare=3))
    check(family, family.dense(BF16, 0, 2, batch=len(lengths)))


@pytest.mark.simulated
@pytest.mark.parametrize("size", [0.0, 1e-38, 1e-9, 1e4, 1e36])
def test_any_magnitude_gives_finite_descales_and_no_nan(family, size):
    call = family.dense(BF16, 130, batch=1, heads=1, gain=size)
    results = widened(quantize(call))
    assert all(x.isfinite().all() for x in results.values())
    for name in "qkv":
        assert results[f"{name}_descale"].min() >= MIN_DESCALE
        assert results[name].abs().max() == (448 if size > MIN_DESCALE else 0)


@pytest.mark.simulated
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_nan_and_infinity_become_nan_in_their_own_row(family, bad):
    call = family.dense(BF16, 9, batch=1, heads=1)
    for x in call.qkv:
        x[0, 4] = 0
    expected = widened(quantize(call))
    for x in call.qkv:
        x[0, 4, 0, 7] = bad
    expected["q"][0, 4] = expected["k"][0, 4] = expected["v"][0, 4, 0, 7] = math.nan
    assert_identical(widened(quantize(call)), expected)


@pytest.mark.simulated
@pytest.mark.parametrize("layout", ["dense, used in part", "packed"])
def test_tokens_that_do_not_count_are_not_read(family, layout):
    call = call_of(family, layout)
    before = widened(quantize(call))
    for name, x in zip("qkv", call.qkv, strict=True):
        x[(before[name] == 0).all(-1)] = 1e30
    assert_identical(widened(quantize(call)), before)


@pytest.mark.simulated
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("name", "value", "first_nan"),
    [
        ("cu_seqlens_q", [0, 2**31 - 1, 205], 0),
        ("cu_seqlens_k", [-1, 5, 205], 0),
        ("cu_seqlens_k", [0, 100, 99], 0),
        ("seqused_q", [5, 201], 5),
        ("seqused_k", [5, -1], 5),
        ("max_seqlen_k", 128, 133),
    ],
    ids=str,
)
def test_a_bad_index_gives_nan_and_an_error(family, name, value, first_nan):
    call = family.packed(BF16, [5, 200], heads=1)
    bad = call.replace(**{name: family.ints(value) if isinstance(value, list) else value})
    with pytest.raises(ValueError, match=name):
        k = quantize(bad)["k"].float()
        fae.check_errors()
    if family.on_gpu:
        assert_equal(k[:first_nan], quantize(call)["k"][:first_nan].float(), "k")
        assert k[first_nan:].isnan().all()


@pytest.mark.simulated
@pytest.mark.families("sm90")
def test_the_offsets_of_many_sequences_are_checked_too(family):
    """Past 512 sequences, a kernel of its own does that."""
    call = family.packed(BF16, [3] + [0] * 511 + [130], heads=1)
    assert_specified(call, quantize(call))
    call.options["cu_seqlens_q"][512] = 134
    assert quantize(call)["q"].float().isnan().all()
    with pytest.raises(ValueError, match="cu_seqlens_"):
        fae.check_errors()


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"seed": -1}, "^seed is -1"),
        ({"seed": 2**63}, "^seed is 9"),
        ({"seed": 1.5}, "^seed is 1.5"),
        ({"hadamard": "yes"}, "^hadamard is 'yes'"),
        ({"max_seqlen_q": -1}, "^max_seqlen_q is -1"),
        ({"cu_seqlens_k": None}, "^cu_seqlens_k is None"),
    ],
    ids=str,
)
def test_bad_options(family, change, pattern):
    with pytest.raises(ValueError, match=pattern):
        quantize(call_of(family, "packed"), **change)


@pytest.mark.parametrize("dtype_", [torch.float8_e4m3fn, torch.float64, torch.int32], ids=str)
def test_bad_dtypes(family, dtype_):
    with pytest.raises(ValueError, match=f"^q has dtype {dtype_}"):
        fae.quantize_fp8(*(x.to(dtype_) for x in call_of(family, "dense").qkv))


def test_there_is_no_gradient(family):
    call = call_of(family, "dense")
    call.v.requires_grad_()
    with pytest.raises(NotImplementedError, match=r"quantize_fp8 has no gradient.*no_grad"):
        quantize(call)
    with torch.no_grad():
        assert not quantize(call)["v_descale"].requires_grad


@pytest.mark.unguarded
class TestTracing:
    @pytest.mark.parametrize("layout", ["dense", "packed, used in part"])
    def test_fullgraph_matches_eager(self, family, layout):
        torch.compiler.reset()
        call = call_of(family, layout, d=24)
        options = {"fullgraph": True, "dynamic": True, "backend": "aot_eager"}
        compiled = quantize(call, torch.compile(fae.quantize_fp8, **options), seed=3)
        assert_identical(widened(compiled), widened(quantize(call, seed=3)))


@pytest.mark.families("sm80-99k")
class TestOnTheGpu:
    @pytest.mark.simulated
    def test_a_graph_follows_new_lengths(self, family):
        call = family.packed(BF16, [130, 20], heads=1)
        graph, results = capture(lambda: quantize(call))
        call.options["cu_seqlens_k"].copy_(family.ints([0, 3, 133]))
        graph.replay()
        assert_specified(call, results)

    def test_it_does_not_synchronise(self, family):
        call = call_of(family, "packed", d=59, max_seqlen_k=torch.tensor(256, device=family.device))
        with synchronising_is_an_error():
            results = quantize(call)
        assert_specified(call, results)
