"""What can be known of the kernels without a GPU: their instructions, and ptxas's report.

The faults caught here change no result. They only make a kernel slow, and the compiler mentions
them in passing or not at all.
"""

import importlib.util
import json
import os
import re
from pathlib import Path

import pytest
from support import sass

from build_support.table import matching, read_table
from build_support.targets import Targets
from flashattn_ext._backends.cuda import sm100_gate

pytestmark = pytest.mark.xdist_group("machine_code")

TABLE = read_table(Path(__file__).parents[2] / "csrc" / "kernel_table.txt")
KERNELS = matching(TABLE, os.environ.get("FLASHATTN_EXT_ROWS", ""))
REQUIRED = {
    ("sm80", "forward"): {"HMMA", "LDSM", "LDGSTS"},
    ("sm80", "backward"): {"HMMA", "LDSM", "LDGSTS"},
    ("sm80", "wide_backward"): {"HMMA", "LDSM", "LDGSTS"},
    ("sm80", "dbias"): {"HMMA", "LDSM", "LDGSTS"},
    ("sm80", "decode"): {"HMMA", "LDSM", "LDGSTS"},
    ("sm80", "short"): {"HMMA", "LDSM", "LDGSTS"},
    ("sm80", "short_backward"): {"HMMA", "LDSM", "LDGSTS"},
    ("sm80", "prefill"): {"HMMA", "LDSM", "LDGSTS"},
    ("sm90", "prefill"): {"HGMMA", "UTMALDG", "LDGSTS"},
    ("sm90", "forward"): {"HGMMA", "UTMALDG"},
    ("sm90", "backward"): {"HGMMA", "UTMALDG", "UBLKCP"},
    ("sm90", "wide_backward"): {"HGMMA", "UTMALDG"},
    ("sm90", "dbias"): {"HGMMA", "UTMALDG", "LDSM"},
    ("sm90", "fp8"): {"QGMMA", "UTMALDG", "LDGSTS", "LDSM", "VIMNMX3"},
    ("sm90", "lse"): {"HGMMA", "UTMALDG", "LDGSTS", "LDSM", "STSM"},
    ("sm100", "forward"): {"LDTM", "STTM", "UTCBAR", "UTMALDG", "UTMASTG", "FFMA2", "USETMAXREG"},
}
# The tiles were tuned for these. ptxas allocates registers differently for later GPUs.
TUNED_CAPABILITIES = (80, 90)


def each(kernels):
    return pytest.mark.parametrize("kernel", kernels, ids=lambda kernel: kernel.name)


@pytest.fixture(scope="module")
def module_path():
    spec = importlib.util.find_spec("flashattn_ext._C")
    if spec is None:
        pytest.skip("needs a build with the CUDA kernels")
    return Path(spec.origin)


@pytest.fixture(scope="module")
def binary(module_path, tmp_path_factory):
    if sass.tool_path() is None:
        pytest.skip("needs cuobjdump and nvdisasm, from the test extra")
    library = module_path.parent / "lib" / "libflashattn_ext.so"
    return sass.Binary(library, tmp_path_factory.mktemp("cubins"))


@pytest.fixture(scope="module")
def report(module_path):
    return module_path.with_name("_ptxas_report.txt").read_text()


@pytest.fixture(scope="module")
def spill_bytes(report):
    """By symbol and capability. A function with none need not be read."""
    entries = re.findall(
        r"entry function '(\w+)' for 'sm_(\d+)[af]?'.*?for \1.*?(\d+) bytes spill stores",
        report,
        re.S,
    )
    return {(symbol, int(capability)): int(size) for symbol, capability, size in entries}


@pytest.fixture
def capabilities(kernel, module_path):
    """Those for which this build must hold the kernel."""
    built = json.loads(module_path.with_name("_build_info.json").read_text())["capabilities"]
    # Code for 8.0 may have been asked for as 8.6, which has no room for the larger tiles.
    targets = Targets(tuple(86 if capability == 80 else capability for capability in built))
    if not targets.need(kernel):
        pytest.skip("this build is for other GPUs")
    if kernel.row.arch == "sm100" and not sm100_gate.is_candidate(100):
        pytest.skip("needs a build by nvcc 12.9 or later")
    return targets.capabilities_of(kernel.row.arch)


