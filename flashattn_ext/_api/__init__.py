"""Layer 5: the public functions, which the package exports. Their docstrings are the reference.

Each attention function turns its arguments into a Problem, and hands that to _pytorch/route.py.
"""
