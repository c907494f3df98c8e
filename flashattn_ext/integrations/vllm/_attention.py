"""The backend for all layers but MLA's: decoders, encoders and cross-attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_dcp_group
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionImpl, AttentionType
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce

import flashattn_ext

from ._cache import ALIGNMENT, CacheSupport, typed
from ._metadata import FaextMetadata, FaextMetadataBuilder

MAX_HEAD_SIZE = 512
WITHOUT_CACHE = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


@classmethod  # type: ignore[misc]
def _yes(cls: type, *question: object) -> bool:
    return True


class FaextBackend(CacheSupport):
    forward_includes_kv_cache_update = False

    supports_attn_type = _yes
    supports_batch_invariance = _yes
    supports_mm_prefix = _yes
    supports_non_causal = _yes
    supports_per_head_quant_scales = _yes
    supports_sink = _yes
    supports_sliding_window = _yes

    @staticmethod
    def get_name() -> str:
        return "FAEXT"

    @staticmethod
    def get_impl_cls() -> type["FaextImpl"]:
        return FaextImpl

    @staticmethod
    def get_builder_cls() -> type[FaextMetadataBuilder]:
        return FaextMetadataBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_SIZE and head_size * torch.half.itemsize % ALIGNMENT == 0

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)


class FaextImpl(AttentionImpl):
    """`supports_quant_query_input` stays off: 16-bit queries read an FP8 cache on every GPU."""

    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    can_return_lse_for_decode = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if self.dcp_world_size > 1 and (alibi_slopes is not None or sliding_window is not None):
            raise NotImplementedError(
                f"--decode-context-parallel-size is {self.dcp_world_size}, but ALiBi and sliding "
                "windows need all of a sequence's keys on one rank. Set it to 1."
            )
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.attn_type = attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks  # a parameter, whose values are loaded later
        reach = -1 if sliding_window is None else sliding_window - 1
        self._options: dict[str, Any] = {
            "softmax_scale": self.scale,
            "window_size": (reach, reach),
            "softcap": float(logits_soft_cap or 0),
            "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
        }
        if alibi_slopes is not None:  # vLLM builds a model with its GPU as the default device
            self._options["alibi_slopes"] = torch.tensor(alibi_slopes, dtype=torch.float32)
        all_to_all = get_current_vllm_config().parallel_config.dcp_comm_backend == "a2a"
        self._dcp_combine = dcp_a2a_lse_reduce if all_to_all else cp_lse_ag_out_rs

    def do_kv_cache_update(
        self, layer: Attention, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type in WITHOUT_CACHE or kv_cache.numel() == 0:
            return
        tokens = slot_mapping.shape[0]  # the rest of key and value is padding
        flashattn_ext.write_kvcache(
            key[:tokens],
            value[:tokens],
            *self._pages(kv_cache),
            slot_mapping,
            k_descale=layer._k_scale,
            v_descale=layer._v_scale,
        )

    def forward(
        self,
        layer: Attention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: FaextMetadata | None,
        output: Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> Tensor:
        """vLLM gives the two scales only to a backend that offers to quantise its output."""
        step = attn_metadata
        if step is None:  # vLLM is measuring the model's memory
            return output.zero_()
        tokens = step.num_actual_tokens
        q, out = query[:tokens], output[:tokens]
        if self.attn_type in WITHOUT_CACHE:
            self._attend_within(q, key[:tokens], value[:tokens], step, out)
        elif step.dcp_sharded:
            out.copy_(self._attend_across_ranks(layer, q, kv_cache, step))
        else:
            self._attend_to_cache(layer, q, kv_cache, step, sinks=self.sinks, out=out)
        return output

    def _pages(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """(pages, Hk, page_size, d + dv) as K and V, each (pages, page_size, Hk, d or dv)."""
        k, v = typed(kv_cache).transpose(1, 2).tensor_split([self.head_size], dim=-1)
        return k, v

    def _attend_within(
        self, q: Tensor, k: Tensor, v: Tensor, step: FaextMetadata, out: Tensor
    ) -> None:
        offsets, longest = step.query_start_loc, step.max_query_len
        flashattn_ext.flash_attn_varlen_func(
            q, k, v, offsets, offsets, longest, longest, sinks=self.sinks, out=out, **self._options
        )

    def _attend_to_cache(
        self, layer: Attention, q: Tensor, kv_cache: Tensor, step: FaextMetadata, **options: Any
    ) -> Any:
        k, v = self._pages(kv_cache)
        if k.dtype != q.dtype:
            each_head = (step.seq_lens.shape[0], self.num_kv_heads)
            options["k_descale"] = layer._k_scale.expand(each_head)
            options["v_descale"] = layer._v_scale.expand(each_head)
        return flashattn_ext.flash_attn_with_kvcache(
            q,
            k,
            v,
            cache_seqlens=step.seq_lens,
            block_table=step.block_table,
            causal=step.causal,
            cu_seqlens_q=step.query_start_loc,
            max_seqlen_q=step.max_query_len,
            max_seqlen_k=step.max_seq_len,
            key_ranges=step.key_ranges if layer.use_mm_prefix else step.key_ranges_without_images,
            **self._options,
            **options,
        )

    def _attend_across_ranks(
        self, layer: Attention, q: Tensor, kv_cache: Tensor, step: FaextMetadata
    ) -> Tensor:
        """Under DCP, each rank attends with the heads of all ranks to its own share of the keys."""
        ranks = get_dcp_group()
        sinks = self.sinks
        if sinks is not None:  # a sink counts once, on the rank that owns its head
            before = self.dcp_rank * self.num_heads
            after = (self.dcp_world_size - 1) * self.num_heads - before
            sinks = F.pad(sinks, (before, after), value=-torch.inf)
        q = ranks.all_gather(q.contiguous(), dim=1)
        out, lse = self._attend_to_cache(layer, q, kv_cache, step, sinks=sinks, return_lse=True)
        return self._dcp_combine(out, lse.T, ranks)
