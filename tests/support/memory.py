"""How much GPU memory a call takes, and how much it may."""

import torch

from flashattn_ext import attention_backward, attention_forward

FIXED_BYTES = 64 << 20


def backward_allowance(q):
    """One fp32 copy of dq, two fp32 statistics for each row, and the fixed amount."""
    return 4 * q.numel() + 8 * q[..., 0].numel() + FIXED_BYTES


def extra_gpu_bytes(function):
    """What `function` holds at its peak beyond the tensors it returns, and those tensors."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = function()
    returned = sum(x.nbytes for x in results if x is not None)
    return torch.cuda.max_memory_allocated() - before - returned, results


def extra_bytes_of_each_pass(call):
    forward, (out, lse, _) = extra_gpu_bytes(lambda: attention_forward(*call.qkv, **call.options))
    backward, _ = extra_gpu_bytes(
        lambda: attention_backward(call.dout, *call.qkv, out, lse, **call.options)
    )
    return forward, backward
