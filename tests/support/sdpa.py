"""Holds a function with SDPA's arguments to the tolerance, against torch's math backend."""

import torch
from torch.nn import attention
from torch.nn.functional import scaled_dot_product_attention

from support import accuracy


def math_backend(*args, **kwargs):
    with attention.sdpa_kernel(attention.SDPBackend.MATH):
        return scaled_dot_product_attention(*args, **kwargs)


def results(function, tensors, dout, **options):
    """out, and the gradient of each tensor that requires one."""
    leaves = {name: x.detach().requires_grad_(x.requires_grad) for name, x in tensors.items()}
    out = function(**leaves, **options)
    wanted = {name: x for name, x in leaves.items() if x.requires_grad}
    grads = torch.autograd.grad(out, list(wanted.values()), dout) if wanted else ()
    return {"out": out.detach()} | {f"d{n}": x for n, x in zip(wanted, grads, strict=True)}


def expectation(tensors, reference=math_backend, **options):
    """A function that checks an implementation. The reference runs here, and not in it."""
    dtype = tensors["query"].dtype
    wide = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}
    with torch.no_grad():
        dout = torch.randn_like(reference(**wide, **options), dtype=dtype)
    exact = results(reference, wide, dout.double(), **options)
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # that is plain attention
    try:
        narrow = {name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors.items()}
        plain = results(reference, narrow, dout, **options)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)

    def bound(name):
        return 1e-11 if dtype == torch.float64 else accuracy.bound(exact[name], plain[name], dtype)

    def check(function):
        ours = results(function, tensors, dout, **options)
        assert ours["out"].dtype == dtype
        accuracy.assert_within(**{name: (ours[name], exact[name], bound(name)) for name in exact})

    return check


def inputs(query, key=None, value=None, dtype=torch.float64, device="cpu", grad=True):
    """Normal tensors of these shapes. Each shape defaults to the one before it."""
    shapes = {"query": query, "key": key or query, "value": value or key or query}
    like = {"dtype": dtype, "device": device, "requires_grad": grad}
    return {name: torch.randn(shape, **like) for name, shape in shapes.items()}


def on_jagged(function, q_lengths, k_lengths=None, device="cpu"):
    """`function` on nested views of packed (tokens, heads, channels), and the same one by one."""

    def offsets(lengths):
        return torch.tensor([0, *lengths], device=device).cumsum(0)

    q_offsets = offsets(q_lengths)
    k_offsets = q_offsets if k_lengths is None else offsets(k_lengths)

    def nested(query, key, value, **options):
        pairs = (query, q_offsets), (key, k_offsets), (value, k_offsets)
        qkv = [torch.nested.nested_tensor_from_jagged(*pair).transpose(1, 2) for pair in pairs]
        out = function(*qkv, **options)
        assert out.shape[:-1] == qkv[0].shape[:-1]
        return out.transpose(1, 2).values()

    def one_by_one(query, key, value, **options):
        keys = k_lengths or q_lengths
        sequences = zip(query.split(q_lengths), key.split(keys), value.split(keys), strict=True)
        outs = [math_backend(*(x.transpose(0, 1) for x in qkv), **options) for qkv in sequences]
        return torch.cat(outs, 1).transpose(0, 1)

    return nested, one_by_one
