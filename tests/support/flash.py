"""A second tolerance, relative to torch's flash backend, which needs a GPU.

For out, dq, dk and dv, the RMS error against float64 is at most 1.15 times that of torch's flash
backend, plus 1e-5. The first rule (accuracy.py) misses what this one finds, because plain attention
in 16 bits is itself poor on the scores of real models. Heads over 256, which the flash backend
lacks, are held to the efficient one.
"""

from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention


def flash(q, k, v, causal=False, num_splits=0):
    """`num_splits` concerns only our kernels."""
    is_wide = q.shape[-1] > 256
    if is_wide:  # the efficient backend has no grouped heads
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION if is_wide else SDPBackend.FLASH_ATTENTION):
        out = scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal, enable_gqa=not is_wide
        )
    return out.transpose(1, 2), out.new_empty(0)


def assert_as_accurate_as_flash(call, ours=None):
    __tracebackhide__ = True
    ours = call.run() if ours is None else ours
    backward = "dq" in ours
    exact, theirs = call.expected(backward), call.differentiate(flash, backward)
    errors = {
        name: [float((x[name] - exact[name]).square().mean().sqrt()) for x in (ours, theirs)]
        for name in ours.keys() - {"lse"}
    }
    worse = {name: pair for name, pair in errors.items() if not pair[0] <= 1.15 * pair[1] + 1e-5}
    assert not worse, f"our RMS error, and flash's: {worse}"
