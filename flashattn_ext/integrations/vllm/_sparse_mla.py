"""The backend for sparse MLA. The model's indexer picks the keys, and vLLM finds their slots."""

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec

import flashattn_ext

from ._cache import CacheSupport
from ._latent import HEAD_SIZES, LatentImpl, Query

INDEXER_PAGE_SIZE = 64  # vLLM's indexer shares our block table


class FaextSparseMlaBackend(CacheSupport):
    @staticmethod
    def get_name() -> str:
        return "FAEXT_MLA_SPARSE"

    @staticmethod
    def get_impl_cls() -> type["FaextSparseMlaImpl"]:
        return FaextSparseMlaImpl

    @staticmethod
    def get_builder_cls() -> type["FaextSparseMlaMetadataBuilder"]:
        return FaextSparseMlaMetadataBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return HEAD_SIZES

    @staticmethod
    def get_supported_kernel_block_sizes(
        kv_cache_spec: KVCacheSpec | None = None,
    ) -> list[MultipleOf]:
        return [MultipleOf(INDEXER_PAGE_SIZE)]

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        return align_blocks_to_rows(spec)  # so that one number names a slot


class FaextSparseMlaMetadataBuilder(SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMLACommonMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)


class FaextSparseMlaImpl(LatentImpl, SparseMLACommonImpl):
    supports_dcp = False

    def _forward_mqa_kernel(
        self,
        q: Query,
        kv_cache: Tensor,
        topk_indices: Tensor,
        valid_counts: Tensor,
        *,
        layer: MLAAttention,
        block_size: int,
        is_decode: bool,
    ) -> tuple[Tensor, None]:
        """`topk_indices` holds -1 past `valid_counts`, so those are not needed."""
        rows = flat_kv_row_view(kv_cache, block_size)[0].unsqueeze(1)
        q = q if isinstance(q, Tensor) else torch.cat(q, dim=-1)
        descale = 1.0 if rows.dtype == q.dtype else layer._k_scale_float
        out = flashattn_ext.sparse_attention(
            q,
            rows,
            rows[..., : self.kv_lora_rank],
            topk_indices.unsqueeze(1),
            softmax_scale=self.scale * descale,
        )
        return (out if descale == 1 else out.mul_(descale)), None
