"""Writes and runs the ninja file.

torch's own writer gives every .cu file the same flags, and under a CPU build of torch it misses
edits to their headers.
"""

import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from build_support.codegen import write_if_changed
from build_support.errors import BuildError

# nvcc's messages go to a log beside the object. All but ptxas's routine lines are then shown.
_RULES = r"""ninja_required_version = 1.3

rule host
  command = $compiler -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = c++ $out

rule device
  command = $compiler -MD -MF $out.d -c $in -o $out > $out.log 2>&1; status=$$?; $
      grep -Ev '^ptxas info +: [^(]|bytes stack frame' $out.log; exit $$status
  depfile = $out.d
  deps = gcc
  description = nvcc $out

rule link
  command = $commands
  description = link $out
"""


@dataclass(frozen=True)
class Unit:
    """A source file, and its compiler with all flags."""

    source: Path
    command: list[str]
    root: Path | None = (
        None  # the objects mirror the folders below this; by default the source's own
    )

    @property
    def on_device(self) -> bool:
        return self.source.suffix == ".cu"

    @property
    def binds_python(self) -> bool:
        return self.source.parent.name == "python"

    @property
    def object_name(self) -> str:
        """Folders and files of one name recur in csrc/, so only the whole path is unique."""
        return f"objects/{self.source.relative_to(self.root or self.source.parent)}.o"


@dataclass(frozen=True)
class Product:
    """A file made from objects, and the commands that make it, in order."""

    name: str
    inputs: list[str]
    commands: list[list[str]]


def write(folder: Path, units: Sequence[Unit], products: Sequence[Product]) -> None:
    blocks = [_RULES]
    for unit in units:
        rule = "device" if unit.on_device else "host"
        blocks.append(
            f"build {_path(unit.object_name)}: {rule} {_path(str(unit.source))}\n"
            f"  compiler = {_words(unit.command)}\n"
        )
    for product in products:
        blocks.append(
            f"build {_path(product.name)}: link {' '.join(map(_path, product.inputs))}\n"
            f"  commands = {' && '.join(map(_words, product.commands))}\n"
        )
    write_if_changed(folder / "build.ninja", "\n".join(blocks))


def run(folder: Path, jobs: int) -> None:
    if shutil.which("ninja") is None:
        raise BuildError("ninja was not found on PATH. Run `pip install ninja`.")
    if subprocess.run(["ninja", f"-j{jobs}"], cwd=folder, check=False).returncode != 0:
        raise BuildError(
            "flashattn_ext did not compile; the compiler's message is above. If it says "
            f"'Killed', memory ran out with {jobs} at work: set MAX_JOBS to a lower number."
        )


def ptxas_report(folder: Path, units: Sequence[Unit]) -> str:
    """Registers, spills and speed warnings of every kernel, whichever run compiled it."""
    logs = (folder / f"{unit.object_name}.log" for unit in units if unit.on_device)
    lines = (line for log in logs for line in log.read_text(errors="replace").splitlines())
    return "".join(f"{line}\n" for line in lines if "ptxas" in line or "stack frame" in line)


def _words(words: list[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def _path(path: str) -> str:
    return path.replace("$", "$$").replace(" ", "$ ").replace(":", "$:")
