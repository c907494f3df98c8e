"""Decides whether a Blackwell GPU gets the sm100 kernels, which have not yet run on real hardware.

The first call on such a GPU compares them with the sm80 kernels. That trial (_cli/sm100_trial.py)
runs in a child process with a time limit, so a fault in them costs speed, and never a wrong result
or a hang. Its verdict is kept in a file, by build, GPU and driver, for later processes.
"""

import contextlib
import ctypes
import dataclasses
import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from ... import _paths
from ..._core.families import VARIABLE, Family
from . import extension

# The child's time for the sm100 kernels, which should need a second; and for everything, on a
# machine that is slow to import torch.
KERNEL_SECONDS = 30
TOTAL_SECONDS = 300

# The child prints the first of these before its first sm100 kernel, and the second after its last.
# It exits with WRONG for a wrong result or NO_MEMORY if the GPU is full.
STARTED = "Running the sm100 kernels"
PASSED = "All cases passed"
WRONG = 3
NO_MEMORY = 4

CHILD_PROGRAM = "from flashattn_ext._cli.sm100_trial import main; main({device_index}, {seconds})"

_CAPABILITIES = (100, 103)

_by_device = {-1: Family.AUTO}  # -1 is the CPU, where the tests simulate a GPU
_deciding = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Verdict:
    passed: bool
    summary: str  # completes "the check ..."
    output: str = ""
    is_final: bool = True  # False if the kernels were never put to the test


def automatic_family(device_index: int) -> Family:
    """SM100 once it has passed on this device, and otherwise AUTO. Queues no work on the GPU."""
    family = _by_device.get(device_index)
    if family is None:
        with _deciding:
            if device_index not in _by_device:
                _decide(device_index)
        family = _by_device[device_index]
    return family


def is_candidate(capability: int) -> bool:
    """Whether such a GPU gets the sm100 kernels if they pass."""
    if capability not in _CAPABILITIES:
        return False
    return any(name.startswith("sm100_") for name in extension.load().kernel_names())


def _decide(device_index: int) -> None:
    gpu = torch.cuda.get_device_properties(device_index)
    found = None
    if is_candidate(10 * gpu.major + gpu.minor):
        found = remembered_or_new(device_index, gpu.name)
    _by_device[device_index] = Family.SM100 if found and found.passed else Family.AUTO
    if found and not found.passed:
        warnings.warn(
            f"flashattn_ext will use its slower sm80 kernels on {gpu.name}, because the check of "
            f"the sm100 kernels {found.summary}. Please run `python -m flashattn_ext blackwell`, "
            f"which checks again and writes a report. {VARIABLE}=sm80 skips the check.",
            RuntimeWarning,
            stacklevel=2,
        )


def remembered_or_new(device_index: int, gpu_name: str) -> Verdict:
    path = _path(gpu_name)
    if found := _recall(path):
        return found
    if _is_shared_by_mps(device_index):
        return Verdict(
            False, "was left out, since under MPS a fault ends other processes", is_final=False
        )
    try:
        with _locked(path):
            return _recall(path) or _remember(_run_child(device_index), path)
    except TimeoutError:
        return Verdict(False, f"waited {TOTAL_SECONDS} s for another process", is_final=False)


def new(device_index: int, gpu_name: str) -> Verdict:
    return _remember(_run_child(device_index), _path(gpu_name))


def _run_child(device_index: int) -> Verdict:
    if not sys.executable or getattr(sys, "frozen", False):
        return Verdict(False, "could not start (there is no Python interpreter)", is_final=False)
    # With this process's search path, the child imports the same build.
    program = f"import sys; sys.path[:] = {[*map(str, sys.path)]!r}\n"
    program += CHILD_PROGRAM.format(device_index=device_index, seconds=KERNEL_SECONDS)
    try:
        child = subprocess.Popen(
            [sys.executable, "-u", "-c", program],
            env=os.environ | {VARIABLE: "sm80"},  # so that it never starts a check of its own
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except OSError as error:
        return Verdict(False, f"could not start ({error})", is_final=False)
    try:
        printed, _ = child.communicate(timeout=TOTAL_SECONDS)
    except subprocess.TimeoutExpired as error:
        output = (error.output or b"").decode(errors="replace")
        return Verdict(False, f"took more than {TOTAL_SECONDS} s", output, is_final=False)
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=1)  # one that is stuck in the driver outlives the signal
    return _judge(child.returncode, printed.decode(errors="replace"))


def _judge(status: int, output: str) -> Verdict:
    last_line = output.strip().rpartition("\n")[2]
    was_stopped = -status in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
    if STARTED not in output or status == NO_MEMORY or was_stopped:
        return Verdict(False, f"could not run ({last_line or status})", output, is_final=False)
    if status == 0 and PASSED in output:
        return Verdict(True, "passed", output)
    if status == 0:  # which is also what a process that ignores SIGCHLD sees of any ending
        return Verdict(False, f"did not finish ({last_line})", output, is_final=False)
    if status == WRONG:
        return Verdict(False, f"found a wrong result ({last_line})", output)
    if status == -signal.SIGALRM:
        return Verdict(False, f"hung ({last_line})", output)
    return Verdict(False, f"crashed ({last_line})", output)


def _path(gpu_name: str) -> Path:
    key = hashlib.sha256(f"{_build_digest()} {gpu_name} {driver_version()}".encode())
    cache = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(cache):
        cache = os.path.expanduser("~/.cache")
    return Path(cache, "flashattn_ext", f"sm100-{key.hexdigest()[:16]}.json")


def _build_digest() -> str:
    library = Path(_paths.get_library_dir(), "libflashattn_ext.so")
    return hashlib.sha256(library.read_bytes()).hexdigest()


def driver_version() -> str:
    """The kernel module's where it says so, and otherwise the driver's CUDA version."""
    try:
        return Path("/proc/driver/nvidia/version").read_text()
    except OSError:
        version = ctypes.c_int()
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
        return str(version.value)


def _is_shared_by_mps(device_index: int) -> bool:
    mps_enabled = 133  # CU_DEVICE_ATTRIBUTE_MPS_ENABLED
    device, enabled = ctypes.c_int(), ctypes.c_int()
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuDeviceGet(ctypes.byref(device), device_index) == 0:
            driver.cuDeviceGetAttribute(ctypes.byref(enabled), mps_enabled, device)
    return bool(enabled.value)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Lets only one of a job's processes run the trial. Raises TimeoutError if kept waiting."""
    import filelock  # here, so that only a Blackwell GPU's first call pays for the import

    lock = filelock.FileLock(path.with_suffix(".lock"), timeout=TOTAL_SECONDS)
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock)
        except filelock.Timeout:  # which is an OSError too
            raise
        except (OSError, NotImplementedError):
            pass  # a read-only home, or a file system without locks: the trial runs unlocked
        yield


def _recall(path: Path) -> Verdict | None:
    """A file that is being written reads as none, and the lock then waits for its writer."""
    try:
        return Verdict(**json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):
        return None


def _remember(verdict: Verdict, path: Path) -> Verdict:
    if verdict.is_final:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(dataclasses.asdict(verdict)))
    return verdict
