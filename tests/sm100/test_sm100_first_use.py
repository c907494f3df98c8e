"""The check at first use, with sm100 kernels that pass, are wrong, crash and hang.

The model of tcgen05 supplies the faults. The child process is real, also in the simulator.
"""

import fcntl
import signal
import sys
import types
import warnings

import pytest
import torch
from support import sm100

from flashattn_ext import explain, flash_attn_func
from flashattn_ext.__main__ import main
from flashattn_ext._backends.cuda import sm100_gate
from flashattn_ext._cli import blackwell, check, sm100_trial
from flashattn_ext._core.families import Family

BF16 = torch.bfloat16
PASSING_CHILD = f"print({sm100_gate.STARTED!r}); print({sm100_gate.PASSED!r})"
(A_WAIT,) = sm100.lines_of(r"hw::wait_loads")
(A_COMMIT,) = sm100.lines_of(r"hw::commit\(shared_\.out_pipeline")


def describe_gpu(monkeypatch, name="B200", capability=(10, 0), driver="580", build="a"):
    gpu = types.SimpleNamespace(name=name, major=capability[0], minor=capability[1])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: gpu)
    monkeypatch.setattr(sm100_gate, "driver_version", lambda: driver)
    monkeypatch.setattr(sm100_gate, "_is_shared_by_mps", lambda _: False)
    monkeypatch.setattr(sm100_gate, "_build_digest", lambda: build)


