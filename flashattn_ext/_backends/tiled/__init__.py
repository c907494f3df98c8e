"""The kernels' algorithm in PyTorch operations: every feature, on any device, in O(N) memory.

This is the place to learn the algorithm. Start with forward.py, then backward.py.

forward.py    the online softmax, which takes the keys a tile at a time
backward.py   the gradients, from tiles of P that are recomputed rather than stored
scores.py     one tile of S = Q K^T, with its scale, softcap, ALiBi, bias and mask; GQA
mask.py       which keys a query sees, and so which tiles can be skipped
attn_mask.py  reads the three forms of attn_mask, with patterns.py for the bits of one
geometry.py   where each sequence lies in a dense or varlen batch
operands.py   reads q, k and v, and applies the descales of e4m3
cache.py      finds keys in a KV cache, paged or not; append.py writes to one
sparse.py     gathers the keys that each token lists, for sparse_attention
merge.py      combines results over disjoint keys, and gives the gradients of that
dropout.py    the random mask; probs.py returns the whole of P, to test it
quantize.py   the quantiser to e4m3, which key_mean.py precedes under fp8=True
"""

from .append import append, write_slots
from .backward import backward
from .forward import forward
from .key_mean import take_key_mean_off
from .mask import tile_size
from .merge import merge, merge_gradients
from .patterns import pack_mask
from .probs import probs
from .quantize import quantize
from .sparse import sparse_forward

__all__ = [
    "append",
    "backward",
    "forward",
    "merge",
    "merge_gradients",
    "pack_mask",
    "probs",
    "quantize",
    "sparse_forward",
    "take_key_mean_off",
    "tile_size",
    "write_slots",
]
