"""Buffers that expose stray reads, stray writes and elements that were never written.

Every byte starts as 0xFF, which is NaN in each float type and -1 in each integer type.
"""

import math
import os

import torch

from flashattn_ext._backends.cuda import launch

POISON = 0xFF

# compute-sanitizer sees an overrun only if it leaves the allocation, which is also why it is run
# without torch's caching allocator. Bands would hide from it the very accesses it looks for.
UNDER_SANITIZER = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1"
BAND_BYTES = 0 if UNDER_SANITIZER else 16384


class Guards:
    """Hands out poisoned tensors between two bands, and later checks that nothing else changed."""

    def __init__(self):
        self.fill = POISON  # the byte that tensors start with; bands always hold POISON
        self._buffers = []
        self._changes = []

    def allocate(self, shape, dtype, device):
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        size = math.prod(shape) * dtype.itemsize + 2 * BAND_BYTES
        buffer = torch.full((size,), POISON, dtype=torch.uint8, device=device)
        if self.fill != POISON:
            buffer[BAND_BYTES : size - BAND_BYTES] = self.fill
        if BAND_BYTES:
            self._buffers.append((f"{dtype} {shape}", buffer))
        # Unlike a slice, this is no view in autograd's eyes, just like a tensor from torch.empty.
        tensor = torch.empty(0, dtype=dtype, device=device)
        return tensor.set_(buffer.untyped_storage(), BAND_BYTES // dtype.itemsize, shape)

    def copy(self, x):
        return self.allocate(x.shape, x.dtype, x.device).copy_(x)

    def expect_unchanged(self, name, before, after):
        """Notes for `verify`, without synchronising, whether a call changed one of its inputs."""
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[
            before.element_size()
        ]
        changed = (before.view(bits) != after.view(bits)).any()
        self._changes.append((f"the input {name} was changed", changed))

    def verify(self):
        findings, self._changes = self._changes, []
        for name, buffer in self._buffers:
            for side, band in ("before", buffer[:BAND_BYTES]), ("after", buffer[-BAND_BYTES:]):
                findings.append((f"a write landed {side} the buffer {name}", band.min() != POISON))
        self._buffers = []

        faults = []
        for device in {flag.device for _, flag in findings}:
            local = [(text, flag) for text, flag in findings if flag.device == device]
            flags = torch.stack([flag for _, flag in local]).tolist()
            faults += [text for (text, _), flag in zip(local, flags, strict=True) if flag]
        assert not faults, "\n".join(faults)


def allocate_with(allocate, device, monkeypatch):
    """Makes the package take all memory from `allocate(shape, dtype, device)`.

    The binding names no device, and gets `device`. It asks only for contiguous tensors.
    """
    monkeypatch.setattr(launch, "allocate", allocate)
    monkeypatch.setattr(
        launch, "empty_strided", lambda shape, _, dtype: allocate(shape, dtype, device)
    )
