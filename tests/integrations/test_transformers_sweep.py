"""A quick part of the sweep over model types. `python -m tests.sweep_transformers` runs all."""

import pytest

from flashattn_ext.integrations import transformers as integration
from flashattn_ext.integrations.transformers import _mask, _rule

pytest.importorskip("transformers")

from support import model_sweep
from support.model_sweep import Verdict

# Each builds, passes on or uses its mask in a way of its own.
SERVED = (
    *("llama", "mistral", "gemma2", "gpt_oss", "qwen2_moe", "phimoe", "deepseek_v3", "gpt2"),
    *("opt", "gpt_bigcode", "ministral3", "llama4_text", "lfm2", "recurrent_gemma"),
    *("bert", "dpr", "modernbert", "bart", "pegasus_x", "t5gemma", "whisper", "wav2vec2"),
    *("vit", "clip", "siglip", "aimv2", "paligemma", "gemma3", "qwen2_vl"),
    *("t5", "doge", "parakeet_ctc", "pixtral", "t5gemma2", "layoutlm", "git"),
    *("sam", "rt_detr", "informer", "kosmos-2"),
)
NOT_CALLED = ("bloom", "gpt_neo", "deberta")
EXPECTED = {
    **dict.fromkeys(SERVED, Verdict.MATCHES),
    **dict.fromkeys(NOT_CALLED, Verdict.NOT_CALLED),
}


@pytest.fixture(autouse=True)
def _registered():
    integration.register()


@pytest.mark.parametrize("kind", EXPECTED)
def test_model_type(kind):
    results = model_sweep.sweep(kind)
    assert model_sweep.worst(results) is EXPECTED[kind], results


def test_a_decoder_runs_every_case():
    """The sweep drops the cases that eager cannot run, so a broken one would go unnoticed."""
    assert set(model_sweep.sweep("llama")) == {
        "plain",
        *(f"padded {side}" for side in ("left", "right", "middle", "nowhere")),
        *("packed", "packed with offsets", "packed without a cache"),
        *("generating", "generating padded", "generating from a static cache"),
    }


def test_the_sweep_finds_a_window_that_is_one_key_short(monkeypatch):
    monkeypatch.setattr(_rule, "checked_window_size", lambda size, least: size - 1)
    assert {verdict for verdict, _ in model_sweep.sweep("mistral").values()} == {Verdict.DIFFERS}


def test_the_sweep_finds_documents_that_mix(monkeypatch):
    monkeypatch.setattr(_mask, "documents_of_call", lambda call, shape: None)
    results = model_sweep.sweep("llama")
    assert [name for name in results if results[name][0] is Verdict.DIFFERS] == ["packed"]
