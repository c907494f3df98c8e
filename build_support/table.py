"""Reads the kernel table. The top of csrc/kernel_table.txt describes its format."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from build_support.errors import BuildError

# The values of FLASHATTN_EXT_KERNELS that may choose each architecture's rows.
FAMILIES_OF_ARCH = {
    "sm80": ("sm80", "sm80-99k", "sm90", "sm100"),
    "sm90": ("sm90",),
    "sm100": ("sm100",),
}
# The fae::Task that each pass's kernels do.
TASK_OF_PASS = {
    "forward": "forward",
    "backward": "backward",
    "decode": "decode",
    "wide_backward": "backward",
    "short": "short_forward",
    "short_backward": "short_backward",
    "dbias": "dbias",
    "prefill": "forward",
    "fp8": "forward",
    "lse": "forward",
}
# The third word of a section's heading, which also ends its kernels' names. Both take tile lists.
VARIANTS = ("mask", "bias")
DECLARATIONS = ("needs", "takes", "general takes", "e4m3 takes", "traits")
DTYPES = ("fp16", "bf16")
PATHS = {"plain": ("plain",), "general": ("general",), "both": ("plain", "general")}
# Every section has these. Dispatch reads them, as the fields of fae::Kernel with the same names.
DISPATCH_COLUMNS = ("head_dim", "head_dim_v", "tile_q", "tile_kv", "smem_kb", "min_rows")
# How many of v, k and q are e4m3, and what that adds to a name. A section may leave the column out.
E4M3_SUFFIXES = {0: "", 2: "_e4m3", 3: "_e4m3q"}


@dataclass(frozen=True)
class Row:
    """One line of the table."""

    arch: str
    pass_name: str
    variant: str  # one of VARIANTS, or empty
    path: str
    numbers: Mapping[str, int]
    declared: Mapping[str, tuple[str, ...]]  # by its section, for each of DECLARATIONS

    @property
    def task(self) -> str:
        return TASK_OF_PASS[self.pass_name]

    @property
    def is_backward(self) -> bool:
        """Whether its kernels take BackwardParams."""
        return self.task in ("backward", "short_backward", "dbias")

    @property
    def is_wide(self) -> bool:
        return self.numbers["head_dim_v"] > 256

    @property
    def families(self) -> tuple[str, ...]:
        return FAMILIES_OF_ARCH[self.arch]

    @property
    def prefix(self) -> str:
        """What the names of this row's kernels start with."""
        shape = "d{head_dim}v{head_dim_v}_q{tile_q}k{tile_kv}".format_map(self.numbers)
        return f"{self.arch}_{self.pass_name}_{shape}"

    @property
    def e4m3_inputs(self) -> int:
        return self.numbers.get("e4m3_inputs", 0)

    @property
    def suffix(self) -> str:
        return E4M3_SUFFIXES[self.e4m3_inputs] + (self.variant and f"_{self.variant}")

    @property
    def section(self) -> str:
        return f"{self.arch} {self.pass_name} {self.variant}".strip()

    @property
    def name(self) -> str:
        return self.prefix + ("" if self.path == "both" else f"_{self.path}") + self.suffix

    @property
    def kernels(self) -> list["Kernel"]:
        # The dtype is that of out, which an lse kernel does not write.
        dtypes = ("bf16",) if self.pass_name == "lse" else DTYPES
        return [Kernel(self, dtype, path) for dtype in dtypes for path in PATHS[self.path]]


@dataclass(frozen=True)
class Kernel:
    """One row, for one dtype and one path."""

    row: Row
    dtype: str
    path: str

    @property
    def name(self) -> str:
        return f"{self.row.prefix}_{self.dtype}_{self.path}{self.row.suffix}"

    @property
    def features(self) -> tuple[str, ...]:
        declared = self.row.declared
        of_inputs = declared["e4m3 takes"] if self.row.e4m3_inputs else ("qkv_16bit",)
        of_path = declared["general takes"] if self.path == "general" else ()
        return (*of_inputs, *declared["needs"], *declared["takes"], *of_path)


