"""Continuous batching, which `generate_batch` runs: a step is a packed batch over a paged cache.

transformers gathers each request's keys and values, and gives the layers their offsets. The layers
therefore make the same varlen call as for packed documents.
"""

import functools
from typing import Any

from torch import Tensor, nn

from ._attention import attention

PAGED = "paged|"


def serve_continuous_batching(name: str) -> None:
    """Left alone, the manager would refuse our name, or switch the model to FlashAttention."""
    from transformers import AttentionInterface
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn
    if getattr(switch, "keeps", None) == name:
        return
    # In releases that know this name, it is the attention function that updates the cache.
    has_paged_names = PAGED + "sdpa" in AttentionInterface()
    if has_paged_names:
        AttentionInterface.register(PAGED + name, _update_and_attend)

    @functools.wraps(switch)
    def keep_ours(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != name:
            switch(manager, model, *args, **kwargs)
        elif has_paged_names:
            model.set_attn_implementation(PAGED + name)
            manager._original_attn_impl = name  # which the manager restores when it stops

    keep_ours.keeps = name  # type: ignore[attr-defined]
    ContinuousBatchingManager.switch_to_cb_friendly_attn = keep_ours


def _update_and_attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    cache: Any,
    cu_seq_lens_k: Tensor | dict[str, Tensor],
    **kwargs: Any,
) -> tuple[Tensor, None]:
    layer = module.layer_idx
    cached = cache.update(key, value, layer, kwargs["read_index"], kwargs["write_index"])
    key, value = (x.transpose(0, 1)[None] for x in cached)
    if isinstance(cu_seq_lens_k, dict):
        slides = cache.sliding_windows[layer] != 1
        cu_seq_lens_k = cu_seq_lens_k["sliding_attention" if slides else "full_attention"]
    return attention(module, query, key, value, None, cu_seq_lens_k=cu_seq_lens_k, **kwargs)
