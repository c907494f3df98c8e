"""The table in docs/features.md says what the code does."""

from pathlib import Path

import pytest
import torch
from support.calls import FAMILIES
from support.inference import cached, quantised
from support.quantizer import Quantizing

BF16 = torch.bfloat16
PAGE = Path(__file__).parents[2] / "docs" / "features.md"

# Each row of the table -> a call that needs its feature.
FEATURES = {
    "fp16": {"dtype": torch.float16},
    "bf16": {"dtype": torch.bfloat16},
    "fp32": {"dtype": torch.float32},
    "Head sizes from 1 to 256": {"d": 251},
    "Head size 192 with values of 128": {"d": (192, 128)},
    "Grouped heads (GQA, MQA)": {"kv_heads": 2},
    "Packed sequences (`cu_seqlens_q`, `cu_seqlens_k`)": {},
    "`seqused_q`, `seqused_k`": {"seqused_q": [60, 20], "seqused_k": [30, 80]},
    "`causal`": {"causal": True},
    "`window_size`": {"window_size": (20, 10)},
    "`attention_chunk`": {"attention_chunk": 32},
    "`softcap`": {"softcap": 2.0},
    "`alibi_slopes`": {"alibi": "BH"},
    "`sinks`, with their gradient": {"sinks": True},
    "`dropout_p`": {"dropout_p": 0.2},
    "Gradient through the LSE": {"dlse": True},
    "`deterministic`": {"deterministic": True},
    "`batch_invariant`": {"batch_invariant": True},
}
# The rows that are forward only -> the call of a family.
INFERENCE = {
    "KV cache, with append and rotary": lambda family: cached(
        family, BF16, 2, [50, 90], new=2, rotary=32, cache_batch_idx=[2, 0], cache_leftpad=[3, 0]
    ),
    "Paged keys and values (`block_table`)": lambda family: cached(
        family, BF16, [70, 1], [90, 50], page_size=16
    ),
    "e4m3 k and v": lambda family: quantised(family, family.dense(BF16, 70, 90), "kv", "head"),
    "e4m3 q, k and v": lambda family: quantised(family, family.dense(BF16, 70, 90), "qkv", "head"),
    "Quantising to FP8 (`fp8`)": lambda family: Quantizing.of(family.dense(BF16, 70, 90)),
}


def read_table():
    """feature -> family -> "yes", "no", or "sm80" for yes on those kernels."""
    first_section = PAGE.read_text().partition("\n## ")[0]
    lines = [line for line in first_section.splitlines() if line.startswith("| ")]
    (_, *families), *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {feature: dict(zip(families, cells, strict=True)) for feature, *cells in rows}


def test_the_table_has_every_feature_and_family():
    table = read_table()
    assert list(table) == [*FEATURES, *INFERENCE]
    for cells in table.values():
        assert tuple(cells) == FAMILIES
        assert set(cells.values()) <= {"yes", "no", "sm80"}


@pytest.mark.parametrize("feature", FEATURES)
def test_each_cell(family, feature):
    options = {"dtype": torch.bfloat16, "heads": 8} | FEATURES[feature]
    call = family.packed(q_lengths=[70, 33], k_lengths=[50, 90], **options)
    if read_table()[feature][family.name] != "no":
        call.check()
    else:
        with pytest.raises((ValueError, NotImplementedError), match="|".join(FEATURES[feature])):
            call.run()


@pytest.mark.parametrize("feature", INFERENCE)
def test_each_cell_that_is_forward_only(family, feature):
    call = INFERENCE[feature](family)
    if read_table()[feature][family.name] != "no":
        call.check()
    else:
        with pytest.raises(NotImplementedError, match="e4m3"):
            call.run()
