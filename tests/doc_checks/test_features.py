"""The table in docs/features.md says what the code does."""

import inspect

import pytest
import torch
from support.build import needs_build, skip_unless_built_for
from support.calls import FAMILIES, Family
from support.guards import Guards
from support.inference import cached, quantised
from support.mla import mla, sparse
from support.quantizer import Quantizing

from build_support import feature_table
from flashattn_ext import explain
from flashattn_ext._backends.cuda import sm100_gate

BF16 = torch.bfloat16

# Each line of the table -> the options of a call that needs its feature.
FORWARD = {
    "fp16": {"dtype": torch.float16},
    "bf16": {"dtype": torch.bfloat16},
    "fp32": {"dtype": torch.float32},
    "Head sizes up to 192 for q and k, and 128 for v": {"d": (192, 128)},
    "Head sizes up to 256": {"d": 251},
    "Head sizes up to 512": {"d": 507, "heads": 32},
    "Grouped heads (GQA, MQA)": {"kv_heads": 2},
    "Packed sequences (`cu_seqlens_q`, `cu_seqlens_k`)": {},
    "`seqused_q`, `seqused_k`": {"seqused_q": [60, 20], "seqused_k": [30, 80]},
    "`causal`": {"causal": True},
    "`window_size`": {"window_size": (20, 10)},
    "`attention_chunk`": {"attention_chunk": 32},
    "`attn_mask`": {"attn_mask": True},
    "`attn_bias`": {"attn_bias": True},
    "`softcap`": {"softcap": 2.0},
    "`alibi_slopes`": {"alibi": "BH"},
    "`sinks`": {"sinks": True},
    "`dropout_p`": {"dropout_p": 0.2},
    "`batch_invariant`": {"batch_invariant": True},
}
BACKWARD = {
    "Backward pass": {},
    "Backward pass with head sizes up to 512": {"d": 507},
    "Backward pass with `attn_mask`": {"attn_mask": True},
    "Gradient of `attn_bias`": {"attn_bias": True},
    "Gradient of `sinks`": {"sinks": True},
    "Gradient through the lse": {"dlse": True},
    "`deterministic`": {"deterministic": True},
}
TRAINING = FORWARD | BACKWARD


def in_e4m3(family, names, **options):
    return quantised(family, family.dense(BF16, 70, 90, **options), names, "head")


# The lines that are forward only -> the call of a family. Each call also asks for the lse.
INFERENCE = {
    "KV cache, with append and rotary": lambda family: cached(
        family, BF16, 70, [80, 90], new=2, rotary=32, cache_batch_idx=[2, 0], cache_leftpad=[3, 0]
    ),
    "Paged KV cache (`block_table`)": lambda family: cached(
        family, BF16, [70, 1], [90, 50], page_size=16
    ),
    "`tree_mask`": lambda family: cached(
        family,
        BF16,
        50,
        [80, 90],
        group=4,
        batch_invariant=True,
        tree_mask=family.randn((2, 50, 50), BF16) > 0,
    ),
    "`key_ranges`": lambda family: cached(
        family, BF16, 70, [80, 90], causal=True, key_ranges=[[[30, 60]] * 70] * 2
    ),
    "Decode": lambda family: cached(
        family, BF16, 2, [50, 90], new=2, rotary=32, cache_batch_idx=[2, 0], cache_leftpad=[3, 0]
    ),
    "Absorbed MLA": lambda family: mla(family, BF16, 70, [80, 90], heads=32),
    "`sparse_attention`": lambda family: sparse(family, BF16, 2, 50, group=64),
    "e4m3 k and v with 16-bit q": lambda family: in_e4m3(family, "kv"),
    "e4m3 q, k and v": lambda family: in_e4m3(family, "qkv"),
    "Quantising to e4m3 (`fp8=True`)": lambda family: Quantizing.of(family.dense(BF16, 70, 90)),
    "e4m3 q: the lse": lambda family: in_e4m3(family, "qkv"),
    "e4m3 q: head sizes up to 256": lambda family: in_e4m3(family, "qkv", d=256),
    "e4m3 q: `batch_invariant`": lambda family: in_e4m3(family, "qkv", batch_invariant=True),
    "e4m3 q: KV cache": lambda family: cached(
        family, BF16, 70, [80, 90], e4m3="qkv", descale="head"
    ),
    "e4m3 q: decode": lambda family: cached(family, BF16, 2, [50, 90], e4m3="qkv", descale="head"),
}


