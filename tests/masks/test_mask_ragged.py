"""Small shapes that end inside a tile, for each form of mask and each way to read a bias."""

import pytest
import torch
from support import masks
from support.masks import with_bias, with_forms

BF16 = torch.bfloat16

pytestmark = [masks.on_each_kernel, pytest.mark.usefixtures("uncopied_biases")]


@pytest.mark.smoke
@pytest.mark.families("tiled", "sm90", "sm80", "sm80-99k", "sm100")
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(
    ("mask", "bias"),
    [
        ("blocks_64", None),
        ("bool", None),
        ("rising_ranges", None),
        (None, "aligned"),
        (None, "odd"),
    ],
)
def test_first_calls(family, mask, bias, backward):
    with_forms(family, family.dense(BF16, 200, 333, batch=1, heads=2), mask, bias).check(backward)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("mask", "d"),
    list(
        zip(
            masks.MASKS, (64, 128, 40, 96, 256, 64, 136, 72, 200, 104, 128, 64, 8, 192), strict=True
        )
    ),
)
def test_masks(family, mask, d):
    call = family.dense(BF16, 131, 203, heads=2, kv_heads=1, d=d, deterministic=d % 64 == 0)
    with_forms(family, call, mask).check()


# A bias ends where its allocation does. Rows of 136 keys are aligned, and those of 77 are not.
@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("axes", "view", "nk", "float32", "d"),
    [
        ("BHQK", masks.contiguous, 136, False, 64),
        ("1HQK", masks.contiguous, 136, False, 104),
        ("B1QK", masks.contiguous, 136, False, 256),
        ("B11K", masks.contiguous, 136, False, 32),
        ("BHQK", masks.contiguous, 77, False, 64),
        ("11QK", masks.transposed, 77, False, 128),
        ("1HQK", masks.toeplitz, 77, False, 192),
        ("1HQK", masks.contiguous, 77, True, 64),
        ("BHQ1", masks.contiguous, 77, True, 72),
    ],
)
def test_biases(family, axes, view, nk, float32, d):
    call = family.dense(BF16, 131, nk, heads=2, d=d, dlse=True)
    with_bias(family, call, axes, view, torch.float32 if float32 else None).check()


@pytest.mark.memcheck
@pytest.mark.parametrize(("mask", "nk"), [("bool", 136), ("wild_ranges", 141)])
def test_every_option(family, mask, nk):
    options = {
        "seqused_q": [60, 129],
        "seqused_k": [19, nk],
        "window_size": (90, 9),
        "softcap": 9.0,
        "alibi": "BH",
        "sinks": True,
        "dlse": True,
    }
    call = with_forms(family, family.dense(BF16, 129, nk, heads=6, kv_heads=2, **options), mask)
    with_bias(family, call, "1HQK", masks.contiguous).check()


@pytest.mark.memcheck
def test_lists_of_several_groups(family):
    call = family.dense(BF16, 2117, 67, batch=1, heads=2, kv_heads=1, deterministic=True)
    with_forms(family, call, "blocks_64").check()
