"""Bad values inside index tensors.

On the CPU they raise at once. A GPU call cannot wait for them: it gives NaN in the rows concerned,
touches nothing outside its buffers, and the error surfaces later.
"""

import math

import pytest
import torch
from support.accuracy import assert_equal, assert_identical

import flashattn_ext

BAD_OFFSETS = {
    "decreasing": [0, 9, 4],
    "past the end": [0, 100, 301],
    "far past the end": [0, 100, 2**31 - 1],
    "negative": [-200, 100, 300],
}
BAD_LENGTHS = {"negative": -1, "too long": 201, "far too long": 2**31 - 1}

offsets = pytest.mark.sweep(name=("cu_seqlens_q", "cu_seqlens_k"), fault=BAD_OFFSETS)
lengths = pytest.mark.sweep(
    name=("seqused_q", "seqused_k"), fault=BAD_LENGTHS, layout=("dense", "packed")
)
bounds = pytest.mark.parametrize("name", ["max_seqlen_q", "max_seqlen_k"])


def with_bad_offsets(family, name, fault):
    return family.packed(torch.bfloat16, [100, 200], kv_heads=2, **{name: BAD_OFFSETS[fault]})


def with_bad_second_length(family, name, fault, layout):
    options = {name: [150, BAD_LENGTHS[fault]], "kv_heads": 2, "deterministic": True}
    if layout == "dense":
        return family.dense(torch.bfloat16, 200, **options)
    return family.packed(torch.bfloat16, [200, 200], **options)


def forward_and_backward(call, name):
    """The results of both passes, each of which must report the argument."""
    options = {n: x for n, x in call.options.items() if n != "deterministic"}
    out, lse, _ = flashattn_ext.attention_forward(*call.qkv, **options)
    with pytest.raises(ValueError, match=name):
        flashattn_ext.check_errors()
    dq, dk, dv, _ = flashattn_ext.attention_backward(call.dout, *call.qkv, out, lse, **call.options)
    with pytest.raises(ValueError, match=name):
        flashattn_ext.check_errors()
    return {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}


@pytest.mark.families("tiled")
class TestOnCpu:
    @offsets
    def test_bad_offsets_raise(self, family, name, fault):
        with pytest.raises(ValueError, match=name):
            with_bad_offsets(family, name, fault).run()

    @lengths
    def test_bad_seqused_raises(self, family, name, fault, layout):
        with pytest.raises(ValueError, match=f"{name}.*{BAD_LENGTHS[fault]}"):
            with_bad_second_length(family, name, fault, layout).run()

    @bounds
    def test_too_small_a_bound_raises(self, family, name):
        with pytest.raises(ValueError, match=f"{name}.*64"):
            family.packed(torch.bfloat16, [200, 30], **{name: 64}).run()


@pytest.mark.gpu_families
class TestOnGpu:
    @pytest.fixture(autouse=True)
    def zeroed_buffers(self, family):
        """The NaN expected here must come from the kernels, not from poisoned buffers."""
        family.guards.fill = 0

    @pytest.mark.memcheck
    @offsets
    def test_bad_offsets_give_nan_everywhere(self, family, name, fault):
        results = forward_and_backward(with_bad_offsets(family, name, fault), name)
        assert_identical(results, {n: torch.full_like(x, math.nan) for n, x in results.items()})

    @pytest.mark.memcheck
    @lengths
    def test_bad_seqused_gives_nan_in_its_sequence(self, family, name, fault, layout):
        call = with_bad_second_length(family, name, fault, layout)
        results = forward_and_backward(call, name)

        call.options[name][1] = 200
        expected = call.check()
        for result, x in expected.items():
            if layout == "dense":
                x[1] = math.nan
            else:
                x.narrow(1 if result == "lse" else 0, 200, 200).fill_(math.nan)
        assert_identical(results, expected)

    @pytest.mark.memcheck
    @bounds
    def test_too_small_a_bound_is_harmless(self, family, dtype, name):
        family.packed(dtype, [200, 30], causal=True, **{name: 64}).check()

    def test_the_next_call_raises_once(self, family):
        good = family.dense(torch.bfloat16, 100)
        before = good.run(backward=False)["out"]
        with_bad_offsets(family, "cu_seqlens_k", "decreasing").run(backward=False)
        torch.cuda.synchronize()
        with pytest.raises(ValueError, match="cu_seqlens_k"):
            good.run(backward=False)
        assert_equal(good.run(backward=False)["out"], before, "out")
