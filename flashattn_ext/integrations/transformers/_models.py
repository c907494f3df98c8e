"""Models that do not take their mask from `masking_utils` and hand it to `AttentionInterface`.

All that this package knows of single models is here.
"""

import copy
import functools
import inspect
import sys
from typing import Any

import torch
from torch import nn

from ._calls import Arguments, has_cache, token_shape
from ._documents import documents_of_call, offsets_of_documents
from ._tracing import can_read

_INTERFACE = frozenset(("ALL_ATTENTION_FUNCTIONS", "AttentionInterface"))
# The first tests that its mask is a tensor, and the second that it has the shape of each layer's.
_INSPECTS_ITS_MASK = ("deepseek_v4", "informer")
_BUILDS_NO_MASK_UNLESS_GIVEN_ONE = ("moshi",)


def calls_interface(model: nn.Module) -> bool:
    """Whether a method of any of its layers names transformers' table of attention functions."""
    from transformers import PreTrainedModel

    classes = {each for layer in model.modules() for each in type(layer).__mro__}
    members = (x for each in classes - set(PreTrainedModel.__mro__) for x in vars(each).values())
    methods = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return any(
        not _INTERFACE.isdisjoint(method.__code__.co_names)
        for method in methods
        if inspect.isfunction(method)
    )


def needs_tensor_mask(config: Any) -> bool:
    """Attention code of a model's own expects the mask of eager attention."""
    source = _source(config)
    if source is None or config.model_type in _INSPECTS_ITS_MASK:
        return source is not None
    if hasattr(source, "ALL_ATTENTION_FUNCTIONS"):
        return False
    return any(member.endswith("Attention") for member in vars(source))  # DPR borrows BERT's layers


def suits_pages(config: Any) -> bool:
    """Whether a decode step loses nothing by reading K and V in pages of one slot.

    MLA expands its cache into a K and a V whose strides differ, so no block table serves both. The
    kernel for Gemma 4's heads of 512 cannot load such pages by TMA.
    """
    is_gemma4 = getattr(config, "model_type", "").startswith("gemma4")
    # Reading a setting that differs between layers would raise.
    return not is_gemma4 and "kv_lora_rank" not in getattr(config, "__dict__", {})


@functools.cache
def has_no_blocks(source: str) -> bool:
    """Whether that module's masks never get `block_sequence_ids`, which mark image tokens."""
    if not source.startswith("transformers.models."):
        return False
    try:
        return "block_sequence_ids" not in inspect.getsource(sys.modules[source])
    except OSError:  # installed without its sources
        return False


def says_causal(layer: nn.Module) -> bool:
    """In transformers 5.17, Kosmos-2's layer that pools an image wrongly says so."""
    is_pooler = type(layer).__name__ == "KosmosTextAttention" and not layer.is_decoder
    return getattr(layer, "is_causal", False) and not is_pooler


def packing_arguments(model: Any, call: Arguments) -> Arguments:
    """What to add to a packed call, for a model that would not tell its layers of the documents.

    A model that computes its own mask passes the offsets on, and so do its checkpointed layers. One
    with sparse attention also needs them to choose keys within each document.
    """
    shape, positions = token_shape(call), call.get("position_ids")
    if positions is None or shape is None or not can_read(positions):
        return {}
    if shape[0] != 1 or has_cache(call) or call.get("attention_mask") is not None:
        return {}
    needs_mask = model.config.model_type in _BUILDS_NO_MASK_UNLESS_GIVEN_ONE
    # A head may keep the offsets from its base model, which is the one that computes the mask.
    if model.base_model is not model or not (needs_mask or _computes_own_mask(model.config)):
        return {}
    documents = documents_of_call(call, (1, shape[1]))
    if documents is None:
        return {}
    added: Arguments = {"attention_mask": torch.ones_like(documents)} if needs_mask else {}
    if call.get("cu_seq_lens_q") is None:
        offsets = offsets_of_documents(documents, 1)
        added |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), offsets)
        added |= dict.fromkeys(("max_length_q", "max_length_k"), shape[1])
    return added


def set_block_indexers(model: nn.Module, is_ours: bool) -> None:
    """MiniMax M3's indexer takes the padding out of its blocks only for eager attention and SDPA.

    It gets a config of its own that names the first, and the layer then gives us a whole mask.
    """
    for layer in model.modules():
        indexer: Any = getattr(layer, "indexer", None)
        if hasattr(indexer, "topk_blocks") and hasattr(indexer, "config"):
            indexer.config = copy.copy(layer.config) if is_ours else layer.config
            if is_ours:
                indexer.config._attn_implementation_internal = "eager"


def _computes_own_mask(config: Any) -> bool:
    source = _source(config)
    is_composite = "text_config" in config.sub_configs  # its text model decides for itself
    if is_composite or not hasattr(source, "ALL_ATTENTION_FUNCTIONS"):
        return False
    has_rule = hasattr(source, "create_causal_mask") or hasattr(source, "create_bidirectional_mask")
    return not has_rule or hasattr(source, "create_compression_mask")


def _source(config: Any) -> Any:
    """The module that defines the config's models, if they are transformers' own."""
    name = type(config).__module__.replace(".configuration_", ".modeling_")
    return sys.modules.get(name) if name.startswith("transformers.models.") else None
