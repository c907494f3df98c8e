"""Bad arguments raise ValueError with their name and value; unbuilt options are never ignored."""

import math

import pytest
import torch
from support.build import IS_BUILT, built_capabilities, needs_build

import flashattn_ext as fae
from flashattn_ext._backends.cuda import extension
from flashattn_ext._core.families import Family
from flashattn_ext._core.problem import Problem

BF16 = torch.bfloat16


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


DENSE = {"q": zeros(2, 5, 6, 64), "k": zeros(2, 7, 2, 64), "v": zeros(2, 7, 2, 64)}
PACKED = {
    "q": zeros(5, 6, 64),
    "k": zeros(7, 2, 64),
    "v": zeros(7, 2, 64),
    "cu_seqlens_q": ints(0, 2, 5),
    "cu_seqlens_k": ints(0, 3, 7),
}

# What is wrong -> the arguments, and a pattern for the argument's name and then its value.
# The C library checks these for itself.
BAD_PROBLEMS = {
    "integer q": (DENSE | {n: x.int() for n, x in DENSE.items()}, r"^q .*int32"),
    "mixed dtypes, k": (DENSE | {"k": DENSE["k"].half()}, r"^k .*float16"),
    "mixed dtypes, v": (DENSE | {"v": DENSE["v"].float()}, r"^v .*float32"),
    "q of rank 3": (DENSE | {"q": zeros(5, 6, 64)}, r"^q .*\(5, 6, 64\)"),
    "k of rank 3": (DENSE | {"k": zeros(7, 2, 64)}, r"^k .*\(7, 2, 64\)"),
    "packed v of rank 4": (PACKED | {"v": zeros(1, 7, 2, 64)}, r"^v .*\(1, 7, 2, 64\)"),
    "k and v lengths differ": (DENSE | {"v": zeros(2, 9, 2, 64)}, r"^v .*\(2, 9, 2, 64\)"),
    "k and v heads differ": (DENSE | {"v": zeros(2, 7, 3, 64)}, r"^v .*\(2, 7, 3, 64\)"),
    "batches differ": (DENSE | dict.fromkeys("kv", zeros(3, 7, 2, 64)), r"^k .*\b3\b"),
    "head sizes differ": (DENSE | {"k": zeros(2, 7, 2, 32)}, r"^k .*\b32\b"),
    "4 heads for 6": (DENSE | dict.fromkeys("kv", zeros(2, 7, 4, 64)), r"^k .*4 heads.*6 heads"),
    "head size 520": (dict.fromkeys("qkv", zeros(1, 2, 1, 520)), r"^q .*520.*512"),
    "head size 0": (dict.fromkeys("qkv", zeros(1, 2, 1, 0)), r"^q .*head size 0"),
    "int64 cu_seqlens_q": (PACKED | {"cu_seqlens_q": ints(0, 2, 5).long()}, "^cu_seqlens_q.*int64"),
    "int64 cu_seqlens_k": (PACKED | {"cu_seqlens_k": ints(0, 3, 7).long()}, "^cu_seqlens_k.*int64"),
    "no offsets at all": (PACKED | {"cu_seqlens_q": ints()}, r"^cu_seqlens_q .*\(0,\)"),
    "offset counts differ": (PACKED | {"cu_seqlens_k": ints(0, 7)}, r"^cu_seqlens_k .*\(2,\)"),
    "no cu_seqlens_k": (PACKED | {"cu_seqlens_k": None}, "^cu_seqlens_k"),
    "int64 seqused_q": (DENSE | {"seqused_q": ints(1, 1).long()}, r"^seqused_q .*int64"),
    "short seqused_k": (DENSE | {"seqused_k": ints(1)}, r"^seqused_k .*\(1,\)"),
    "slopes per KV head": (DENSE | {"alibi_slopes": torch.ones(2)}, r"^alibi_slopes .*\(2,\)"),
    "slopes transposed": (DENSE | {"alibi_slopes": torch.ones(6, 2)}, r"^alibi_slopes .*\(6, 2\)"),
    "16-bit slopes": (DENSE | {"alibi_slopes": zeros(6)}, r"^alibi_slopes .*bfloat16"),
    "sinks per KV head": (DENSE | {"sinks": torch.ones(2)}, r"^sinks .*\(2,\)"),
    "sinks of another dtype": (DENSE | {"sinks": zeros(6).half()}, r"^sinks .*float16"),
    "dropout of 1": (DENSE | {"dropout_p": 1.0}, r"^dropout_p is 1"),
    "negative dropout": (DENSE | {"dropout_p": -0.1}, r"^dropout_p is -0\.1"),
    "NaN dropout": (DENSE | {"dropout_p": math.nan}, r"^dropout_p is -?nan"),
    "negative softcap": (DENSE | {"softcap": -2.0}, r"^softcap is -2"),
    "softcap that would overflow": (DENSE | {"softcap": 3e38}, r"^softcap is 3e\+38"),
    "scale that would overflow": (DENSE | {"softmax_scale": -3e38}, r"^softmax_scale is -3e\+38"),
    "infinite scale": (DENSE | {"softmax_scale": math.inf}, r"^softmax_scale is inf"),
    "left side below -1": (DENSE | {"window_size": (-2, 0)}, r"^window_size.*-2"),
    "right side below -1": (DENSE | {"window_size": (0, -7)}, r"^window_size.*-7"),
    "negative chunk": (DENSE | {"attention_chunk": -4}, r"^attention_chunk is -4"),
}

