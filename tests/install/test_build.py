"""The build's logic: the table, the generated code, the targets, the jobs and the ninja file."""

import re
from pathlib import Path

import pytest

import flashattn_ext
from build_support import codegen, jobs, ninja, targets, toolchain
from build_support.errors import BuildError, NoCudaError
from build_support.recipe import Recipe
from build_support.table import matching, read_table
from build_support.targets import Targets, choose_targets, parse_arch_list

PROJECT = Path(__file__).resolve().parents[2]
GIB = 2**30
NVCC_KNOWS = {75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121}

COLUMNS = "path head_dim head_dim_v tile_q tile_kv smem_kb min_rows"
TABLE = f"""
[sm90 forward]
takes: gqa
general takes: softcap
general takes: alibi
traits: persistent
{COLUMNS} q_in_registers
both    128 128 128 176 227 0 1  # a comment

[sm80 backward]
{COLUMNS}
plain   64 64 64 128 163 0
general 64 64 64 128 99 0
"""


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    switches = ("FLASHATTN_EXT_DEBUG", "FLASHATTN_EXT_NVCC_FLAGS", "MAX_JOBS", "CUTLASS_DIR")
    for name in switches:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def parse(tmp_path):
    def parse(text):
        (tmp_path / "table.txt").write_text(text)
        return read_table(tmp_path / "table.txt")

    return parse


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


class TestTable:
    def test_a_row_gives_a_kernel_for_each_dtype_and_path(self, parse):
        assert [kernel.name for kernel in parse(TABLE)] == [
            "sm90_forward_d128v128_q128k176_fp16_plain",
            "sm90_forward_d128v128_q128k176_fp16_general",
            "sm90_forward_d128v128_q128k176_bf16_plain",
            "sm90_forward_d128v128_q128k176_bf16_general",
            "sm80_backward_d64v64_q64k128_fp16_plain",
            "sm80_backward_d64v64_q64k128_bf16_plain",
            "sm80_backward_d64v64_q64k128_fp16_general",
            "sm80_backward_d64v64_q64k128_bf16_general",
        ]

    @pytest.mark.parametrize(
        ("addition", "message"),
        [
            ("both 64 64 64 128 99 0", "line 12 also gives a kernel named sm80_backward_d64v64"),
            ("both 96 96 64 128 99", "has 6 values"),
            ("fast 96 96 64 128 99 0", "path is 'fast'"),
            ("both 96 96 big 128 99 0", "tile_q is 'big'"),
            ("takes: gqa", "follows the column names"),
            ("[sm80 forward]\nwants: gqa", "'wants' is not a declaration"),
            ("[sm70 forward]", "not a section heading"),
            ("[sm80 forward]\npath head_dim", "lack head_dim_v, tile_q"),
            (f"[sm80 forward]\n{COLUMNS} tile_q", "'tile_q' is repeated"),
        ],
    )
    def test_errors_give_the_line_and_the_fault(self, parse, addition, message):
        text = TABLE + addition
        with pytest.raises(BuildError, match=rf"table.txt:{len(text.splitlines())}: .*{message}"):
            parse(text)

    def test_a_kernel_takes_the_features_of_its_section_path_and_inputs(self, parse):
        e4m3 = f"[sm80 decode]\ne4m3 takes: e4m3_kv\n{COLUMNS} e4m3_inputs\n"
        kernels = parse(TABLE + e4m3 + "plain 64 64 64 64 99 0 0\nplain 64 64 64 64 99 0 2")
        assert [set(kernel.features) for kernel in kernels if kernel.dtype == "bf16"] == [
            {"qkv_16bit", "gqa"},
            {"qkv_16bit", "gqa", "softcap", "alibi"},
            {"qkv_16bit"},
            {"qkv_16bit"},
            {"qkv_16bit"},
            {"e4m3_kv"},
        ]

    def test_rows_are_chosen_by_a_search_in_kernel_names(self, parse):
        assert len(matching(parse(TABLE), "")) == 8
        assert len(matching(parse(TABLE), "d128.*bf16")) == 2
        with pytest.raises(BuildError, match=r"FLASHATTN_EXT_ROWS='\('"):
            matching(parse(TABLE), "(")