@each(KERNELS)
def test_kernel_is_compiled_for_each_capability(kernel, capabilities, binary):
    missing = [cc for cc in capabilities if not binary.symbols(kernel.name, cc)]
    assert not missing


@each(list({kernel.row.name: kernel for kernel in KERNELS}.values()))
def test_kernel_uses_its_architectures_instructions(kernel, capabilities, binary):
    """A row's kernels and targets share their loads and MMAs, so one of them speaks for all."""
    capability = capabilities[0]
    opcodes = {
        step.opcode
        for symbol in binary.symbols(kernel.name, capability)
        for step in binary.code(symbol, capability)
    }
    # The sm90 kernel for wide heads loads an e4m3 cache through registers, and nothing by TMA.
    unused = {"UTMALDG"} if kernel.row.is_wide and kernel.row.e4m3_inputs else set()
    assert not REQUIRED[kernel.row.arch, kernel.row.pass_name] - unused - opcodes
    if kernel.row.name.startswith("sm90_backward") and kernel.row.numbers["out_stages"]:
        assert "UBLKRED" in opcodes
    if kernel.row.arch == "sm100":
        assert ("UTCQMMA" if kernel.row.e4m3_inputs else "UTCHMMA") in opcodes


@each([kernel for kernel in KERNELS if kernel.row.arch == "sm100"])
def test_sm100_kernels_do_not_spill_at_all(kernel, capabilities, binary, spill_bytes):
    """Their loops over the scores hold no MMA, so `main_loops` would not find them."""
    (symbol,) = binary.symbols(kernel.name, *capabilities)
    assert spill_bytes[symbol, capabilities[0]] == 0


@each([kernel for kernel in KERNELS if kernel.path == "plain" or "_decode_" in kernel.name])
def test_main_loops_do_not_spill(kernel, capabilities, binary, spill_bytes):
    for capability in sorted(set(capabilities) & set(TUNED_CAPABILITIES)):
        for symbol in binary.symbols(kernel.name, capability):
            if spill_bytes[symbol, capability]:
                spills = spills_in_main_loops(binary.code(symbol, capability))
                assert not spills, f"sm_{capability} code uses local memory at {spills}"


def test_ptxas_reports_no_loss_of_speed(report):
    """C75xx lines say that WGMMAs were serialised, or that setmaxnreg was ignored."""
    assert "Compiling entry function" in report
    assert not re.findall(r".*\bC75\d\d\b.*", report)


def spills_in_main_loops(code):
    steps = {step for loop in sass.main_loops(code) for step in loop}
    return [hex(at) for at in sorted(s.address for s in steps if s.opcode in sass.LOCAL_MEMORY)]


# An outer loop over tiles, a main loop, and the retry of a wait, which ptxas puts after the exit.
LISTING = """
    /*0000*/       {before} ;
    /*0010*/       {per_tile} ;
    /*0020*/       HGMMA.64x128x16.F32 R24, gdesc[UR4], RZ, !UPT ;
    /*0030*/       SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR6], R0 ;
    /*0040*/  @!P0 BRA 0xb0 ;
    /*0050*/       HGMMA.64x128x16.F32 R24, gdesc[UR4], R24 ;
    /*0060*/       {per_step} ;
    /*0070*/       BRA.U !UP0, 0x30 ;
    /*0080*/   @P1 BRA 0x10 ;
    /*0090*/       {after} ;
    /*00a0*/       EXIT ;
    /*00b0*/       SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [UR6], R0 ;
    /*00c0*/  @!P0 BRA 0xb0 ;
    /*00d0*/       BRA 0x50 ;
    /*00e0*/       BRA 0xe0;
"""


@pytest.mark.parametrize(
    ("place", "found"), [("before", []), ("per_tile", []), ("per_step", ["0x60"]), ("after", [])]
)
def test_a_spill_counts_only_in_the_main_loop(place, found):
    slots = dict.fromkeys(("before", "per_tile", "per_step", "after"), "NOP")
    listing = LISTING.format_map({**slots, place: "LDL.LU R2, [R1+0x4]"})
    assert spills_in_main_loops(sass.parse(listing)) == found
