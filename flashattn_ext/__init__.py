"""Exact attention in O(N) memory: CUDA kernels for NVIDIA GPUs, and a tiled path for CPUs.

The package has layers. A call goes down through them, and each imports only from those below it:

    _cli                               the commands of `python -m flashattn_ext`
    compat, distributed, integrations  adapters, which build on the public functions
    _api                               the public functions
    _masks                             BlockMask, and the masks and biases of a call
    _pytorch                           ops for torch.compile, and autograd
    _backends                          the CUDA kernels, or the tiled path in PyTorch operations
    _core                              `Problem`, the description of a call, and its checks
"""

from . import _torch_version as _torch_version  # first: the modules below need a recent torch
from . import bert_padding
from ._api.dense import flash_attn_func, flash_attn_kvpacked_func, flash_attn_qkvpacked_func
from ._api.explain import Explanation, Plan, explain
from ._api.kvcache import flash_attn_with_kvcache, write_kvcache
from ._api.merge import merge_attention
from ._api.passes import attention_backward, attention_forward
from ._api.quantize import quantize_fp8
from ._api.sdpa import scaled_dot_product_attention
from ._api.sparse import sparse_attention
from ._api.varlen import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from ._backends.cuda.index_errors import check_errors
from ._core.problem import FP8_BLOCK
from ._masks.block_mask import BlockMask, create_block_mask
from ._paths import get_include, get_library_dir

__version__ = "0.1.0"

__all__ = [
    "FP8_BLOCK",
    "BlockMask",
    "Explanation",
    "Plan",
    "attention_backward",
    "attention_forward",
    "bert_padding",
    "check_errors",
    "create_block_mask",
    "explain",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "get_include",
    "get_library_dir",
    "merge_attention",
    "quantize_fp8",
    "scaled_dot_product_attention",
    "sparse_attention",
    "write_kvcache",
]