class TestTargets:
    @pytest.mark.parametrize(
        ("arch_list", "expected"),
        [
            ("8.0;9.0", [80, 90]),
            (" 8.6 9.0a, 10.0f;12.0+PTX ", [86, 90, 100, 120]),
            ("Ada;Hopper", [89, 90]),
            ("", []),
        ],
    )
    def test_arch_list_syntax(self, arch_list, expected):
        assert parse_arch_list(arch_list) == expected

    def test_a_bad_entry_is_named(self):
        with pytest.raises(BuildError, match="holds 'sm_90'"):
            parse_arch_list("8.0;sm_90")

    @pytest.mark.parametrize(
        ("arch_list", "visible", "built"),
        [
            ("", [], [80, 90, 100, 120]),
            ("", [86, 89], [80]),
            ("", [75, 90], [90]),
            ("7.5 8.7 10.3 12.1", [90], [87, 100, 120]),
        ],
    )
    def test_the_list_wins_over_the_visible_gpus(self, monkeypatch, arch_list, visible, built):
        monkeypatch.setattr(targets, "visible_capabilities", lambda: visible)
        assert choose_targets(arch_list, NVCC_KNOWS).capabilities == built

    def test_an_old_gpu_gets_the_cpu_path(self, monkeypatch):
        monkeypatch.setattr(targets, "visible_capabilities", lambda: [75])
        with pytest.raises(NoCudaError, match=r"compute capability 7\.5"):
            choose_targets("", NVCC_KNOWS)

    def test_an_old_nvcc_narrows_the_default_and_refuses_a_request(self, monkeypatch):
        monkeypatch.setattr(targets, "visible_capabilities", list)
        assert choose_targets("", {80, 90}).capabilities == [80, 90]
        with pytest.raises(BuildError, match=r"capability 12\.0, which this nvcc"):
            choose_targets("9.0;12.0", {80, 90})

    @pytest.mark.parametrize(
        ("capability", "smem_kb"),
        [
            (80, {163, 99}),
            (89, {99}),
            (90, {227, 163, 99}),
            (100, {163, 99}),
            (120, {99}),
            (130, {99}),
        ],
    )
    def test_a_gpu_gets_the_rows_it_can_run(self, parse, capability, smem_kb):
        needed = filter(Targets((capability,)).need, parse(TABLE))
        assert {kernel.row.numbers["smem_kb"] for kernel in needed} == smem_kb


class TestRecipe:
    @pytest.fixture
    def recipe(self, tmp_path):
        sources = (
            "plan/forward.cpp",
            "kernels/auxiliary/merge.cu",
            "python/module.cpp",
            "common/pipeline/maps.cpp",
        )
        write_files(tmp_path / "csrc", dict.fromkeys(sources, "") | {"kernel_table.txt": TABLE})
        return Recipe(
            csrc=tmp_path / "csrc",
            generated=tmp_path / "generated",
            cuda=toolchain.CudaToolkit(Path("nvcc"), "13.0", frozenset(NVCC_KNOWS), [], []),
            cutlass=tmp_path / "cutlass",
            targets=Targets((86, 90, 120)),
            host_compiler=["c++"],
            binding_flags=[],
        )

    def test_each_file_gets_its_own_architectures(self, recipe, parse):
        gencodes = {
            unit.source.name: re.findall(r"-gencode=arch=(\S+)", " ".join(unit.command))
            for unit in recipe.units(parse(TABLE))
        }
        sm80 = ["compute_80,code=[sm_80,sm_90,sm_120]"]
        assert gencodes == {
            "sm90_forward_d128v128_q128k176_fp16_plain.cu": ["compute_90a,code=sm_90a"],
            "sm80_backward_d64v64_q64k128_fp16_plain.cu": sm80,
            "merge.cu": ["compute_80,code=[sm_80]", "compute_90,code=[sm_90,sm_120]"],
            "module.cpp": [],
            "forward.cpp": [],
            "maps.cpp": [],
            "kernel_list.cpp": [],
        }

    def test_a_file_holds_a_bounded_number_of_kernels(self, recipe, parse, monkeypatch):
        monkeypatch.setattr("build_support.recipe.KERNELS_PER_FILE", 3)
        kernels = parse(TABLE)
        sources = [u.source for u in recipe.units(kernels) if u.source.name.startswith("sm")]
        held = [re.findall(r"^struct (\w+)", path.read_text(), re.MULTILINE) for path in sources]
        assert max(map(len, held)) == 3
        assert sorted(name for names in held for name in names) == sorted(k.name for k in kernels)

    def test_sources_of_one_name_get_objects_of_their_own(self, recipe, parse):
        twins = ("kernels/sm80/forward/setup.cu", "kernels/sm90/forward/setup.cu")
        write_files(recipe.csrc, dict.fromkeys(twins, ""))
        names = [unit.object_name for unit in recipe.units(parse(TABLE))]
        assert len(set(names)) == len(names)
        assert {f"objects/{name}.o" for name in twins} < set(names)

    def test_columns_become_constants(self, parse):
        source = codegen.row_source(parse(TABLE)[:1])
        assert "static constexpr int kTileKv = 176;" in source
        assert "static constexpr int kQInRegisters = 1;" in source

    def test_editing_a_row_rewrites_only_its_file(self, recipe, parse, monkeypatch):
        recipe.units(parse(TABLE))
        edited = parse(TABLE.replace("227 0 1", "227 0 0"))
        written = []
        monkeypatch.setattr(Path, "write_text", lambda path, *_, **__: written.append(path.name))
        recipe.units(edited)
        assert written == ["sm90_forward_d128v128_q128k176_fp16_plain.cu"]

    def test_developer_switches(self, recipe, parse, monkeypatch):
        assert "-DFAE_DEBUG" not in recipe.units(parse(TABLE))[0].command
        monkeypatch.setenv("FLASHATTN_EXT_DEBUG", "1")
        monkeypatch.setenv("FLASHATTN_EXT_NVCC_FLAGS", "--keep '-DX=a b'")
        command = recipe.units(parse(TABLE))[0].command
        assert "-DFAE_DEBUG" in command
        assert command[-3:] == ["-lineinfo", "--keep", "-DX=a b"]


