"""Sparse attention: each query token attends to a list of cache slots of its own."""

from typing import Any

from torch import Tensor

from .._core.describe import describe
from .._core.validate import check_tensor
from .._pytorch.route import attend


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    *,
    softmax_scale: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """Attention over the slots that an indexer has chosen for each token, such as its top 2048.

    Forward only. It serves prefill and decode alike: there is no other mask, so list only the keys
    that a token may see. Slots that are not listed may hold anything. k and v are never copied, and
    on the GPU must be aligned as the caches of `flash_attn_with_kvcache` are.

    Args:
        q: (T, H, d), float16 or bfloat16; on CPU also float32 or float64.
        k: (slots, Hk, d), in q's dtype or float8_e4m3fn. For a paged cache, pass
            `cache.flatten(0, 1)`.
        v: (slots, Hk, dv). The head sizes are those of `flash_attn_func`, so in absorbed MLA v is
            `k[..., :512]`.
        indices: int32 (T, Hk, n): the slots of each token and KV head, in any order. A slot that is
            listed twice counts twice. -1 is no slot, and a token with none has out 0 and lse -inf.
            Any other value outside k is a bad index, and is never read.
        softmax_scale: None means d ** -0.5.
        sinks: As in `flash_attn_func`.
        return_lse: Return (out, lse).
        out: As in `flash_attn_func`.

    Returns:
        out, of shape (T, H, dv). Where asked for, also lse, of shape (H, T).
    """
    check_tensor("indices", indices, None)
    inputs, problem = describe(
        (q, k, v), {"sinks": sinks}, softmax_scale=softmax_scale, indices=indices
    )
    return attend(inputs, problem, out, return_lse, return_attn_probs=False)
