"""The object that travels from a model to its layers in place of a (B, 1, Nq, Nk) mask."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ._layouts import Layout
from ._request import Request


class PreparedMask:
    """A layout for our layers, and eager attention's additive mask for all other code.

    Some models compute with their mask: to choose keys, to add a bias, or in a layer with attention
    code of its own. Only then is the dense mask built. What they derive from it is a plain tensor.
    """

    ndim = 4

    def __init__(
        self, request: Request, layout: Layout, dtype: torch.dtype, may_be_packed: bool
    ) -> None:
        self.request = request
        self.layout = layout
        self.may_be_packed = may_be_packed  # True leaves the question to the first layer
        self.shape = torch.Size((request.batch, 1, request.queries, request.keys))
        self.dtype = dtype
        self.device = request.device
        self._dense: Tensor | None = None

    def dense(self) -> Tensor:
        if self._dense is None:
            with torch.inference_mode(False):  # an inference tensor does not count its edits
                hidden = ~self.request.evaluate().to(self.device)
                zeros = torch.zeros(hidden.shape, dtype=self.dtype, device=self.device)
                self._dense = zeros.masked_fill(hidden, torch.finfo(self.dtype).min)
        return self._dense

    def was_edited(self) -> bool:
        """Whether the model may have written into the dense mask, which the layout would miss."""
        if self._dense is None:
            return False
        return torch.compiler.is_compiling() or self._dense._version > 0

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "PreparedMask":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "PreparedMask | Tensor":
        """A model that is spread over several GPUs moves the mask to each layer's."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if not target.is_floating_point() or self.was_edited():
            return self.dense().to(*args, **kwargs)
        if (target.dtype, target.device) == (self.dtype, self.device):
            return self
        moved = copy.copy(self)
        moved.dtype, moved.device, moved._dense = target.dtype, target.device, None
        return moved

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_dense(operator: str) -> Callable[..., Any]:
    return lambda mask, *args: getattr(mask.dense(), operator)(*args)


# Python looks operators up on the class, so `__getattr__` never sees them.
_ARITHMETIC = ("add", "sub", "mul", "truediv", "and", "or")
_OTHERS = ("getitem", "setitem", "neg", "invert", "eq", "ne", "lt", "le", "gt", "ge")
for _name in (*_OTHERS, *(side + name for name in _ARITHMETIC for side in ("", "r", "i"))):
    setattr(PreparedMask, f"__{_name}__", _on_dense(f"__{_name}__"))
