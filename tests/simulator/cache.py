"""Compiles and links, and keeps the results under the hashes of what went into them.

Paths count relative to their checkout, so any number of checkouts and processes can share a cache.
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
FOLDER = Path(os.environ.get("FLASHATTN_EXT_SIMULATOR_CACHE") or PROJECT / "build" / "simulator")
FOLDER = FOLDER.resolve()

_ROOT = "<root>"
_failures: dict[tuple[str, ...], str] = {}  # so that each test does not compile to the same error


class CompileError(Exception):
    """Holds the compiler's message."""


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def write_source(name: str, text: str) -> Path:
    path = FOLDER / "sources" / digest(text) / name
    with _locked(path):
        if not path.exists():
            _draft(path).write_text(text)
            _draft(path).rename(path)
    return path


def compile_object(source: Path, command: Sequence[str], root: Path) -> Path:
    """`root` is the folder of the headers that may change."""

    def portable(word: object) -> str:
        return str(word).replace(str(root), _ROOT)

    def contents(names: Sequence[str]) -> str:
        paths = [Path(name.replace(_ROOT, str(root))) for name in names]
        return digest(names, [path.read_bytes() if path.exists() else None for path in paths])

    key = digest(_version(command[0]), [*map(portable, command)], contents([portable(source)]))
    folder = FOLDER / "objects" / f"{source.stem}-{key}"
    with _locked(folder / "object"):
        for record in folder.glob("*.json"):
            if contents(json.loads(record.read_text())) == record.stem:
                return record.with_suffix(".o")
        attempt = (str(source), *command)
        if attempt in _failures:
            raise CompileError(_failures[attempt])
        try:
            inputs = _compile(source, command, folder / "draft.o")
        except CompileError as error:
            _failures[attempt] = str(error)
            raise
        names = [portable(path) for path in inputs]
        result = (folder / "draft.o").rename(folder / f"{contents(names)}.o")
        (folder / "draft").write_text(json.dumps(names))
        (folder / "draft").rename(result.with_suffix(".json"))
        return result


def link(name: str, command: Sequence[str | Path]) -> Path:
    """The inputs must come from this cache, where a path stands for its contents."""
    path = FOLDER / "linked" / digest([*map(str, command)]) / name
    with _locked(path):
        if not path.exists():
            run([*command, "-o", _draft(path)])
            _draft(path).rename(path)
    return path


def run(command: Sequence[str | Path]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise CompileError(f"{shlex.join(map(str, command))}\n{result.stdout}{result.stderr}")
    return result.stdout


def _compile(source: Path, command: Sequence[str], output: Path) -> list[str]:
    """Returns the files that it read, none of which changed in the meantime."""
    rule = output.with_suffix(".d")
    while True:
        start = time.time()
        run([*command, "-MMD", "-MF", rule, "-c", source, "-o", output])
        words = re.findall(r"(?:\\ |[^\s\\])+", rule.read_text().partition(":")[2])
        inputs = sorted({os.path.normpath(word.replace("\\ ", " ")) for word in words})
        if not any(start < os.path.getmtime(path) < time.time() for path in inputs):
            return inputs


@functools.cache
def _version(compiler: str) -> str:
    return run([compiler, "--version"])


def _draft(path: Path) -> Path:
    return path.with_name(f"{path.name}.draft")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_name(f"{path.name}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
