"""One suite for every family of kernels.

A test that takes `family` runs once per family; if it also takes `dtype`, once per dtype too.

    pytest                                all that this machine can run
    pytest --require-gpu -m gpu -n 12     the GPU cases, which fail if there is no GPU
    pytest --family sm90 -m smoke         a few seconds of one family
    pytest --full tests/attention         whole products in place of pairwise covers
    pytest --simulate tests/kvcache       the GPU cases on the CPU: docs/simulator.md
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python -m pytest -m memcheck
"""

import fcntl
import os

import pytest
import simulator
import torch
from simulator import selection
from support import cover
from support.build import built_capabilities
from support.calls import FAMILIES, Family, dtypes_of
from support.guards import Guards, allocate_with

import flashattn_ext
from flashattn_ext._backends.cuda import extension, masks

MARKERS = (
    "gpu: needs a CUDA GPU; set for every case of a GPU family",
    "second_gpu: needs two GPUs, and skips without them even under --require-gpu",
    "families(*names): runs on these families only",
    "gpu_families: runs on every family but the tiled one",
    "sweep(**axes): runs over a pairwise cover of the axes, or with --full over their product",
    "unguarded: the library allocates its buffers as it does for users",
    "big: takes up to 40 GB of GPU memory, so such tests run one at a time",
    "smoke: a few seconds of the simplest calls, smallest first",
    "memcheck: shapes with partial tiles, to run under compute-sanitizer",
    "simulated(**settings): without a GPU, runs in the simulator rather than skip",
    "xdist_group(name): tests that `--dist loadgroup` gives to one process",
)
# A forced family never takes the kernels for short sequences, so that short tests reach its own
# kernels. These tests also run with FLASHATTN_EXT_KERNELS=short, as if that were one more family.
TESTS_OF_THE_SHORT_KERNEL = (
    "test_against_flash.py",
    "test_bad_indices.py",
    "test_empty.py",
    "test_heads.py",
    "test_kvcache.py",
    "test_kvcache_errors.py",
    "test_kvcache_padding.py",
    "test_kvcache_strides.py",
    "test_long_sums.py",
    "test_masks.py",
    "test_ragged.py",
    "test_score_changes.py",
    "test_score_jumps.py",
    "test_smoke.py",
    "test_softmax_range.py",
    "test_strides.py",
    "test_varlen.py",
)
ALL_FAMILIES = (*FAMILIES, "short")
DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}


def pytest_addoption(parser):
    group = parser.getgroup("flashattn_ext")
    group.addoption(
        "--family", action="append", choices=ALL_FAMILIES, help="test this family only; repeatable"
    )
    group.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    group.addoption("--full", action="store_true", help="run every combination of each sweep")
    group.addoption("--simulate", action="store_true", help="run the GPU families on the CPU")
    group.addoption("--simulate-sms", type=int, default=4, help="the simulated GPU's SMs")
    group.addoption("--simulate-seed", type=int, default=0, help="chooses the simulated timing")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if config.getoption("simulate") and not simulator.is_available():
        raise pytest.UsageError("--simulate needs nvcc on PATH, and the CUTLASS headers.")
    if (sm_count := config.getoption("simulate_sms")) < 1:
        raise pytest.UsageError(f"--simulate-sms is {sm_count}. Give 1 or more.")
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)  # xdist already has a process for each core


def pytest_generate_tests(metafunc):
    """Each family runs each of its dtypes, or in a sweep, takes the dtype as one more axis."""
    combine = cover.product if metafunc.config.getoption("full") else cover.pairwise
    sweep = metafunc.definition.get_closest_marker("sweep")
    axes = sweep.kwargs if sweep else {}
    if "family" not in metafunc.fixturenames:
        if axes:
            rows = combine(axes.values())
            metafunc.parametrize(list(axes), rows, ids=[_case_id(axes, row) for row in rows])
        return

    cases = []
    for family in _families_of(metafunc.definition):
        leading = {"family": [family]}
        if "dtype" in metafunc.fixturenames:
            leading["dtype"] = dtypes_of(family)
        names = [*leading, *axes]
        marks = [] if family == "tiled" else [pytest.mark.gpu]
        rows = combine([*leading.values(), *axes.values()])
        cases += [pytest.param(*row, marks=marks, id=_case_id(names, row)) for row in rows]
    metafunc.parametrize(names, cases, indirect=["family"])


def _families_of(test):
    if only := test.get_closest_marker("families"):
        return only.args
    families = ALL_FAMILIES if test.path.name in TESTS_OF_THE_SHORT_KERNEL else FAMILIES
    if test.get_closest_marker("gpu_families"):
        return [family for family in families if family != "tiled"]
    return families


def _case_id(names, values):
    def word(name, value):
        if name in ("family", "dtype"):
            return DTYPE_NAMES.get(value, value)
        return f"{name}={getattr(value, '__name__', value)}".replace(", ", ",")

    return "-".join(map(word, names, values))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def wanted(item):
        family = _family_of(item)
        return family not in ALL_FAMILIES or family in (config.getoption("family") or ALL_FAMILIES)

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)

    for item in items:
        if item.get_closest_marker("big"):
            item.add_marker(pytest.mark.xdist_group("big"))
        if reason := _reason_to_skip(item):
            item.add_marker(pytest.mark.skip(reason=reason))


