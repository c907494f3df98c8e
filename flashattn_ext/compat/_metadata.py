"""Makes `importlib.metadata` report FlashAttention as installed, as libraries ask it first."""

import re
from collections.abc import Iterator, Sequence
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from typing import Any


class Alias(Distribution):
    def __init__(self, project: str, number: str, modules: Sequence[str]) -> None:
        self.project, self.number = project, number
        self._files = {
            "METADATA": (
                f"Metadata-Version: 2.1\nName: {project}\nVersion: {number}\n"
                "Summary: FlashAttention's interface, provided by flashattn_ext\n"
            ),
            "top_level.txt": "".join(f"{module}\n" for module in modules),
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path


# Transformer Engine and xformers refuse later versions.
VERSION_2 = Alias("flash-attn", "2.8.3", ("flash_attn", "flash_attn_2_cuda"))
VERSION_3 = Alias("flash-attn-3", "3.0.0", ("flash_attn_3", "flash_attn_interface"))


class Finder(DistributionFinder):
    def __init__(self, aliases: Sequence[Alias]) -> None:
        self._aliases = aliases

    def find_spec(self, *_: Any, **__: Any) -> None:
        """The modules are in `sys.modules` already."""

    def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
        wanted = getattr(context, "name", None)
        for alias in self._aliases:
            if wanted is None or re.sub(r"[-_.]+", "-", wanted).lower() == alias.project:
                yield alias
