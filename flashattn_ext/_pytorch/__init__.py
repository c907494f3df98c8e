"""Layer 3: makes the backends part of PyTorch.

route.py        sends a call to an op, through autograd, or straight to a backend
ops.py          the `torch.library` ops, which torch.compile and torch.export record
autograd.py     the derivative, for eager calls and for the ops
transforms.py   the ops under torch.func; vmap.py makes one call of a vmap's samples
dtensor.py      divides a call on DTensors among the ranks
axes.py         where each tensor has its sequences and heads, for those two
flops.py        the ops' formulas for FlopCounterMode
"""

from . import flops as flops
from . import transforms as transforms