def call_for(family, feature):
    if feature in INFERENCE:
        return INFERENCE[feature](family)
    if "attn_mask" in TRAINING[feature]:
        return family.dense(BF16, 70, 90, attn_mask=family.randn((2, 1, 70, 90), BF16) > 0)
    if "attn_bias" in TRAINING[feature]:
        return family.dense(BF16, 70, 90, attn_bias=family.randn((1, 4, 70, 90), BF16))
    options = {"dtype": BF16, "heads": 8} | TRAINING[feature]
    return family.packed(q_lengths=[70, 33], k_lengths=[50, 90], **options)


def read_table():
    """feature -> family -> "yes", "no", or "sm80" for yes on those kernels."""
    section = feature_table.PAGE.read_text().split("## What each family runs")[1].split("\n## ")[0]
    lines = [line for line in section.splitlines() if line.startswith("| ")]
    (_, *families), *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {feature: dict(zip(families, cells, strict=True)) for feature, *cells in rows}


def test_the_page_is_up_to_date():
    assert feature_table.PAGE.read_text() == feature_table.updated_page(), (
        "run python -m build_support.feature_table"
    )


def test_the_table_has_every_feature_and_family():
    table = read_table()
    assert list(table) == [*TRAINING, *INFERENCE]
    for cells in table.values():
        assert tuple(cells) == FAMILIES
        assert set(cells.values()) <= {"yes", "no", "sm80"}


@pytest.mark.parametrize("feature", TRAINING)
def test_each_cell(family, feature):
    call = call_for(family, feature)
    if read_table()[feature][family.name] != "no":
        call.check()
    else:
        with pytest.raises((ValueError, NotImplementedError), match="|".join(TRAINING[feature])):
            call.run()


@pytest.mark.parametrize("feature", INFERENCE)
def test_each_cell_that_is_forward_only(family, feature):
    call = call_for(family, feature)
    if read_table()[feature][family.name] != "no":
        call.check()
    else:
        with pytest.raises(NotImplementedError, match="e4m3"):
            call.run()


# `explain` does not name the kernel of an lse pass: tests/plan/test_declarations.py checks that
# line. It takes no sparse call, and only a call on a GPU refuses fp32.
UNEXPLAINED = ("e4m3 q: the lse", "`sparse_attention`", "fp32")


@needs_build
@pytest.mark.parametrize(
    "feature", [name for name in TRAINING | INFERENCE if name not in UNEXPLAINED]
)
@pytest.mark.parametrize("forced", feature_table.GPU_FAMILIES)
def test_each_cell_says_whose_kernel_runs(monkeypatch, forced, feature):
    capability = 100 if forced == "sm100" else 90
    skip_unless_built_for(capability)
    if forced == "sm100" and not sm100_gate.is_candidate(capability):
        pytest.skip("needs a build by nvcc 12.9 or later")
    monkeypatch.setenv("FLASHATTN_EXT_KERNELS", forced)
    call = call_for(Family("tiled", "cpu", Guards()), feature)
    known = inspect.signature(explain).parameters.keys() - {"k", "v"}  # not those of an append
    options = {name: value for name, value in call.options.items() if name in known}
    try:
        explanation = explain(*call.qkv, compute_capability=capability, **options)
    except NotImplementedError:
        found = "no"
    else:
        plan = explanation.backward if feature in BACKWARD else explanation.forward
        arch = plan.kernel.partition("_")[0]
        found = "yes" if forced.startswith(arch) else arch
    assert found == read_table()[feature][forced]
