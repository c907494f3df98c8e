"""The reports on whole models, at tiny sizes and on a scripted clock: nothing here is timed."""

import pytest
import torch
from support.benchmarks import ONCE, ScriptedTimer

from benchmarks.__main__ import MODEL_REPORT_NAMES
from benchmarks.cases import padded_row, reports, whole_models
from benchmarks.cases.candidates import Candidates
from benchmarks.measure import run
from benchmarks.measure.implementations import ours
from benchmarks.report import tables
from flashattn_ext.integrations.transformers import _layouts

CANDIDATES = Candidates([ours()], [], ["bf16"])
TINY_LLAMA = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
TINY_LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
TINY_WAN = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 32, "num_layers": 1}
TINY = {
    whole_models: {
        "LLAMA": TINY_LLAMA,
        "TOKENS": 32,
        "PROMPTS": 2,
        "NEW_TOKENS": 4,
        "PADDING": 3,
        "COMPILED_LAYERS": 1,
        "COMPILE_OPTIONS": {"fullgraph": True, "backend": "eager", "mode": None},
        "WAN": TINY_WAN | {"text_dim": 16},
        "LATENTS": (2, 4, 4),
        "TEXT_TOKENS": 5,
    },
    padded_row: {"HEAD_DIMS": (16,), "DECODE": (2, 24), "TRAINING": (2, 24)},
}


@pytest.fixture
def results_of(monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    for module, sizes in TINY.items():
        for name, value in sizes.items():
            monkeypatch.setattr(module, name, value)

    def results_of(section, cases=""):
        results = run.empty_results("", CANDIDATES, ONCE)
        timers = dict.fromkeys(("gpu", "eager"), ScriptedTimer())
        measurements = run.plan([section], cases, CANDIDATES)
        run.run(measurements, timers, ONCE, results, tmp_path / "results.json")
        return results

    return results_of


def test_the_command_line_knows_the_reports():
    assert tuple(reports.MODEL_REPORTS) == MODEL_REPORT_NAMES


@pytest.mark.parametrize(
    ("section", "cases", "rows"),
    [
        ("whole-models", "train", 2),
        ("whole-models", "models generate", 2),
        ("whole-models", "compiled", 1),
        ("whole-models", "denoise", 1),
        ("padded-row", "", 3),
    ],
)
def test_both_sides_agree_and_fill_the_table(results_of, section, cases, rows):
    if cases == "denoise":
        pytest.importorskip("diffusers")
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        results = results_of(section, cases)  # one compilation for each side
    assert results["failures"] == []
    assert tables.render(results, markdown=True).count(" ms |") == rows


@pytest.mark.parametrize("factor", [2.0, torch.nan])
def test_a_wrong_result_is_a_failure_and_has_no_row(results_of, monkeypatch, factor):
    attend = _layouts.flash_attn_func
    monkeypatch.setattr(_layouts, "flash_attn_func", lambda *a, **k: factor * attend(*a, **k))
    results = results_of("whole-models", "train 1x32$")
    assert results["sections"] == {"whole-models": []}
    assert "differ from the baseline's" in results["failures"][0]
