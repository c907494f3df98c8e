"""Where the elements of a plain, fake or wrapper tensor lie, and whether two tensors share one."""

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

# An argument's name, a tensor that holds its elements, and the addresses where that tensor's
# storage begins and ends.
Storage = tuple[str, Tensor, int, int]

_ADDRESS_SPACE = 2**64


def storages_of(arguments: dict[str, Tensor | None]) -> list[Storage]:
    storages = []
    for name, tensor in arguments.items():
        if tensor is None:
            continue
        if type(tensor) is Tensor and not tensor.is_meta:
            storage = tensor.untyped_storage()
            begin = storage.data_ptr()
            storages.append((name, tensor, begin, begin + storage.nbytes()))
        else:
            storages += _storages_of_subclass(name, tensor)
    return storages


def _storages_of_subclass(name: str, tensor: Any) -> list[Storage]:
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, attribute) for attribute in tensor.__tensor_flatten__()[0]]
        return [each for x in inner if isinstance(x, Tensor) for each in storages_of({name: x})]
    if not (tensor.is_meta or tensor._python_dispatch):
        return storages_of({name: tensor.as_subclass(Tensor)})
    # A storage without memory has no address, so it gets an address space of its own.
    begin = tensor.untyped_storage()._cdata * _ADDRESS_SPACE
    return [(name, tensor, begin, begin + _ADDRESS_SPACE)]


class Footprint(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @staticmethod
    def of(storage: Storage) -> "Footprint | None":
        """None while tracing, if a size depends on data."""
        _, tensor, begin, _ = storage
        offset: Any = tensor.storage_offset()
        shape, strides = tuple(tensor.shape), tensor.stride()
        if type(tensor) is not Tensor:
            (offset,), shape, strides = (
                tuple(map(_example, x)) for x in ([offset], shape, strides)
            )
            if None in (offset, *shape, *strides):
                return None
        return Footprint(begin + offset * tensor.itemsize, shape, strides, tensor.itemsize)

    def overlaps(self, other: "Footprint") -> bool:
        return _overlap(other.address - self.address, self[1:], other[1:])

    def overlaps_itself(self) -> bool:
        return _overlaps_itself(self[1:])

    def is_same_view(self, other: "Footprint") -> bool:
        return self._replace(strides=()) == other._replace(strides=()) and all(
            size == 1 or ours == theirs
            for size, ours, theirs in zip(self.shape, self.strides, other.strides, strict=True)
        )

    def first_channel_in(self, whole: "Footprint") -> int | None:
        """c if this view is `whole[..., c : c + n]` for some c and n, and otherwise None."""
        if not (self.strides and self.strides[-1] == 1):
            return None
        first = (self.address - whole.address) // self.itemsize
        part = whole._replace(
            address=whole.address + first * self.itemsize, shape=(*whole.shape[:-1], self.shape[-1])
        )
        is_inside = self.is_same_view(part) and 0 <= first <= whole.shape[-1] - self.shape[-1]
        return first if is_inside else None

    def __str__(self) -> str:
        address = self.address % _ADDRESS_SPACE
        return f"address {address:#x}, shape {self.shape} and strides {self.strides}"


def _example(size: Any) -> Any:
    """A symbolic size's value in the traced call. int() would specialise the graph to it."""
    return size if isinstance(size, int) else size.node.hint


# A Footprint without its address. The answers below are cached, since a model asks the same few.
_Layout = tuple[Any, ...]


@functools.lru_cache(maxsize=1024)
def _overlap(distance: int, first: _Layout, second: _Layout) -> bool:
    """`distance` is from the first one's address to the second's."""
    start = abs(distance) + 1  # numpy takes the address 0 for none
    return bool(np.shares_memory(_array(start, *first), _array(start + distance, *second)))


@functools.lru_cache(maxsize=1024)
def _overlaps_itself(layout: _Layout) -> bool:
    """Whether two different indices have one address, as in an expanded tensor.

    Two such indices first differ along some axis. Subtracting the same from both makes one of them
    0 on that axis, so it is enough to compare slice 0 with the other slices, axis by axis.
    """
    array = _array(1, *layout)
    while array.ndim > 0 and array.size > 0:
        if np.shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def _array(address: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Any:
    """No memory is behind this array, so only its layout may be read."""
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": shape,
        "strides": tuple(stride * itemsize for stride in strides),
        "typestr": f"V{itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
