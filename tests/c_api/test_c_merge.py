"""fae_merge against merge_attention in float64. Its bad arguments are in c_api_serving.c."""

import ctypes
import math

import pytest
import torch
from support.accuracy import assert_equal, assert_rounds_to
from support.c_library import CTensor, library_for, run_on

from flashattn_ext import merge_attention

# The kernel is the same in every family, and every GPU runs this one.
pytestmark = [pytest.mark.families("sm80-99k"), pytest.mark.simulated]

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class MergeArgs(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("count", ctypes.c_size_t),
        ("outs", ctypes.POINTER(CTensor)),
        ("lses", ctypes.POINTER(CTensor)),
        ("out", CTensor),
        ("lse", CTensor),
    )


def merge(family, outs, lses, out, lse):
    library = ctypes.CDLL(library_for(family))
    library.fae_last_error.restype = ctypes.c_char_p
    parts = [(CTensor * len(outs))(*map(CTensor.of, tensors)) for tensors in (outs, lses)]
    args = MergeArgs(ctypes.sizeof(MergeArgs), len(outs), *parts, CTensor.of(out), CTensor.of(lse))
    arguments = ctypes.byref(args), None, ctypes.c_size_t(0), None
    status = run_on(family, lambda: library.fae_merge(*arguments), [*outs, *lses, out, lse])
    assert status == 0, library.fae_last_error()


def random_parts(family, count, shape, dtype):
    """Some rows of each part see no key and hold NaN. The first query sees none in any part."""
    *batch, tokens, heads, _ = shape
    outs = torch.randn(count, *shape).to(dtype)
    lses = 3 * torch.randn(count, *batch, heads, tokens)
    lses[torch.rand(lses.shape) < 0.3] = -math.inf
    lses[..., :1] = -math.inf
    outs[lses.isinf().transpose(-1, -2)] = math.nan
    return ([family.guards.copy(part.to(family.device)) for part in each] for each in (outs, lses))


def in_float64(outs, lses):
    return merge_attention([part.double() for part in outs], [part.double() for part in lses])


def assert_merges(family, outs, lses, out, lse):
    expected_out, expected_lse = in_float64(outs, lses)
    merge(family, outs, lses, out, lse)
    assert_rounds_to(out, expected_out)
    if lse is not None:
        assert_rounds_to(lse, expected_lse, "lse")


def fresh(family, like, dtype=None):
    return family.guards.allocate(like.shape, dtype or like.dtype, family.device)


@pytest.mark.sweep(
    count=[1, 2, 3, 16],
    shape=[(2, 5, 3, 64), (11, 2, 8), (1, 3, 1, 256), (7, 3, 136), (3, 2, 576)],
    part_dtype=FLOATS,
    out_dtype=FLOATS,
)
def test_matches_merge_attention(family, count, shape, part_dtype, out_dtype):
    outs, lses = random_parts(family, count, shape, part_dtype)
    assert_merges(family, outs, lses, fresh(family, outs[0], out_dtype), fresh(family, lses[0]))


@pytest.mark.parametrize("index", [0, 2])
def test_the_result_may_be_a_part(family, index):
    outs, lses = random_parts(family, 3, (2, 9, 3, 256), torch.bfloat16)
    assert_merges(family, outs, lses, outs[index], lses[index])


def test_each_tensor_has_its_own_strides(family):
    def swapped(tensor, a, b):
        return tensor.transpose(a, b).contiguous().transpose(a, b)

    outs, lses = random_parts(family, 2, (2, 9, 3, 64), torch.float16)
    outs[1], lses[0] = swapped(outs[1], 1, 2), swapped(lses[0], 1, 2)
    wide = torch.zeros(2, 9, 3, 128, device=family.device)
    assert_merges(family, outs, lses, wide[..., :64], swapped(fresh(family, lses[1]), 0, 2))
    assert_equal(wide[..., 64:], 0)


def test_the_lse_is_optional(family):
    outs, lses = random_parts(family, 2, (9, 3, 64), torch.float16)
    assert_merges(family, outs, lses, fresh(family, outs[0]), None)


@pytest.mark.parametrize("offset", [-1e4, 1e4, 1e30])
def test_the_size_of_the_lse_does_not_matter(family, offset):
    outs, lses = random_parts(family, 3, (9, 3, 64), torch.float32)
    lses = [lse + offset for lse in lses]
    assert_merges(family, outs, lses, fresh(family, outs[0]), fresh(family, lses[0]))


@pytest.mark.parametrize("shape", [(0, 5, 3, 64), (0, 3, 64), (2, 5, 0, 64), (70000, 1, 8)])
def test_no_rows_and_many(family, shape):
    outs, lses = random_parts(family, 2, shape, torch.float16)
    assert_merges(family, outs, lses, fresh(family, outs[0]), fresh(family, lses[0]))
