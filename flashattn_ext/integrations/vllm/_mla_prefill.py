"""MLA's prefill, on the heads that vLLM has expanded from the latent."""

from typing import Any

from torch import Tensor
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import flashattn_ext


class FaextMlaPrefill(MLAPrefillBackend):
    """vLLM attends to the new tokens, then to the cached ones in chunks, and merges the results."""

    @staticmethod
    def get_name() -> str:
        return "FAEXT"

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: None = None,
    ) -> Any:
        step = self._prefill_metadata
        return flashattn_ext.flash_attn_varlen_func(
            q,
            k,
            v,
            step.query_start_loc,
            step.query_start_loc,
            step.max_query_len,
            step.max_query_len,
            softmax_scale=self.scale,
            causal=True,
            return_lse=return_softmax_lse,
            out=out,
        )

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return flashattn_ext.flash_attn_varlen_func(
            q,
            k,
            v,
            chunk.query_start_loc,
            chunk.cu_seq_lens,
            chunk.max_query_len,
            chunk.max_seq_len,
            softmax_scale=self.scale,
            return_lse=True,
            out=out,
        )
