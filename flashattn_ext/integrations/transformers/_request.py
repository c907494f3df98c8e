"""The mask that a model asks for, and its values."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._documents import same_document
from ._rule import MaskFunction


@dataclass(frozen=True)
class Request:
    """The offsets are the positions of the first query and key in the whole sequence."""

    batch: int
    queries: int
    keys: int
    q_offset: int | Tensor  # a static cache's stays a tensor unless its value is needed
    kv_offset: int
    function: MaskFunction
    padding: Tensor | None  # (B, tokens), non-zero for the real ones
    use_vmap: bool
    device: torch.device
    documents: Tensor | None = None  # which the function may know nothing of
    suits_pages: bool = True  # whether the model's K and V are read as fast through a block table

    @property
    def first_query(self) -> int | Tensor:
        """Its position, as an index of the keys."""
        return self.q_offset - self.kv_offset

    def real_keys(self) -> Tensor | None:
        """bool (B, Nk). The slots of a static cache that lie past the padding mask are not real."""
        if self.padding is None:
            return None
        keep = self.padding[: self.batch, self.kv_offset : self.kv_offset + self.keys].bool()
        return pad(keep, (0, self.keys - keep.shape[1]))

    def evaluate(self) -> Tensor:
        """bool (B, 1, Nq, Nk), expanded along the axes that it does not depend on."""
        from transformers.masking_utils import sdpa_mask

        visible: Tensor = sdpa_mask(
            batch_size=self.batch,
            q_length=self.queries,
            kv_length=self.keys,
            q_offset=self.q_offset,
            kv_offset=self.kv_offset,
            mask_function=self.function,
            attention_mask=None if self.padding is None else self.padding.bool(),
            allow_is_causal_skip=False,
            use_vmap=self.use_vmap,
            device=self.device,
        )
        if self.documents is None:
            return visible
        return visible & same_document(self.documents, self.keys)
