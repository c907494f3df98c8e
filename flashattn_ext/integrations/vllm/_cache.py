"""What all our backends declare about the GPU and the KV cache, and how they see that cache."""

from typing import ClassVar

import torch
from torch import Tensor
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend

FP8_NAMES = ("fp8", "fp8_e4m3")
ALIGNMENT = 16  # of a head in the cache, in bytes


class CacheSupport(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_NAMES]

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return capability.major >= 8

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: object
    ) -> str | None:
        if kv_cache_dtype in FP8_NAMES and head_size % ALIGNMENT != 0:
            return (
                f"the head size is {head_size}, but an FP8 cache needs a multiple of {ALIGNMENT}. "
                "Use --kv-cache-dtype auto"
            )
        return None


def typed(kv_cache: Tensor) -> Tensor:
    """vLLM allocates an FP8 cache as bytes."""
    return kv_cache.view(torch.float8_e4m3fn) if kv_cache.dtype == torch.uint8 else kv_cache
