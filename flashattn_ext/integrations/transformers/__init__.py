"""Our attention in Hugging Face transformers: `register()`, then `attn_implementation="faext"`."""

from ._attention import attention
from ._mask import padding_mask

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
    # Without a mask function of the same name, padding would silently arrive as None.
    transformers.AttentionMaskInterface.register(NAME, padding_mask)
