"""SGLang's FlashAttention backend, on our kernels.

SGLang still writes the cache, builds the page tables and owns the buffers of CUDA graphs. It builds
this class for the names "fa3" and "fa4", for target and draft models alike.
"""

from typing import Any

import torch
from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.runtime_context import get_exec
from torch import Tensor

import flashattn_ext

from . import _images

# These tune SGLang's kernels. We plan each call on the GPU, from the true lengths.
_TUNING = frozenset({"ver", "num_splits", "pack_gqa", "scheduler_metadata", "max_seqlen_k"})


class Backend(FlashAttentionBackend):
    def __init__(self, model_runner: Any, *args: Any, **kwargs: Any) -> None:
        self._is_built = False
        super().__init__(model_runner, *args, **kwargs)
        self._is_built = True
        _check_cache_dtype(self, model_runner.dtype)
        self._batch_invariant = get_exec().deterministic.enable_deterministic_inference

        config = model_runner.model_config
        self._model_chunk = _attention_chunk(config, self.topk)
        self._layer_chunk = 0
        # Gemma 4 makes its own image ranges. Gemma 3 makes a mask only for SGLang's Triton backend.
        self._makes_image_ranges = _images.is_gemma3(config)
        if config.is_multimodal:
            _images.replace_mask_mod()

    @property
    def fa3_upgrades_to_fa4(self) -> bool:
        """SGLang reads this for two purposes.

        The constructor refuses the GPUs and caches on which FlashAttention 4 cannot run heads over
        256. Those limits are not ours. Later readers ask whether the backend takes image masks.
        """
        return self._is_built

    @fa3_upgrades_to_fa4.setter
    def fa3_upgrades_to_fa4(self, _: bool) -> None:
        pass

    def _init_flash_attention_functions(self, device_capability: tuple[int, int]) -> None:
        """The base class would import its kernel libraries here."""
        self._get_scheduler_metadata = self._get_fa_runtime_policy = None

    def _maybe_init_local_attn_builder(self, model_runner: Any) -> None:
        """Chunked local attention uses our `attention_chunk` in place of SGLang's builder.

        The builder makes each chunk a sequence. It synchronises with the host at every step, and
        SGLang leaves it out of mixed batches and of graphs that verify drafts.
        """

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        if (
            self._makes_image_ranges
            and forward_batch.forward_mode.is_extend_without_speculative()
            and forward_batch.contains_image_inputs()
        ):
            self.forward_metadata.image_token_ranges = _images.ranges_of(forward_batch)

    def _bind_metadata_buffers(self, batch_size: int, tokens: int, *args: Any) -> tuple[Any, Any]:
        """Sliding-window layers have a cache of their own, and so their own slots to write.

        SGLang fills a buffer with those slots before every replay of a CUDA graph. It binds that
        buffer to all graphs but the ones that draft a tree.
        """
        metadata, suffix = super()._bind_metadata_buffers(batch_size, tokens, *args)
        if self.use_sliding_window_kv_pool:
            metadata.swa_out_cache_loc = self.cuda_graph_swa_out_cache_loc[:tokens]
        return metadata, suffix

    def prepare_paged_mha_query(
        self, q: Tensor, q_rope: Tensor | None, k_rope: Tensor | None, layer: Any, **_: Any
    ) -> tuple[Tensor | None, ...]:
        """Keeps q in 16 bits over an e4m3 cache. Runs before the attention calls of every layer."""
        self._layer_chunk = self._model_chunk if layer.use_irope else 0
        if self.use_mla:  # SGLang does not scale what it writes to an MLA cache
            return q, q_rope, k_rope, None, None
        return q, q_rope, k_rope, layer.k_scale, layer.v_scale

    def _forward_suffix_attention(
        self,
        q: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        layer: Any,
        window_size: tuple[int, int],
        kwargs: dict[str, Any],
        ver: int,
    ) -> Any:
        """The second of the two calls for a draft tree, in which each query sees its own branch."""
        branches = self.forward_metadata_spec_decode_expand
        page_table = branches.page_table
        # SGLang would look up pages of the full cache in that of the sliding-window layers.
        if self.use_sliding_window_kv_pool and window_size[0] >= 0:
            slots = self.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, page_table * self.page_size)
            page_table = (slots // self.page_size).int()
        return self.flash_attn_with_kvcache(
            q=q,
            k_cache=key_cache,
            v_cache=value_cache,
            page_table=page_table,
            cache_seqlens=branches.cache_seqlens_int32,
            cu_seqlens_q=branches.cu_seqlens_q,
            max_seqlen_q=1,
            softmax_scale=layer.scaling,
            causal=False,
            window_size=window_size,
            softcap=layer.logit_cap,
            return_softmax_lse=True,
            **kwargs | {"sinks": None},  # the first call has counted them
        )

    def flash_attn_with_kvcache(
        self,
        *,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        page_table: Tensor,
        cache_seqlens: Tensor,
        cu_seqlens_k_new: Tensor | None = None,  # unused, since no call appends
        qv: Tensor | None = None,
        mask_mod: Any = None,
        **keywords: Any,
    ) -> Any:
        if isinstance(mask_mod, _images.ImageMask):
            image_ranges, _ = keywords.pop("aux_tensors")
            options = _options(**keywords) | mask_mod.options(image_ranges)
        else:
            options = _options(mask_mod=mask_mod, **keywords)
        if self._layer_chunk and self.use_sliding_window_kv_pool:
            page_table = self.forward_metadata.swa_page_table
        if qv is not None and _lists_slots(self, page_table):
            k_cache, v_cache = (cache.flatten(0, 1)[:, None] for cache in (k_cache, v_cache))
        return flashattn_ext.flash_attn_with_kvcache(
            q,
            k_cache,
            v_cache,
            qv=qv,
            block_table=page_table,
            cache_seqlens=cache_seqlens,
            attention_chunk=self._layer_chunk,
            batch_invariant=self._batch_invariant,
            **options,
        )

    def flash_attn_varlen_func(
        self,
        *,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_k: int,
        **keywords: Any,
    ) -> Any:
        return flashattn_ext.flash_attn_varlen_func(
            q,
            k,
            v,
            cu_seqlens_k=cu_seqlens_k,
            max_seqlen_k=max_seqlen_k,
            attention_chunk=self._layer_chunk,
            batch_invariant=self._batch_invariant,
            **_options(**keywords),
        )


def _options(
    *,
    cu_seqlens_q: Tensor | None,
    max_seqlen_q: int,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    **others: Any,
) -> dict[str, Any]:
    """The keywords that both of SGLang's calls have, under our names."""
    for name, value in others.items():
        if value is not None and name not in _TUNING:
            raise NotImplementedError(
                f"This model gives its attention a {name}, which flashattn_ext's plugin does not "
                "take. Unset FLASHATTN_EXT_SGLANG to run it on SGLang's own kernels."
            )
    return {
        "cu_seqlens_q": cu_seqlens_q,
        "max_seqlen_q": None if cu_seqlens_q is None else max_seqlen_q,
        "softmax_scale": softmax_scale,
        "causal": causal,
        "window_size": window_size,
        "softcap": softcap or 0.0,
        "sinks": None if sinks is None else sinks.float(),  # they can be bfloat16 under any q
        "k_descale": k_descale,
        "v_descale": v_descale,
        "return_lse": return_softmax_lse,
        "out": out,
    }


def _lists_slots(backend: Backend, page_table: Tensor) -> bool:
    """The table with which a target model verifies a draft tree lists slots, at any page size.

    SGLang views the cache as pages of one token for that call, except with MLA.
    """
    tree = backend.forward_metadata_spec_decode_expand
    return not backend.is_draft_runner and tree is not None and page_table is tree.page_table


def _attention_chunk(config: Any, draft_branches: int) -> int:
    """The size of Llama 4's chunks, or 0 if no sequence can be longer than one."""
    if not config.is_local_attention_model or config.context_len <= config.attention_chunk_size:
        return 0
    if draft_branches > 1:
        raise NotImplementedError(
            f"--speculative-eagle-topk is {draft_branches}, but SGLang verifies a draft tree "
            "without this model's chunked local attention. Set it to 1, or set --context-length "
            f"to at most {config.attention_chunk_size}."
        )
    return config.attention_chunk_size


def _check_cache_dtype(backend: Backend, model_dtype: torch.dtype) -> None:
    served = (model_dtype, torch.float8_e4m3fn)
    if backend.kv_cache_dtype not in served or backend.kv_cache_is_mxfp8:
        raise NotImplementedError(
            f"The KV cache is {backend.kv_cache_dtype_str}, and the model is {model_dtype}. For "
            "flashattn_ext, set --kv-cache-dtype to auto or fp8_e4m3."
        )
