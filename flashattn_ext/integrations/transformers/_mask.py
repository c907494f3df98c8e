"""What transformers calls once per forward pass in place of building a (B, 1, Nq, Nk) mask.

Only padding travels to the layers as a mask. Causality, windows and packing reach them as
arguments, and any other pattern would be lost on the way, so this is where it is refused.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

# The functions of transformers.masking_utils whose rules the layers' arguments repeat.
_HONOURED = (
    "and_masks",
    "or_masks",
    "causal_mask_function",
    "bidirectional_mask_function",
    "sliding_window_overlay",
    "sliding_window_bidirectional_overlay",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
)
USE_SDPA = 'Load this model with attn_implementation="sdpa" or "eager".'


def padding_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    use_vmap: bool = False,
    config: Any = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Tensor | None:
    """bool (B, n), True for the tokens to keep among the first n keys. None keeps every key."""
    _check_model(config)
    if use_vmap:  # transformers sets this for the overlays that a model supplies
        raise NotImplementedError(
            "The model gives an or_mask_function or and_mask_function, but faext has no "
            f"arbitrary masks. {USE_SDPA}"
        )
    rules = list(_rules(mask_function))
    keys = kv_length
    if any(name == "causal_mask_function" for name, _ in rules):
        # A static cache hands over all its slots, but the last query must meet the last key.
        tokens = int(q_offset) + q_length
        keys = min(kv_length, tokens - kv_offset)
        attention_mask = None if attention_mask is None else attention_mask[:, :tokens]
    for name, captured in rules:
        _check_rule(name, captured, kv_offset + keys)

    if attention_mask is None:
        if keys == kv_length:
            return None
        return torch.ones(batch_size, keys, dtype=torch.bool, device=device)
    # Counted from the end, because `generate` may send our own result through here again.
    attention_mask = attention_mask[:, -keys:]
    return None if attention_mask.shape[1] == kv_length and attention_mask.all() else attention_mask


def _rules(function: Callable[..., Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A mask function is a tree of closures. Yields who made each, and what it captured."""
    is_function = inspect.isfunction(function)
    captured = dict(inspect.getclosurevars(function).nonlocals) if is_function else {}
    yield (function.__qualname__.split(".")[0] if is_function else repr(function)), captured
    for value in captured.values():
        for part in value if isinstance(value, tuple) else (value,):
            if callable(part):
                yield from _rules(part)


def _check_rule(name: str, captured: dict[str, Any], tokens: int) -> None:
    if name == "chunked_overlay":
        if tokens > captured["chunk_size"]:
            raise NotImplementedError(
                f"attention_chunk_size is {captured['chunk_size']} and there are {tokens} tokens, "
                f"but transformers does not tell faext which layers are chunked. {USE_SDPA}"
            )
    elif name == "blockwise_overlay":
        if (captured["block_sequence_ids"] >= 0).any():
            raise NotImplementedError(
                "block_sequence_ids marks blocks of tokens that attend both ways, such as images, "
                f"but faext has no arbitrary masks. {USE_SDPA}"
            )
    elif name not in _HONOURED:
        raise NotImplementedError(
            f"mask_function includes {name}, but faext has no arbitrary masks. {USE_SDPA}"
        )


def _check_model(config: Any) -> None:
    """A model with attention code of its own would take our None to mean "not even causal"."""
    name = type(config).__module__.replace(".configuration_", ".modeling_")
    source = sys.modules.get(name) if name.startswith("transformers.models.") else None
    if source is None or hasattr(source, "ALL_ATTENTION_FUNCTIONS"):
        return
    raise NotImplementedError(
        f"config is a {type(config).__name__}, whose model does not call transformers' "
        f"AttentionInterface and so cannot use faext. {USE_SDPA}"
    )
