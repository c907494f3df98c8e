"""Our attention in Hugging Face transformers: `register()`, then `attn_implementation="faext"`.

A forward pass reaches this package at three points:

    the model is called    _calls.py       notes whether the batch is packed
    it builds its mask     _mask.py        reads the mask's rule and chooses a layout, once
    each layer attends     _attention.py   runs that layout
"""

from ._attention import attention
from ._batching import serve_continuous_batching
from ._loading import watch_loading
from ._mask import prepare_mask

__all__ = ["NAME", "register"]

NAME = "faext"  # transformers sends any name that contains "flash" to its own kernel loader
OLDEST = (5, 17)


def register() -> None:
    """Lets models be loaded with, or switched to, `attn_implementation="faext"`."""
    import transformers

    if tuple(int(part) for part in transformers.__version__.split(".")[:2]) < OLDEST:
        raise ImportError(
            f"flashattn_ext needs transformers {OLDEST[0]}.{OLDEST[1]} or newer, but "
            f"{transformers.__version__} is installed. Upgrade it with "
            "`pip install --upgrade transformers`."
        )
    transformers.AttentionInterface.register(NAME, attention)
    # Without a mask function of the same name, every mask would silently arrive as None.
    transformers.AttentionMaskInterface.register(NAME, prepare_mask)
    watch_loading(transformers.PreTrainedModel, NAME)
    serve_continuous_batching(NAME)