@pytest.fixture(autouse=True)
def first_use(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(sm100_gate, "_by_device", {})


def in_a_new_process():
    sm100_gate._by_device.clear()
    return sm100_gate.automatic_family(0)


@pytest.mark.families("sm100")
class TestWithKernels:
    @pytest.fixture
    def call(self, family, monkeypatch):
        sm100.skip_unless_modelled(family)
        call = family.dense(BF16, 70, batch=1, heads=1)
        call.run(backward=False)  # the model allocates, and the simulator compiles, only once
        if family.simulator:
            describe_gpu(monkeypatch)
            self.simulate_child(monkeypatch, cases=1)
        else:
            monkeypatch.setattr(sm100_gate, "_CAPABILITIES", (90,))
        monkeypatch.delenv("FLASHATTN_EXT_KERNELS")
        return call

    @staticmethod
    def simulate_child(monkeypatch, cases):
        program = f"from support import sm100; sm100.simulated_trial({cases}, {{seconds}})"
        monkeypatch.setattr(sm100_gate, "CHILD_PROGRAM", program)

    @pytest.mark.simulated
    @pytest.mark.unguarded
    @pytest.mark.filterwarnings("error::RuntimeWarning")
    def test_that_pass_while_a_graph_is_captured(self, family, call):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = flash_attn_func(*call.qkv)
        graph.replay()
        call.assert_accurate({"out": out})
        assert explain(*call.qkv).forward.kernel.startswith("sm100_forward")

    @pytest.mark.simulated
    @pytest.mark.parametrize(
        ("variable", "value", "finding"),
        [
            ("FAE_MODEL_THRESHOLD", "inf", "found a wrong result"),
            ("FAE_MODEL_DROP", A_WAIT, "crashed"),
            ("FAE_MODEL_DROP", A_COMMIT, "hung"),
        ],
        ids=["wrong", "crash", "hang"],
    )
    def test_that_fail(self, family, call, monkeypatch, variable, value, finding):
        monkeypatch.setenv(variable, value)
        if finding == "hung":
            monkeypatch.setattr(sm100_gate, "KERNEL_SECONDS", 2)
        with pytest.warns(RuntimeWarning, match=f"sm100 kernels {finding}") as caught:
            call.check(backward=False)
            call.check(backward=False)
        assert len(caught) == 1
        assert explain(*call.qkv).family != "sm100"

    def test_every_case_of_the_trial_passes(self, family, call, monkeypatch):
        if family.simulator:
            self.simulate_child(monkeypatch, cases=len(sm100_trial.CASES))
        for limit in ("KERNEL_SECONDS", "TOTAL_SECONDS"):
            monkeypatch.setattr(sm100_gate, limit, 1500)  # the simulator compiles each kernel
        found = sm100_gate.new(0, "any")
        print(found.output)
        assert found.passed


@pytest.mark.parametrize("dtype", sm100_trial.DTYPES, ids=str)
def test_one_row_that_is_a_little_wrong_fails_the_trial(dtype):
    case = sm100_trial.Case((64, 64), dtype, general=False)
    out, lse = torch.randn(50, 2, 64), torch.randn(2, 50)
    assert case.error_ratio((out, lse), (out, lse)) == 0
    wrong_out, wrong_lse = out.clone(), lse.clone()
    wrong_out[7, 1] *= 1 + 4 * torch.finfo(dtype).eps
    wrong_lse[1, 7] += 0.02
    assert case.error_ratio((wrong_out, lse), (out, lse)) > 1
    assert case.error_ratio((out, wrong_lse), (out, lse)) > 1


class TestTheVerdict:
    """With children that only count themselves and exit."""

    @pytest.fixture
    def child(self, monkeypatch, tmp_path):
        module = types.SimpleNamespace(kernel_names=lambda: ["sm100_forward"])
        monkeypatch.setattr(sm100_gate.extension, "load", lambda: module)
        describe_gpu(monkeypatch)
        log = tmp_path / "runs"
        log.touch()

        def behave(ending=PASSING_CHILD):
            program = f"open({str(log)!r}, 'a').write('x'); {ending}"
            monkeypatch.setattr(sm100_gate, "CHILD_PROGRAM", program)
            return lambda: len(log.read_text())

        return behave

    def test_is_kept_by_build_gpu_and_driver(self, child, monkeypatch):
        runs = child()
        for count, change in enumerate([{}, {"build": "b"}, {"name": "B300"}, {"driver": "590"}]):
            describe_gpu(monkeypatch, **change)
            assert in_a_new_process() is in_a_new_process() is Family.SM100
            assert runs() == count + 1

    @pytest.mark.parametrize(
        ("ending", "kept"),
        [
            (f"print({sm100_gate.STARTED!r}); sys.exit({sm100_gate.WRONG})", True),
            (f"print({sm100_gate.STARTED!r}); sys.exit({sm100_gate.NO_MEMORY})", False),
            ("sys.exit('the GPU is busy')", False),
            ("sys.exit(0)", False),
            ("import time; time.sleep(60)", False),
        ],
        ids=["wrong", "no memory", "no GPU", "no kernel ran", "too slow to start"],
    )
    def test_is_kept_only_if_the_kernels_are_at_fault(self, child, monkeypatch, ending, kept):
        monkeypatch.setattr(sm100_gate, "TOTAL_SECONDS", 1 if "sleep" in ending else 60)
        child(ending)
        with pytest.warns(RuntimeWarning, match="slower sm80 kernels on B200"):
            assert in_a_new_process() is Family.AUTO
        monkeypatch.setattr(sm100_gate, "TOTAL_SECONDS", 60)
        child()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert in_a_new_process() is (Family.AUTO if kept else Family.SM100)

    @pytest.mark.parametrize("text", ["", '{"passed": tr', "[]", '{"other": 1}'])
    def test_is_found_again_if_its_file_is_damaged(self, child, tmp_path, text):
        runs = child()
        in_a_new_process()
        (path,) = tmp_path.glob("flashattn_ext/*.json")
        path.write_text(text)
        assert in_a_new_process() is Family.SM100 and runs() == 2

    def test_is_no_pass_where_exit_statuses_are_lost(self, child):
        child(f"print({sm100_gate.STARTED!r}); sys.exit({sm100_gate.WRONG})")
        before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        try:
            with pytest.warns(RuntimeWarning, match="did not finish"):
                assert in_a_new_process() is Family.AUTO
        finally:
            signal.signal(signal.SIGCHLD, before)

    def test_waits_for_another_process_only_so_long(self, child, monkeypatch, tmp_path):
        runs = child()
        in_a_new_process()
        monkeypatch.setattr(sm100_gate, "TOTAL_SECONDS", 0.3)
        (path,) = tmp_path.glob("flashattn_ext/*.json")
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            assert in_a_new_process() is Family.SM100
            path.unlink()
            with pytest.warns(RuntimeWarning, match="another process"):
                assert in_a_new_process() is Family.AUTO
        assert runs() == 1

    @pytest.mark.parametrize("obstacle", ["MPS", "interpreter"])
    def test_is_not_sought_where_no_child_is_safe(self, child, monkeypatch, obstacle):
        runs = child()
        monkeypatch.setattr(sm100_gate, "_is_shared_by_mps", lambda _: obstacle == "MPS")
        monkeypatch.setattr(sys, "frozen", obstacle == "interpreter", raising=False)
        with pytest.warns(RuntimeWarning, match=obstacle):
            assert in_a_new_process() is Family.AUTO
        assert runs() == 0

    def test_needs_no_cache_folder(self, child, monkeypatch, tmp_path):
        runs = child()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "runs"))  # a file
        assert in_a_new_process() is sm100_gate.automatic_family(0) is Family.SM100
        assert runs() == 1

    @pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 1), (12, 0)], ids=str)
    def test_is_not_sought_on_other_gpus(self, child, monkeypatch, capability):
        runs = child()
        describe_gpu(monkeypatch, capability=capability)
        assert in_a_new_process() is Family.AUTO and runs() == 0


