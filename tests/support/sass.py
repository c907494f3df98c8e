"""Reads the machine code of the compiled module, with NVIDIA's cuobjdump and nvdisasm."""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

MMA = {"HMMA", "HGMMA", "QGMMA"}
LOCAL_MEMORY = {"LDL", "STL"}

_INSTRUCTION = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?(\w+)\S*\s*(.*?)\s*;", re.M)


@dataclass(frozen=True)
class Instruction:
    address: int
    predicated: bool
    opcode: str
    operands: str

    @property
    def target(self):
        return int(self.operands.split()[-1], 16) if self.opcode == "BRA" else None

    @property
    def falls_through(self):
        # A branch may also carry its condition as an operand: BRA.U !UP0, 0x100.
        conditional = self.predicated or "," in self.operands
        return conditional or self.opcode not in ("BRA", "BRX", "EXIT", "RET")


def parse(listing):
    return [
        Instruction(int(address, 16), bool(predicate), opcode, operands)
        for address, predicate, opcode, operands in _INSTRUCTION.findall(listing)
    ]


def main_loops(code):
    """The innermost loops that hold an MMA, each as a set of instructions."""
    candidates = [loop for loop in _loops(code) if any(step.opcode in MMA for step in loop)]
    return [loop for loop in candidates if not any(other < loop for other in candidates)]


def _loops(code):
    """Follows control flow, because a backward branch alone does not make a loop.

    ptxas moves the retry of a barrier wait to the end of the kernel, and branches back from there.
    """
    at = {step.address: step for step in code}
    sources = defaultdict(list)
    for step, following in zip(code, [*code[1:], None], strict=True):
        if step.falls_through:
            sources[following].append(step)
        if step.target is not None:
            sources[at[step.target]].append(step)

    loops = defaultdict(set)
    for branch in code:
        if branch.target is None or branch.target > branch.address:
            continue
        head = at[branch.target]
        body, pending = {head}, [branch]
        while pending:
            if (step := pending.pop()) not in body:
                body.add(step)
                pending += sources[step]
        # If the entry reaches the branch without passing its target, the branch only rejoins.
        if head == code[0] or code[0] not in body:
            loops[head] |= body
    return list(loops.values())


def tool_path():
    """A PATH that holds both tools, or None. Their wheels install them inside site-packages."""
    wheels = [str(bin_dir) for root in sys.path for bin_dir in Path(root).glob("nvidia/cu*/bin")]
    path = os.pathsep.join([*wheels, *os.get_exec_path()])
    found = all(shutil.which(tool, path=path) for tool in ("cuobjdump", "nvdisasm"))
    return path if found else None


class Binary:
    """The GPU functions of a shared library, by compute capability."""

    def __init__(self, library, folder):
        self._folder = folder
        self._environment = {**os.environ, "PATH": tool_path()}
        self._cuobjdump("--extract-elf", "all", library)
        self._functions = defaultdict(dict)
        for cubin in folder.glob("*.cubin"):
            capability = int(re.search(r"sm_(\d+)[af]?\.cubin", cubin.name)[1])
            for symbol in re.findall(rb"\0\.text\.(\w+)(?=\0)", cubin.read_bytes()):
                self._functions[capability][symbol.decode()] = cubin
        self.code = functools.cache(self._disassemble)

    def symbols(self, kernel_name, capability):
        """The functions that were instantiated for one kernel of the table."""
        mangled = f"{len(kernel_name)}{kernel_name}"
        return [symbol for symbol in self._functions[capability] if mangled in symbol]

    def _disassemble(self, symbol, capability):
        cubin = self._functions[capability][symbol]
        code = parse(self._cuobjdump("--dump-sass", "--function", symbol, cubin))
        assert code, f"cuobjdump gave no instructions for {symbol}"
        return code

    def _cuobjdump(self, *arguments):
        return subprocess.check_output(
            ["cuobjdump", *arguments], cwd=self._folder, env=self._environment, text=True
        )