def _family_of(item):
    return item.callspec.params.get("family") if hasattr(item, "callspec") else None


def _is_simulated(item):
    family = _family_of(item)
    if family == "sm100" and not item.path.name.startswith("test_sm100"):
        return item.config.getoption("simulate")  # what others mark would run on the sm80 kernels
    return family in ALL_FAMILIES and family != "tiled" and selection.is_simulated(item)


def _reason_to_skip(item):
    if item.get_closest_marker("second_gpu") and torch.cuda.device_count() < 2:
        return "needs a second GPU"
    if _is_simulated(item):
        return selection.reason_to_skip(item)
    required = item.config.getoption("require_gpu")
    if item.get_closest_marker("gpu") and not required and not torch.cuda.is_available():
        return "needs a GPU"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() or _is_simulated(item)):
        pytest.fail("--require-gpu was given, but torch finds no GPU", pytrace=False)


@pytest.fixture
def family(request, monkeypatch):
    """Forces one family, poisons and guards what it allocates, and checks for damage afterwards."""
    name = request.param
    simulated = request.getfixturevalue("simulated_gpu") if _is_simulated(request.node) else None
    on_cuda = name != "tiled" and not simulated
    if on_cuda:
        _skip_unless_gpu_runs(name)
    elif simulated and name == "sm100":
        simulated.capability = 100
    if request.node.get_closest_marker("big"):
        request.getfixturevalue("whole_gpu")

    guards = Guards()
    monkeypatch.setenv("FLASHATTN_EXT_KERNELS", name)
    if not request.node.get_closest_marker("unguarded"):
        allocate_with(guards.allocate, "cuda" if on_cuda else "cpu", monkeypatch)
    torch.manual_seed(0)

    yield Family(name, "cuda:0" if on_cuda else "cpu", guards, simulated)

    if on_cuda:
        _leave_if_context_is_lost(request)
    if name != "tiled":
        flashattn_ext.check_errors()
    guards.verify()
    if on_cuda and torch.cuda.memory_reserved() > 2 << 30:
        torch.cuda.empty_cache()  # xdist's processes share the GPU


def _skip_unless_gpu_runs(family):
    if family == "sm100" and not _gpu_runs_sm100():
        pytest.skip("needs a Blackwell GPU, or a Hopper and FLASHATTN_EXT_SM100_MODEL=1 at build")
    if family == "sm90" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if (
        family == "sm80"
        and torch.cuda.get_device_properties().shared_memory_per_block_optin < 163 << 10
    ):
        pytest.skip("needs a GPU with 163 KB of shared memory")


def _gpu_runs_sm100():
    has_kernels = any(name.startswith("sm100") for name in extension.load().kernel_names())
    if built_capabilities() == [90]:
        return has_kernels
    return has_kernels and torch.cuda.get_device_capability() in ((10, 0), (10, 3))


@pytest.fixture
def simulated_gpu(request, monkeypatch):
    """A `simulator.Gpu` that takes the package's calls, set up as the `simulated` marker says."""
    if not simulator.is_available():
        pytest.skip("needs nvcc and the CUTLASS headers")
    option, marker = request.config.getoption, request.node.get_closest_marker("simulated")
    settings = {"sm_count": option("simulate_sms"), "seed": option("simulate_seed") << 20}
    gpu = simulator.Gpu(**settings | (marker.kwargs if marker else {}))
    gpu.install(monkeypatch)
    selection.skip_at_real_cuda(monkeypatch)
    return gpu


@pytest.fixture
def without_splits(family):
    """Calls of few tiles stay on the forward kernels, which split-KV would take them off."""
    family.default_options["num_splits"] = 1


@pytest.fixture(params=[1, 0], ids=["whole", "split"])
def with_and_without_splits(request, family):
    if request.param == 0 and family.name in ("tiled", "short"):
        pytest.skip(f"the {family.name} family does not split")
    family.default_options["num_splits"] = request.param


@pytest.fixture
def uncopied_biases(monkeypatch):
    """Small biases that are not aligned reach the kernels as they are, as large ones do."""
    monkeypatch.setattr(masks, "MAX_COPY_BYTES", 0)
    monkeypatch.setattr(masks, "MAX_OVERLAPPING_COPY_BYTES", 0)


@pytest.fixture
def whole_gpu(request, tmp_path_factory):
    """Keeps big tests apart, however xdist deals them out, and returns their memory."""
    if torch.cuda.get_device_properties().total_memory < 40 << 30:
        pytest.skip("needs a GPU with 40 GB")
    folder = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        folder = folder.parent
    with open(folder / "big.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


def _leave_if_context_is_lost(request):
    """After an illegal access every CUDA call fails, which would bury the one real failure."""
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        if hasattr(request.config, "workerinput"):
            os._exit(1)  # xdist names this test and starts a new process
        request.session.shouldstop = f"{request.node.nodeid} lost the CUDA context: {error}"
        raise
