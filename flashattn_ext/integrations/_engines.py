"""What the adapters for serving engines share."""

import os
from typing import Any

_OFF = ("", "0", "false", "no", "n", "off")


def is_switched_on(variable: str) -> bool:
    """An engine hands its modes to its workers in environment variables."""
    return os.environ.get(variable, "").lower() not in _OFF


def refuse(**options: Any) -> None:
    """Engines pass every keyword that their own kernels have, and None for those out of use."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(
                f"{name} is given, but flashattn_ext has no such feature. Leave it None, or use "
                "the engine's own attention for this model."
            )
