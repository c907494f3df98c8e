"""The report whole-models: each model with our attention, against the same weights with SDPA's.

The models are built from configs, with random weights. transformers and diffusers are imported only
when a model is built.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flashattn_ext.integrations import sdpa
from flashattn_ext.integrations import transformers as integration

from ..measure.measurement import Measurement
from ..measure.steps import MakeSteps, steps_measurement
from ..measure.timing import Step
from .candidates import DTYPES, Candidates

SECTION = "whole-models"

# Llama 3.2 1B.
LLAMA: dict[str, Any] = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
TOKENS = 8192
DOCUMENTS = 8
PROMPTS = 8
NEW_TOKENS = 32
PADDING = 100
# Compiling takes seconds for each layer, and all the layers are alike.
COMPILED_LAYERS = 4
COMPILE_OPTIONS: dict[str, Any] = {"fullgraph": True}

# Wan 2.1 1.3B, and the latents of 81 frames of 480 x 832 pixels: frames, height and width.
WAN: dict[str, Any] = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
LATENTS = (21, 60, 104)
TEXT_TOKENS = 512


def whole_models(candidates: Candidates) -> Iterator[Measurement]:
    dtype = DTYPES[candidates.dtypes[0]]
    prompts = f"{PROMPTS}x{TOKENS} + {NEW_TOKENS}"
    llama_steps: dict[str, Callable[[Any], Step]] = {
        f"train 1x{TOKENS}": partial(_training_step, documents=1),
        f"train 1x{TOKENS}, {DOCUMENTS} documents": partial(_training_step, documents=DOCUMENTS),
        f"generate {prompts}": partial(_generation, padding=0),
        f"generate {prompts}, one row padded": partial(_generation, padding=PADDING),
    }
    cases: dict[str, MakeSteps] = {
        name: partial(_on_both_llamas, make_step, dtype, {})
        for name, make_step in llama_steps.items()
    }
    frames, height, width = LATENTS
    cases[f"denoise {frames * (height // 2) * (width // 2)} tokens"] = partial(_denoising, dtype)
    cases[f"compiled generate {prompts}, {COMPILED_LAYERS} layers"] = partial(
        _on_both_llamas, _compiled_generation, dtype, {"num_hidden_layers": COMPILED_LAYERS}
    )
    for name, make_steps in cases.items():
        yield steps_measurement(SECTION, name, make_steps, "eager")


def _on_both_llamas(
    make_step: Callable[[Any], Step],
    dtype: torch.dtype,
    changes: dict[str, Any],
    device: torch.device,
) -> tuple[Step, Step]:
    import transformers

    def step_with(implementation: str) -> Step:
        torch.manual_seed(0)  # for the same weights and tokens
        config = transformers.LlamaConfig(**LLAMA | changes, bos_token_id=None, eos_token_id=None)
        with device:
            model = transformers.AutoModelForCausalLM.from_config(
                config, attn_implementation=implementation, dtype=dtype
            )
        return make_step(model)

    integration.register()
    return step_with(integration.NAME), step_with("sdpa")


def _random_tokens(model: Any, rows: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (rows, TOKENS), device=model.device)


def _training_step(model: Any, documents: int) -> Step:
    """Forward, backward and AdamW. The documents are equally long, and told by their positions."""
    tokens = _random_tokens(model, 1)
    positions = torch.arange(TOKENS, device=model.device)[None] % (TOKENS // documents)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    first_queries = model.model.layers[0].self_attn.q_proj.weight

    def step() -> list[Tensor]:
        optimizer.zero_grad()
        loss = model(tokens, position_ids=positions, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return [loss.detach(), first_queries.grad]

    model.train()
    return step


def _generation(model: Any, padding: int, **options: Any) -> Step:
    """Prefill and decode. Both sides are made to choose the same tokens, whatever they round."""
    tokens = _random_tokens(model, PROMPTS)
    mask = torch.ones_like(tokens)
    mask[0, :padding] = 0
    scores = torch.rand(NEW_TOKENS, PROMPTS, model.config.vocab_size, device=model.device)
    options |= {"max_new_tokens": NEW_TOKENS, "do_sample": False, "attention_mask": mask}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    options["logits_processor"] = [lambda so_far, _: scores[so_far.shape[1] - TOKENS]]
    model.eval()
    return lambda: model.generate(tokens, **options).logits[-1:]


def _compiled_generation(model: Any) -> Step:
    """transformers compiles the decode step of a static cache, and runs it in a CUDA graph."""
    import transformers

    compiling = transformers.CompileConfig(**COMPILE_OPTIONS)
    compiling._compile_all_devices = True
    cache = transformers.StaticCache(model.config, max_cache_len=TOKENS + NEW_TOKENS)
    generate = _generation(model, 0, past_key_values=cache, compile_config=compiling)

    @torch.no_grad()
    def step() -> list[Tensor]:
        cache.reset()
        return list(generate())

    return step


def _denoising(dtype: torch.dtype, device: torch.device) -> tuple[Step, Step]:
    import diffusers

    torch.manual_seed(0)
    with device:
        model = diffusers.WanTransformer3DModel(**WAN).to(dtype).eval()
        latents = torch.randn(1, model.config.in_channels, *LATENTS, dtype=dtype)
        text = torch.randn(1, TEXT_TOKENS, model.config.text_dim, dtype=dtype)
        timestep = torch.tensor([500])

    @torch.no_grad()
    def step(ours: bool) -> list[Tensor]:
        with sdpa.enable() if ours else nullcontext() as handle:
            noise = model(latents, timestep, text).sample
        if handle is not None and (handle.passed_on or not handle.served):
            raise ValueError(f"sdpa.enable() did not serve every call: {handle}")
        return [noise]

    return partial(step, ours=True), partial(step, ours=False)
