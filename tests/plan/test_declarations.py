"""Dispatch follows what the kernel table declares. It is compiled here over edited tables."""

import re
import subprocess
from pathlib import Path

import pytest

from build_support import codegen, feature_table, toolchain
from build_support.errors import BuildError, NoCudaError
from build_support.feature_table import Request
from build_support.recipe import system_includes
from build_support.table import matching, read_table
from flashattn_ext._core.families import Family

CSRC = Path(__file__).parents[2] / "csrc"
TABLE_TEXT = (CSRC / "kernel_table.txt").read_text()
TABLE = read_table(CSRC / "kernel_table.txt")
CAPABILITIES = {"sm90": 90, "sm80": 80, "sm80-99k": 86, "sm100": 100}

pytestmark = pytest.mark.xdist_group("declarations")


def enumerators(header, enum):
    code = re.sub(r"//.*", "", (CSRC / header).read_text())
    return re.findall(r"\w+", re.search(rf"enum class {enum} \{{(.*?)\}}", code, re.S)[1])


FEATURES = enumerators("plan/features.h", "Feature")[:-1]  # the last is their count
TRAITS = enumerators("plan/kernel_table.h", "Trait")
TASKS = enumerators("plan/kernel_table.h", "Task")
DTYPES = enumerators("common/util/dtype.h", "DType")


@pytest.fixture(scope="module")
def dispatch(tmp_path_factory):
    """Gives the `choose` of a build with this table, and the kernels that match `rows`."""
    try:
        cuda = toolchain.find_cuda()
    except (NoCudaError, BuildError) as reason:
        pytest.skip(str(reason))
    common = tmp_path_factory.mktemp("dispatch")
    compiler = ["c++", "-std=c++20", f"-I{CSRC}", f"-I{CSRC / 'include'}"]
    compiler += system_includes(cuda.include_dirs)
    sources = [CSRC / "plan" / "dispatch.cpp", Path(__file__).with_name("choose.cpp")]
    subprocess.run([*compiler, "-c", *sources], cwd=common, check=True)
    link = [*common.glob("*.o"), *(f"-L{folder}" for folder in cuda.library_dirs)]
    link += ["-lcudart_static", "-ldl", "-lpthread", "-lrt"]

    def build(text, rows=""):
        folder = tmp_path_factory.mktemp("table")
        (folder / "table.txt").write_text(text)
        table = read_table(folder / "table.txt")
        listing = codegen.list_source(table, matching(table, rows), sorted(CAPABILITIES.values()))
        # Nothing is launched, so the launchers get empty bodies in place of the kernels.
        listing = listing.replace("cudaStream_t s);", "cudaStream_t s) { return cudaSuccess; }")
        (folder / "list.cpp").write_text(listing)
        subprocess.run([*compiler, "list.cpp", *link, "-o", "choose"], cwd=folder, check=True)

        def choose(family, request):
            features = {*request.features, request.inputs}
            numbers = [CAPABILITIES[family], next(f.value for f in Family if f.label == family)]
            numbers += [TASKS.index(request.task), DTYPES.index(request.dtype), *request.head_dims]
            numbers += map(FEATURES.index, features)
            return subprocess.check_output([folder / "choose", *map(str, numbers)], text=True)

        return choose

    return build


@pytest.fixture(scope="module")
def choose(dispatch):
    return dispatch(TABLE_TEXT)


def without(feature, text):
    return re.sub(rf"^([\w ]*takes:.*) {feature}\b", r"\1", text, flags=re.M)


def test_the_table_and_the_headers_have_the_same_names():
    assert {name for kernel in TABLE for name in kernel.features} == set(FEATURES)
    assert {name for kernel in TABLE for name in kernel.row.declared["traits"]} == set(TRAITS)


@pytest.mark.parametrize("family_name", feature_table.GPU_FAMILIES)
def test_the_docs_choose_as_dispatch_does(choose, family_name):
    for label, request in feature_table.LINES.items():
        if request.dtype not in DTYPES:
            continue
        chosen = choose(family_name, request)
        if "e4m3_lse" in request.features and family_name == "sm90":
            # No one kernel gives both out and the lse, so planning asks for the lse alone.
            assert chosen.startswith("refused")
            chosen = choose(family_name, Request(inputs="e4m3_lse"))
        expected = feature_table.choose(TABLE, family_name, request)
        assert chosen.startswith(f"{expected.name}\n" if expected else "refused"), label


def test_a_feature_that_no_row_declares_is_refused(dispatch, choose):
    undeclared = dispatch(without("sinks", TABLE_TEXT))
    for task in TASKS:
        assert undeclared("sm90", Request(task=task)) == choose("sm90", Request(task=task))
        assert undeclared("sm90", Request(("sinks",), task=task)).startswith(
            f"refused: No {task} kernel of the sm90 family takes sinks."
        )


def test_a_row_is_passed_over_for_a_feature_that_it_does_not_declare(dispatch):
    before, start, rest = TABLE_TEXT.partition("\n[sm100 forward]")
    choose = dispatch(without("sinks", before) + start + rest)
    assert choose("sm90", Request()).startswith("sm90_forward")
    assert choose("sm90", Request(("sinks",))).startswith("sm80_forward")


def test_a_refusal_names_the_features_at_fault(choose):
    refusal = choose("sm90", Request(("dropout",), "e4m3_kv", task="decode"))
    assert refusal.startswith("refused: No decode kernel of the sm90 family takes dropout_p.")
    refusal = choose("sm100", Request(("batch_invariant",), "e4m3_qkv"))
    assert re.search(r"e4m3fn.* 192 for q and 128 for v, and without batch_invariant", refusal)
    refusal = choose("sm90", Request(("score_offsets",)))
    assert "together with all of these: 16-bit q, k and v; score_offsets." in refusal


def test_a_partial_build_stays_within_the_section(dispatch):
    choose = dispatch(TABLE_TEXT, rows="sm80|sm90_prefill|sm90_forward_d128")
    assert choose("sm90", Request()).startswith("sm90_forward_d128v128")
    refusal = choose("sm90", Request(head_dims=(256, 256)))
    assert re.match(r"refused: .* no sm90 forward kernel.*d256v256.*FLASHATTN_EXT_ROWS", refusal)