def read_table(path: Path) -> list[Kernel]:
    """Every kernel of the table, in its order."""
    kernels: list[Kernel] = []
    line_of_name: dict[str, int] = {}
    section: tuple[str, str, str] | None = None
    declared: dict[str, tuple[str, ...]] = {}
    columns: list[str] | None = None
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
        text = line.partition("#")[0].strip()
        if not text:
            continue
        try:
            if section is None or text.startswith("["):
                section, columns = _parse_section(text), None
                declared = dict.fromkeys(DECLARATIONS, ())
            elif ":" in text:
                if columns is not None:
                    raise ValueError("a declaration follows the column names. Move it above them.")
                key, names = _parse_declaration(text)
                declared[key] += names
            elif columns is None:
                columns = _parse_columns(text)
            else:
                for kernel in _parse_row(text, section, declared, columns).kernels:
                    if (first := line_of_name.setdefault(kernel.name, number)) != number:
                        raise ValueError(
                            f"line {first} also gives a kernel named {kernel.name}. "
                            "Remove one row, or make them differ in head size, tile or path."
                        )
                    kernels.append(kernel)
        except ValueError as error:
            raise BuildError(f"{path}:{number}: {error}") from None
    return kernels


def matching(kernels: Iterable[Kernel], pattern: str) -> list[Kernel]:
    """The kernels in whose names FLASHATTN_EXT_ROWS finds a match."""
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise BuildError(
            f"FLASHATTN_EXT_ROWS={pattern!r} is not a regular expression ({error}). "
            "Give one such as 'sm90_forward_d128.*bf16', or unset it to build every kernel."
        ) from None
    return [kernel for kernel in kernels if regex.search(kernel.name)]


def _parse_section(text: str) -> tuple[str, str, str]:
    match = re.fullmatch(rf"\[(\w+)\s+(\w+)(?:\s+({'|'.join(VARIANTS)}))?\]", text)
    if not match or match[1] not in FAMILIES_OF_ARCH or match[2] not in TASK_OF_PASS:
        raise ValueError(
            f"{text!r} is not a section heading. Write [architecture pass], with "
            f"{' or '.join(FAMILIES_OF_ARCH)} and then {' or '.join(TASK_OF_PASS)}. "
            f"A third word may be {' or '.join(VARIANTS)}."
        )
    return match[1], match[2], match[3] or ""


def _parse_declaration(text: str) -> tuple[str, tuple[str, ...]]:
    """The names become C++ enumerators, so it is the compiler that refuses an unknown one."""
    key, _, names = text.partition(":")
    if key not in DECLARATIONS:
        raise ValueError(f"{key!r} is not a declaration. Use one of {', '.join(DECLARATIONS)}.")
    return key, tuple(names.split())


def _parse_columns(text: str) -> list[str]:
    columns = text.split()
    if missing := [name for name in ("path", *DISPATCH_COLUMNS) if name not in columns]:
        raise ValueError(f"the column names lack {', '.join(missing)}. Add them to this line.")
    for name in columns:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or columns.count(name) > 1:
            raise ValueError(f"column {name!r} is repeated or not in snake_case. Rename it.")
    return columns


def _parse_row(
    text: str,
    section: tuple[str, str, str],
    declared: Mapping[str, tuple[str, ...]],
    columns: list[str],
) -> Row:
    values = text.split()
    if len(values) != len(columns):
        raise ValueError(
            f"the row has {len(values)} values. Give one for each of the {len(columns)} columns."
        )
    cells = dict(zip(columns, values, strict=True))
    path = cells.pop("path")
    if path not in PATHS:
        raise ValueError(f"path is {path!r}. Use one of {', '.join(PATHS)}.")
    for name, value in cells.items():
        if not re.fullmatch(r"-?[0-9]+", value):
            raise ValueError(f"{name} is {value!r}. Give a whole number.")
    row = Row(*section, path, {name: int(value) for name, value in cells.items()}, declared)
    if row.e4m3_inputs not in E4M3_SUFFIXES:
        raise ValueError(f"e4m3_inputs is {row.e4m3_inputs}. Use 0, 2 (k and v) or 3 (q too).")
    return row
