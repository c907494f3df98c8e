"""Random models of two layers, each of which asks one thing of attention."""

import torch
import transformers

VOCABULARY = 512
WINDOW = 24
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Weights four times the usual size give peaked scores, on which a wrong mask shows.
_ANY = {"vocab_size": VOCABULARY, "hidden_size": 256, "initializer_range": 0.08}
_DECODER = _ANY | {
    "num_hidden_layers": 2,
    "intermediate_size": 256,
    "max_position_embeddings": 8192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_MLA = _DECODER | {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 2,
}

# For each name, the type of model and its config.
CONFIGS = {
    "gqa": ("mistral", _DECODER | {"head_dim": 128, "sliding_window": None}),
    "mqa": ("mistral", _DECODER | {"num_key_value_heads": 1, "sliding_window": None}),
    "softcap": ("gemma2", _DECODER | MIXED | {"head_dim": 256, "attn_logit_softcapping": 2.0}),
    "sinks": ("granite_swa", _DECODER | MIXED | {"attention_multiplier": 0.125}),
    "alibi": ("bloom", _ANY | {"n_layer": 2, "n_head": 4}),
    "mla": ("deepseek_v3", _MLA),
}


def build(name, folder, **changes):
    """Saves a model in `folder`, and returns it in float32. Its weights are exact in bfloat16."""
    model_type, settings = CONFIGS[name]
    config = transformers.AutoConfig.for_model(model_type, **settings | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return save(model, folder)


def chosen_keys(positions, count):
    """Stands for an indexer: up to `count` keys evenly spread back from each position, then -1."""
    strides = 1 + positions[:, None] // count
    keys = positions[:, None] - strides * torch.arange(count, device=positions.device)
    return keys.clamp(min=-1).int()


def with_chosen_keys(model):
    """Makes the indexers of a model with sparse attention pick `chosen_keys`."""

    def choose(indexer, args, chosen):
        positions = torch.arange(chosen.shape[1])
        keys = chosen_keys(positions, model.config.index_topk)
        return keys.where(keys >= 0, positions[:, None])[None]  # a repeat leaves a mask as it is

    for layer in model.model.layers:
        layer.self_attn.indexer.register_forward_hook(choose)
    return model


@torch.no_grad()
def save(model, folder):
    for key, weight in model.named_parameters():
        if key.endswith("sinks"):
            weight.uniform_(2, 5)
        if key.endswith("embed_tokens.weight") and model.config.tie_word_embeddings:
            weight *= 0.2  # or the model only repeats its last token
        weight.copy_(weight.bfloat16())
    model.save_pretrained(folder)
    return model.eval()
