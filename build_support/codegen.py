"""The C++ that the kernel table stands for: files of kernels, and one that lists them."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from build_support.table import DISPATCH_COLUMNS, Kernel
from build_support.targets import LEAST_SMEM_KB, SMEM_KB

_BANNER = "// Generated from csrc/kernel_table.txt. Edit that file, not this one."

# Each pass's folder in csrc/kernels/, and its launcher. Prefill is a variant of the forward kernel.
_KERNEL_OF_PASS = {
    "forward": ("{arch}/forward", "launch_forward"),
    "prefill": ("{arch}/forward", "launch_forward"),
    "fp8": ("{arch}/forward/fp8", "launch_fp8"),
    "lse": ("{arch}/forward/fp8/lse", "launch_lse"),
    "backward": ("{arch}/backward", "launch_backward"),
    "wide_backward": ("{arch}/wide_backward", "launch_wide_backward"),
    "decode": ("decode", "launch_decode"),
    "short": ("decode/short", "launch_short"),
    "short_backward": ("{arch}/short_backward", "launch_short_backward"),
    "dbias": ("{arch}/dbias", "launch_dbias"),
}

# The same, by architecture and pass, for the rows with heads over 256.
_WIDE_KERNEL_OF = {
    ("sm80", "forward"): ("decode/wide", "launch_wide"),
    ("sm80", "prefill"): ("decode/wide", "launch_wide"),
    ("sm80", "decode"): ("decode/wide", "launch_wide"),
    ("sm90", "prefill"): ("sm90/wide", "launch_wide"),
}

_FP8_INPUTS = {0: "none", 2: "kv", 3: "qkv"}

_ROW_FILE = """\
{banner}
#include "{header}"

namespace fae {{
{definitions}
}}  // namespace fae
"""

_DEFINITION = """
struct {name} {{
  static constexpr Pass kPass = Pass::{pass_name};
  static constexpr DType kDType = DType::{dtype};
  static constexpr Path kPath = Path::{path};
  static constexpr Fp8Inputs kFp8Inputs = Fp8Inputs::{fp8_inputs};
  static constexpr bool kListsTiles = {lists_tiles};
{constants}
}};

{signature} {{
  return {namespace}::{launcher}<{name}>(p, s);
}}
"""

_LIST_FILE = """\
{banner}
#include "plan/kernel_table.h"

#include <array>

namespace fae {{

{declarations}

std::span<Kernel const> kernel_table() {{
  static constexpr std::array<Kernel, {kernel_count}> kKernels{{
{entries}
  }};
  return kKernels;
}}

std::span<int const> compiled_capabilities() {{
  static constexpr std::array<int, {capability_count}> kCapabilities{{{capabilities}}};
  return kCapabilities;
}}

int smem_kb(int capability) {{
{smem_rules}
  return {least_smem_kb};
}}

}}  // namespace fae
"""


def header_of(kernel: Kernel) -> str:
    return f"kernels/{_folder(kernel)}/kernel.cuh"


def row_source(kernels: Sequence[Kernel]) -> str:
    """Instantiates kernels with one header. They share a file since CuTe is slow to include."""
    return _ROW_FILE.format(
        banner=_BANNER,
        header=header_of(kernels[0]),
        definitions="".join(map(_definition, kernels)),
    )


def list_source(
    table: Sequence[Kernel], compiled: Sequence[Kernel], capabilities: Sequence[int]
) -> str:
    """Defines what csrc/plan/kernel_table.h declares. Only `compiled` kernels get a launcher."""
    compiled_names = {kernel.name for kernel in compiled}
    return _LIST_FILE.format(
        banner=_BANNER,
        declarations="\n".join(f"{_signature(kernel)};" for kernel in compiled),
        kernel_count=len(table),
        entries="\n".join(_entry(kernel, kernel.name in compiled_names) for kernel in table),
        capability_count=len(capabilities),
        capabilities=", ".join(map(str, capabilities)),
        smem_rules="\n".join(
            f"  if ({gpus.start} <= capability && capability < {gpus.stop}) return {kb};"
            for gpus, kb in SMEM_KB.items()
        ),
        least_smem_kb=LEAST_SMEM_KB,
    )


def write_if_changed(path: Path, text: str) -> Path:
    """Leaves an equal file alone, since ninja rebuilds whatever has a newer timestamp."""
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    return path


def _signature(kernel: Kernel) -> str:
    params = "BackwardParams" if kernel.row.is_backward else "InferenceParams"
    return f"cudaError_t launch_{kernel.name}({params} const& p, cudaStream_t s)"


def _folder_and_launcher(kernel: Kernel) -> tuple[str, str]:
    row = kernel.row
    usual = _KERNEL_OF_PASS[row.pass_name]
    return _WIDE_KERNEL_OF.get((row.arch, row.pass_name), usual) if row.is_wide else usual


def _folder(kernel: Kernel) -> str:
    """In csrc/kernels/. Its first part is also the kernel's namespace."""
    return _folder_and_launcher(kernel)[0].format(arch=kernel.row.arch)


def _pass_enum(kernel: Kernel) -> str:
    """The table says "prefill" for Pass::forward_cache, and divides the passes more finely."""
    name = "backward" if kernel.row.is_backward else kernel.row.pass_name
    return {"prefill": "forward_cache", "short": "decode", "lse": "fp8"}.get(name, name)


def _constant_name(column: str) -> str:
    return "k" + "".join(word.capitalize() for word in column.split("_"))


def _definition(kernel: Kernel) -> str:
    numbers = {name: value for name, value in kernel.row.numbers.items() if name != "e4m3_inputs"}
    numbers = {"bias_stages": 0, "max_rows": 0, "ctas_per_sm": 1} | numbers
    return _DEFINITION.format(
        lists_tiles=str(bool(kernel.row.variant)).lower(),
        name=kernel.name,
        dtype=kernel.dtype,
        path=kernel.path,
        fp8_inputs=_FP8_INPUTS[kernel.row.e4m3_inputs],
        constants="\n".join(
            f"  static constexpr int {_constant_name(column)} = {value};"
            for column, value in numbers.items()
        ),
        signature=_signature(kernel),
        namespace=_folder(kernel).partition("/")[0],
        pass_name=_pass_enum(kernel),
        launcher=_folder_and_launcher(kernel)[1],
    )


def _entry(kernel: Kernel, is_compiled: bool) -> str:
    row = kernel.row
    families = (family.upper().replace("-", "_") for family in row.families)
    fields = {
        "name": f'"{kernel.name}"',
        "section": f'"{row.section}"',
        "task": f"Task::{row.task}",
        "dtype": f"DType::{kernel.dtype}",
        "families": _enum_set("FAE_KERNELS_", families),
        "features": _enum_set("Feature::", kernel.features),
        "needs": _enum_set("Feature::", row.declared["needs"]),
        "traits": _enum_set("Trait::", row.declared["traits"]),
        **{column: str(row.numbers[column]) for column in DISPATCH_COLUMNS},
        "max_rows": str(row.numbers.get("max_rows", "kMaxRows")),
        "ctas_per_tile": str(row.numbers.get("ctas_per_tile", 1)),
        "ctas_per_sm": str(row.numbers.get("ctas_per_sm", 1)),
    }
    if is_compiled:
        launcher = "launch_backward" if row.is_backward else "launch_forward"
        fields[launcher] = f"launch_{kernel.name}"
    initialisers = ", ".join(f".{name} = {value}" for name, value in fields.items())
    return f"      Kernel{{{initialisers}}},"


def _enum_set(prefix: str, names: Iterable[str]) -> str:
    return "{" + ", ".join(prefix + name for name in names) + "}"
