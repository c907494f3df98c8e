"""What dense and sparse MLA share. A row of their cache is the latent, then the rotary channels."""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import MLAAttentionImpl
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

import flashattn_ext

from ._cache import typed

# A row's channels: 256 + 64 as in Mistral, 512 with no rotary ones, and 512 + 64 as in DeepSeek.
HEAD_SIZES = [320, 512, 576]

# The absorbed query: its latent and rotary parts, apart or already joined.
Query = Tensor | tuple[Tensor, Tensor]


class LatentImpl(MLAAttentionImpl):
    """Goes before one of vLLM's two MLA implementations, which project and gather for prefill."""

    supports_dcp = True
    supports_pcp = False
    can_return_lse_for_decode = True

    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        self.supports_quant_query_input = False  # 16-bit queries read an FP8 cache
        # The layer reads this next. Choosing FAEXT chooses its prefill, unless another is named.
        config = get_current_vllm_config().attention_config
        config.mla_prefill_backend = config.mla_prefill_backend or MLAPrefillBackendEnum["FAEXT"]

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        """`skip_scale` only says that `k_scale` is 1."""
        if kv_cache.numel() == 0:
            return
        slots = slot_mapping.flatten()
        tokens = slots.shape[0]  # the rest is padding
        latent_cache, rotary_cache = self.split(typed(kv_cache).unsqueeze(2))
        latent = kv_c_normed[:tokens].unsqueeze(1)
        if self.qk_rope_head_dim > 0:
            k, k_cache = k_pe[:tokens].view(tokens, 1, self.qk_rope_head_dim), rotary_cache
        else:  # the kernel wants a key with channels, and the latent is one
            k, k_cache = latent, latent_cache
        flashattn_ext.write_kvcache(
            k, latent, k_cache, latent_cache, slots, k_descale=k_scale, v_descale=k_scale
        )

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        latent, rotary = rows.tensor_split([self.kv_lora_rank], dim=-1)
        return latent, rotary
