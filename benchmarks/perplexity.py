"""A language model's perplexity on a text, with attention's inputs in bf16 and in FP8.

    python -m benchmarks.perplexity TEXT_FILE

The model stays in float32, and only attention's q, k and v are rounded, so the rows differ by
attention alone. The text's runs of white space become one space, and its first tokens are cut into
windows that do not overlap. It needs transformers, and a model with plain causal attention.
"""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flashattn_ext import flash_attn_func

E4M3 = torch.float8_e4m3fn
IMPLEMENTATION = "faext_rounded"

Attend = Callable[..., Tensor]


def plain_fp8(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """One scale for each tensor, and no rotation."""
    stored = []
    for name, x in (("q", q), ("k", k), ("v", v)):
        descale = x.float().abs().max() / torch.finfo(E4M3).max
        options[f"{name}_descale"] = descale.clamp_(min=torch.finfo(torch.float32).tiny)
        stored.append((x.float() / descale).to(E4M3))
    q, k, v = stored
    return flash_attn_func(q, k, v, **options)


# Each takes bf16 inputs. None is the model's own attention.
VARIANTS: dict[str, Attend | None] = {
    "float32 (SDPA)": None,
    "bf16": flash_attn_func,
    "plain FP8": plain_fp8,
    "fp8=True": partial(flash_attn_func, fp8=True),
}


def use_attention(model: Any, attend: Attend | None) -> None:
    import transformers

    def layer(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **kwargs: Any) -> Any:
        assert attend is not None
        for name in ("sliding_window", "softcap", "s_aux", "position_bias"):
            if kwargs.get(name) is not None:
                sys.exit(f"--model uses {name}. Give a model with plain causal attention.")
        rounded = (x.transpose(1, 2).bfloat16() for x in (q, k, v))
        return attend(*rounded, causal=True, softmax_scale=kwargs.get("scaling")).float(), None

    transformers.AttentionInterface.register(IMPLEMENTATION, layer)
    model.set_attn_implementation("sdpa" if attend is None else IMPLEMENTATION)


@torch.no_grad()
def perplexity(model: Any, windows: Tensor) -> float:
    """Over every token but each window's first. A window is a call, and so has its own scales."""
    losses = [model(ids, labels=ids, use_cache=False).loss.item() for ids in windows.split(1)]
    return math.exp(sum(losses) / len(losses))


def windows_of(tokens: Sequence[int], count: int, length: int) -> Tensor:
    count = min(count, len(tokens) // length)
    if count == 0:
        sys.exit(
            f"The text has {len(tokens)} tokens, and --window-tokens is {length}. "
            "Give a longer text, or shorter windows."
        )
    return torch.tensor(tokens[: count * length]).view(count, length)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.perplexity",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--windows", type=int, default=8, help="the most to measure")
    parser.add_argument("--window-tokens", type=int, default=1024)
    parser.add_argument("--device", default="cpu", help="cpu runs the tiled path")
    options = parser.parse_args(arguments)
    if options.windows < 1:
        parser.error(f"--windows is {options.windows}. Give 1 or more.")
    if options.window_tokens < 2:
        parser.error(f"--window-tokens is {options.window_tokens}. Give 2 or more.")
    try:
        options.text = " ".join(options.text.read_text(encoding="utf-8").split())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"{options.text} cannot be read ({error}). Give a UTF-8 text file.")
    return options


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    positions = getattr(model.config, "max_position_embeddings", math.inf)
    if options.window_tokens > positions:
        sys.exit(
            f"--window-tokens is {options.window_tokens}. Give at most the model's {positions}."
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text, verbose=False)["input_ids"]
    windows = windows_of(tokens, options.windows, options.window_tokens).to(options.device)
    model.to(options.device).eval()

    print(
        f"{options.model}, {len(windows)} x {options.window_tokens} tokens, on {options.device}\n"
    )
    print("| Attention | Perplexity |\n|---|---|")
    for name, attend in VARIANTS.items():
        use_attention(model, attend)
        print(f"| {name} | {perplexity(model, windows):.3f} |", flush=True)


if __name__ == "__main__":
    main()
