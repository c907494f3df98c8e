"""Masks and biases together with every other option: pairwise, and in seeded random draws."""

import math
import random

import pytest
import torch
from support import masks
from support.calls import dtypes_of
from support.masks import BIASES, MASKS, on_each_d64_kernel, on_each_kernel, with_forms

PAIRS = (
    ("bool", None),
    ("blocks_64", None),
    ("random_ranges", None),
    (None, "aligned"),
    (None, "float32"),
    (None, "per_key"),
    ("from_dense", "shared"),
    ("rising_ranges", "aligned"),
    ("key_padding", "odd"),
)
BANDS = {
    "none": {},
    "causal": {"causal": True},
    "window": {"window_size": (100, 30)},
    "chunks": {"attention_chunk": 90},
}
SEQUSED = {
    "none": {},
    "q": {"seqused_q": [70, 187]},
    "k": {"seqused_k": [251, 100]},
    "both": {"seqused_q": [187, 128], "seqused_k": [130, 0]},
}
OFF_ON = (False, True)

pytestmark = pytest.mark.usefixtures("uncopied_biases")


def with_nan_in_the_padding(call):
    """A bias that sequences share gets NaN only where all of them have padding."""
    batch, _, nq, nk = call.scores_shape
    padding = {}
    for side, n in ("q", nq), ("k", nk):
        used = call.options.get(f"seqused_{side}", call.q.new_full((batch,), n, dtype=torch.int32))
        padding[side] = torch.arange(n, device=used.device) >= used[:, None]
    for x, side in (call.q, "q"), (call.dout, "q"), (call.k, "k"), (call.v, "k"):
        x.masked_fill_(padding[side][..., None, None], math.nan)
    if (bias := call.options.get("attn_bias")) is not None:
        used = ~padding["q"][:, None, :, None] & ~padding["k"][:, None, None, :]
        uses = used.expand(call.scores_shape).sum_to_size(bias.shape)
        bias.masked_fill_(uses == 0, math.nan)
    return call


@pytest.mark.sweep(
    pair=PAIRS,
    band=BANDS,
    seqused=SEQUSED,
    d=(64, 128, 256),
    softcap=(0.0, 3.0),
    alibi=(None, "BH"),
    sinks=OFF_ON,
    dropout=(0.0, 0.2),
    dlse=OFF_ON,
    scale=(None, -0.1),
    deterministic=OFF_ON,
)
@on_each_kernel
def test_pairs_of_options(
    family,
    dtype,
    pair,
    band,
    seqused,
    d,
    softcap,
    alibi,
    sinks,
    dropout,
    dlse,
    scale,
    deterministic,
):
    options = {"softcap": softcap, "alibi": alibi, "dropout_p": dropout, "softmax_scale": scale}
    options |= {"sinks": sinks, "dlse": dlse, "deterministic": deterministic}
    options |= BANDS[band] | SEQUSED[seqused]
    call = family.dense(dtype, 200, 270, heads=6, kv_heads=2, d=d, **options)
    with_nan_in_the_padding(with_forms(family, call, *pair)).check()


@pytest.mark.families("sm90", "sm80")
@pytest.mark.sweep(pair=PAIRS, band=BANDS, seqused=SEQUSED, sinks=OFF_ON)
def test_options_of_the_plain_kernels(family, dtype, pair, band, seqused, sinks):
    """Nearly every case of the sweep above has an option that needs the general kernels."""
    options = {"sinks": sinks, "dlse": sinks, **BANDS[band], **SEQUSED[seqused]}
    call = family.dense(dtype, 200, 270, heads=6, kv_heads=3, **options)
    with_nan_in_the_padding(with_forms(family, call, *pair)).check()


@on_each_d64_kernel
@pytest.mark.parametrize("bias", ["aligned", "float32"])
@pytest.mark.parametrize("scale", [0.0, 1e-30, 1.0])
def test_the_bias_is_not_scaled(family, scale, bias):
    call = family.dense(torch.bfloat16, 150, 170, heads=2, softmax_scale=scale)
    with_forms(family, call, bias=bias).check()


def draw_length(rng):
    """Often next to a tile edge."""
    return rng.choice([rng.randint(32, 330), 64 * rng.randint(1, 5) + rng.randint(-1, 1)])


def draw_options(rng, batch, nq, nk):
    kv_heads, group = rng.choice([(1, 6), (2, 3), (3, 2), (6, 1)])
    features = {
        "causal": True,
        "window_size": (rng.choice([-1, rng.randint(30, 200)]), rng.randint(-1, 200)),
        "attention_chunk": rng.randint(40, 200),
        "seqused_q": [rng.randint(nq // 2, nq) for _ in range(batch)],
        "seqused_k": [rng.randint(nk // 2, nk) for _ in range(batch)],
        "softmax_scale": rng.choice([0.03, 0.2, -0.1]),
        "softcap": rng.choice([2.0, 30.0]),
        "alibi": rng.choice(["H", "BH"]),
        "dropout_p": 0.1,
        "sinks": True,
        "dlse": True,
    }
    chosen = {name: value for name, value in features.items() if rng.random() < 0.15}
    d = rng.choice([24, 59, 64, 96, 128, 160, (192, 128), 256])
    sizes = {"batch": batch, "heads": kv_heads * group, "kv_heads": kv_heads, "d": d}
    return sizes | chosen | {"deterministic": rng.random() < 0.5}


@on_each_kernel
@pytest.mark.parametrize("seed", range(40))
def test_random_masks(family, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    nq, nk = draw_length(rng), draw_length(rng)
    options = draw_options(rng, rng.randint(1, 2), nq, nk)
    mask, bias = rng.choice([*MASKS, *[None] * 6]), rng.choice([*BIASES, *[None] * 6])
    axes, view = rng.choice(masks.BROADCASTS[::4]), rng.choice(masks.VIEWS)
    print(f"{nq=}, {nk=}, {mask=}, {bias=}, {axes=}, {view.__name__}, {options=}")

    dtypes = dtypes_of(family.name)
    call = family.dense(dtypes[seed % len(dtypes)], nq, nk, **options)
    if mask is None:
        call = masks.with_bool(family, call, masks.patchy(masks.shape_of(call, axes)), view)
    with_forms(family, call, mask, bias).check()
