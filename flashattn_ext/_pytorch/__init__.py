"""Layer 3: makes the backends part of PyTorch.

route.py      sends a call to an op, through autograd, or straight to a backend
ops.py        the `torch.library` ops, which torch.compile and torch.export record
autograd.py   the derivative, for eager calls and for the ops
"""
