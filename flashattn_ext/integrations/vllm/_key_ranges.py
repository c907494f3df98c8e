"""The keys that a query sees past the causal diagonal, as `key_ranges`. There are two causes.

The tokens of an image see the rest of that image. And under decode context parallelism (DCP) a rank
holds only some of the keys, so its diagonal falls short of those that a query may see.
"""

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed.parallel_state import get_dcp_world_size_and_rank
from vllm.utils import torch_utils
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges, get_dcp_local_seq_lens


class KeyRanges:
    """Fills one buffer for every step, since a CUDA graph reads the address that it captured.

    Each range starts at key 0. That adds nothing to the causal mask, and a window still cuts it.
    """

    def __init__(self, config: VllmConfig, dcp_sharded: bool, device: torch.device) -> None:
        tokens = config.scheduler_config.max_num_batched_tokens
        self._ranges = torch.zeros(tokens, 2, dtype=torch.int32, device=device)
        self._has_images = config.model_config.is_mm_prefix_lm
        self._dcp_size, self._dcp_rank = get_dcp_world_size_and_rank(dcp_sharded)
        self._interleave = config.parallel_config.cp_kv_cache_interleave_size
        graphs = config.compilation_config
        self._most_graph_tokens = graphs.max_cudagraph_capture_size or 0
        # A graph that was captured on decodes may replay a prefill. And ranges choose the kernel,
        # which must not depend on the batch in the invariant mode.
        self._in_every_step = (
            graphs.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL or envs.VLLM_BATCH_INVARIANT
        )

    def of(self, step: CommonAttentionMetadata, with_images: bool = True) -> Tensor | None:
        """int32 (tokens, 2), or None where the causal mask is enough."""
        has_images = with_images and (self._has_images or bool(step.mm_req_doc_ranges))
        if not step.causal or not (has_images or self._dcp_size > 1):
            return None
        if step.max_query_len == 1 and not self._in_every_step:
            return None  # a sequence's last query sees all of its keys
        ranges = self._ranges[: step.num_actual_tokens]
        ends = ranges[:, 1]
        image_ends = _image_ends(step) if has_images else np.zeros(len(ends), np.int32)
        may_be_graph = step.num_actual_tokens <= self._most_graph_tokens
        if not (self._dcp_size > 1 or self._in_every_step or may_be_graph or image_ends.any()):
            return None
        torch_utils.async_tensor_h2d(image_ends, out=ends)
        if self._dcp_size > 1:
            seen = torch.maximum(ends, _causal_ends(step))
            ends.copy_(
                get_dcp_local_seq_lens(seen, self._dcp_size, self._dcp_rank, self._interleave)
            )
        return ranges


def _image_ends(step: CommonAttentionMetadata) -> np.ndarray:
    """For each token, one past the last position of its image, or 0."""
    first_and_last = np.full((step.num_actual_tokens, 2), -1, np.int32)
    fill_mm_prefix_query_ranges(
        first_and_last,
        step.mm_req_doc_ranges,
        step.query_start_loc_cpu,
        step.seq_lens_cpu_upper_bound,
    )
    return first_and_last[:, 1] + 1


def _causal_ends(step: CommonAttentionMetadata) -> Tensor:
    """For each token, one past its own position. Padding gets any value."""
    query_ends = step.query_start_loc[1:]
    tokens = torch.arange(step.num_actual_tokens, dtype=torch.int32, device=query_ends.device)
    sequences = torch.searchsorted(query_ends[:-1], tokens, right=True)
    return (step.seq_lens - query_ends)[sequences] + tokens + 1
