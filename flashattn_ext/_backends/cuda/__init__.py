"""The Python side of the CUDA kernels.

launch.py         aligns the tensors, and calls the binding
masks.py          lays out attn_mask and attn_bias for the kernels
extension.py      loads the binding, which is built from csrc/python
index_errors.py   raises the errors that kernels find in index tensors
sm100_gate.py     decides whether a Blackwell GPU gets the sm100 kernels
"""
