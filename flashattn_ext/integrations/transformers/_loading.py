"""What happens when a model is loaded with our implementation, or switched to it."""

import functools
import sys
from typing import Any, NoReturn

from torch import nn

from ._calls import watch_calls
from ._errors import unsupported


def watch_loading(model_base: Any, name: str) -> None:
    """Wraps the method in which each model and submodel accepts its attention implementation.

    transformers has no hook for this moment. Models with another implementation are left alone.
    """
    accept = model_base.get_correct_attn_implementation
    if getattr(accept, "watches", None) == name:
        return

    @functools.wraps(accept)
    def accept_and_watch(model: nn.Module, *args: Any, **kwargs: Any) -> str:
        implementation: str = accept(model, *args, **kwargs)
        if implementation == name:
            _refuse_layer_tables(model, name)
            for module in model.modules():  # a switch skips submodels that share the config
                if isinstance(module, model_base):
                    watch_calls(module)
        return implementation

    accept_and_watch.watches = name  # type: ignore[attr-defined]
    model_base.get_correct_attn_implementation = accept_and_watch


def _refuse_layer_tables(model: nn.Module, name: str) -> None:
    """Older models look their layer class up by implementation, and would raise a bare KeyError.

    The table itself refuses, rather than the model, because it may serve only a part of the model
    that was given another implementation.
    """
    for model_class in type(model).__mro__:
        source = getattr(sys.modules.get(model_class.__module__), "__dict__", {})
        for table_name, table in source.items():
            if table_name.endswith("ATTENTION_CLASSES") and isinstance(table, dict):
                table.setdefault(name, functools.partial(_refuse_layer, table_name))


def _refuse_layer(table_name: str, *_: Any, **__: Any) -> NoReturn:
    raise unsupported(
        f"The model takes its attention layers from {table_name}, which does not call "
        "transformers' AttentionInterface and so cannot use faext"
    )
