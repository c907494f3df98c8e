"""The examples run, and do what they say."""

import sys

import pytest
import torch

from examples import train_gpt

SMALL = train_gpt.Config(
    vocabulary=16, phrase_tokens=4, tokens=32, layers=1, width=64, learning_rate=5e-3, steps=80
)


@pytest.mark.unguarded
def test_gpt_loss_falls_and_follows_sdpa(family):
    flash, sdpa = (
        torch.tensor(list(train_gpt.train(SMALL, train_gpt.ATTENTION[name], family.device)))
        for name in ("flash", "sdpa")
    )
    # Without working attention, the loss stays where it starts, near log(vocabulary).
    assert flash[-10:].mean() < 0.4 * flash[0]
    # The GPU trains in bf16, where the two runs round differently from the first step on.
    torch.testing.assert_close(flash, sdpa, rtol=0, atol=1e-3 if family.name == "tiled" else 0.05)


def test_gpt_runs_from_the_command_line(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_gpt.py", "--steps", "2", "--device", "cpu"])
    train_gpt.main()
    assert capsys.readouterr().out.count("loss") == 2
