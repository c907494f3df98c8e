"""Runs SGLang's Engine, in a process that `processes.Launcher` starts.

The engine starts a scheduler, which holds the model, and a detokenizer. On the CPU all three are
forks of one process that has imported SGLang. That import can initialise CUDA, which no fork could
then use, so on a GPU each of the three imports it anew.
"""

import functools
import gc
import multiprocessing
import os
import signal
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

import flashattn_ext

from . import sglang_kernels, sglang_stubs

ON_GPU = torch.cuda.device_count() > 0  # unlike is_available, this leaves CUDA alone
FORKS = not ON_GPU
TIMEOUT_SECONDS = 240
MODELS = {
    *("bert", "deepseek_v2", "gemma2", "gemma3_mm", "gemma4_mm"),
    *("granite", "llama", "mistral", "mllama4"),
}


OPTIONS = {
    "attention_backend": "fa3",
    "device": "cuda" if ON_GPU else "cpu",
    "dtype": "bfloat16" if ON_GPU else "float32",
    "context_length": 4096 if ON_GPU else 256,
    "chunked_prefill_size": 512 if ON_GPU else 48,
    "max_total_tokens": 16384 if ON_GPU else 2048,
    "max_running_requests": 8 if ON_GPU else 4,
    "mem_fraction_static": 0.9,
    "cuda_graph_bs_decode": [2, 8],  # so that most batches are padded
    "disable_decode_cuda_graph": not ON_GPU,
    "disable_prefill_cuda_graph": True,
    "disable_overlap_schedule": not ON_GPU,
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "log_level": "info",
    "host": "127.0.0.1",
    "nccl_port": 1,  # never opened, but without it SGLang probes for a free port
}


def run(folder, options, batches, changes, environment):
    """Sends each batch to the engine in turn, and returns the replies to each.

    `folder` gets the engine's log, and a line for each kind of call that flashattn_ext served.
    `changes` are functions of `sglang_changes`.
    """
    os.environ["FLASHATTN_EXT_SGLANG"] = "1"
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"
    os.environ |= environment
    (folder / "calls").touch()
    with open(folder / "log", "w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())

    _import_sglang()
    from sglang.srt.entrypoints.engine import Engine

    for change in changes:
        change()
    _set_up_processes()
    schedule = functools.partial(_schedule, folder, changes)
    Engine.run_scheduler_process_func = staticmethod(schedule)
    engine = Engine(**OPTIONS | options)
    try:
        send = engine.encode if options.get("is_embedding") else engine.generate
        return [send(**batch) for batch in batches]
    finally:
        engine.shutdown()


@functools.cache
def _import_sglang():
    # SGLang would import each of its hundreds of models.
    models = Path(find_spec("sglang").origin).parent.glob("srt/models/*.py")
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join({path.stem for path in models} - MODELS)
    for module in ("entrypoints.engine", "models.registry", "function_call.function_call_parser"):
        import_module(f"sglang.srt.{module}")
    sglang_kernels.replace(ON_GPU)


def _set_up_processes():
    from sglang.srt.utils import kill_process_tree

    # SGLang can wait for ever for a process that has died.
    signal.signal(signal.SIGALRM, lambda *_: kill_process_tree(os.getpid()))
    signal.alarm(TIMEOUT_SECONDS)
    if FORKS:
        gc.freeze()  # SGLang collects garbage several times as it starts
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *_, **__: None
    else:
        # A spawned process imports the main module first, and so has the stubs before SGLang.
        sys.modules["__main__"] = sys.modules[__name__]


def _schedule(folder, changes, *args, **kwargs):
    _import_sglang()
    from sglang.srt.managers.scheduler import run_scheduler_process

    if not FORKS:
        for change in changes:
            change()
    _record_calls(folder / "calls")
    run_scheduler_process(*args, **kwargs)


def _record_calls(path):
    forward, seen = flashattn_ext._backends.forward, set()

    def record(problem, *args, **kwargs):
        kind = " ".join(_features(problem))
        if kind not in seen:
            seen.add(kind)
            with open(path, "a") as calls:
                print(kind, file=calls)
        return forward(problem, *args, **kwargs)

    flashattn_ext._backends.forward = record


def _features(problem):
    yield f"d={problem.q.shape[-1]}"
    yield "causal" if problem.window_right == 0 else "non-causal"
    yield "unpaged" if problem.block_table is None else f"page={problem.k.shape[1]}"
    for name in ("sinks", "qv", "indices", "key_ranges", "k_descale"):
        if getattr(problem, name) is not None:
            yield name
    flags = {
        "window": problem.window_left >= 0,
        "chunks": problem.attention_chunk,
        "softcap": problem.softcap,
        "batch_invariant": problem.batch_invariant,
        "e4m3-q": problem.q.dtype == torch.float8_e4m3fn,
        "e4m3-cache": problem.k.dtype == torch.float8_e4m3fn,
        "captured": ON_GPU and torch.cuda.is_current_stream_capturing(),
    }
    yield from (name for name, is_set in flags.items() if is_set)


sglang_stubs.install()
if FORKS:
    _import_sglang()
