"""Holds what an engine generates to transformers' eager attention, in float32 on the CPU."""

import copy
import random
from dataclasses import dataclass, field

import torch

from .models import VOCABULARY

FLOAT32_TOLERANCE = 2e-4


@dataclass
class Generation:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]  # of each of `tokens`
    runners_up: list[dict[int, float]] = field(default_factory=list)  # more, at each step


def prompts(on_gpu):
    """Lengths on both sides of a prefill chunk, and at the end two prompts that share a prefix."""
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(3, VOCABULARY) for _ in range(count)]

    lengths = (1, 7, 33, 130, 700, 2500, 64, 17, 250) if on_gpu else (1, 70, 19)
    shared = tokens(300 if on_gpu else 40)
    return [*map(tokens, lengths), shared + tokens(5), shared + tokens(20)]


@torch.no_grad()
def logprobs(model, generations):
    """The model's own value for each log-probability of `generations`, after the same tokens."""
    found = []
    for generation in generations:
        ids = torch.tensor([generation.prompt + generation.tokens])
        steps = model(ids).logits[0, len(generation.prompt) - 1 : -1].float().log_softmax(-1)
        found.append(steps[range(len(steps)), generation.tokens])
        found += [steps[step, list(others)] for step, others in enumerate(generation.runners_up)]
    return torch.cat(found)


def errors(model, generations):
    """How far each log-probability is from the model's own."""
    claimed = []
    for generation in generations:
        claimed += generation.logprobs
        claimed += [value for others in generation.runners_up for value in others.values()]
    return (torch.tensor(claimed) - logprobs(model, generations)).abs()


def rounded_to(dtype, model):
    """With rounded rotary frequencies, the copy would err many times more on long prompts."""
    rounded = copy.deepcopy(model).to(dtype)
    for name, exact in model.named_buffers():
        if name.endswith("inv_freq"):
            rounded.get_buffer(name).data = exact
    return rounded


def is_right(model, generations, rounded=None):
    """`rounded` is the model in the engine's precision, if that is less than float32.

    The engine may then err about as much as that model does.
    """
    found = errors(model, generations)
    print(f"mean error {found.mean():.1e}, largest {found.max():.1e}")
    if rounded is None:
        return found.max() <= FLOAT32_TOLERANCE
    theirs = (logprobs(rounded, generations) - logprobs(model, generations)).abs().mean()
    print(f"mean error of transformers {theirs:.1e}")
    return found.mean() <= 1.25 * theirs
