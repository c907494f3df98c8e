"""What the layers need to know of one step. Our kernels plan on the GPU, so there is little."""

from dataclasses import dataclass

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_dcp_world_size_and_rank
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from ._key_ranges import KeyRanges


@dataclass
class FaextMetadata(AttentionMetadata):
    """vLLM reads and sets some fields, by the names that its FlashAttention backend gives them."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    max_seq_len: int
    seq_lens: Tensor  # of the keys on this rank
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    dcp_sharded: bool
    key_ranges: Tensor | None
    key_ranges_without_images: Tensor | None


class FaextMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._dcp_sharded = get_dcp_world_size_and_rank(kv_cache_spec.dcp_sharded)[0] > 1
        # A draft's steps advance seq_lens in place, but not the lengths of a rank's share.
        self.supports_draft_decode_metadata_update = not self._dcp_sharded
        # In Gemma 4 an image is causal in some layers only, and those may share a builder.
        self._ranges = KeyRanges(vllm_config, self._dcp_sharded, device)
        self._ranges_without_images = KeyRanges(vllm_config, self._dcp_sharded, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> FaextMetadata:
        step = common_attn_metadata
        if isinstance(step.causal, Tensor):
            raise NotImplementedError(
                "causal is a tensor, as in diffusion language models, but FAEXT takes one flag for "
                "a whole batch. Use --attention-backend TRITON_ATTN for this model."
            )
        return FaextMetadata(
            num_actual_tokens=step.num_actual_tokens,
            max_query_len=step.max_query_len,
            query_start_loc=step.query_start_loc,
            max_seq_len=step.max_seq_len,
            seq_lens=step.dcp_local_seq_lens if self._dcp_sharded else step.seq_lens,
            block_table=step.block_table_tensor,
            slot_mapping=step.slot_mapping,
            causal=step.causal,
            dcp_sharded=self._dcp_sharded,
            key_ranges=self._ranges.of(step),
            key_ranges_without_images=self._ranges_without_images.of(step, with_images=False),
        )

    def update_draft_decode_metadata(self, metadata: FaextMetadata) -> None:
        """Nothing is derived from the lengths, so nothing goes stale as a draft advances them."""
