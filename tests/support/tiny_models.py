"""A tiny random model of any type that transformers knows, made by shrinking its default config."""

import copy
import re

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

VOCABULARY = 128
WINDOW = 4  # shorter than every input, so that it always hides some keys
MOST_PARAMETERS = 110_000_000

# Configs agree on meanings more than on names, so each size is found by a pattern.
SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(\w+_)?(hidden_size|embed_dim|hidden_dim)": 64,
    r"d_model|n_embd|dim|emb_dim|embedding_(size|dim)": 64,
    r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size|mlp_dim)|d_ff|dff|n_inner|d_inner": 32,
    r"(\w+_)?(attention_heads|key_value_heads|kv_heads)|(\w+_)?(num|n)_heads?": 4,
    r"(\w+_)?head_dim|d_kv|d_head|kv_channels|attention_head_size": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"\w+_lora_rank|hidden_size_per_layer_input|projection_dim|mamba_d_state|ssm_state_size": 16,
    r"(\w+_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|n_groups|first_k_dense_replace|max_window_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(mamba_)?chunk_size": 8,
    r"(sliding|attention)_window(_size)?|local_attention": WINDOW,
}
DEPTH = re.compile(
    r"(\w+_)?num_(hidden_|encoder_|decoder_)?layers|n_layers?|(en|de)coder_layers|depth"
)
WIDTH = re.compile(r"\w*(head|hidden_size|hidden_dim|embed_dim|d_model)\w*")
WIDTHS = ("small", "default heads", "default")
# Some default configs leave these None, and their models cannot be built like that.
NEEDED = re.compile(r"vocab_size|head_dim|num_key_value_heads|n_routed_experts|num_experts_per_tok")
# These name layers by number, and the config makes them anew.
DERIVED = ("out_features", "out_indices", "stage_names", "per_layer_config")
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
GEMMA4 = {"global_head_dim": 32}
HALF_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
SPARSE_BLOCKS = {"index_n_heads": 2, "index_block_size": 2, "index_topk_blocks": 2}
RESNET = {"model_type": "resnet", "hidden_sizes": [8] * 4, "depths": [1] * 4, "embedding_size": 8}
DETR = {"backbone_config": RESNET | {"out_indices": [2, 3, 4]}, "num_queries": 10}
RT_DETR = DETR | {"encoder_in_channels": [8] * 3, "decoder_in_channels": [64] * 3}
BLIP2 = {"num_query_tokens": 3, "image_token_index": 127}
FORECAST = {"prediction_length": 6, "context_length": 8, "num_time_features": 1}
SAM_VISION = {"image_size": 128, "output_channels": 64, "num_pos_feats": 32, "window_size": 4}
SAM = {
    "prompt_encoder_config": {"hidden_size": 64, "image_size": 128},
    "mask_decoder_config": {"hidden_size": 64, "mlp_dim": 32},
}
SWIN = {"num_heads": [2] * 4, "image_size": 224}
SPECIAL_SETTINGS = {
    **dict.fromkeys(("conditional_detr", "deformable_detr", "detr"), DETR),
    **dict.fromkeys(("rt_detr", "rt_detr_v2"), RT_DETR),
    **dict.fromkeys(("blip-2", "instructblip"), BLIP2),
    **dict.fromkeys(("informer", "time_series_transformer"), FORECAST),
    **dict.fromkeys(
        ("sam_vision_model", "sam_hq_vision_model"), SAM_VISION | {"global_attn_indexes": [1]}
    ),
    **dict.fromkeys(("swin", "donut-swin"), SWIN),
    "sam": SAM,
    "sam_hq": SAM | {"mask_decoder_config": {"hidden_size": 64, "mlp_dim": 32, "vit_dim": 64}},
    "kosmos-2": {"latent_query_num": 3},
    "kosmos_2_text_model": {"layers": 2},
    "patchtsmixer": {"self_attn": True},
    "vjepa2": {"crop_size": 32, "frames_per_clip": 4},
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid", "mamba"],
        "attention_hidden_size": 128,
        "mamba_headdim": 16,
    },
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 127}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "embedding_gemma2_text": GEMMA4,
    "esm": {"pad_token_id": 1},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4,
    "glm4v_text": {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 2, 4]}},
    "glm4v_moe_text": {"rope_parameters": HALF_ROTARY | {"mrope_section": [1, 1, 2]}},
    "glm_image_text": {"rope_parameters": HALF_ROTARY | {"mrope_section": [1, 1, 2]}},
    "granitemoehybrid": MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "minimax_m3_vl_text": SPARSE_BLOCKS | {"layer_types": ["minimax_m3_sparse", "full_attention"]},
    "mimi": {"upsample_groups": 64},
    "qwen2_moe": {
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 64},
    "sam2_hiera_det_model": {"image_size": [128, 128]},
    "vits": {"speaking_rate": 1e6},  # or random durations make hours of sound
    "xmod": {"default_language": "en_XX"},
}
AUTO_CLASSES = (
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
)


