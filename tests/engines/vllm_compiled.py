"""Stands in for vLLM's compiled libraries, which load only beside a GPU and the torch that it pins.

None of this is attention. Import it before vLLM.
"""

import sys
import types

import torch

_OPS = torch.library.Library("_C", "FRAGMENT")
_CACHE_OPS = torch.library.Library("_C_cache_ops", "FRAGMENT")
_DEVICE_OPS = torch.library.Library("_C_cuda_utils", "FRAGMENT")
_pinned = []


def _stands_for(library, schema):
    def define(function):
        library.impl(library.define(schema), function, "CompositeExplicitAutograd")
        return function

    return define


def _view_on(device, x):
    """The same memory, which the result does not own."""
    storage = x.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), device, storage.nbytes()
    )
    view = torch.empty(0, dtype=x.dtype, device=device)
    return view.set_(memory, x.storage_offset(), x.shape, x.stride())


@_stands_for(_OPS, "weak_ref_tensor(Tensor x) -> Tensor")
def _weak_reference(x):
    return _view_on(x.device, x)


@_stands_for(_OPS, "get_cuda_view_from_cpu_tensor(Tensor x) -> Tensor")
def _view_on_the_gpu(x):
    _pinned.append(x.pin_memory())
    return _view_on(torch.device("cuda", torch.cuda.current_device()), _pinned[-1])


@_stands_for(
    _OPS,
    "static_scaled_fp8_quant(Tensor! out, Tensor x, Tensor scale, int[]? group_shape=None) -> ()",
)
def _quantize(out, x, scale, group_shape=None):
    out.copy_((x.float() / scale).clamp(-448, 448))


@_stands_for(_DEVICE_OPS, "get_max_shared_memory_per_block_device_attribute(int device) -> int")
def _shared_memory(device):
    return 99 << 10  # every GPU that we serve has as much


for _question in (
    "cutlass_scaled_mm_supports_fp8",
    "cutlass_scaled_mm_supports_block_fp8",
    "cutlass_scaled_mm_supports_fp4",
    "cutlass_group_gemm_supported",
):
    _stands_for(_OPS, f"{_question}(int capability) -> bool")(lambda capability: False)

# vLLM looks these up, but calls their PyTorch forms, as `custom_ops=["none"]` asks.
_ONLY_NAMED = """
    dynamic_per_token_scaled_fp8_quant dynamic_scaled_fp8_quant fused_add_rms_norm
    fused_add_rms_norm_static_fp8_quant fused_qk_norm_rope gelu_and_mul gelu_fast gelu_new
    gelu_quick gelu_tanh_and_mul per_token_group_fp8_quant rms_norm rms_norm_dynamic_per_token_quant
    rms_norm_per_block_quant rms_norm_static_fp8_quant rotary_embedding rotary_embedding_out
    silu_and_mul silu_and_mul_per_block_quant silu_and_mul_quant
"""
for _name in _ONLY_NAMED.split():
    _OPS.define(f"{_name}(Tensor! out) -> ()")


def _gather_context(
    src_cache, dst, block_table, cu_seq_lens, token_to_seq, num_tokens, scale, seq_starts, **_
):
    """MLA's prefill reads the cached rows of its sequences into `dst`."""
    sequences = token_to_seq[:num_tokens].long()
    tokens = torch.arange(num_tokens, device=dst.device)
    positions = tokens - cu_seq_lens[sequences] + seq_starts[sequences]
    page_size = src_cache.shape[1]
    pages = block_table[sequences, positions // page_size]
    rows = src_cache.view(torch.uint8)[pages, positions % page_size].view(src_cache.dtype)
    dst[:num_tokens] = rows if rows.dtype == dst.dtype else rows.float() * scale


def _embed_shard(ids, weight, first, end, *added_vocabulary):
    """Under tensor parallelism, a rank embeds the tokens from `first` up to `end`."""
    ours = (ids >= first) & (ids < end)
    return weight[(ids - first) * ours] * ours[:, None]


def replace_functions():
    """Those that vLLM calls whatever `custom_ops` says. This imports vLLM."""
    from vllm import _custom_ops
    from vllm.config.kernel import IrOpPriorityConfig
    from vllm.platforms import current_platform
    from vllm.v1.attention.ops.merge_attn_states import _merge_attn_states_torch

    _custom_ops.gather_and_maybe_dequant_cache = _gather_context
    _custom_ops.merge_attn_states = _merge_attn_states_torch
    _custom_ops.vocab_parallel_embedding = _embed_shard
    native = classmethod(lambda cls, config: IrOpPriorityConfig.with_default(["native"]))
    type(current_platform).get_default_ir_op_priority = native


def _module(name, **contents):
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(contents)


for _name in (
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
):
    _module(_name)
for _name in ("vllm.cumem_allocator", "vllm.third_party.deep_gemm"):
    sys.modules[_name] = None  # which vLLM does without


def _any_class(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (), {})


# vLLM names this package's classes at import, and uses them only for structured output.
_module("xgrammar", __getattr__=_any_class)
# This one needs torchvision, and vLLM names it only in annotations.
_module("transformers.models.gemma3.image_processing_gemma3", Gemma3ImageProcessor=None)
# This one needs CuTe DSL, and has a twin in Triton.
_module(
    "vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl",
    fused_q_cutedsl=None,
    is_fused_q_cutedsl_supported=lambda *args, **kwargs: False,
)
