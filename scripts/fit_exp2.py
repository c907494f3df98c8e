"""Fits the polynomial of csrc/kernels/sm100/exp2.cuh, and prints its coefficients and its error.

It is the cubic p with p(0) = 1 whose largest relative error against 2^f on [0, 1] is least. With
p(0) = 1, whole exponents are exact. Remez's exchange finds it: make the error alternate with equal
size on a few points, move those to the error's peaks, and repeat.
"""

import torch
from torch import Tensor

DEGREE = 3
GRID = torch.linspace(0, 1, 2**16 + 1, dtype=torch.float64)


def terms(fractions: Tensor) -> Tensor:
    """What each coefficient, from that of f up, adds to p(f) / 2^f."""
    return fractions[:, None] ** torch.arange(1, DEGREE + 1) / fractions.exp2()[:, None]


def relative_error(coefficients: Tensor) -> Tensor:
    return terms(GRID) @ coefficients.double() + (-GRID).exp2() - 1


def levelled(points: Tensor) -> Tensor:
    """The coefficients whose errors at `points` are equal in size and alternate in sign."""
    signs = (-1.0) ** torch.arange(len(points))
    system = torch.column_stack([terms(points), signs])
    solution: Tensor = torch.linalg.solve(system, 1 - (-points).exp2())
    return solution[:DEGREE]


def peaks(error: Tensor) -> Tensor:
    """Where the error turns, and the interval's end."""
    slope = error.diff()
    return torch.cat([GRID[1:-1][slope[:-1] * slope[1:] < 0], GRID[-1:]])


def fit() -> Tensor:
    """As float32, from the coefficient of f up."""
    points = torch.linspace(0, 1, DEGREE + 2, dtype=torch.float64)[1:]
    for _ in range(10):
        points = peaks(relative_error(levelled(points)))
    return levelled(points).float()


if __name__ == "__main__":
    fitted = fit()
    print("{" + ", ".join(f"{value:.9g}f" for value in fitted.tolist()) + "}")
    print(f"largest relative error: {relative_error(fitted).abs().max():.3g}")
