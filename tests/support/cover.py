"""Short lists of test cases that still put every two values together."""

import itertools
import random


def product(axes):
    """Every combination of the axes' values."""
    return list(itertools.product(*axes))


def pairwise(axes, seed=0):
    """Combinations in which each value of each axis meets each value of every other axis."""
    rng = random.Random(seed)

    def pairs(row):
        return itertools.combinations(enumerate(row), 2)

    missing = {
        ((a, i), (b, j))
        for a, b in itertools.combinations(range(len(axes)), 2)
        for i in range(len(axes[a]))
        for j in range(len(axes[b]))
    }
    rows = []
    while missing:
        fixed = dict(min(missing))
        candidates = [
            [fixed.get(a, rng.randrange(len(axis))) for a, axis in enumerate(axes)]
            for _ in range(24)
        ]
        best = max(candidates, key=lambda row: len(missing.intersection(pairs(row))))
        missing.difference_update(pairs(best))
        rows.append(tuple(axis[i] for axis, i in zip(axes, best, strict=True)))
    return rows
