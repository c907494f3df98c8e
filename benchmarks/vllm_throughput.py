"""Tokens per second in vLLM, with one attention backend. Run it once for each.

    python -m benchmarks.vllm_throughput FAEXT
    python -m benchmarks.vllm_throughput TRITON_ATTN

The model has the sizes of Llama 3.2 1B and random weights. vLLM has its default settings, but no
prefix caching. The tokens of the prompts count, as well as the generated ones.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from .cases.whole_models import LLAMA

REPETITIONS = 3


class Load(NamedTuple):
    requests: int
    prompt_tokens: int
    new_tokens: int


LOADS = (Load(8, 16384, 128), Load(256, 256, 128))


def tokens_per_second(llm: Any, load: Load, vocabulary: int) -> float:
    from vllm import SamplingParams

    rng = random.Random(0)
    prompts = [
        {"prompt_token_ids": rng.choices(range(vocabulary), k=load.prompt_tokens)}
        for _ in range(load.requests)
    ]
    sampling = SamplingParams(temperature=0, max_tokens=load.new_tokens, ignore_eos=True)

    def seconds() -> float:
        start = time.perf_counter()
        llm.generate(prompts, sampling, use_tqdm=False)
        return time.perf_counter() - start

    seconds()  # which compiles what these shapes need
    typical = statistics.median(seconds() for _ in range(REPETITIONS))
    return load.requests * (load.prompt_tokens + load.new_tokens) / typical


def measure(
    backend: str, loads: Sequence[Load] = LOADS, sizes: dict[str, Any] = LLAMA, **settings: Any
) -> dict[Load, float]:
    """`settings` are those of `vllm.LLM`."""
    import transformers
    from vllm import LLM

    defaults = {
        "attention_backend": backend,
        "dtype": "bfloat16",
        "enable_prefix_caching": False,
        "load_format": "dummy",
        "max_model_len": max(load.prompt_tokens + load.new_tokens for load in loads),
        "skip_tokenizer_init": True,
    }
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"]).save_pretrained(
            folder
        )
        llm = LLM(folder, **defaults | settings)
        return {load: tokens_per_second(llm, load, sizes["vocab_size"]) for load in loads}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("backend", help="as vLLM's --attention-backend")
    for load, rate in measure(parser.parse_args().backend).items():
        print(f"{load.requests} x ({load.prompt_tokens} + {load.new_tokens}): {rate:,.0f} tokens/s")


if __name__ == "__main__":
    main()
