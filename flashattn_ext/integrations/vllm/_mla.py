"""The backend for MLA layers. Decode and short chunks of a prompt attend in the absorbed form."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention.mla_attention import (
    MLAAttention,
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

import flashattn_ext

from ._cache import CacheSupport
from ._key_ranges import KeyRanges
from ._latent import HEAD_SIZES, LatentImpl, Query

# To expand a cached token takes 512 * 256 multiplications for each head, and saves 1088 - 320 in
# each of its scores. With more queries than this, that pays.
MOST_ABSORBED_QUERIES = 170


class FaextMlaBackend(CacheSupport, MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return "FAEXT_MLA"

    @staticmethod
    def get_impl_cls() -> type["FaextMlaImpl"]:
        return FaextMlaImpl

    @staticmethod
    def get_builder_cls() -> type["FaextMlaMetadataBuilder"]:
        return FaextMlaMetadataBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return HEAD_SIZES

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


@dataclass
class FaextMlaDecodeMetadata(MLACommonDecodeMetadata):
    """The sequences that attend in the absorbed form, which vLLM puts first and calls decodes."""

    block_table: Tensor
    seq_lens: Tensor  # of the keys on this rank
    dcp_tot_seq_lens: Tensor | None
    query_start_loc: Tensor
    max_query_len: int
    max_seq_len: int
    key_ranges: Tensor | None = None


class FaextMlaMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        self.reorder_batch_threshold = MOST_ABSORBED_QUERIES
        if envs.VLLM_BATCH_INVARIANT:  # the forms round differently, and the batch sets the chunks
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens
        super().__init__(
            kv_cache_spec, layer_names, vllm_config, device, supports_dcp_with_varlen=True
        )
        self._ranges = KeyRanges(vllm_config, kv_cache_spec.dcp_sharded, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> MLACommonMetadata:
        step = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if step.decode is not None:
            ranges = self._ranges.of(common_attn_metadata, with_images=False)
            step.decode.key_ranges = None if ranges is None else ranges[: step.num_decode_tokens]
        return step

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
    ) -> FaextMlaDecodeMetadata:
        return FaextMlaDecodeMetadata(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            query_start_loc=query_start_loc_device,
            max_query_len=max_query_len,
            max_seq_len=max_seq_len,
        )


class FaextMlaImpl(LatentImpl, MLACommonImpl):
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        self._batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    def forward_mqa(
        self,
        q: Query,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MLACommonMetadata,
        layer: MLAAttention,
    ) -> tuple[Tensor, Tensor | None]:
        step: FaextMlaDecodeMetadata = attn_metadata.decode
        q_latent, q_rotary = self.split(q) if isinstance(q, Tensor) else q
        latent, rotary = self.split(kv_c_and_k_pe_cache.unsqueeze(2))
        with_lse = self.need_to_return_lse_for_decode
        result = flashattn_ext.flash_attn_with_kvcache(
            q_rotary,
            rotary,
            latent,
            qv=q_latent,
            cache_seqlens=step.seq_lens,
            block_table=step.block_table,
            softmax_scale=self.scale,
            causal=True,
            cu_seqlens_q=step.query_start_loc,
            max_seqlen_q=step.max_query_len,
            max_seqlen_k=step.max_seq_len,
            key_ranges=step.key_ranges,
            k_descale=layer._k_scale,
            v_descale=layer._k_scale,
            batch_invariant=self._batch_invariant,
            return_lse=with_lse,
        )
        return (result[0], result[1].T) if with_lse else (result, None)
