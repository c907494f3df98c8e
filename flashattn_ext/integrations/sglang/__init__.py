"""A plugin that runs SGLang's attention on flashattn_ext. docs/sglang.md says how to turn it on."""

import os

__all__ = ["register"]


def register() -> None:
    """The entry point. SGLang calls that of every installed plugin, in each of its processes.

    Does nothing unless FLASHATTN_EXT_SGLANG is 1.
    """
    switch = os.environ.get("FLASHATTN_EXT_SGLANG", "")
    if switch in ("", "0"):
        return
    # SGLang only logs an Exception from a plugin, and then serves on its own kernels. It does not
    # catch SystemExit.
    if switch != "1":
        raise SystemExit(f"FLASHATTN_EXT_SGLANG is {switch!r}. Set it to 1, or to 0.")
    try:
        from ._install import install

        install()
    except Exception as error:
        raise SystemExit(
            f"FLASHATTN_EXT_SGLANG is 1, but the plugin cannot start: {error} "
            "To run on SGLang's own kernels, unset the variable."
        ) from error
