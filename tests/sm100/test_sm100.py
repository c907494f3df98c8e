"""What is particular to the sm100 kernel. The other test files run on it too, as a family."""

import functools
import os
import re
import subprocess
import sys

import pytest
import simulator
import torch
from support import sm100
from support.accuracy import assert_equal
from support.inference import quantised
from support.sm100 import climb

import flashattn_ext

BF16 = torch.bfloat16
CORRECTION_WARPS = slice(8, 12)

pytestmark = pytest.mark.families("sm100")


def busy_pipeline(family):
    """Each CTA gets work tiles of one step and of more than a pipeline holds, and rescales O."""
    lengths = {"q_lengths": [260, 40, 200, 9, 130], "k_lengths": [770, 100, 50, 0, 250]}
    return climb(family.packed(BF16, **lengths, heads=sm100.sm_count(family)), 9)


@pytest.mark.simulated(sm_count=1)
def test_a_busy_pipeline(family):
    busy_pipeline(family).check(backward=False)


@pytest.mark.simulated
def test_a_window_over_ragged_tiles(family):
    call = family.dense(BF16, 300, 420, batch=1, kv_heads=2, d=40, window_size=(150, 9), sinks=True)
    call.check(backward=False)


@pytest.mark.simulated
class TestDescalesByBlock:
    @pytest.fixture
    def call(self, family):
        options = {"heads": 2, "kv_heads": 1, "d": 128, "causal": True, "alibi": "H"}
        call = family.packed(BF16, [140, 3], [400, 0], softcap=20.0, **options)
        return quantised(family, call, "qkv", "block")

    @pytest.mark.parametrize(
        "factors",
        [(1, 1, 1, 1), (1, 0, 1, 0), (0, 0, 0, 0), (-1, 1, 2, -2), (1e-30, 1e8, 1e-30, 1)],
        ids=str,
    )
    def test_of_any_size_and_sign(self, family, call, factors):
        call.options["v_descale"] *= torch.tensor(factors, device=family.device)
        call.options["k_descale"][..., 1] *= -1
        call.check()

    @pytest.mark.parametrize("descale", [1e30, torch.nan])
    def test_that_of_a_masked_block_changes_no_bit(self, call, descale):
        """The first 124 queries see nothing of the last block."""
        before = call.run()["out"]
        for name in ("k_descale", "v_descale"):
            call.options[name][..., 3] = descale
        assert_equal(call.run()["out"][:124], before[:124], "out")

    def test_too_few(self, call):
        out = call.replace(v_descale=call.options["v_descale"][..., :3]).run()["out"]
        assert out[124:140].isnan().all() and not out[140:].any()
        with pytest.raises(ValueError, match="too few blocks"):
            flashattn_ext.check_errors()


@pytest.mark.simulated
class TestConditionalRescaling:
    @pytest.fixture
    def rescales(self, family, monkeypatch, tmp_path):
        """Checks a call, and returns how often each correction warp rescaled O."""
        sm100.skip_unless_modelled(family)
        report = tmp_path / "stored_cells"
        monkeypatch.setenv("FAE_MODEL_REPORT", str(report))

        def count(call):
            call.check(backward=False)
            stored = report.read_text().split()[CORRECTION_WARPS]
            return [int(cells) // call.v.shape[-1] for cells in stored]

        return count

    @pytest.mark.simulated(sm_count=1)
    def test_normal_inputs_seldom_need_it(self, family, rescales, monkeypatch):
        heads = 1 if family.simulator else 128  # on idle SMs, another kernel would split the keys
        call = family.dense(BF16, 128, 8192, batch=1, heads=heads)
        conditional = rescales(call)
        monkeypatch.setenv("FAE_MODEL_THRESHOLD", "0")
        at_every_rise = rescales(call)
        assert min(at_every_rise) > 32 * heads
        assert 10 * max(conditional) <= min(at_every_rise)

    @pytest.mark.parametrize(("rise", "least"), [(7, 4), (9, 8), (30, 8)])
    def test_rising_scores_get_it(self, family, rescales, rise, least):
        counts = rescales(climb(family.dense(BF16, 128, 9 * 128, batch=1, heads=1), rise))
        assert least <= min(counts) <= max(counts) <= 8


WRONG_RESULT = "elements are wrong"
# What a kernel without one of its waits leaves in the output of a child process: the model's own
# message, a wrong result, a fault that the GPU itself detects, or the timeout that ends a hang.
BROKEN_KERNEL = re.compile(
    rf"tcgen05 model: CTA \d+|{WRONG_RESULT}|\+ Timeout \+"
    r"|CUDA error: (unspecified launch failure|an illegal|misaligned address)"
)


def run_in_a_child():
    """Runs `test_a_busy_pipeline`. On a GPU, a trap or a hang would take this process with it."""
    command = [sys.executable, "-m", "pytest", "--require-gpu", "--capture=no", "--tb=short"]
    command += ["--timeout=30", "--timeout-method=thread", f"{__file__}::test_a_busy_pipeline"]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    child = subprocess.run(
        command, cwd=sm100.PROJECT, env=environment, capture_output=True, text=True, check=False
    )
    return child.returncode, child.stdout + child.stderr


@functools.cache
def assert_the_intact_kernel_passes_in_a_child():
    status, output = run_in_a_child()
    assert status == 0 and "1 passed" in output, output


def kernel_broke(status, output):
    assert status == 0 or BROKEN_KERNEL.search(output), f"the kernel is not at fault:\n{output}"
    return status != 0


def test_only_a_failure_of_the_kernel_counts_as_one():
    assert kernel_broke(1, "tcgen05 model: CTA 0, warp 4: a column is not allocated")
    assert not kernel_broke(0, "1 passed")
    for output in ("ModuleNotFoundError: No module named 'torch'", "CUDA error: out of memory"):
        with pytest.raises(AssertionError, match="not at fault"):
            kernel_broke(1, output)


class TestTheModelCanFail:
    """Without any one wait or fence of the kernel, `test_a_busy_pipeline` breaks."""

    WAITS = sm100.waits_and_fences()
    # These guard against TMA, which on a real GPU is too quick to be caught out.
    SIMULATOR_ONLY = ("wait_bulk_reads", "fence_async_proxy", "v_pipeline_.wait_full")
    SEEDS = 4

    @pytest.mark.simulated(sm_count=1)
    @pytest.mark.parametrize("site", WAITS)
    def test_without(self, family, site, monkeypatch, request):
        sm100.skip_unless_modelled(family)
        text = self.WAITS[site]
        if not family.simulator and not request.config.getoption("full"):
            pytest.skip("takes a process for each wait on a GPU, and so needs --full")
        if not family.simulator and any(word in text for word in self.SIMULATOR_ONLY):
            pytest.skip("needs the simulator")
        if not family.simulator:
            assert_the_intact_kernel_passes_in_a_child()
        monkeypatch.setenv("FAE_MODEL_DROP", site)
        for seed in range(self.SEEDS):
            monkeypatch.setenv("FAE_MODEL_SEED", str(seed))
            if self.breaks_here(family) if family.simulator else kernel_broke(*run_in_a_child()):
                return
        pytest.fail(f"nothing broke without {text}")

    @staticmethod
    def breaks_here(family):
        try:
            busy_pipeline(family).check(backward=False)
        except AssertionError as error:
            if not isinstance(error, simulator.Fault) and WRONG_RESULT not in str(error):
                raise
            print(str(error)[:200])
            return True
        return False
