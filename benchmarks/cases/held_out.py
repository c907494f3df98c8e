"""Held-out shapes: no tile size was tuned for them, and cuDNN can run them too.

If our ratio to cuDNN were much lower here than in the main suites, the kernels would be overfitted
to the benchmark. The command line calls this suite "off-board".
"""

from .problem import Problem

# Batch, tokens, heads, KV heads, head size, causal.
_FORWARD = (
    (1, 777, 32, 8, 128, True),
    (1, 2500, 28, 4, 128, True),
    (1, 6000, 40, 40, 128, True),
    (1, 20000, 8, 1, 128, True),
    (1, 4429, 24, 24, 64, False),
    (1, 4608, 24, 24, 128, False),
    (1, 3000, 32, 32, 80, True),
    (1, 5000, 32, 32, 96, True),
    (1, 7000, 16, 8, 256, True),
    (2, 1500, 20, 20, 64, False),
    (3, 3333, 14, 2, 64, True),
    (4, 1025, 64, 8, 128, True),
    (4, 2049, 32, 32, 96, False),
    (5, 1900, 8, 4, 256, False),
    (6, 2047, 12, 2, 128, True),
    (7, 900, 25, 25, 64, True),
    (16, 1370, 16, 16, 80, False),
    (32, 577, 16, 16, 64, False),
    (48, 300, 32, 8, 128, True),
    (64, 257, 16, 16, 80, False),
)
_TRAIN = (
    (1, 3000, 28, 4, 128, True),
    (1, 10000, 12, 12, 128, False),
    (1, 6000, 32, 32, 96, True),
    (2, 2500, 32, 32, 80, True),
    (3, 5000, 14, 2, 64, True),
    (4, 1500, 20, 20, 64, False),
    (6, 2047, 40, 8, 128, True),
    (12, 1025, 16, 16, 96, False),
    (24, 700, 25, 25, 64, True),
    (32, 257, 16, 16, 80, False),
)


def problems() -> dict[str, Problem]:
    named = {}
    for step, shapes in (("forward", _FORWARD), ("train", _TRAIN)):
        for batch, length, heads, kv_heads, head_dim, causal in shapes:
            mask = "causal" if causal else "full"
            name = f"{step} {batch}x{length} {heads}/{kv_heads} d{head_dim} {mask}"
            named[name] = Problem(
                (length,) * batch,
                heads,
                kv_heads,
                head_dim,
                causal=causal,
                backward=step == "train",
            )
    return named
