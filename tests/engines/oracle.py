"""Holds what an engine generates to transformers' eager attention, in float32 on the CPU."""

import random
from dataclasses import dataclass

import torch

from .models import VOCABULARY


@dataclass
class Generation:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]  # of each of `tokens`


def prompts(on_gpu):
    """Lengths on both sides of a prefill chunk, and at the end two prompts that share a prefix."""
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(3, VOCABULARY) for _ in range(count)]

    lengths = (1, 7, 33, 130, 700, 2500, 64, 17, 250) if on_gpu else (1, 70, 19)
    shared = tokens(300 if on_gpu else 40)
    return [*map(tokens, lengths), shared + tokens(5), shared + tokens(20)]


@torch.no_grad()
def errors(model, generations, **inputs):
    """How far each log-probability is from the model's own, after the same tokens."""
    found = []
    for generation in generations:
        ids = torch.tensor([generation.prompt + generation.tokens])
        logits = model(ids, **inputs).logits[0, len(generation.prompt) - 1 : -1]
        expected = logits.log_softmax(-1).gather(1, torch.tensor(generation.tokens)[:, None])
        found.append((torch.tensor(generation.logprobs) - expected[:, 0]).abs())
    return torch.cat(found)
