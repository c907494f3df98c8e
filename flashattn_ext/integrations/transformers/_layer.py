"""The layout of a layer that is called without a mask rule, as custom models and pipelines do.

Only then do its `is_causal` and `sliding_window` count, as in transformers' flash path.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ._calls import innermost_call
from ._documents import documents_of_call, same_document
from ._layouts import Layout
from ._models import says_causal
from ._planning import choose_layout
from ._request import Request
from ._rule import Rule, Window, checked_window_size
from ._tracing import require

HIDING_BIAS = -1e3  # models hide a key with anything from -1e4 down


def layer_window(
    module: nn.Module, is_causal: bool | None, sliding_window: int | Sequence[int] | None
) -> Window:
    left = right = None
    if isinstance(sliding_window, Sequence):
        left, right = (None if x is None or x < 0 else x for x in sliding_window)
    elif sliding_window is not None:  # its size counts the query's own key
        left = right = checked_window_size(sliding_window, least=1) - 1
    causal = says_causal(module) if is_causal is None else is_causal
    return Window(left, 0 if causal else right)


def cached_window(module: Any) -> int | None:
    """The window of the layer's cache in continuous batching. Not every model tells its layers."""
    kinds = getattr(module.config, "layer_types", None)
    slides = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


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

    def in_window(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        visible = j >= (0 if window.left is None else i - window.left)
        return visible if window.right is None else visible & (j <= i + window.right)

    queries = q.shape[1]
    sizes = (rows, queries, keys, tokens - queries, 0)
    request = Request(*sizes, in_window, padding_mask.to(q.device), False, q.device)
    return choose_layout(request, Rule(window))


def check_documents_stay_apart(
    module: nn.Module, q: Tensor, k: Tensor, mask: Tensor | None
) -> None:
    """For a layer that is told nothing of documents, unless by a mask that the model computed.

    The layer cannot take them from the model's call, since activation checkpointing runs it again
    after that call has ended.
    """
    call = innermost_call()
    documents = None if call is None else documents_of_call(call, (len(q), q.shape[1]))
    if documents is None:
        return
    if mask is None:
        apart = documents == documents[:, :1]
        given, remedy = "no mask, position_ids or cu_seq_lens_q", ""
    else:
        hidden = mask <= HIDING_BIAS if mask.is_floating_point() else mask.logical_not()
        apart = hidden | same_document(documents.to(mask.device), k.shape[1])
        given = "a mask that ignores that, and no cu_seq_lens_q"
        remedy = ", or collate with return_flash_attn_kwargs=True"
    require(
        apart,
        NotImplementedError,
        f"The batch is packed, but the model gives {type(module).__name__} {given}, so its "
        "documents would mix, as they do under every attn_implementation. Pass a padded batch "
        f"with an attention_mask{remedy}.",
    )