# These exist only in Python.
BAD_CALLS = {
    "k is no tensor": (DENSE | {"k": [1.0]}, r"^k .*list"),
    "offsets in a list": (PACKED | {"cu_seqlens_q": [0, 2, 5]}, r"^cu_seqlens_q .*list"),
    "head sizes 59 and 60": (
        {"q": zeros(1, 2, 1, 59), "k": zeros(1, 2, 1, 60), "v": zeros(1, 2, 1, 59)},
        r"^k .*60",
    ),
    "one window side": (DENSE | {"window_size": 128}, r"^window_size is 128"),
    "NaN scale": (DENSE | {"softmax_scale": math.nan}, r"^softmax_scale is nan"),
    "negative num_splits": (DENSE | {"num_splits": -1}, r"^num_splits is -1"),
    "negative max_seqlen": (PACKED | {"max_seqlen_q": -1}, r"^max_seqlen_q is -1"),
    "out of another shape": (DENSE | {"out": zeros(2, 6, 5, 64)}, r"^out .*\(2, 6, 5, 64\)"),
    "out of another dtype": (DENSE | {"out": DENSE["q"].float()}, r"^out .*float32"),
    "out under autograd": (
        DENSE | {"q": zeros(2, 5, 6, 64).requires_grad_(), "out": zeros(2, 5, 6, 64)},
        r"^out .*grad",
    ),
}


def moved(family, arguments):
    return {n: x.to(family.device) if torch.is_tensor(x) else x for n, x in arguments.items()}


def attend(arguments):
    function = fae.flash_attn_varlen_func if "cu_seqlens_q" in arguments else fae.flash_attn_func
    return function(**arguments)


@pytest.mark.parametrize("fault", BAD_PROBLEMS | BAD_CALLS)
def test_message_gives_argument_value_and_remedy(family, fault):
    arguments, pattern = (BAD_PROBLEMS | BAD_CALLS)[fault]
    with pytest.raises(ValueError, match=pattern) as error:
        attend(moved(family, arguments))
    assert ". " in str(error.value), "a second sentence should say what to do"


@needs_build
@pytest.mark.parametrize("fault", BAD_PROBLEMS)
def test_the_c_library_rejects_the_same_problems(fault):
    arguments, pattern = BAD_PROBLEMS[fault]
    fields = dict(arguments)
    fields["window_left"], fields["window_right"] = fields.pop("window_size", (-1, -1))
    gpu = (built_capabilities()[0], 132)
    with pytest.raises(ValueError, match=pattern):
        extension.load().plan_forward(Problem(**fields), Family.AUTO, gpu)


@pytest.mark.parametrize("name", ["k", "v", "cu_seqlens_q", "cu_seqlens_k", "seqused_k", "sinks"])
def test_a_tensor_on_another_device(family, name):
    arguments = moved(family, PACKED | {"seqused_k": ints(1, 1), "sinks": torch.ones(6)})
    elsewhere = "meta" if family.device.type == "cpu" else "cpu"
    with pytest.raises(ValueError, match=f"^{name} is on {elsewhere}"):
        attend(arguments | {name: arguments[name].to(elsewhere)})


def test_an_expanded_out(family):
    out = zeros(1, 5, 6, 64).to(family.device).expand(2, 5, 6, 64)
    with pytest.raises(ValueError, match=r"^out .*stride"):
        attend(moved(family, DENSE) | {"out": out})


@pytest.mark.gpu_families
@pytest.mark.parametrize("wide", [torch.float32, torch.float64], ids=str)
def test_wide_dtypes_do_not_fall_back_to_the_tiled_path(family, wide):
    with pytest.raises(ValueError, match=f"^q .*{str(wide).removeprefix('torch.')}"):
        attend({name: x.to(family.device, wide) for name, x in DENSE.items()})


@pytest.mark.parametrize(
    ("function", "arguments", "pattern"),
    [
        (fae.flash_attn_qkvpacked_func, [zeros(2, 5, 2, 6, 64)], r"^qkv .*\(2, 5, 2, 6, 64\)"),
        (fae.flash_attn_kvpacked_func, [DENSE["q"], DENSE["k"]], r"^kv .*\(2, 7, 2, 64\)"),
        (fae.merge_attention, [[], []], r"^outs has 0"),
        (fae.merge_attention, [[DENSE["q"]], [torch.zeros(2, 5, 6)]], r"^lses.*\(2, 5, 6\)"),
    ],
    ids=["qkv", "kv", "nothing to merge", "lse transposed"],
)
def test_the_other_functions(function, arguments, pattern):
    with pytest.raises(ValueError, match=pattern):
        function(*arguments)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"dout": zeros(2, 7, 6, 64)}, r"^dout .*\(2, 7, 6, 64\)"),
        ({"lse": zeros(2, 6, 5)}, r"^lse .*bfloat16"),
        ({"dk": zeros(2, 7, 6, 64)}, r"^dk .*\(2, 7, 6, 64\)"),
        ({"dropout_p": 0.1}, "rng_state"),
    ],
    ids=["dout", "lse", "dk", "rng_state"],
)
def test_attention_backward(family, change, pattern):
    arguments = DENSE | {"dout": DENSE["q"], "out": DENSE["q"], "lse": torch.zeros(2, 6, 5)}
    with pytest.raises(ValueError, match=pattern):
        fae.attention_backward(**moved(family, arguments | change))


def test_an_unknown_family(monkeypatch):
    monkeypatch.setenv("FLASHATTN_EXT_KERNELS", "sm75")
    with pytest.raises(ValueError, match=r"FLASHATTN_EXT_KERNELS is 'sm75'.*sm80"):
        attend(DENSE)


@pytest.mark.skipif(IS_BUILT, reason="the CUDA extension is built")
def test_a_build_without_kernels_says_why_and_what_to_do(monkeypatch):
    monkeypatch.delenv("FLASHATTN_EXT_KERNELS", raising=False)
    with pytest.raises(NotImplementedError, match=r"no CUDA kernels: .*nvcc"):
        fae.explain(**DENSE, compute_capability=90)
