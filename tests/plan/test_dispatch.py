"""Which kernels and tiles each GPU gets. `explain` plans for GPUs that are not here."""

import itertools
from pathlib import Path

import pytest
import torch
from support.build import built_capabilities, needs_build, skip_unless_built_for
from support.calls import HALF_DTYPES, HEAD_SIZES, KERNEL_HEAD_SIZES, KERNEL_LENGTHS

from build_support.table import read_table
from flashattn_ext import explain
from flashattn_ext._backends.cuda import extension, sm100_gate

BF16 = torch.bfloat16
TABLE = read_table(Path(__file__).parents[2] / "csrc" / "kernel_table.txt")

# Compute capability -> its family, and the shared memory that a CTA may use, in KB.
GPUS = {
    80: ("sm80", 163),
    86: ("sm80-99k", 99),
    89: ("sm80-99k", 99),
    90: ("sm90", 227),
    100: ("sm80", 227),
    120: ("sm80-99k", 99),
}


@pytest.fixture(autouse=True)
def no_forced_family(monkeypatch):
    monkeypatch.delenv("FLASHATTN_EXT_KERNELS", raising=False)


def plan(capability, *, n=2048, batch=4, heads=16, kv_heads=16, d=(128, 128), dtype=BF16, **rest):
    shapes = [(heads, d[0]), (kv_heads, d[0]), (kv_heads, d[1])]
    q, k, v = (torch.empty((), dtype=dtype).expand(batch, n, *shape) for shape in shapes)
    return explain(q, k, v, compute_capability=capability, **rest)


def test_cpu_tensors_get_the_tiled_path():
    explanation = plan(None)
    assert explanation.family == "tiled"
    assert explanation.forward.kernel in str(explanation)


@needs_build
class TestPlans:
    @pytest.mark.parametrize("capability", GPUS)
    def test_family_and_tiles_suit_the_gpu(self, capability, monkeypatch):
        skip_unless_built_for(capability)
        monkeypatch.setattr(sm100_gate, "is_candidate", lambda _: False)  # as from C
        family, smem_kb = GPUS[capability]
        fitting = {kernel.name for kernel in TABLE if kernel.row.numbers["smem_kb"] <= smem_kb}
        for d, n in itertools.product(HEAD_SIZES, (1, 100, 8192)):
            explanation = plan(capability, d=d, n=n)
            assert explanation.family == family
            for name in ("forward", "backward"):
                chosen = getattr(explanation, name)
                own = f"{family[:4]}_{name}_d{d[0]}v"
                may_be_short = n <= (100 if name == "forward" else 64)
                assert chosen.kernel.startswith((own, "sm80_short_") if may_be_short else own)
                assert f"_q{chosen.tile_q}k{chosen.tile_kv}_" in chosen.kernel
                assert chosen.kernel in fitting

    def test_a_gpu_that_is_too_old(self):
        with pytest.raises(
            NotImplementedError, match=r"compute capability 7\.5.*8\.0.*Use a newer"
        ):
            plan(75)

    def test_a_gpu_left_out_of_the_build(self):
        assert 130 not in built_capabilities()
        with pytest.raises(NotImplementedError, match=r"13\.0.*TORCH_CUDA_ARCH_LIST=13\.0"):
            plan(130)

    def test_forcing_a_family_that_the_gpu_cannot_run(self, monkeypatch):
        skip_unless_built_for(80)
        monkeypatch.setenv("FLASHATTN_EXT_KERNELS", "sm90")
        with pytest.raises(NotImplementedError, match=r"8\.0.*sm90.*FLASHATTN_EXT_KERNELS"):
            plan(80)


