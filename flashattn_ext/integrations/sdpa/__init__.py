"""Two ways to put our kernels behind `torch.nn.functional.scaled_dot_product_attention` (SDPA).

`enable` takes every call that we can serve. `register` offers us as torch's flash backend, and
leaves the choice of a backend to torch.

_switch.py     `enable`: what it replaces in torch, and how that is undone
_calls.py      the replacements, each of which serves a call or passes it on
_multihead.py  the replacement for the fast path of nn.MultiheadAttention
_reasons.py    why a call stays with torch
_handle.py     what `enable` returns, and its counts
_flash_ops.py  `register`
"""

from ._flash_ops import NAME, register
from ._handle import Handle
from ._switch import enable

__all__ = ["NAME", "Handle", "enable", "register"]
