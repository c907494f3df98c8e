"""Short lists of test cases that still put every two values together."""

import functools
import itertools
import random


def product(axes):
    """Every combination of the axes' values."""
    return list(itertools.product(*axes))


def pairwise(axes):
    """Combinations in which each value of each axis meets each value of every other axis."""
    axes = [list(axis) for axis in axes]
    if len(axes) <= 2:
        return product(axes)
    rows = _pairwise_indices(tuple(map(len, axes)))
    return [tuple(axis[i] for axis, i in zip(axes, row, strict=True)) for row in rows]


@functools.cache
def _pairwise_indices(sizes):
    """Greedy: of some random rows that hold a missing pair, take the one that holds the most."""
    rng = random.Random(0)

    def pairs(row):
        return itertools.combinations(enumerate(row), 2)

    missing = {
        ((a, i), (b, j))
        for a, b in itertools.combinations(range(len(sizes)), 2)
        for i in range(sizes[a])
        for j in range(sizes[b])
    }
    rows = []
    while missing:
        fixed = dict(min(missing))
        candidates = [
            [fixed.get(axis, rng.randrange(size)) for axis, size in enumerate(sizes)]
            for _ in range(40)
        ]
        rows.append(max(candidates, key=lambda row: len(missing.intersection(pairs(row)))))
        missing.difference_update(pairs(rows[-1]))
    return rows
