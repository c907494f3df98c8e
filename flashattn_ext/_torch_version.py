"""Refuses, on import, a torch that lacks the DLPack exchange API which the binding relies on."""

import torch

OLDEST = (2, 11)

if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST:
    raise ImportError(
        f"flashattn_ext needs torch {OLDEST[0]}.{OLDEST[1]} or newer, but torch "
        f"{torch.__version__} is installed. Upgrade it with `pip install --upgrade torch`."
    )
