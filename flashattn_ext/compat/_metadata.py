"""Makes `importlib.metadata` report flash-attn as installed. Libraries ask before they import."""

import re
from collections.abc import Iterator
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from typing import Any

NAME = "flash-attn"
VERSION = "2.8.3"  # Transformer Engine refuses later ones

_FILES = {
    "METADATA": (
        f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {VERSION}\n"
        "Summary: FlashAttention's interface, provided by flashattn_ext\n"
    ),
    "top_level.txt": "flash_attn\nflash_attn_2_cuda\n",
}


class Alias(Distribution):
    def read_text(self, filename: str) -> str | None:
        return _FILES.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path


class Finder(DistributionFinder):
    def find_spec(self, *_: Any, **__: Any) -> None:
        """The modules are in `sys.modules` already."""

    def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
        wanted = getattr(context, "name", None)
        if wanted is None or re.sub(r"[-_.]+", "-", wanted).lower() == NAME:
            yield Alias()
