"""How many compilers run at once."""

import math
import os
import re
from pathlib import Path

from build_support.errors import BuildError

# A file with one kernel peaks near 0.6 GiB. A full one has twelve, for up to four targets, and a
# compiler that is killed costs more time than an idle core does.
BYTES_PER_JOB = 3 * 2**30

_MEMINFO = Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")


def job_count() -> int:
    """MAX_JOBS; or else one for each core, as far as free memory allows."""
    if max_jobs := os.environ.get("MAX_JOBS", "").strip():
        if not max_jobs.isdecimal() or int(max_jobs) < 1:
            raise BuildError(
                f"MAX_JOBS={max_jobs!r} is not a count of jobs. Give a whole number from 1 up, "
                "or unset it to fit the cores and the free memory."
            )
        return int(max_jobs)
    return max(1, min(_cores(), _free_bytes() // BYTES_PER_JOB))


def _cores() -> int:
    """A container sees all of its host's cores, but may use only its quota."""
    cores = len(os.sched_getaffinity(0))
    if quota := _numbers(_CGROUP / "cpu.max", r"^(\d+) (\d+)"):
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def _free_bytes() -> int:
    """A container sees its host's free memory too, and is killed at its own limit."""
    free = [kib * 1024 for kib in _numbers(_MEMINFO, r"^MemAvailable:\s+(\d+)")]
    # cgroup v2, then v1. Their totals count the file cache, which gives way, so use the rest.
    for limit_file, stat_file, in_use in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        used = sum(_numbers(_CGROUP / stat_file, rf"^{in_use} (\d+)"))
        free += [limit - used for limit in _numbers(_CGROUP / limit_file, r"^(\d+)")]
    return min(free, default=0)


def _numbers(path: Path, pattern: str) -> list[int]:
    """The pattern's groups; none if the file or the match is missing."""
    try:
        match = re.search(pattern, path.read_text(), re.M)
    except OSError:
        return []
    return [int(group) for group in match.groups()] if match else []
