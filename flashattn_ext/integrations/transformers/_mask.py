"""What transformers calls once per forward pass in place of building a (B, 1, Nq, Nk) mask.

Eager attention obeys the mask and nothing else, so causality, windows and documents come from the
mask's rule. What a layer says about itself is often different.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ._calls import Arguments, has_cache, innermost_call, is_in_text_model
from ._documents import documents_of_call, may_pack, merged, settles_packing
from ._layouts import hides_nothing
from ._models import needs_tensor_mask, suits_pages
from ._planning import choose_layout
from ._prepared import PreparedMask
from ._request import Request
from ._rule import MaskFunction, Rule, Window, checked_window_size, read_plain_rule, read_rule
from ._tracing import can_read, require

# A compiled model evaluates a rule that it can neither read nor probe, at a byte for each score.
# Above this many scores in a row of the batch, a graph break costs less.
MOST_TRACED_SCORES = 8192 * 8192


def prepare_mask(**arguments: Any) -> PreparedMask | Tensor | None:
    """Even a mask that hides nothing is not None, which would leave causality to the layer.

    A model that needs eager attention's mask gets that, as a tensor or None.
    """
    mask = _prepared(**arguments)
    if not needs_tensor_mask(arguments.get("config")):
        return mask
    may_skip = arguments.get("allow_is_bidirectional_skip")
    return None if may_skip and hides_nothing(mask.layout) else mask.dense()


def _prepared(**arguments: Any) -> PreparedMask:
    given = arguments.get("attention_mask")
    if isinstance(given, PreparedMask):
        return given  # `generate` and some models prepare the mask for their submodel
    if not torch.compiler.is_dynamo_compiling():
        return _read_and_prepare(**arguments)
    rule = read_plain_rule(arguments["mask_function"]) or _probed_rule(**arguments)
    if rule is None:
        if arguments["q_length"] * arguments["kv_length"] > MOST_TRACED_SCORES:
            return _read_and_prepare(**arguments)
        # Only the functions that create a bidirectional mask pass this argument.
        right = None if "allow_is_bidirectional_skip" in arguments else 0
        rule = Rule(Window(right=right), has_overlay=True)
    return _prepare(rule, **arguments)


def _probed_rule(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: MaskFunction,
    q_offset: int | Tensor = 0,
    attention_mask: Tensor | None = None,
    use_vmap: bool = False,
    local_size: int | None = None,
    config: Any = None,
    device: torch.device | str = "cpu",
    **others: Any,
) -> Rule | None:
    """For Dynamo, which cannot look into a closure: a causal rule of only a window and documents.

    A function of the model's own sets `use_vmap`.
    """
    has_chunks = getattr(config, "attention_chunk_size", None) is not None
    if use_vmap or has_chunks or "allow_is_bidirectional_skip" in others or not is_in_text_model():
        return None
    window = Window(None if local_size is None else checked_window_size(local_size, least=1) - 1, 0)
    # transformers adds documents only where there is neither a cache nor an attention_mask.
    has_past = isinstance(q_offset, Tensor) or q_offset != 0 or q_length != kv_length
    if attention_mask is not None or has_past or q_length == 1:
        return Rule(window)
    row = torch.arange(batch_size, device=device)[:, None]
    token = torch.arange(q_length, device=device)[None]
    sees_previous = mask_function(row, 0, token, (token - 1).clamp(min=0))
    return Rule(window, documents=(~sees_previous).cumsum(1))


@torch._disable_dynamo
def _read_and_prepare(**arguments: Any) -> PreparedMask:
    return _prepare(read_rule(arguments["mask_function"]), **arguments)


def _prepare(
    rule: Rule,
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: MaskFunction,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: Any = None,
    **_: Any,
) -> PreparedMask:
    _check_padding(attention_mask, batch_size, kv_offset + kv_length)
    call = innermost_call()
    if call is not None and kv_length > q_length and not has_cache(call):
        # `generate` builds a static cache's masks outside any call, so this one was interrupted.
        call = None
    if isinstance(q_offset, Tensor):  # that of a static cache, whose layers then advance it
        # Its value helps only a prefill that may be padded or packed, or that fills the cache.
        helps = attention_mask is not None or may_pack(call) or q_length == kv_length
        reads = q_length > 1 and helps and can_read(q_offset)
        q_offset = int(q_offset) if reads else q_offset.clone().squeeze()
    sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
    mask = (mask_function, attention_mask, use_vmap)
    request = Request(*sizes, *mask, torch.device(device), suits_pages=suits_pages(config))

    at_start = q_length > 1 and (isinstance(q_offset, Tensor) or q_offset == 0)
    if at_start and (q_length == kv_length or rule.window.right == 0):
        request = replace(request, documents=_documents(request, rule, call))
    if rule.documents is not None and (request.documents is None or request.padding is not None):
        rule = replace(rule, has_overlay=True)
    may_be_packed = at_start and not settles_packing(call, (batch_size, q_length))
    return PreparedMask(request, choose_layout(request, rule), dtype, may_be_packed)


def _check_padding(attention_mask: Tensor | None, batch: int, tokens: int) -> None:
    if attention_mask is not None and (attention_mask.ndim != 2 or len(attention_mask) < batch):
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}, but there are {batch} rows "
            f"of {tokens} tokens. Pass one entry for each token."
        )


def _documents(request: Request, rule: Rule, call: Arguments | None) -> Tensor | None:
    """A document ends where either the rule or the model's caller says so."""
    given = None
    # The only mask of a decoder that is not causal is that over the encoder's tokens.
    if call is not None and (rule.window.right == 0 or call.get("encoder_hidden_states") is None):
        given = documents_of_call(call, (request.batch, request.queries))
    if given is not None:
        given = given.to(request.device)
        if isinstance(request.q_offset, Tensor):
            given = given * (request.q_offset == 0)
        if request.padding is not None:
            require(
                request.padding[:, : request.queries],
                ValueError,
                "cu_seq_lens_q or position_ids describe a packed batch, but attention_mask marks "
                "padding in it. Pass a packed batch without padding, and no attention_mask.",
            )
    # An overlay may let a query see beyond the rule's documents.
    return given if rule.has_overlay else merged(given, rule.documents)
