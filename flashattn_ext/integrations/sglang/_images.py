"""Lets the tokens of an image see each other in a causal prompt.

SGLang gives each query the first and the last position of its image, or -1 twice for text.
"""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _hooks

logger = logging.getLogger(__name__)


@dataclass
class ImageMask:
    """Takes the place of the `mask_mod` that SGLang compiles for FlashAttention 4."""

    window_left: int = -1

    def options(self, image_ranges: Tensor) -> dict[str, Any]:
        """The same mask, as keywords of `flash_attn_with_kvcache`."""
        key_ranges = image_ranges.clone()
        key_ranges[:, 1] += 1  # our ranges are half-open
        return {"causal": True, "window_size": (self.window_left, 0), "key_ranges": key_ranges}


@functools.cache
def replace_mask_mod() -> None:
    """This is for multimodal models only, since the target's module imports FlashAttention 4."""
    _hooks.replace("sglang.kernels.ops.attention.flash_attention_v4.make_image_mask_mod", ImageMask)


def init_chunked_prefill(original: Callable[[Any], None], scheduler: Any) -> None:
    """SGLang ends a chunk at any token, and the first part of an image could not see the rest."""
    original(scheduler)
    config = scheduler.model_config
    is_gemma4 = getattr(config.hf_text_config, "use_bidirectional_attention", None) == "vision"
    if config.is_multimodal and (is_gemma3(config) or is_gemma4):
        logger.info("Chunked prefill is off, so that the tokens of an image see each other.")
        scheduler.chunked_prefill_size, scheduler.is_mixed_chunk = None, False


def is_gemma3(config: Any) -> bool:
    return "Gemma3ForConditionalGeneration" in (config.hf_config.architectures or ())


def ranges_of(batch: Any) -> Tensor:
    """The image ranges of a ForwardBatch, for a model that does not make them itself."""
    ranges = torch.full((sum(batch.extend_seq_lens_cpu), 2), -1, dtype=torch.int32)
    requests = ranges.split(list(batch.extend_seq_lens_cpu))
    for rows, cached, inputs in zip(
        requests, batch.extend_prefix_lens_cpu, batch.mm_inputs, strict=True
    ):
        images = [item for item in inputs.mm_items if item.is_image()] if inputs else []
        for first, last in (span for image in images for span in image.offsets):
            rows[max(first - cached, 0) : max(last + 1 - cached, 0)] = torch.tensor([first, last])
    return ranges.to(batch.input_ids.device, non_blocking=True)
