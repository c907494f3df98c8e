"""The simulator finds the faults that it claims to find, and computes what others compute."""

import re
import shutil
from pathlib import Path

import pytest
import simulator
import torch
from support.graphs import capture

SPECIMENS = Path(simulator.__file__).parent / "specimens"

FAULTS = {
    "no_copy_wait": "a copy into it has not been waited for.*cp.async.*ld.shared",
    "copy_after_its_arrival": "a copy into it has not been waited for",
    "exit_during_copy": "exits with a copy into it in flight",
    "wrong_parity": "has not been waited for.*cp.async.bulk|deadlock",
    "wrong_byte_count": "deadlock.*warp 0 1 2 3 at.*try_wait.*0 of 1 arrivals and 16 bytes",
    "no_barrier_init": "no mbarrier at byte",
    "no_proxy_fence": "no fence.proxy.async followed.*st.shared",
    "no_store_wait": "a read of it has not been waited for.*cp.async.bulk",
    "operand_overwritten": "a read of it has not been waited for.*wgmma",
    "accumulator_read_early": "an accumulator is used before the wait",
    "short_barrier": "deadlock.*warp 0 1 at.*bar.sync 1, 128",
    "absent_lane": "deadlock.*lanes 0xfffffffe, whose other lanes never arrive.*shfl",
    "global_overrun": "4 bytes at .* byte 512 of the nearest tensor, of 512 bytes.*warp 3",
    "misaligned_load": "misaligned address",
    "shared_overrun": "shared memory out of bounds",
    "local_overrun": "local memory out of bounds",
    "trapping": r"traps.*block \(0, 0, 0\), warp \d, PTX line \d+, `trap`.*faults.cu:\d+",
    "endless_loop": "too many instructions",
    "unknown_instruction": "unknown instruction.*pmevent",
    "no_grid_wait": "before griddepcontrol.wait",
    "no_grid_wait_at_the_end": "no warp does griddepcontrol.wait",
    "early_read": "a result of the earlier launch is read before griddepcontrol.wait",
    "too_much_shared_memory": "233472 bytes of dynamic shared memory",
    "peer_has_exited": "block 1, which has exited",
}
SEEDS = range(8)


@pytest.fixture
def copies_right(simulated_gpu):
    """Runs a kernel of faults.cu, and says whether its output is its input."""
    library = simulator.load_cuda_source(SPECIMENS / "faults.cu")
    simulated_gpu.instruction_limit = 400_000

    def run(name, is_faulty, seed):
        source = torch.arange(1, 129, dtype=torch.int32)
        target = torch.zeros_like(source)
        simulated_gpu.seed = seed
        assert simulated_gpu.call(library[name], source, target, is_faulty) == 0
        return torch.equal(source, target)

    return run


@pytest.fixture
def arithmetic(simulated_gpu):
    library = simulator.load_cuda_source(SPECIMENS / "arithmetic.cu")
    torch.manual_seed(0)
    return lambda name, *arguments: simulated_gpu.call(library[name], *arguments)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_at_every_seed_and_named(copies_right, name):
    for seed in SEEDS:
        with pytest.raises(simulator.Fault, match=re.compile(FAULTS[name], re.DOTALL)) as fault:
            copies_right(name, True, seed)
        assert f"{name}_kernel" in str(fault.value)
        assert copies_right(name, False, seed)


def test_a_missing_barrier_gives_wrong_results(copies_right):
    assert all(copies_right("no_barrier", False, seed) for seed in SEEDS)
    assert sum(not copies_right("no_barrier", True, seed) for seed in SEEDS) > len(SEEDS) / 2


def test_conversions_round_as_torch_does(arithmetic):
    every_half = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    ties = (every_half[1:] + every_half[:-1]) / 2
    any_bits = torch.randint(-(2**31), 2**31, (2**16 + 1,)).int().view(torch.float32)
    x = torch.cat([every_half, ties, any_bits])
    e4m3 = x.clamp(-448, 448).to(torch.float8_e4m3fn)
    expected = [x.half(), x.bfloat16(), e4m3, e4m3.half()]
    results = [torch.empty_like(tensor) for tensor in expected]
    arithmetic("round_pairs", x, *results, len(x) // 2)
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(result.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)


def test_e4m3_wgmma_has_cutes_layouts_and_a_short_accumulator(arithmetic):
    a, b = (torch.randn(rows, 32).to(torch.float8_e4m3fn) for rows in (64, 16))
    result = torch.empty(64, 16)
    arithmetic("multiply_e4m3", a, b, result)
    exact = a.float() @ b.float().T
    torch.testing.assert_close(result, exact, rtol=2**-13, atol=0)
    assert not torch.equal(result, exact)


def test_divergent_calls_and_printf_agree_with_the_host(arithmetic, capfd):
    a, b = torch.randint(-(2**62), 2**62, (2, 1000))
    result, expected = torch.zeros(2, 1000, dtype=torch.int64)
    arithmetic("mix_on_both", a, b >> torch.arange(1000) % 40, result, expected, 1000)
    assert torch.equal(result, expected)
    assert capfd.readouterr().out == f"50% of five is 2.5, not {2**40}\n"


@pytest.mark.simulated
@pytest.mark.families("sm90")
def test_a_replay_reads_the_tensors_as_they_are_then(family):
    call = family.packed(torch.bfloat16, [70, 200], seqused_k=[70, 200])
    graph, results = capture(lambda: call.run(backward=False))
    call.options["seqused_k"].copy_(torch.tensor([9, 131]))
    graph.replay()
    call.assert_accurate(results)


@pytest.mark.simulated
@pytest.mark.families("sm80")
def test_a_real_kernel_without_its_wait_fails(family, tmp_path):
    if not family.simulator:
        pytest.skip("is about the simulator")
    csrc = shutil.copytree(simulator.Build().csrc, tmp_path / "csrc")
    header = csrc / "common" / "mma_sync" / "copy.cuh"
    header.write_text(header.read_text().replace("cute::cp_async_wait<0>();", ""))
    family.simulator.build = simulator.Build(csrc)
    with pytest.raises(simulator.Fault, match="a copy into it has not been waited for"):
        family.dense(torch.bfloat16, 200).run(backward=False)