@needs_build
class TestPlansForHopper:
    """A build for Hopper holds every family."""

    @pytest.fixture(autouse=True)
    def built_for_hopper(self):
        skip_unless_built_for(90)

    @pytest.mark.parametrize(("forced", "like"), [("sm80", 80), ("sm80-99k", 86)])
    def test_a_forced_family_has_the_tiles_of_its_own_gpus(self, monkeypatch, forced, like):
        skip_unless_built_for(like)
        native = [plan(like, d=d) for d in HEAD_SIZES]
        monkeypatch.setenv("FLASHATTN_EXT_KERNELS", forced)
        assert [plan(90, d=d) for d in HEAD_SIZES] == native

    @pytest.mark.parametrize(
        ("d", "compiled"), [(1, 32), (59, 64), (65, 96), (129, 160), (161, 192), (200, 256)]
    )
    def test_head_sizes_round_up(self, d, compiled):
        assert f"_d{compiled}v{compiled}_" in plan(90, d=(d, d)).forward.kernel

    @pytest.mark.parametrize(
        ("options", "path"),
        [
            ({"causal": True, "window_size": (9, 0), "attention_chunk": 64}, "plain"),
            ({"sinks": torch.zeros(16), "deterministic": True}, "plain"),
            ({"softcap": 30.0}, "general"),
            ({"alibi_slopes": torch.zeros(16)}, "general"),
            ({"dropout_p": 0.1}, "general"),
            ({"softmax_scale": 0.0}, "general"),
            ({"softmax_scale": -1.0}, "general"),
        ],
        ids=lambda value: value if isinstance(value, str) else "+".join(value),
    )
    def test_only_score_changes_leave_the_plain_kernels(self, options, path):
        explanation = plan(90, **options)
        assert explanation.forward.kernel.endswith(f"_bf16_{path}")
        assert explanation.backward.kernel.endswith(f"_bf16_{path}")

    @pytest.mark.parametrize(
        ("batch", "n", "tile_q"), [(64, 40, 128), (64, 512, 256), (1, 512, 128), (8, 4096, 192)]
    )
    def test_larger_tiles_are_for_calls_that_fill_the_gpu(self, monkeypatch, batch, n, tile_q):
        monkeypatch.setenv("FLASHATTN_EXT_KERNELS", "sm90")
        assert plan(90, batch=batch, n=n, d=(64, 64)).forward.tile_q == tile_q

    @pytest.mark.parametrize("deterministic", [False, True])
    def test_backward_splits_only_when_tiles_are_few(self, deterministic):
        assert plan(90, batch=1, kv_heads=1, deterministic=deterministic).backward.splits > 1
        assert plan(90, batch=16, deterministic=deterministic).backward.splits == 1

    @pytest.mark.parametrize("deterministic", [False, True])
    @pytest.mark.parametrize("heads", [8, 64])
    def test_backward_of_one_kv_head_has_two_waves(self, heads, deterministic):
        """Under a causal mask, one wave would leave the SMs with late key tiles half idle."""
        options = {"causal": True, "deterministic": deterministic}
        assert plan(90, batch=1, n=8192, heads=heads, kv_heads=1, **options).backward.splits >= 4

    def test_the_sweep_reaches_every_compiled_kernel(self, monkeypatch):
        reached = set()
        for forced, d, dtype, softcap, n in itertools.product(
            ("sm90", "sm80", "sm80-99k"), KERNEL_HEAD_SIZES, HALF_DTYPES, (0, 20), KERNEL_LENGTHS
        ):
            monkeypatch.setenv("FLASHATTN_EXT_KERNELS", forced)
            explanation = plan(90, batch=64, d=d, dtype=dtype, softcap=softcap, n=n)
            reached |= {explanation.forward.kernel, explanation.backward.kernel}
        passes = ("sm80_forward", "sm80_backward", "sm90_forward", "sm90_backward")
        compiled = {name for name in extension.load().kernel_names() if name.startswith(passes)}
        listed = {name for name in compiled if name.endswith(("_mask", "_bias"))}
        assert reached == compiled - listed, "extend KERNEL_LENGTHS"

    def test_some_call_reaches_every_kernel_for_masks_and_biases(self, monkeypatch):
        reached = set()
        for forced, d, dtype, softcap, n, biased in itertools.product(
            ("sm90", "sm80", "sm80-99k", "short"),
            (32, 64, 128, 256, 512),
            HALF_DTYPES,
            (0, 20),
            (48, 120, 768),
            (False, True),
        ):
            monkeypatch.setenv("FLASHATTN_EXT_KERNELS", forced)
            values = torch.empty(n, dtype=dtype if biased else torch.bool)
            options = {"attn_bias" if biased else "attn_mask": values, "softcap": softcap}
            explanation = plan(90, batch=64, d=(d, d), dtype=dtype, n=n, **options)
            reached |= {explanation.forward.kernel, explanation.backward.kernel}
        names = extension.load().kernel_names()
        reached = {name for name in reached if "_wide_backward_" not in name}  # it needs no list
        assert reached == {name for name in names if name.endswith(("_mask", "_bias"))}


@needs_build
class TestPlansForBlackwell:
    @pytest.fixture(autouse=True)
    def built_for_blackwell(self):
        skip_unless_built_for(100)
        if not sm100_gate.is_candidate(100):
            pytest.skip("needs a build by nvcc 12.9 or later")

    @pytest.mark.parametrize("capability", [100, 103])
    def test_forward_is_on_sm100_and_backward_on_sm80(self, capability):
        explanation = plan(capability, causal=True, sinks=torch.zeros(16))
        assert explanation.family == "sm100"
        assert explanation.forward.kernel == "sm100_forward_d128v128_q256k128_bf16_plain"
        assert explanation.backward.kernel.startswith("sm80_backward")
        assert "check at first use" in str(explanation)
        assert "Backward runs on the sm80" in str(explanation)
        assert "Forward runs on the sm80" not in str(explanation)

    @pytest.mark.parametrize(
        "options",
        [
            {"d": (192, 192)},
            {"d": (200, 128)},
            {"dropout_p": 1e-6},
            {"batch_invariant": True},
            {"cache_seqlens": 5},
        ],
        ids=str,
    )
    def test_other_calls_are_on_sm80_and_explain_says_so(self, options):
        explanation = plan(100, **options)
        assert explanation.forward.kernel.startswith("sm80_")
        assert "Forward runs on the sm80" in str(explanation)

    def test_every_kernel_is_reached(self):
        choices = itertools.product(HEAD_SIZES[:4], HALF_DTYPES, (0, 20), (False, True))
        reached = {
            plan(100, d=d, dtype=dtype, softcap=softcap, fp8=fp8).forward.kernel
            for d, dtype, softcap, fp8 in choices
        }
        assert reached == {n for n in extension.load().kernel_names() if n.startswith("sm100")}

    @pytest.mark.parametrize("capability", [90, 120])
    def test_other_gpus_cannot_be_forced(self, monkeypatch, capability):
        skip_unless_built_for(capability)
        monkeypatch.setenv("FLASHATTN_EXT_KERNELS", "sm100")
        with pytest.raises(NotImplementedError, match=r"cannot run the sm100.*Unset FLASHATTN"):
            plan(capability)


@pytest.mark.gpu_families
def test_the_explained_kernels_are_of_the_forced_family(family):
    explanation = explain(*family.dense(BF16, 100).qkv)
    assert explanation.family == family.name
    arch = family.name.partition("-")[0]
    assert explanation.forward.kernel.startswith(f"{arch}_forward_d64v64_")
