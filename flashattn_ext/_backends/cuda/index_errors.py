"""How a kernel reports a bad value in an index tensor, without the host waiting for it.

The kernel stores a code in one int32 of pinned host memory, which every GPU can write and the host
can read at any time. Each thread has a word of its own, so that its faults stay out of the others'
calls. No word is freed or reused, because a queued kernel or a CUDA graph may hold its address.
"""

import ctypes
import threading
import weakref
from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import Tensor

from . import extension

DESCALE_IS_SHORT = 10  # of fae_index_error

_WORDS_PER_BLOCK = 1024
_WORD_BYTES = 4


def _pinned_block() -> Tensor:
    """torch's pinned allocator is safe under graph capture."""
    return torch.empty(_WORDS_PER_BLOCK, dtype=torch.int32, device="cpu", pin_memory=True)


class _Own(threading.local):
    word: ctypes.c_int32 | None = None


class _Words:
    """The first word serves all CUDA graphs, since any thread may replay one."""

    def __init__(self) -> None:
        self.own = _Own()
        self.devices: set[int] = set()
        self.lock = threading.Lock()
        self.blocks: list[Tensor] = []
        self._count = 0
        self._owners = weakref.WeakValueDictionary[int, threading.Thread]()

    def claim(self) -> ctypes.c_int32:
        """A new word for this thread."""
        with self.lock:
            if self._count % _WORDS_PER_BLOCK == 0:
                block = _pinned_block()
                # The host clears the block, since a graph capture would record a queued fill.
                ctypes.memset(block.data_ptr(), 0, block.nbytes)
                self.blocks.append(block)
            index = max(self._count, 1)
            self._count = index + 1
            address = self.blocks[-1].data_ptr() + index % _WORDS_PER_BLOCK * _WORD_BYTES
            self._owners[address] = threading.current_thread()
        return ctypes.c_int32.from_address(address)

    def set_and_unowned(self) -> Iterator[ctypes.c_int32]:
        """The words that hold a code and belong to the graphs, or to a thread that has ended."""
        for block in self.blocks:
            for index in block.numpy().nonzero()[0].tolist():
                address = block.data_ptr() + index * _WORD_BYTES
                owner = self._owners.get(address)
                if owner is None or not owner.is_alive():
                    yield ctypes.c_int32.from_address(address)


_words = _Words()


def address(device_index: int) -> int:
    """The address of the error word for the call that is being made, or 0 for none."""
    # Autograd runs the backward passes of all threads in one of its own. Its calls have the indices
    # of earlier forward calls, which have reported to the right thread.
    if torch._C._current_graph_task_id() != -1:
        return 0
    own = _words.own
    if own.word is None:
        own.word = _words.claim()
    _words.devices.add(device_index)
    if torch._C._cuda_isCurrentStreamCapturing():
        return _words.blocks[0].data_ptr()
    return ctypes.addressof(own.word)


def raise_if_set() -> None:
    word = _words.own.word
    if word is not None and word.value:
        _clear_and_raise(word)


def _clear_and_raise(word: ctypes.c_int32) -> NoReturn:
    code, word.value = word.value, 0
    message = extension.load().index_error_message(code)
    if code == DESCALE_IS_SHORT:
        message += " With fp8=True or quantize_fp8, raise max_seqlen_q and max_seqlen_k."
    raise ValueError(f"An earlier attention call on the GPU met a bad index: {message}")


def check_errors() -> None:
    """Waits for the GPU, and raises if an attention call met a bad value in an index tensor.

    Calls on the GPU never synchronise, so they cannot raise at once for a bad value inside
    offsets, lengths or a cache's tables, or for a cache that is full. They give NaN in the rows
    concerned. The error is raised once, in the thread that made the call: by a later forward call
    or by this function, whichever finds it first.

    An error in the replay of a CUDA graph, or of a thread that has ended, is raised only by this
    function, in any thread.

    Raises:
        ValueError: naming the argument that held the bad value.
    """
    for device_index in tuple(_words.devices):
        torch.cuda.synchronize(device_index)
    raise_if_set()
    with _words.lock:
        for word in _words.set_and_unowned():
            _clear_and_raise(word)
