"""Fine-tune a small pretrained model on packed documents, with flashattn_ext and then with SDPA.

    python examples/finetune_packed.py
    python examples/finetune_packed.py --text notes.txt    # blank lines separate its documents

It needs transformers, and downloads the model. By default the documents are the topics of Python's
help(), which have from twenty to many thousands of tokens.

A batch is one row of documents end to end, with no padding. Their positions each start from 0, and
that is how transformers knows to keep them apart. SDPA then gets a mask over all pairs of tokens,
and flashattn_ext only the documents' offsets. Both runs see the same batches from the same weights.
"""

import argparse
import itertools
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

from flashattn_ext.integrations.transformers import register

Batch = dict[str, Tensor]

IMPLEMENTATIONS = ("faext", "sdpa")
LEARNING_RATE = 5e-5


def packed_batches(documents: Sequence[list[int]], tokens: int) -> Iterator[Batch]:
    """Without end, of `tokens` tokens each. A document that does not fit is cut short."""
    collate, generator = transformers.DataCollatorWithFlattening(), random.Random(0)
    while True:
        row, room = [], tokens
        while room:
            document = generator.choice(documents)[:room]
            row.append({"input_ids": document})
            room -= len(document)
        yield collate(row)


def fine_tune(model: Any, batches: Sequence[Batch]) -> Iterator[tuple[float, float]]:
    """Yields the loss and the seconds of each step."""
    device = model.device
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    model.train()
    for batch in batches:
        begin = time.perf_counter()
        inputs = {name: x.to(device) for name, x in batch.items()}
        # The GPU kernels take 16-bit inputs; the CPU path also takes fp32.
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            # With a cache, SDPA would let the documents see each other.
            loss = model(**inputs, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item(), time.perf_counter() - begin  # item() waits for the whole step


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--text", type=Path, help="a UTF-8 file")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--tokens", type=int, help="in a batch (default: 16384, or 512 on the CPU)")
    add("--steps", type=int, default=10)
    args = parser.parse_args()
    if args.tokens is None:
        args.tokens = 512 if args.device == "cpu" else 16384
    if min(args.tokens, args.steps) < 2:
        parser.error(f"--tokens is {args.tokens} and --steps is {args.steps}. Give 2 or more.")
    try:
        texts = args.text.read_text("utf-8").split("\n\n") if args.text else topics.values()
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"{args.text} cannot be read ({error}). Give a UTF-8 text file.")
    args.texts = [text for text in texts if text.strip()]
    if not args.texts:
        parser.error(f"{args.text} is empty. Give a file with some text.")
    return args


def main() -> None:
    args = parse()
    register()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    documents = tokenizer(args.texts, truncation=True)["input_ids"]
    batches = list(itertools.islice(packed_batches(documents, args.tokens), args.steps))

    print(f"{args.model}, {args.steps} steps of {args.tokens} tokens on {args.device}")
    print(f"{'attention':10}{'first loss':>12}{'last loss':>12}{'tokens/s':>12}")
    for name in IMPLEMENTATIONS:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            args.model, attn_implementation=name, dtype=torch.float32
        )
        losses, seconds = zip(*fine_tune(model.to(args.device), batches), strict=True)
        speed = args.tokens / statistics.median(seconds[1:])  # the first step loads kernels
        print(f"{name:10}{losses[0]:12.4f}{losses[-1]:12.4f}{speed:12.0f}", flush=True)


if __name__ == "__main__":
    main()
