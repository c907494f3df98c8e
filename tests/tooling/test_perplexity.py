"""python -m benchmarks.perplexity, on a tiny model with random weights."""

import re

import pytest
import torch

from benchmarks import perplexity

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS = ["down", "the", "rabbit", "hole", "went", "Alice", "again"]


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 32, "n_positions": 64, "vocab_size": len(WORDS)}
    config = transformers.GPT2Config(**sizes, initializer_range=0.3, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    (folder / "text.txt").write_text("\n".join(WORDS[i * i % 7] for i in range(60)))
    return [str(folder / "text.txt"), "--model", str(folder), "--window-tokens", "25"]


def test_each_variant_rounds_in_its_own_way_and_stays_close(arguments, capsys):
    perplexity.main(arguments)
    printed = capsys.readouterr().out
    rows = dict(re.findall(r"^\| (.+) \| ([\d.]+) \|$", printed, re.MULTILINE))
    assert "2 x 25 tokens" in printed
    assert list(rows) == list(perplexity.VARIANTS)
    exact, bf16, plain, ours = map(float, rows.values())
    assert bf16 == pytest.approx(exact, rel=0.005)
    assert [plain, ours] == pytest.approx([exact, exact], rel=0.05)
    assert len({bf16, plain, ours}) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--window-tokens", "61"], "The text has 60 tokens"),
        (["--window-tokens", "65"], "at most the model's 64"),
        (["--window-tokens", "1"], "--window-tokens is 1"),
        (["--windows", "0"], "--windows is 0"),
    ],
    ids=str,
)
def test_bad_sizes(arguments, change, message, capsys):
    with pytest.raises(SystemExit) as stop:
        perplexity.main([*arguments, *change])
    assert message in f"{stop.value} {capsys.readouterr().err}"


def test_a_missing_text(tmp_path, capsys):
    with pytest.raises(SystemExit):
        perplexity.main([str(tmp_path / "absent.txt")])
    assert "absent.txt cannot be read" in capsys.readouterr().err
