"""The examples run, and do what they say."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import simulator
import torch
from support.build import needs_build
from support.c_library import CACHE_KERNELS, compile_c, link_flags, shared_library

from build_support import toolchain
from build_support.errors import BuildError, NoCudaError
from build_support.recipe import system_includes
from examples import train_gpt

ENGINE = Path(__file__).parents[2] / "examples" / "c_engine"
SMALL = train_gpt.Config(
    vocabulary=16, phrase_tokens=4, tokens=32, layers=1, width=64, learning_rate=5e-3, steps=80
)


@pytest.mark.unguarded
def test_gpt_loss_falls_and_follows_sdpa(family):
    flash, sdpa = (
        torch.tensor(list(train_gpt.train(SMALL, train_gpt.ATTENTION[name], family.device)))
        for name in ("flash", "sdpa")
    )
    # Without working attention, the loss stays where it starts, near log(vocabulary).
    assert flash[-10:].mean() < 0.4 * flash[0]
    # The GPU trains in bf16, where the two runs round differently from the first step on.
    torch.testing.assert_close(flash, sdpa, rtol=0, atol=1e-3 if family.name == "tiled" else 0.05)


def test_gpt_runs_from_the_command_line(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_gpt.py", "--steps", "2", "--device", "cpu"])
    train_gpt.main()
    assert capsys.readouterr().out.count("loss") == 2


@pytest.mark.xdist_group("pretrained")
def test_fine_tuning_on_packed_documents_follows_sdpa(monkeypatch, capsys, tmp_path):
    pytest.importorskip("transformers")
    from examples import finetune_packed

    text = tmp_path / "documents.txt"
    text.write_text(
        "Water boils when it is hot.\n\nIce melts.\n\nSteam turns a wheel, and then cools."
    )
    options = ["--text", str(text), "--tokens", "32", "--steps", "3", "--device", "cpu"]
    monkeypatch.setattr(sys, "argv", ["finetune_packed.py", *options])
    try:
        finetune_packed.main()
    except OSError as error:
        pytest.skip(f"cannot load the model from the Hugging Face hub: {error}")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[0] for row in rows] == ["faext", "sdpa"]
    ours, sdpa = ([float(x) for x in row[1:3]] for row in rows)
    assert ours[1] < ours[0]
    assert ours == pytest.approx(sdpa, abs=2e-3)


@pytest.fixture(scope="module")
def cuda():
    try:
        return toolchain.find_cuda()
    except (NoCudaError, BuildError) as reason:
        pytest.skip(str(reason))


def compile_engine(folder, cuda, *libraries, sources=ENGINE):
    flags = [
        "-O2",
        *system_includes(cuda.include_dirs),
        *(f"-L{each}" for each in cuda.library_dirs),
    ]
    return compile_c(folder / "engine", *flags, *sources.glob("*.c"), *libraries, "-lm")


def assert_serves_every_token(engine):
    result = subprocess.run([engine], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith("243 tokens served, 0 steps wrong\n")


@needs_build
@pytest.mark.parametrize("linkage", ["shared", "static"])
def test_engine_builds_with_cmake_and_needs_no_python(cuda, tmp_path, linkage):
    if shutil.which("cmake") is None:
        pytest.skip("needs cmake")
    if not any(Path(folder, "libcudart.so").exists() for folder in cuda.library_dirs):
        pytest.skip("CMake does not find a toolkit without libcudart.so, as in NVIDIA's wheels")
    settings = [f"-DCMAKE_PREFIX_PATH={shared_library().parents[1]}", f"-DLINKAGE={linkage}"]
    settings.append(f"-DCUDAToolkit_ROOT={cuda.nvcc.parents[1]}")
    subprocess.run(["cmake", "-S", ENGINE, "-B", tmp_path, *settings], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    needed = subprocess.check_output(["ldd", tmp_path / "engine"], text=True)
    assert ("libflashattn_ext.so" in needed) == (linkage == "shared")
    assert not any(name in needed for name in ("libpython", "libtorch", "not found"))


@pytest.mark.gpu
@pytest.mark.parametrize("suffix", [".so", ".a"])
def test_engine_serves_on_the_gpu(cuda, tmp_path, suffix):
    library = link_flags(shared_library().with_suffix(suffix))
    system = ["-lcudart_static", "-lstdc++", "-ldl", "-lpthread", "-lrt"]
    assert_serves_every_token(compile_engine(tmp_path, cuda, *library, *system))


@needs_build
class TestEngineInTheSimulator:
    @pytest.fixture
    def libraries(self):
        if not simulator.is_available():
            pytest.skip("needs nvcc and the CUTLASS headers")
        return simulator.Build().library(CACHE_KERNELS), simulator.build.runtime()

    def test_it_serves(self, cuda, libraries, tmp_path):
        assert_serves_every_token(compile_engine(tmp_path, cuda, *libraries))

    @pytest.mark.parametrize(
        ("right", "wrong", "message"),
        [
            ("args.causal = 1;", "args.causal = 0;", "243 tokens served"),
            ("TENSOR(batch->lengths,", "TENSOR(batch->q,", "seqused_k"),
        ],
    )
    def test_it_notices_a_mistake(self, cuda, libraries, tmp_path, right, wrong, message):
        sources = shutil.copytree(ENGINE, tmp_path / "sources")
        (sources / "attention.c").write_text(
            (ENGINE / "attention.c").read_text().replace(right, wrong)
        )
        engine = compile_engine(tmp_path, cuda, *libraries, sources=sources)
        result = subprocess.run([engine], capture_output=True, text=True)
        assert result.returncode == 1
        assert message in result.stdout + result.stderr