class TestJobs:
    @pytest.fixture
    def machine(self, tmp_path, monkeypatch):
        """16 cores, and memory for 10 jobs."""
        write_files(tmp_path, {"meminfo": f"MemAvailable: {10 * jobs.BYTES_PER_JOB // 1024} kB"})
        monkeypatch.setattr(jobs, "_MEMINFO", tmp_path / "meminfo")
        monkeypatch.setattr(jobs, "_CGROUP", tmp_path)
        monkeypatch.setattr(jobs.os, "sched_getaffinity", lambda _: range(16), raising=False)
        return tmp_path

    @pytest.mark.parametrize(
        ("cgroup", "expected"),
        [
            ({}, 10),
            ({"cpu.max": "max 100000", "memory.max": "max"}, 10),
            ({"cpu.max": "250000 100000"}, 3),
            ({"memory.max": f"{4 * jobs.BYTES_PER_JOB}", "memory.stat": f"anon {GIB}"}, 3),
            ({"memory/memory.limit_in_bytes": f"{GIB}"}, 1),
        ],
    )
    def test_default_fits_the_machine_and_its_container(self, machine, cgroup, expected):
        write_files(machine, cgroup)
        assert jobs.job_count() == expected

    def test_max_jobs_wins(self, machine, monkeypatch):
        monkeypatch.setenv("MAX_JOBS", "40")
        assert jobs.job_count() == 40

    @pytest.mark.parametrize("value", ["0", "-1", "many"])
    def test_bad_max_jobs_is_named(self, monkeypatch, value):
        monkeypatch.setenv("MAX_JOBS", value)
        with pytest.raises(BuildError, match=f"MAX_JOBS='{value}'"):
            jobs.job_count()


class TestToolchain:
    def test_an_old_nvcc_is_refused(self, tmp_path, monkeypatch):
        write_files(tmp_path, {"bin/nvcc": "#!/bin/sh\necho 'release 11.8, V11.8.89'\n"})
        (tmp_path / "bin/nvcc").chmod(0o755)
        monkeypatch.setattr(toolchain.sys, "platform", "linux")
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        with pytest.raises(BuildError, match=r"version 11\.8.*CUDA_HOME"):
            toolchain.find_cuda()

    def test_cutlass_dir_wins_and_is_checked(self, tmp_path, monkeypatch):
        monkeypatch.setenv("CUTLASS_DIR", str(tmp_path))
        with pytest.raises(BuildError, match="CUTLASS_DIR="):
            toolchain.find_cutlass(PROJECT)
        write_files(tmp_path, {"include/cute/tensor.hpp": ""})
        assert toolchain.find_cutlass(PROJECT) == tmp_path / "include"


class TestNinja:
    @pytest.fixture
    def build(self, tmp_path):
        """Builds one small kernel, in a folder whose name needs quoting."""
        try:
            nvcc = toolchain.find_cuda().nvcc
        except (NoCudaError, BuildError) as reason:
            pytest.skip(str(reason))
        toolchain.put_ninja_on_path()
        folder = tmp_path / "a b"
        kernel = '#include "value.h"\n__global__ void store(int* x) { *x = VALUE; }\n'
        write_files(folder, {"store.cu": kernel})
        units = [ninja.Unit(folder / "store.cu", [str(nvcc), "-Xptxas=-v", "-Xcompiler=-fPIC"])]
        ninja.write(folder, units, [])

        def build(header):
            codegen.write_if_changed(folder / "value.h", header)
            ninja.run(folder, jobs=1)
            return ninja.ptxas_report(folder, units)

        return build

    def test_rebuilds_follow_headers_and_keep_the_report(self, build, capfd):
        report = build("#define VALUE 1")
        assert "registers" in report
        assert "registers" not in capfd.readouterr().out

        assert build("#define VALUE 1") == report
        assert "no work to do" in capfd.readouterr().out

        with pytest.raises(BuildError, match="did not compile"):
            build("#define VALUE undeclared")
        assert '"undeclared" is undefined' in capfd.readouterr().out


def test_cutlass_has_one_pin():
    pin = (PROJECT / "third_party/cutlass/requirements.txt").read_text().strip()
    assert f'"{pin}"' in (PROJECT / "pyproject.toml").read_text()


def test_package_metadata_and_header_have_one_version():
    version = flashattn_ext.__version__
    major, minor, patch = map(int, version.split("."))
    header = (PROJECT / "csrc/include/flashattn_ext.h").read_text()
    assert f'\nversion = "{version}"' in (PROJECT / "pyproject.toml").read_text()
    assert f"#define FAE_VERSION {major * 10000 + minor * 100 + patch} " in header
