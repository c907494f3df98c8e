"""Where each tensor of a call has its sequences and its heads.

Sequences are independent of each other, and so are heads. vmap.py therefore joins several calls
along these axes, and dtensor.py divides one call along them.
"""

from torch import Tensor

from .._core.problem import Problem

BATCH, HEADS = 0, 1

# Axes count from the last, as in broadcasting. None means that all sequences, or all heads, share
# the tensor. A call with a tensor that is not listed is neither joined nor divided.
AXES: dict[str, tuple[int | None, int | None]] = {
    **dict.fromkeys(("q", "k", "v", "qv", "out", "dout"), (-4, -2)),
    **dict.fromkeys(("lse", "dlse"), (-3, -2)),
    **dict.fromkeys(("attn_mask", "attn_bias", "mask_blocks"), (-4, -3)),
    **dict.fromkeys(("seqused_q", "seqused_k"), (-1, None)),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "mask_patterns"), (None, None)),
    "mask_ranges": (-3, None),
    "sinks": (None, -1),
    "alibi_slopes": (-2, -1),
}
_BROADCASTING = ("attn_mask", "attn_bias", "mask_blocks", "mask_ranges")


def own_axis(name: str, shape: tuple[int, ...], kind: int) -> int | None:
    """The tensor's axis of BATCH or HEADS, or None if one entry serves all of them."""
    axis = AXES[name][kind]
    if axis is None or len(shape) < -axis or (name in _BROADCASTING and shape[axis] == 1):
        return None
    return axis


def given_tensors(problem: Problem) -> dict[str, Tensor]:
    """By the names of their fields."""
    fields = zip(Problem._fields, problem, strict=True)
    return {name: value for name, value in fields if isinstance(value, Tensor)}
