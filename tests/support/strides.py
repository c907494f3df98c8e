"""Ways to lay out a (B, N, H, d) tensor in memory."""


def transposed(empty, b, n, h, d):
    return empty(b, h, n, d).transpose(1, 2)


def sequence_first(empty, b, n, h, d):
    return empty(n, b, h, d).transpose(0, 1)


def sliced_from_qkv(empty, b, n, h, d):
    return empty(b, n, 3, h, d)[:, :, 1]


def every_other_channel(empty, b, n, h, d):
    return empty(b, n, h, 2 * d)[..., ::2]


def channels_before_heads(empty, b, n, h, d):
    return empty(b, n, d, h).transpose(2, 3)


def offset_by_one_element(empty, b, n, h, d):
    return empty(b * n * h * d + 1)[1:].view(b, n, h, d)


def rows_one_element_wider(empty, b, n, h, d):
    return empty(b, n, h, d + 1)[..., :d]


def rows_16_bytes_wider(empty, b, n, h, d):
    return empty(b, n, h, d + 8)[..., :d]


ALIGNED = (transposed, sequence_first, sliced_from_qkv, rows_16_bytes_wider)
UNALIGNED = (
    every_other_channel,
    channels_before_heads,
    offset_by_one_element,
    rows_one_element_wider,
)


def restride(family, x, arrangement):
    """The values of x in another arrangement, with NaN in all the gaps."""
    dense = x if x.ndim == 4 else x[None]
    view = arrangement(lambda *shape: family.empty(shape, x.dtype), *dense.shape).copy_(dense)
    return view if x.ndim == 4 else view[0]
