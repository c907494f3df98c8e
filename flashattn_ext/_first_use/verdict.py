"""Runs the trial in a child process, and keeps its verdict by build, GPU and driver."""

import contextlib
import ctypes
import dataclasses
import hashlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from .. import _paths

# The child's time for the sm100 kernels, which should need a second; and for everything, on a
# machine that is slow to import torch.
KERNEL_SECONDS = 30
TOTAL_SECONDS = 300

# The child prints this before its first sm100 kernel, and exits with WRONG for a wrong result or
# NO_MEMORY if the GPU is full.
STARTED = "Running the sm100 kernels"
WRONG = 3
NO_MEMORY = 4

CHILD_PROGRAM = "from flashattn_ext._first_use import trial; trial.main({device_index}, {seconds})"


@dataclasses.dataclass(frozen=True)
class Verdict:
    passed: bool
    summary: str  # completes "the check ..."
    output: str = ""
    is_final: bool = True  # False if the kernels were never put to the test


def remembered_or_new(device_index: int, gpu_name: str) -> Verdict:
    path = _path(gpu_name)
    with _locked(path):
        try:
            return Verdict(**json.loads(path.read_text()))
        except (OSError, ValueError, TypeError):
            return _remember(_run_child(device_index), path)


def new(device_index: int, gpu_name: str) -> Verdict:
    path = _path(gpu_name)
    with _locked(path):
        return _remember(_run_child(device_index), path)


def _run_child(device_index: int) -> Verdict:
    # With this process's search path, the child imports the same build.
    program = f"import sys; sys.path[:] = {[*map(str, sys.path)]!r}\n"
    program += CHILD_PROGRAM.format(device_index=device_index, seconds=KERNEL_SECONDS)
    try:
        child = subprocess.run(
            [sys.executable, "-u", "-c", program],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=TOTAL_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        output = (error.output or b"").decode(errors="replace")
        return Verdict(False, f"took more than {TOTAL_SECONDS} s", output, is_final=False)
    except OSError as error:
        return Verdict(False, f"could not start ({error})", is_final=False)
    return _judge(child.returncode, child.stdout.decode(errors="replace"))


def _judge(status: int, output: str) -> Verdict:
    last_line = output.strip().rpartition("\n")[2]
    was_stopped = -status in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
    if STARTED not in output or status == NO_MEMORY or was_stopped:
        return Verdict(False, f"could not run ({last_line or status})", output, is_final=False)
    if status == 0:
        return Verdict(True, "passed", output)
    if status == WRONG:
        return Verdict(False, f"found a wrong result ({last_line})", output)
    if status == -signal.SIGALRM:
        return Verdict(False, f"hung ({last_line})", output)
    return Verdict(False, f"crashed ({last_line})", output)


def _path(gpu_name: str) -> Path:
    key = hashlib.sha256(f"{_build_digest()} {gpu_name} {driver_version()}".encode())
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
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


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """So that of a job's many processes only one runs the trial. A read-only home goes without."""
    import fcntl  # only Unix has it, and the tiled path runs elsewhere too

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
        yield


def _remember(verdict: Verdict, path: Path) -> Verdict:
    if verdict.is_final:
        with contextlib.suppress(OSError):
            path.write_text(json.dumps(dataclasses.asdict(verdict)))
    return verdict
