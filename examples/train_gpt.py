"""Train a small GPT with flash_attn_func, on a GPU if there is one and otherwise on the CPU.

    python examples/train_gpt.py
    python examples/train_gpt.py --attention sdpa    # the same run with torch's attention

Each sequence is a random phrase, repeated. The phrase is new every time, so nothing can be learned
by heart: the loss falls only as attention learns to look one repeat back.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashattn_ext import flash_attn_func

# Causal attention on (batch, tokens, heads, head_dim).
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def flash_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return flash_attn_func(q, k, v, causal=True)


def sdpa_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


ATTENTION: dict[str, Attention] = {"flash": flash_attention, "sdpa": sdpa_attention}


@dataclass(frozen=True)
class Config:
    vocabulary: int = 32
    phrase_tokens: int = 16
    tokens: int = 128
    batch: int = 16
    layers: int = 2
    heads: int = 2
    width: int = 128
    learning_rate: float = 2e-3
    steps: int = 150
    seed: int = 0


class Block(nn.Module):
    def __init__(self, config: Config, attention: Attention) -> None:
        super().__init__()
        width = config.width
        self.heads = config.heads
        self.attention = attention
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        # q, k and v are strided views of one projection, which the kernels read without a copy.
        q, k, v = self.to_qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        x = x + self.from_heads(self.attention(q, k, v).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, config: Config, attention: Attention) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Parameter(torch.randn(config.tokens, config.width))
        self.blocks = nn.Sequential(*(Block(config, attention) for _ in range(config.layers)))
        self.to_logits = nn.Sequential(
            nn.LayerNorm(config.width), nn.Linear(config.width, config.vocabulary)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.to_logits(self.blocks(self.embedding(tokens) + self.positions))


def repeated_phrases(config: Config) -> Tensor:
    """A batch of sequences, one token longer than the model's input to give the last a target."""
    phrases = torch.randint(config.vocabulary, (config.batch, config.phrase_tokens))
    return phrases[:, torch.arange(config.tokens + 1) % config.phrase_tokens]


def train(config: Config, attention: Attention, device: torch.device) -> Iterator[float]:
    """Yields the loss of each step."""
    torch.manual_seed(config.seed)
    model = GPT(config, attention).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config.learning_rate)
    for _ in range(config.steps):
        tokens = repeated_phrases(config).to(device)
        # The GPU kernels take 16-bit inputs; the CPU path also takes fp32.
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(tokens[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--attention", choices=ATTENTION, default="flash")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=Config.steps)
    parser.add_argument("--seed", type=int, default=Config.seed)
    args = parser.parse_args()

    config = Config(steps=args.steps, seed=args.seed)
    losses = train(config, ATTENTION[args.attention], torch.device(args.device))
    for step, loss in enumerate(losses, start=1):
        if step in (1, config.steps) or step % 10 == 0:
            print(f"step {step:4}  loss {loss:.4f}")


if __name__ == "__main__":
    main()
