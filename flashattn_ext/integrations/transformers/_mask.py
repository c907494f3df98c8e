"""What transformers calls once per forward pass in place of building a (B, 1, Nq, Nk) mask.

Eager attention obeys the mask and nothing else, so causality, windows and documents come from the
mask's rule. What a layer says about itself is often different.
"""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from ._calls import Arguments, innermost_call
from ._documents import offsets_of_call, offsets_of_ids, settles_packing
from ._errors import unsupported
from ._layouts import Layout, Packed, Unpadded
from ._padding import drop_idle_bounds, padded_layout
from ._prepared import PreparedMask
from ._rule import MaskFunction, Rule, check_one_chunk, read_rule


def prepare_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: MaskFunction,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | PreparedMask | None = None,
    use_vmap: bool = False,
    config: Any = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **_: Any,
) -> PreparedMask:
    """The offsets are the positions of the first query and key in the whole sequence.

    Even a mask that hides nothing is not None, which would leave causality to the layer.
    """
    if isinstance(attention_mask, PreparedMask):
        return attention_mask  # `generate` and some models prepare the mask for their submodel
    _check_model(config)
    q_offset = int(q_offset)  # a static cache keeps it in a tensor, which its layers then advance
    rule = read_rule(mask_function)
    check_one_chunk(rule, q_offset + q_length)

    queries = range(q_offset - kv_offset, q_offset - kv_offset + q_length)
    window = drop_idle_bounds(rule.window, queries, kv_length)
    layout: Layout = Unpadded(window)
    if attention_mask is not None or not (window.is_unbounded or queries.stop == kv_length):
        keep = _real_keys(attention_mask, batch_size, kv_offset, kv_length, device)
        layout = padded_layout(window, queries, keep)

    call, shape = innermost_call(), (batch_size, q_length)
    if call is not None and kv_length > q_length and call.get("past_key_values") is None:
        # `generate` builds a static cache's masks outside any call, so this one was interrupted.
        call = None
    if q_offset == 0 and q_length > 1 and (q_length == kv_length or window.right == 0):
        layout = _packed_layout(rule, call, shape, attention_mask) or layout

    from transformers.masking_utils import eager_mask

    sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
    options = {"dtype": dtype, "use_vmap": use_vmap, "device": device}
    return PreparedMask(
        layout,
        may_be_packed=q_offset == 0 and not settles_packing(call, shape),
        shape=(batch_size, 1, q_length, kv_length),
        dtype=dtype,
        device=torch.device(device),
        build_dense=functools.partial(eager_mask, *sizes, mask_function, attention_mask, **options),
    )


def _real_keys(
    attention_mask: Tensor | None, batch: int, offset: int, count: int, device: torch.device | str
) -> Tensor:
    """bool (B, Nk). The slots of a static cache that lie past the mask's end are not real."""
    if attention_mask is None:
        return torch.ones(batch, count, dtype=torch.bool, device=device)
    if attention_mask.ndim != 2 or len(attention_mask) < batch:
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}, but there are {batch} rows "
            f"of {offset + count} tokens. Pass one entry for each token."
        )
    keep = attention_mask[:batch, offset : offset + count].bool()
    return torch.nn.functional.pad(keep, (0, count - keep.shape[1]))


def _packed_layout(
    rule: Rule, call: Arguments | None, shape: tuple[int, int], attention_mask: Tensor | None
) -> Packed | None:
    """A document ends where either the rule or the model's caller says so."""
    offsets = offsets_of_ids(rule.document_ids, shape[0])
    # The only mask of a decoder that is not causal is that over the encoder's tokens.
    if call is not None and (rule.window.right == 0 or call.get("encoder_hidden_states") is None):
        offsets = _merged(offsets, offsets_of_call(call, shape))
    if offsets is None:
        return None
    if attention_mask is not None and not attention_mask[:, : shape[1]].all():
        raise ValueError(
            "cu_seq_lens_q or position_ids describe a packed batch, but attention_mask marks "
            "padding in it. Pass a packed batch without padding, and no attention_mask."
        )
    return Packed(rule.window, offsets, offsets, key_count=shape[1])


def _merged(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return torch.cat([first, second.to(first)]).unique()


def _check_model(config: Any) -> None:
    """Such a model would run on the dense mask, and never tell its user that faext is idle."""
    name = type(config).__module__.replace(".configuration_", ".modeling_")
    source = sys.modules.get(name) if name.startswith("transformers.models.") else None
    if source is None or hasattr(source, "ALL_ATTENTION_FUNCTIONS"):
        return
    if any(member.endswith("Attention") for member in vars(source)):  # DPR borrows BERT's layers
        raise unsupported(
            f"config is a {type(config).__name__}, whose model does not call transformers' "
            "AttentionInterface and so cannot use faext"
        )