class TestTheCommand:
    @pytest.fixture
    def command(self, monkeypatch, capsys, tmp_path):
        def run():
            arguments = ["flashattn_ext", "blackwell", "--report", str(tmp_path / "report")]
            monkeypatch.setattr(sys, "argv", arguments)
            return main(), "".join(capsys.readouterr())

        return run

    @pytest.fixture
    def small(self, family, monkeypatch):
        """At sizes for the simulator, and with a child that passes."""
        if family.simulator:
            describe_gpu(monkeypatch)
            monkeypatch.setattr(check, "run", lambda device: print("checked") or 0)
            sizes = {"HEAD_DIMS": [(64, 64)], "SEQLENS": [64], "TOKENS": 64, "HEADS": 1}
            for name, value in sizes.items():
                monkeypatch.setattr(blackwell, name, value)
        else:
            monkeypatch.setattr(blackwell, "SEQLENS", [256])
            monkeypatch.setattr(blackwell, "TOKENS", 256)
        monkeypatch.setattr(sm100_gate, "CHILD_PROGRAM", PASSING_CHILD)

    def test_refuses_other_devices(self, command, monkeypatch, tmp_path):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        status, printed = command()
        assert status == 1 and "is for a Blackwell GPU" in printed
        assert not (tmp_path / "report").exists()

    @pytest.mark.families("sm100")
    @pytest.mark.simulated
    @pytest.mark.unguarded
    def test_writes_a_report_and_overwrites_none(self, family, small, command, tmp_path):
        status, printed = command()
        report = (tmp_path / "report").read_text()
        assert status == 0 and printed.startswith(report)
        assert "The check passed" in report and "sm100 e4m3" in report and "64/64" in report

        status, printed = command()
        assert status == 1 and "--report is" in printed
        assert (tmp_path / "report").read_text() == report

    @pytest.mark.families("sm100")
    @pytest.mark.simulated
    def test_stops_at_a_failed_check(self, family, small, command, monkeypatch, tmp_path):
        monkeypatch.setattr(sm100_gate, "CHILD_PROGRAM", f"print({sm100_gate.STARTED!r}); 1 / 0")
        assert command()[0] == 1
        report = (tmp_path / "report").read_text()
        assert "crashed (ZeroDivisionError" in report and "TFLOP/s" not in report

    @pytest.mark.families("sm100")
    @pytest.mark.simulated
    def test_reports_a_cuda_error(self, family, small, command, monkeypatch, tmp_path):
        def fail(device):
            raise RuntimeError("an illegal memory access")

        monkeypatch.setattr(check, "run", fail)
        assert command()[0] == 1
        assert "RuntimeError: an illegal memory access" in (tmp_path / "report").read_text()
