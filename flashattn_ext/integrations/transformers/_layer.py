"""The layout of a layer that is called without a mask rule, as custom models and pipelines do.

Only then do its `is_causal` and `sliding_window` count, as in transformers' flash path.
"""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import pad

from ._calls import innermost_call
from ._documents import offsets_of_call
from ._layouts import Layout
from ._padding import drop_idle_bounds, padded_layout
from ._rule import Window, checked_window_size


def layer_window(
    module: nn.Module, is_causal: bool | None, sliding_window: int | Sequence[int] | None
) -> Window:
    left = right = None
    if isinstance(sliding_window, Sequence):
        left, right = (None if x is None or x < 0 else x for x in sliding_window)
    elif sliding_window is not None:  # its size counts the query's own key
        left = right = checked_window_size(sliding_window, least=1) - 1
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    return Window(left, 0 if causal else right)


def is_cross_attention(module: nn.Module) -> bool:
    """Models say so in three ways. The queries' `position_ids` then tell nothing of the keys."""
    if "Cross" in type(module).__name__ or getattr(module, "is_cross_attention", False):
        return True
    return getattr(module, "is_decoder", False) and not getattr(module, "is_causal", True)


def layer_layout(window: Window, padding_mask: Tensor, q: Tensor, k: Tensor) -> Layout:
    """`padding_mask` is (B, n), non-zero for the real keys. The last query sits at key n - 1."""
    (rows, tokens), keys = padding_mask.shape, k.shape[1]
    if rows != len(k) or tokens > keys:
        raise ValueError(
            f"attention_mask has shape {(rows, tokens)}, but there are {len(k)} rows of "
            f"{keys} keys. Pass one entry for each token."
        )
    queries = range(tokens - q.shape[1], tokens)
    keep = pad(padding_mask.bool(), (0, keys - tokens))
    return padded_layout(drop_idle_bounds(window, queries, keys), queries, keep)


def check_call_is_not_packed(module: nn.Module, q: Tensor) -> None:
    """For a decoder layer that is told nothing of documents.

    The layer cannot take them from the model's call, since activation checkpointing runs it again
    after that call has ended.
    """
    call = innermost_call()
    if call is not None and offsets_of_call(call, (len(q), q.shape[1])) is not None:
        raise NotImplementedError(
            f"The batch is packed, but the model gives {type(module).__name__} no mask, "
            "position_ids or cu_seq_lens_q, so its documents would mix, as they do under every "
            "attn_implementation. Pass a padded batch with an attention_mask."
        )
