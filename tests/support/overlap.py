"""Random views of one buffer, and the bytes that they cover, counted one by one."""

import itertools

import torch


def random_view(rng, buffer):
    """Small strides and offsets make views collide and interleave often. `buffer` is uint8."""
    shape = [rng.choice((0, *[1, 2, 3, 4] * 9)) for _ in range(rng.randint(1, 4))]
    strides = [rng.choice((0, 1, 1, 2, 3, 4, 5, 8, 12, 16, 23, 40)) for _ in shape]
    elements = buffer.view(rng.choice((torch.bfloat16, torch.float32)))
    return elements.as_strided(shape, strides, rng.randint(0, 12))


def bytes_of(view):
    """With repeats, if the view overlaps itself."""
    steps = [[i * s for i in range(n)] for n, s in zip(view.shape, view.stride(), strict=True)]
    starts = [view.data_ptr() + sum(x) * view.itemsize for x in itertools.product(*steps)]
    return [start + byte for start in starts for byte in range(view.itemsize)]
