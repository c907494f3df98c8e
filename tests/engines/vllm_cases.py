"""What a test asks of vLLM, and what it gets back. Both pass between processes."""

from dataclasses import dataclass, field
from pathlib import Path

from .oracle import Generation

SIMULATE = "FLASHATTN_EXT_TESTS_SIMULATE"  # a variable that hands on pytest's --simulate

# Two values of `compilation_config`. The first is vLLM's default: torch.compile, whole graphs for
# decode, and graphs of all but attention for other steps. The second puts it in every graph.
COMPILED = {"custom_ops": ["none"], "cudagraph_capture_sizes": [1, 2, 4, 8, 16, 64, 256]}
FULL_GRAPHS = COMPILED | {"mode": 0, "cudagraph_mode": "FULL"}


@dataclass
class Case:
    folder: Path | str
    prompts: list  # lists of tokens, or vLLM's dicts
    settings: dict = field(default_factory=dict)  # of `vllm.LLM`
    environment: dict = field(default_factory=dict)
    cache_scales: tuple | None = None  # of K and V: a number, or one for each head
    picks_keys: bool = False  # `chosen_keys` takes the place of the model's indexer
    also_alone: bool = False  # then run each prompt by itself
    dropped: dict = field(default_factory=dict)  # fields that every call of ours gets, wrongly


@dataclass
class Run:
    generations: list[Generation]
    alone: list[Generation]
    calls: set[str]  # the features of the calls that we served
    cached_tokens: int
    accepted_drafts: int
    graphs: str
