"""Random shapes, strides and combinations of features. A failure names its seed and its draw."""

import random

import pytest
from support.calls import dtypes_of

SEEDS = range(100)
HEAD_DIMS = (8, 24, 59, 64, 80, 96, 128, 160, 192, (192, 128), 256)


def draw_length(rng):
    """Often next to a tile edge."""
    return rng.choice([rng.randint(16, 330), 64 * rng.randint(1, 5) + rng.randint(-1, 1)])


def draw_options(rng):
    kv_heads, group = rng.choice([(1, 6), (2, 3), (3, 2), (6, 1), (2, 4)])
    features = {
        "causal": True,
        "window_size": (rng.choice([-1, rng.randint(8, 200)]), rng.randint(-1, 200)),
        "attention_chunk": rng.randint(16, 200),
        "softmax_scale": rng.choice([0.03, 0.2, -0.1]),
        "softcap": rng.choice([2.0, 30.0]),
        "alibi": rng.choice(["H", "BH"]),
        "dropout_p": rng.choice([0.1, 0.4]),
        "sinks": True,
        "dlse": True,
        "deterministic": True,
    }
    chosen = {name: value for name, value in features.items() if rng.random() < 0.3}
    return {"heads": kv_heads * group, "kv_heads": kv_heads, "d": rng.choice(HEAD_DIMS), **chosen}


def draw_call(family, dtype, rng):
    options = draw_options(rng)
    batch = rng.randint(1, 3)
    packed = rng.random() < 0.5
    # Under dropout a lone key's output is rounded, and its dk, which is truly 0, sums that error
    # over every query. No backward pass that reads the rounded output meets the rule there.
    tiny = 0 if "dropout_p" in options else 1
    lengths = {}
    for side in "qk":
        others = [
            rng.choice([0, tiny, draw_length(rng), draw_length(rng)]) for _ in range(batch - 1)
        ]
        lengths[side] = [draw_length(rng), *others] if packed else [draw_length(rng)] * batch
        if rng.random() < 0.25:
            options[f"seqused_{side}"] = [rng.randint(n // 2, n) for n in lengths[side]]
    print(f"{packed=}, {lengths=}, {options=}")
    if packed:
        return family.packed(dtype, *lengths.values(), spare=rng.choice([0, 5]), **options)
    return family.dense(dtype, lengths["q"][0], lengths["k"][0], batch=batch, **options)


def draw_strides(family, x, rng):
    """x with its axes in a random order in memory, and NaN in random padding."""
    order = [*rng.sample(range(x.ndim - 1), x.ndim - 1), x.ndim - 1]
    padding = [rng.randint(0, 1) for _ in order[:-1]] + [rng.choice([0, 0, 8, 8, 3])]
    buffer = family.empty(
        [x.shape[axis] + pad for axis, pad in zip(order, padding, strict=True)], x.dtype
    )
    view = buffer.movedim(tuple(range(x.ndim)), tuple(order))[tuple(map(slice, x.shape))]
    return view.copy_(x)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_call(family, seed):
    rng = random.Random(seed)
    dtypes = dtypes_of(family.name)
    call = draw_call(family, dtypes[seed % len(dtypes)], rng)
    tensors = {n: draw_strides(family, getattr(call, n), rng) for n in ("q", "k", "v", "dout")}
    print("strides:", {name: x.stride() for name, x in tensors.items()})
    call.replace(**tensors).check()
