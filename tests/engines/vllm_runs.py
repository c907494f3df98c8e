"""Runs vLLM with the plugin. A `Launcher` imports this, and calls its functions."""

from .vllm_setup import ON_GPU  # isort: skip

import contextlib
import functools
import os
import sys
import tempfile

import pytest
import simulator
import torch
from vllm import LLM, SamplingParams, envs
from vllm.model_executor.layers.attention import attention, mla_attention

import flashattn_ext
from benchmarks import vllm_throughput
from flashattn_ext import _backends
from flashattn_ext.integrations.vllm._cache import CacheSupport
from flashattn_ext.integrations.vllm._mla import FaextMlaImpl
from flashattn_ext.integrations.vllm._mla_prefill import FaextMlaPrefill

from .models import chosen_keys
from .oracle import Generation
from .vllm_cases import FULL_GRAPHS, SIMULATE, Run

LOG = "FLASHATTN_EXT_TESTS_LOG"  # a variable that names the file of our calls
SIMULATED = SIMULATE in os.environ
if not (ON_GPU or SIMULATED):  # the tiled path has float32, which shows far smaller faults
    CacheSupport.supported_dtypes = FaextMlaPrefill.supported_dtypes = [torch.float32]

SETTINGS = {
    "attention_backend": "FAEXT",
    "dtype": "bfloat16" if ON_GPU or SIMULATED else "float32",
    "skip_tokenizer_init": True,
    "enforce_eager": not ON_GPU,
    "block_size": 16,
    "max_model_len": 4096 if ON_GPU else 256,
    "max_num_seqs": 8 if ON_GPU else 4,
    "max_num_batched_tokens": 512 if ON_GPU else 48,
    "kv_cache_memory_bytes": 1 << 28 if ON_GPU else 1 << 24,
    "gpu_memory_utilization": 0.04,
    "disable_custom_all_reduce": True,
    "disable_log_stats": False,
    "kernel_config": {"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
    "compilation_config": FULL_GRAPHS,
}


SAMPLING = SamplingParams(
    temperature=0, max_tokens=32 if ON_GPU else 4, logprobs=16, ignore_eos=True, detokenize=False
)


def generate(case):
    with _engine(case) as (llm, calls):
        inputs = [{"prompt_token_ids": x} if isinstance(x, list) else x for x in case.prompts]
        results = llm.generate(inputs, SAMPLING, use_tqdm=False)
        counters = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
        alone = inputs if case.also_alone else []
        return Run(
            generations=[_generation(result) for result in results],
            alone=[_generation(llm.generate(x, SAMPLING, use_tqdm=False)[0]) for x in alone],
            calls=calls(),
            cached_tokens=sum(result.num_cached_tokens or 0 for result in results),
            accepted_drafts=counters.get("vllm:spec_decode_num_accepted_tokens", 0),
            graphs=llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.name,
        )


def embed(case):
    """Each token's last hidden state, normalised; and the calls."""
    with _engine(case) as (llm, calls):
        inputs = [{"prompt_token_ids": prompt} for prompt in case.prompts]
        results = llm.encode(inputs, pooling_task="token_embed", use_tqdm=False)
        return [result.outputs.data.float().cpu().numpy() for result in results], calls()


def write_latents(latents, slots):
    """Returns the rows of a cache of two pages."""
    _simulate_if_asked()
    like = {"dtype": torch.bfloat16, "device": "cuda" if ON_GPU else "cpu"}
    latents, cache = torch.tensor(latents, **like), torch.zeros(2, 16, 512, **like)
    impl = object.__new__(FaextMlaImpl)
    impl.kv_lora_rank, impl.qk_rope_head_dim = 512, 0
    slots, scale = torch.tensor(slots, device=cache.device), torch.ones((), device=cache.device)
    impl.do_kv_cache_update(latents, latents[:, None, :0], cache, slots, "auto", scale)
    return cache.flatten(0, 1).float().cpu().numpy()


def benchmark(*args):
    _simulate_if_asked()
    return vllm_throughput.measure(*args, **SETTINGS)


@contextlib.contextmanager
def _engine(case):
    """The engine, and a function that tells which kinds of call we have served in its workers."""
    os.environ.update(case.environment)
    envs.disable_envs_cache()
    # A process that vLLM spawns imports the main module first.
    sys.modules["__main__"] = sys.modules[__name__]
    with tempfile.NamedTemporaryFile("r") as log:
        os.environ[LOG] = log.name
        _log_calls(case.dropped)
        _simulate_if_asked()
        if case.picks_keys:
            _replace_the_indexer()
        if case.cache_scales:
            _set_cache_scales(*case.cache_scales)
        llm = LLM(str(case.folder), **SETTINGS | case.settings)
        yield llm, lambda: set(log.read().split())
        if ON_GPU or SIMULATED:
            torch.cuda.synchronize()
            flashattn_ext.check_errors()
        llm.llm_engine.engine_core.shutdown()


def _simulate_if_asked():
    if SIMULATED:
        simulator.Gpu().install(pytest.MonkeyPatch())


def _log_calls(dropped):
    _backends.forward = functools.partial(_logged, _backends.forward, dropped)


def _logged(forward, dropped, problem, *args):
    features = {
        "attention": True,
        "alibi": problem.alibi_slopes is not None,
        "batch_invariant": problem.batch_invariant,
        "e4m3": problem.k.dtype == torch.float8_e4m3fn and problem.q.itemsize > 1,
        "indices": problem.indices is not None,
        "key_ranges": problem.key_ranges is not None,
        "qv": problem.qv is not None,
        "sinks": problem.sinks is not None,
        "softcap": problem.softcap > 0,
        "window": problem.window_left >= 0,
        f"d={problem.q.shape[-1]}": True,
    }
    with open(os.environ[LOG], "a") as log:
        print(*(name for name, present in features.items() if present), file=log)
    return forward(problem._replace(**dropped), *args)


def _set_cache_scales(k_scale, v_scale):
    """As a checkpoint with a calibrated cache does."""
    set_defaults = attention.set_default_quant_scales

    def set_scales(layer, register_buffer=False):
        set_defaults(layer, register_buffer)
        device = layer._k_scale.device
        layer._k_scale = torch.tensor(k_scale, dtype=torch.float32, device=device)
        layer._v_scale = torch.tensor(v_scale, dtype=torch.float32, device=device)
        layer._k_scale_float = float(layer._k_scale.max())

    attention.set_default_quant_scales = mla_attention.set_default_quant_scales = set_scales


def _replace_the_indexer():
    """vLLM's indexer needs DeepGEMM, and in FP8 it would not pick the same keys as the oracle's."""
    from vllm.model_executor.layers import sparse_attn_indexer
    from vllm.models.deepseek_v32 import attention as deepseek

    attend = deepseek.DeepseekV32Attention._sparse_indexer_and_attn

    def pick_and_attend(layer, positions, *args):
        picks = layer.topk_indices_buffer[: len(positions)]
        picks.copy_(chosen_keys(positions, picks.shape[1]))
        return attend(layer, positions, *args)

    sparse_attn_indexer.has_deep_gemm = lambda: True
    deepseek.sparse_attn_indexer = lambda *args, **kwargs: None
    deepseek.DeepseekV32Attention._sparse_indexer_and_attn = pick_and_attend


def _generation(result):
    (output,) = result.outputs
    steps = [{token: entry.logprob for token, entry in step.items()} for step in output.logprobs]
    logprobs = [step.pop(token) for token, step in zip(output.token_ids, steps, strict=True)]
    return Generation(list(result.prompt_token_ids), list(output.token_ids), logprobs, steps)


if __name__ == "__mp_main__":
    _simulate_if_asked()
    _log_calls(dropped={})
