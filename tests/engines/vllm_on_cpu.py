"""Has vLLM take its CUDA branches, as on an H100, with every tensor on the CPU.

Its own CPU platform ignores the chosen backend, and has neither sparse MLA nor DCP.
"""

import importlib
import inspect
import types

import torch
import vllm.platforms
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder
from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability

GIB = 1 << 30


def _always(answer):
    return classmethod(lambda cls, *args, **kwargs: answer)


class CudaOnCpu(NonNvmlCudaPlatform):
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    device_count = _always(2)
    get_current_memory_usage = _always(0)
    get_device_capability = _always(DeviceCapability(9, 0))
    get_device_communicator_cls = _always(
        "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
    )
    get_device_name = _always("NVIDIA H100")
    get_device_total_memory = _always(80 * GIB)
    is_arch_support_pdl = _always(False)
    is_current_stream_capturing = _always(False)
    is_pin_memory_available = _always(False)
    manual_seed_all = _always(None)
    num_compute_units = _always(132)
    set_device = _always(None)


def _init_device(worker):
    from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

    worker.device = torch.device("cpu")
    init_worker_distributed_environment(
        worker.vllm_config, worker.rank, worker.distributed_init_method, worker.local_rank, "gloo"
    )
    worker.init_snapshot = types.SimpleNamespace(free_memory=16 * GIB, total_memory=16 * GIB)
    worker.requested_memory = 4 * GIB
    worker.localized_resources = None
    worker._init_workspace_and_model_runner()


def _constexprs(kernel):
    """The places of a Triton kernel's constants, which only a compiled kernel lists."""
    parameters = inspect.signature(kernel.fn).parameters.values()
    return [i for i, parameter in enumerate(parameters) if "constexpr" in str(parameter.annotation)]


def _load(builder, pointers, mask, *args, load=InterpreterBuilder.create_masked_load):
    """The interpreter widens some masks of DCP's kernels to integers, and then refuses them."""
    mask.data = mask.data.astype(bool)
    return load(builder, pointers, mask, *args)


def install():
    InterpreterBuilder.create_masked_load = _load
    InterpretedFunction.constexprs = property(_constexprs)
    vllm.platforms._current_platform = CudaOnCpu()
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch._C._accelerator_isAllocatorInitialized = lambda: False
    torch.accelerator.empty_host_cache = lambda: None
    torch.accelerator.reset_peak_memory_stats = lambda device=None: None
    torch.cuda.memory.get_allocator_backend = lambda: "none"
    importlib.import_module("vllm.v1.worker.cpu.shm")  # vLLM's own streams and events for a CPU
    from vllm.model_executor.determinism import batch_invariant
    from vllm.utils import system_utils
    from vllm.v1.worker.gpu_worker import Worker

    system_utils._maybe_force_spawn = lambda: None  # only forked workers have these changes
    # Its invariant matrix products are Triton's, whose interpreter cannot multiply bfloat16.
    batch_invariant.enable_batch_invariant_mode = lambda: None
    batch_invariant.mm_batch_invariant = lambda a, b, bias: torch.nn.functional.linear(a, b.T, bias)
    Worker.init_device = _init_device
