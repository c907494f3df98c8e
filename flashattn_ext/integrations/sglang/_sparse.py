"""SGLang's backend for sparse MLA, "dsa", on our kernels. SGLang's indexer picks the keys."""

from typing import Any

import torch
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
from torch import Tensor

import flashattn_ext


class SparseBackend(DeepseekSparseAttnBackend):
    def __init__(self, model_runner: Any, *args: Any, **kwargs: Any) -> None:
        # SGLang's FP8 rows for this backend hold scales among their channels.
        if model_runner.kv_cache_dtype != model_runner.dtype:
            raise NotImplementedError(
                f"The KV cache is {model_runner.kv_cache_dtype}, but flashattn_ext serves sparse "
                f"MLA only from a cache in the model's {model_runner.dtype}. Pass "
                "--kv-cache-dtype bfloat16."
            )
        super().__init__(model_runner, *args, **kwargs)

    def _forward_fa3(
        self,
        *,
        q_nope: Tensor,
        q_rope: Tensor,
        kv_cache: Tensor,
        v_head_dim: int,
        page_table: Tensor,
        sm_scale: float,
        logit_cap: float,
        **_: Any,
    ) -> Tensor:
        """Each row of `page_table` lists a token's slots and then -1, so it needs no length."""
        if logit_cap:
            raise NotImplementedError(
                f"This model has a softcap of {logit_cap}, which flashattn_ext's sparse attention "
                "does not take. Unset FLASHATTN_EXT_SGLANG to run it on SGLang's own kernels."
            )
        return flashattn_ext.sparse_attention(
            torch.cat([q_nope, q_rope], dim=-1),
            kv_cache,
            kv_cache[..., :v_head_dim],
            page_table[:, None],
            softmax_scale=sm_scale,
        )

    def _forward_standard_mha(
        self, *, q: Tensor, k: Tensor, v: Tensor, layer: Any, metadata: Any, **_: Any
    ) -> Tensor:
        """A prompt so short that the indexer would pick every key runs on the expanded heads."""
        return flashattn_ext.flash_attn_varlen_func(
            q.view(-1, layer.tp_q_head_num, layer.head_dim),
            k.view(-1, layer.tp_k_head_num, layer.head_dim),
            v.view(-1, layer.tp_v_head_num, layer.v_head_dim),
            metadata.cu_seqlens_q,
            metadata.cu_seqlens_k,
            metadata.max_seq_len_q,
            metadata.max_seq_len_k,
            softmax_scale=layer.scaling,
            causal=True,
        )
