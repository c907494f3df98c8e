"""Draws docs/masks.png and docs/biases.png from the examples of docs/masks.md. Needs matplotlib."""

import re
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

DOCS = Path(__file__).resolve().parents[1] / "docs"
# The title of each panel -> its variable in the examples.
MASKS = {
    "Documents": "documents",
    "Prefix LM": "prefix_lm",
    "Image tokens": "images",
    "Block-sparse video": "video",
    "Neighbourhood": "neighbourhood",
    "Key padding": "padding",
}
BIASES = {"T5": "t5", "Swin": "swin", "AlphaFold's pair bias": "pair_bias"}
PANEL_INCHES = 1.7


def run_examples() -> dict[str, Any]:
    torch.manual_seed(0)
    page = (DOCS / "masks.md").read_text(encoding="utf-8")
    names: dict[str, Any] = {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)), names)
    return names


def first_plane(value: Any) -> Tensor:
    """The values of the first sequence and head, for every query and key."""
    dense = value if isinstance(value, Tensor) else value.to_dense()
    keys = dense.shape[-1]
    return dense.detach().flatten(0, -3)[0].expand(keys, keys).float().cpu()


def draw(panels: dict[str, Tensor], file: str, **colours: Any) -> None:
    figure = Figure((PANEL_INCHES * len(panels), PANEL_INCHES + 0.2), layout="constrained")
    for index, (title, plane) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, len(panels), index, xticks=[], yticks=[])
        axes.imshow(plane.numpy(), **colours)
        axes.set_title(title, fontsize=10)
    figure.savefig(DOCS / file, dpi=110)


if __name__ == "__main__":
    examples = run_examples()
    masks, biases = (
        {title: first_plane(examples[name]) for title, name in group.items()}
        for group in (MASKS, BIASES)
    )
    draw(masks, "masks.png", cmap="Blues", vmin=0, vmax=1.2)
    draw(biases, "biases.png", cmap="RdBu", vmin=-2.5, vmax=2.5)
