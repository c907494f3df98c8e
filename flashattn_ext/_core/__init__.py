"""Layer 1: what an attention call is. Nothing here computes attention.

problem.py    `Problem`, the one description of a call that every other layer takes, and `Options`
describe.py   from a public function's arguments to a Problem
options.py    shows the keyword-only options in signatures, and checks them by their types
scalars.py    reads numbers, flags and pairs, which may also come as tensors or numpy values
validate.py   the shapes and dtypes that a Problem may have
masks.py      the same for attn_mask and attn_bias, and the calls that take them
overlap.py    which of a call's tensors may share memory, with footprint.py for the arithmetic
families.py   which architecture's kernels run a call, and the variable that forces the choice
"""
