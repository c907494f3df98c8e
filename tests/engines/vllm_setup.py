"""Makes vLLM ready to run here. Import it before anything that imports vLLM or Triton."""

import gc
import inspect
import os

import torch
from torch.fx.passes import split_module

from . import vllm_compiled

ON_GPU = torch.cuda.is_available()


def _set_the_environment():
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        VLLM_HOST_IP="127.0.0.1",  # or vLLM finds its address by opening a socket to the outside
        GLOO_SOCKET_IFNAME="lo",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_USE_FLASHINFER_SAMPLER="0",
        VLLM_DISABLE_COMPILE_CACHE="1",
        VLLM_LOGGING_LEVEL="ERROR",
    )
    if not ON_GPU:  # with no device visible, vLLM accepts a Triton that has no driver
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


def _fill_in_for_torch_2_11():
    vars(torch.accelerator).setdefault("empty_host_cache", lambda: None)
    split = split_module.split_module
    if "tuple_return" not in inspect.signature(split).parameters:
        split_module.split_module = lambda *args, tuple_return=None, **rest: split(*args, **rest)


def _save_time():
    from vllm.entrypoints.common import cli_args  # noqa: F401  # or each fork would import it
    from vllm.model_executor.models import registry
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    registry._run_in_subprocess = lambda function: function()  # which would import vLLM again
    GPUModelRunner._dummy_sampler_run = lambda *args, **kwargs: None  # we need no top-k kernel
    gpu_worker.kernel_warmup = lambda *args, **kwargs: None  # of other models' kernels
    gc.collect = lambda *args: 0  # which would take half of a short run


_set_the_environment()
_fill_in_for_torch_2_11()
if not ON_GPU:
    from . import vllm_on_cpu

    vllm_on_cpu.install()
vllm_compiled.replace_functions()
_save_time()