def model_types():
    return sorted({kind for names in AUTO_CLASSES for kind in names})


def model_class(kind):
    """The class that generates, if there is one. BERT and its relatives stay encoders."""
    is_encoder = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    choices = (AUTO_CLASSES[0], AUTO_CLASSES[-1]) if is_encoder else AUTO_CLASSES
    name = next(names[kind] for names in (*choices, *AUTO_CLASSES) if kind in names)
    return getattr(transformers, name if isinstance(name, str) else name[0])


def tiny_config(kind, widths="small"):
    """`widths` is one of WIDTHS. Some configs tie their sizes together, and survive only one."""
    config_class = configuration_auto.CONFIG_MAPPING[kind]
    default = config_class(**FORECAST) if SPECIAL_SETTINGS.get(kind) is FORECAST else config_class()
    return config_class.from_dict(_shrunk(default.to_dict(), widths))


def _shrunk(settings, widths):
    result = {}
    for name, value in settings.items():
        if isinstance(value, dict) and "model_type" in value:
            value = _shrunk(value, widths)
        elif type(value) is int and not (widths == "default" and WIDTH.fullmatch(name)):
            value = _shrunk_number(name, value)
        elif value is None and NEEDED.fullmatch(name) and widths != "default":
            value = _shrunk_number(name, 1000)
        result[name] = value
    result |= _few_layers(settings)
    if widths != "default":
        result |= _heads(settings, result, keep_size=widths == "default heads")
    if type(result.get("patch_size")) is int and type(result.get("image_size")) is int:
        result["image_size"] = min(result["image_size"], 8 * result["patch_size"])
    result |= SPECIAL_SETTINGS.get(settings.get("model_type"), {})
    return {name: value for name, value in result.items() if name not in DERIVED}


def _shrunk_number(name, value):
    if re.fullmatch(r"\w+_token_(id|index)|pad_index", name) and value >= VOCABULARY:
        return VOCABULARY - 1 - value % 32  # the inputs stay below these
    size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), value)
    return size if name.endswith("vocab_size") and value > 16 else min(size, value)


def _few_layers(settings):
    """Keeps one layer of each kind, and at least two layers."""
    changes = {}
    for name, depth in settings.items():
        if not DEPTH.fullmatch(name) or type(depth) is not int or depth <= 2:
            continue
        lists = {k: v for k, v in settings.items() if isinstance(v, list) and len(v) == depth}
        kinds = [str([values[layer] for values in lists.values()]) for layer in range(depth)]
        layers = sorted({0, depth - 1, *map(kinds.index, kinds)})[:4]
        changes |= {k: [values[layer] for layer in layers] for k, values in lists.items()}
        changes[name] = len(layers)
    return changes


def _heads(default, small, keep_size):
    """Keeps grouped heads grouped. Rotary sections may also need heads of the default size."""
    changes = {}
    heads, hidden = default.get("num_attention_heads"), default.get("hidden_size")
    if type(heads) is not int or type(hidden) is not int:
        return changes
    if (default.get("num_key_value_heads") or heads) < heads and heads >= 4:
        changes["num_key_value_heads"] = 2
    if keep_size:
        changes |= {name: x for name, x in default.items() if name.endswith("head_dim") and x}
        head_dim = default.get("head_dim") or hidden // heads
        changes["hidden_size"] = small["num_attention_heads"] * head_dim
    elif default.get("qk_rope_head_dim") and "head_dim" in default:
        changes["head_dim"] = small["qk_rope_head_dim"]
    return changes


def build(kind, config, implementation):
    """The same seed gives the same weights under every implementation."""
    config = copy.deepcopy(config)
    torch.manual_seed(0)
    model = model_class(kind)._from_config(
        config,
        attn_implementation=implementation,
        experts_implementation="eager",
        dtype=torch.float32,
    )
    _randomize(model)
    return model.eval().requires_grad_(False)


def check_size(kind, config):
    with torch.device("meta"):
        model = model_class(kind)._from_config(copy.deepcopy(config), attn_implementation="eager")
    count = sum(x.numel() for x in (*model.parameters(), *model.buffers()))
    if count > MOST_PARAMETERS:
        raise ValueError(f"{count} parameters remain")


@torch.no_grad()
def _randomize(model):
    """The usual small weights, and gates that start at zero, would hide a wrong attention."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.numel():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * parameter[0].numel() ** -0.5)
            else:
                parameter.add_(0.2 * noise)
