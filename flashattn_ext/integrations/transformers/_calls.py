"""The arguments of the model call that is in progress.

They are the one place that always tells whether a batch is packed. transformers leaves packing out
of the mask's rule whenever there is a cache, and many models never hand `position_ids` to their
mask or their layers.
"""

import inspect
import threading
from typing import Any

from torch import Tensor, nn

Arguments = dict[str, Any]

_TOKEN_INPUTS = ("input_ids", "inputs_embeds")
_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k")


class _Calls(threading.local):
    def __init__(self) -> None:
        # A model calls its submodels, so calls nest. Each entry has the id of its model.
        self.stack: list[tuple[int, Arguments, bool]] = []


_calls = _Calls()


def innermost_call() -> Arguments | None:
    """None if `forward` was called directly, which skips a module's hooks."""
    return _calls.stack[-1][1] if _calls.stack else None


def is_in_text_model() -> bool:
    """Whether the innermost model is known to let no block of tokens attend both ways."""
    return _calls.stack[-1][2] if _calls.stack else False


def token_shape(call: Arguments) -> tuple[int, ...] | None:
    """(batch, seqlen) of the call's text. None for a model of images or of sound."""
    # RT-DETR's `inputs_embeds` is a list of feature maps.
    shapes = [call[name].shape[:2] for name in _TOKEN_INPUTS if isinstance(call.get(name), Tensor)]
    return tuple(shapes[0]) if shapes else None


def has_cache(call: Arguments) -> bool:
    return call.get("past_key_values") is not None or call.get("cache") is not None


def named_arguments(model: Any, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    names = inspect.signature(model.forward).parameters if args else ()
    return dict(zip(names, args, strict=False)) | kwargs


def begin_call(model: nn.Module, call: Arguments, kwargs: Arguments) -> Arguments:
    """Returns the keywords that the model is to get."""
    end_call(model)  # a KeyboardInterrupt skips the hooks that end a call
    if _calls.stack and token_shape(call) is None:
        # A model passes its keywords on to its vision tower too, but the offsets count text.
        kwargs = {name: value for name, value in kwargs.items() if name not in _OFFSETS}
    _calls.stack.append((id(model), call, getattr(model, "_faext_has_no_blocks", False)))
    return kwargs


def end_call(model: nn.Module, *_: Any) -> None:
    """Ends the model's call, if it has one, and those of its submodels."""
    models = [entry[0] for entry in _calls.stack]
    if id(model) in models:
        del _calls.stack[models.index(id(model)) :]
