"""What happens when a model is loaded with our implementation, or switched to it."""

import functools
import inspect
import sys
import traceback
import warnings
from typing import Any

from torch import nn

from ._calls import Arguments, begin_call, end_call, named_arguments
from ._models import calls_interface, has_no_blocks, packing_arguments, set_block_indexers


def watch_loading(model_base: Any, name: str) -> None:
    """Wraps the methods in which a model accepts its attention implementation, and is completed.

    transformers has no hook for either moment.
    """
    accept, complete = model_base.get_correct_attn_implementation, model_base.post_init
    if getattr(accept, "watches", None) == name:
        return

    @functools.wraps(accept)
    def accept_and_watch(model: nn.Module, *args: Any, **kwargs: Any) -> str:
        implementation: str = accept(model, *args, **kwargs)
        set_block_indexers(model, implementation == name)
        if implementation == name:
            _extend_layer_tables(model, name)
            for module in model.modules():  # a switch skips submodels that share the config
                if isinstance(module, model_base):
                    _watch_calls(module)
            if next(model.children(), None) is not None:  # a switch, as the layers are built
                _warn_if_idle(model, name)
        return implementation

    @functools.wraps(complete)
    def complete_and_check(model: Any, *args: Any, **kwargs: Any) -> None:
        complete(model, *args, **kwargs)
        if model.config._attn_implementation == name:
            set_block_indexers(model, True)
            _warn_if_idle(model, name)

    accept_and_watch.watches = name  # type: ignore[attr-defined]
    model_base.get_correct_attn_implementation = accept_and_watch
    model_base.post_init = complete_and_check


def _watch_calls(model: Any) -> None:
    # Dynamo could not find that out during a call.
    model._faext_has_no_blocks = has_no_blocks(type(model).__module__)
    if _enter not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_enter, with_kwargs=True)
        model.register_forward_hook(end_call, always_call=True)


def _enter(model: Any, args: tuple[Any, ...], kwargs: Arguments) -> tuple[Any, Arguments]:
    call = named_arguments(model, args, kwargs)
    if added := packing_arguments(model, call):
        parameters = inspect.signature(model.forward).parameters.values()
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            args, kwargs = (), call | added
            call = kwargs
    return args, begin_call(model, call, kwargs)


def _extend_layer_tables(model: nn.Module, name: str) -> None:
    """Older models look a layer class up by implementation, and would raise a bare KeyError.

    Such a layer has attention code of its own. Other parts of the model may still call us.
    """
    for model_class in type(model).__mro__:
        source = getattr(sys.modules.get(model_class.__module__), "__dict__", {})
        for table_name, table in source.items():
            is_table = table_name.endswith("ATTENTION_CLASSES") and isinstance(table, dict)
            if is_table and "eager" in table:
                table.setdefault(name, table.get("sdpa", table["eager"]))


def _warn_if_idle(model: nn.Module, name: str) -> None:
    if not _is_part_of_another(model) and not calls_interface(model):
        warnings.warn(
            f'{type(model).__name__} never calls "{name}": none of its layers uses transformers\' '
            "AttentionInterface, so it runs its own code. If that calls "
            'scaled_dot_product_attention, load it with attn_implementation="sdpa", and call '
            "flashattn_ext.integrations.sdpa.enable().",
            stacklevel=4,
        )


def _is_part_of_another(model: nn.Module) -> bool:
    """Whether another model is building or switching it. Only the stack of calls can tell."""
    from transformers import PreTrainedModel

    frames = (frame for frame, _ in traceback.walk_stack(None))
    methods = (x for x in frames if x.f_code.co_name in ("__init__", "set_attn_implementation"))
    owners = (frame.f_locals.get("self") for frame in methods)
    return any(isinstance(owner, PreTrainedModel) and owner is not model for owner in owners)
