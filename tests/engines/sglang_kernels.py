"""Replaces the compiled parts of SGLang that the tests lack. None of them is attention."""

import torch

import flashattn_ext


def replace(on_gpu):
    _merge_with_our_function()
    _speculate_in_triton()
    _write_caches_without_nvcc()
    _run_models_in_torch()
    if on_gpu:
        _sample_in_torch()
        _feed_graphs_in_torch()
    else:
        _take_the_cpu_for_a_gpu()


def _merge_with_our_function():
    """It merges the results of two calls. SGLang's lse is (tokens, heads)."""
    from sglang.srt.layers.attention import flashattention_backend, merge_state

    def merge(out_a, lse_a, out_b, lse_b, out=None, lse=None):
        out, merged = flashattn_ext.merge_attention([out_a, out_b], [lse_a.T, lse_b.T], out=out)
        return out, merged.T if lse is None else lse.copy_(merged.T)

    flashattention_backend.merge_state_v2 = merge_state.merge_state = merge


def _speculate_in_triton():
    """SGLang has Triton forms of the kernels that build and verify drafts, for Intel's GPUs."""
    from sglang.kernels.ops.kvcache import cache_move
    from sglang.kernels.ops.speculative import cache_locs, eagle, spec_tree
    from sglang.srt.mem_cache import allocation
    from sglang.srt.speculative import eagle_utils

    for module in (cache_move, cache_locs, eagle, spec_tree, eagle_utils):
        module._is_cpu, module._is_xpu = False, True
    allocation._is_cpu = spec_tree._is_cuda = False


def _write_caches_without_nvcc():
    from sglang.kernels.ops.kvcache import set_mla_kv_buffer
    from sglang.srt.mem_cache import memory_pool

    memory_pool.can_use_store_cache = lambda *_: False
    set_mla_kv_buffer.can_use_set_mla_kv_buffer = lambda *_: False


def _run_models_in_torch():
    """SGLANG_FORCE_FUSED_OP_BACKEND does not reach the fused kernels of these modules."""
    from sglang.srt.layers.dual_gemm import DualGemm
    from sglang.srt.models import deepseek_v2, gemma4_causal
    from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mha, forward_mla

    DualGemm._select_mode = lambda *_: None
    deepseek_v2.fused_a_gemm_weight_eligible = lambda *_, **__: False
    deepseek_v2._is_cuda = forward_mha._is_cuda = forward_mla._is_cuda = False
    gemma4_causal._is_cpu = False


def _sample_in_torch():
    from sglang.kernels.ops.sampling import argmax_jit

    argmax_jit.can_argmax = lambda _: False


def _feed_graphs_in_torch():
    from sglang.kernels.ops.memory import small_field_copy
    from sglang.srt.model_executor.runner_backend_utils import weak_ref_tensor

    small_field_copy.small_field_copy_available = lambda: False
    # A strong reference only keeps the graphs from sharing that memory.
    weak_ref_tensor.weak_ref_tensor = torch.Tensor.detach


def _take_the_cpu_for_a_gpu():
    from sglang.srt.distributed import bootstrap
    from sglang.srt.layers.attention import flashattention_backend
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.mem_cache import kv_cache_configurator
    from sglang.srt.model_executor.model_runner import ModelRunner

    class Platform:
        """SGLang allows an e4m3 cache on the CPU only with Intel's backend."""

        def __getattr__(self, name, real=kv_cache_configurator.current_platform):
            return (lambda: False) if name == "is_cpu" else getattr(real, name)

    kv_cache_configurator.current_platform = Platform()
    flashattention_backend.get_device_capability = lambda *_: (9, 0)
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    factory.get_rope_cpu = lambda *args: factory.get_rope(*args[:-1])
    bootstrap._bind_threads_if_cpu = lambda device: None  # it wants a NUMA node for each rank
    ModelRunner.maybe_enable_batch_invariant_mode = lambda runner: None  # it replaces GPU operators
