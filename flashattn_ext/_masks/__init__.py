"""Layer 4: `BlockMask`, and the way from a call's attn_mask and attn_bias into its Problem.

block_mask.py   the class, its constructors and `create_block_mask`
arguments.py    checks a call's mask and bias, and sets the Problem's fields
build.py        turns a rule into blocks and patterns, a chunk at a time
mask_mod.py     evaluates a `mask_mod` as FlexAttention does
flex.py         reads FlexAttention's BlockMask
summary.py      the sparsity of a mask, and its picture
"""
