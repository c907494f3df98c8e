"""The tolerance, and reports that say where a result exceeds it.

With `ref` from float64 attention on the same rounded inputs, `plain` from matmul, softmax, matmul
in the inputs' dtype, and `eps` that dtype's, the output and each gradient must meet

    max|x - ref| <= 2 * max|plain - ref| + eps * max|ref| + floor

and the LSE must lie within 1e-4 + 1e-5 * |ref|.
"""

import torch

FLOOR = {torch.float16: 1e-4, torch.bfloat16: 1e-4, torch.float32: 1e-5}

# Sequences with fewer queries or keys than this may add `rounded_output_allowance` to dq and dk.
SHORT = 16


def largest(x):
    """max|x| as a 0-d tensor; 0 if x is empty."""
    return x.abs().max() if x.numel() else x.new_zeros(())


def finite(x):
    """x with zeros in place of NaN and infinities."""
    return x.nan_to_num(0.0, 0.0, 0.0)


def bound(ref, plain, dtype):
    """The error allowed in the output or a gradient. If plain overflows, its term is dropped."""
    plain_error = finite(largest(plain.double() - ref))
    return 2 * plain_error + torch.finfo(dtype).eps * largest(finite(ref)) + FLOOR[dtype]


def lse_bound(ref):
    return 1e-4 + 1e-5 * finite(ref).abs()


def rounded_output_allowance(q, k, dout, out, scale):
    """Backward reads the rounded output. With few rows to average over, dq and dk show it."""
    magnitude = torch.maximum(largest(finite(q)), largest(finite(k))).double()
    row_norm = largest(finite(dout.double() * out).norm(dim=-1))
    return torch.finfo(q.dtype).eps * abs(scale) * magnitude * row_norm


def assert_within(**comparisons):
    """Checks every name=(actual, expected, bound), then raises once for all that fail.

    NaN and infinities must be exactly where `expected` has them. A pass synchronises once.
    """
    __tracebackhide__ = True
    bad = {}
    for name, (actual, expected, allowed) in comparisons.items():
        assert actual.shape == expected.shape, f"{name}: {actual.shape}, not {expected.shape}"
        same = (actual == expected) | (actual.isnan() & expected.isnan())
        bad[name] = ~(same | ((actual.double() - expected).abs() <= allowed))
    failed = dict(zip(bad, torch.stack([x.any() for x in bad.values()]).tolist(), strict=True))
    if any(failed.values()):
        lines = [_report(name, bad[name], *comparisons[name]) for name in bad if failed[name]]
        passed = [name for name in bad if not failed[name]]
        raise AssertionError("\n".join([*lines, f"passed: {', '.join(passed) or 'nothing'}"]))


def assert_equal(actual, expected, name="result"):
    """Exact equality. `expected` may be a number, or a tensor that broadcasts."""
    __tracebackhide__ = True
    if not torch.is_tensor(expected):
        expected = torch.full_like(actual, expected)
    assert_within(**{name: (actual, expected.expand_as(actual), 0.0)})


def assert_identical(actual, expected):
    """Two dicts of results hold exactly the same values."""
    __tracebackhide__ = True
    assert actual.keys() == expected.keys()
    assert_within(**{name: (actual[name], expected[name], 0.0) for name in expected})


def assert_rounds_to(actual, expected, name="out"):
    """For values known in closed form: the rule without plain attention's term."""
    __tracebackhide__ = True
    expected = torch.as_tensor(expected, dtype=torch.float64, device=actual.device)
    expected = expected.expand_as(actual)
    allowed = lse_bound(expected) if name == "lse" else bound(expected, expected, actual.dtype)
    assert_within(**{name: (actual, expected, allowed)})


def _report(name, bad, actual, expected, allowed):
    error = (actual.double() - expected).abs()
    badness = error.nan_to_num(nan=0.0).masked_fill(~bad, -1)
    worst = tuple(int(i) for i in torch.unravel_index(badness.argmax(), bad.shape))
    allowed = torch.as_tensor(allowed).expand(bad.shape)
    lines = [
        f"{name} {tuple(bad.shape)}: {int(bad.sum())} of {bad.numel()} elements are wrong; "
        f"{int(actual.isnan().sum())} NaN, {int(actual.isinf().sum())} inf, "
        f"{int((bad & (actual == 0)).sum())} wrongly zero",
        f"  error {float(error[worst]):.3g} against a bound of {float(allowed[worst]):.3g} "
        f"at {worst}: {float(actual[worst]):.6g}, expected {float(expected[worst]):.6g}",
    ]
    for axis, label in enumerate(_axis_labels(name, bad.ndim)):
        hit = bad.movedim(axis, 0).reshape(bad.shape[axis], -1).any(dim=1)
        lines.append(f"  {label}: {_ranges(hit.nonzero()[:, 0].tolist())}")
    return "\n".join(lines)


def _axis_labels(name, ndim):
    labels = {
        "lse": ("batch", "heads", "rows"),
        "dbias": ("batch", "heads", "queries", "keys"),
    }.get(name, ("batch", "rows", "heads", "columns"))
    if len(labels) - ndim in (0, 1):
        return labels[-ndim:]
    return [f"axis {axis}" for axis in range(ndim)]


def _ranges(indices, limit=12):
    """[0, 1, 2, 7] -> '0-2, 7'."""
    runs = []
    for index in indices:
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    words = [f"{first}-{last}" if last > first else str(first) for first, last in runs]
    if len(words) > limit:
        words[limit - 1 : -1] = [f"({len(words) - limit} more)"]
    return ", ".join(words)
