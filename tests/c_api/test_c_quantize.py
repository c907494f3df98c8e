"""What fae_quantize_fp8 offers and refuses beyond quantize_fp8, which test_quantize.py tests."""

import ctypes
import re

import pytest
import torch
from support.accuracy import assert_equal, assert_identical
from support.c_library import CTensor, library_for, run_on
from support.quantizer import RESULTS, quantize_tiled, widened
from support.storage import E4M3

# The kernel is the same in every family, and every GPU runs this one.
pytestmark = [pytest.mark.families("sm80-99k"), pytest.mark.simulated]

OUTS = ("q_out", "k_out", "v_out", *RESULTS[3:])
TENSORS = ("q", "k", "v", *OUTS, "cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k")


class QuantizeArgs(ctypes.Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        *((name, CTensor) for name in TENSORS),
        ("seed", ctypes.c_uint64),
        ("hadamard_channels", ctypes.c_int32),
        ("reserved", ctypes.c_int32),
        ("error_word", ctypes.c_void_p),
    )


def fields_of(family, call):
    """For head size 24. The results are head-major, and start as NaN."""
    fields = {"struct_size": ctypes.sizeof(QuantizeArgs), "hadamard_channels": -1}
    for name, x in zip("qkv", call.qkv, strict=True):
        batch, tokens, heads, _ = x.shape
        fields[name] = x
        fields[f"{name}_out"] = family.empty((batch, heads, tokens, 32), E4M3).transpose(1, 2)
        fields[f"{name}_descale"] = family.empty((2, heads, batch), torch.float32).permute(2, 1, 0)
    return fields


def launch(family, fields):
    """The message of a failure, or None."""
    library = ctypes.CDLL(library_for(family))
    library.fae_last_error.restype = ctypes.c_char_p
    args = QuantizeArgs(**{n: CTensor.of(x) if n in TENSORS else x for n, x in fields.items()})
    arguments = ctypes.byref(args), None, ctypes.c_size_t(0), None
    status = run_on(family, lambda: library.fae_quantize_fp8(*arguments), list(fields.values()))
    return library.fae_last_error().decode() if status else None


@pytest.fixture
def call(family):
    return family.dense(torch.float16, 130, heads=2, kv_heads=1, d=24)


def test_strided_results_are_padded_and_a_short_struct_takes_the_defaults(family, call):
    ignored = {"struct_size": QuantizeArgs.seed.offset, "seed": 7, "hadamard_channels": 3}
    fields = fields_of(family, call) | ignored
    assert launch(family, fields) is None
    results = widened({name: fields[out] for name, out in zip(RESULTS, OUTS, strict=True)})
    for name in "qkv":
        assert_equal(results[name][..., 24:], 0, name)
        results[name] = results[name][..., :24]
    assert_identical(results, widened(quantize_tiled(call)))


@pytest.mark.parametrize(
    ("name", "change", "pattern"),
    [
        ("k", lambda k: k.float(), "^k has dtype float32"),
        ("v", lambda v: v[:, :9], r"^v has shape \(2, 9, 1, 24\)"),
        ("q_out", lambda out: out[..., :24], r"^q_out has shape .*\(2, 130, 2, 32\)"),
        ("k_out", lambda out: out[:1].expand_as(out), "^k_out has stride 0"),
        ("v_out", lambda _: None, "^v_out is absent"),
        ("q_descale", lambda descale: descale[..., :1], r"^q_descale has shape \(2, 2, 1\)"),
        ("hadamard_channels", lambda _: 12, "^hadamard_channels is 12"),
        ("hadamard_channels", lambda _: 32, "^hadamard_channels is 32"),
        ("reserved", lambda _: 1, "^reserved is 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_named_and_nothing_is_written(family, call, name, change, pattern):
    fields = fields_of(family, call)
    assert re.search(pattern, launch(family, fields | {name: change(fields.get(name))}))
    assert all(fields[out].float().isnan().all() for out in OUTS)
