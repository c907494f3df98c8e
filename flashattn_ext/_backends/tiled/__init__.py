"""The kernels' algorithm in PyTorch operations: every feature, on any device, in O(N) memory.

Start with forward.py, then backward.py. Both walk the tiles that mask.py picks, within the
sequences that geometry.py finds, and take each tile's scores from scores.py. operands.py reads q,
k and v, through cache.py where they are a KV cache, and append.py writes to one. quantize.py
turns them into e4m3, after key_mean.py.
"""

from .append import append
from .backward import backward
from .forward import forward
from .key_mean import take_key_mean_off
from .mask import tile_size
from .probs import probs
from .quantize import quantize

__all__ = ["append", "backward", "forward", "probs", "quantize", "take_key_mean_off", "tile_size"]
