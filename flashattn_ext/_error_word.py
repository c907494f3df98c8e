"""How a kernel reports a bad value in an index tensor, without the host waiting for it.

The kernel stores a code in one int32 of pinned host memory, which every GPU can write and the host
can read at any time. The word is never freed, because captured CUDA graphs hold its address.
"""

import ctypes
import threading

import torch

from . import _extension

DESCALE_IS_SHORT = 10  # of fae_index_error


class _ErrorWord:
    def __init__(self) -> None:
        # torch's pinned allocator is safe under graph capture. The host clears the word below, so
        # that creating it queues no work, which a capture would record.
        self._memory = torch.empty(1, dtype=torch.int32, device="cpu", pin_memory=True)
        self.address = self._memory.data_ptr()
        self.cell = ctypes.c_int32.from_address(self.address)
        self.cell.value = 0
        self.devices: set[int] = set()


_word: _ErrorWord | None = None
_creating = threading.Lock()


def address(device_index: int) -> int:
    """Where kernels on this device report."""
    global _word
    if _word is None:
        with _creating:
            _word = _word or _ErrorWord()
    _word.devices.add(device_index)
    return _word.address


def raise_if_set() -> None:
    if _word is not None and (code := _word.cell.value):
        _word.cell.value = 0
        message = _extension.load().index_error_message(code)
        if code == DESCALE_IS_SHORT:
            message += " With fp8=True or quantize_fp8, raise max_seqlen_q and max_seqlen_k."
        raise ValueError(f"An earlier attention call on the GPU met a bad index: {message}")


def check_errors() -> None:
    """Waits for the GPU, and raises if an attention call met a bad value in an index tensor.

    Calls on the GPU never synchronise, so they cannot raise at once for a bad value inside
    offsets, lengths or a cache's tables, or for a cache that is full. They give NaN in the rows
    concerned, and the error is raised by a later forward call or by this function, whichever finds
    it first. It is raised once.

    Raises:
        ValueError: naming the argument that held the bad value.
    """
    if _word is not None:
        for device_index in tuple(_word.devices):
            torch.cuda.synchronize(device_index)
        raise_if_set()
