"""Layer 1: what an attention call is. Nothing here computes attention.

problem.py    `Problem`, the one description of a call that every other layer takes
describe.py   from a public function's arguments to a Problem, with scalars.py for the numbers
validate.py   the shapes and dtypes that a Problem may have
overlap.py    which of a call's tensors may share memory, with footprint.py for the arithmetic
families.py   the families of kernels, and the variable that forces one
"""
