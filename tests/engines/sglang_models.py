"""Random models with the features that SGLang's FlashAttention backend treats apart.

Where the tests replace a part of SGLang's model, transformers' model gets the same replacement.
"""

import torch
import transformers
from safetensors.torch import load_file, save_file

from . import models

CHUNK = 32
IMAGE_START, IMAGE, IMAGE_END = 500, 501, 502
IMAGE_TOKENS = 16
CACHE_SCALES = (0.25, 0.5)  # of K and V
TOP_K = 32

_TEXT = models.CONFIGS["gqa"][1]
_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
_FOR_SGLANG = {
    # It reads these fields, which the published checkpoints have.
    "softcap": {"hidden_act": "gelu_pytorch_tanh"},
    "encoder": {"position_embedding_type": "absolute"},
    # This is the same code as V3, from whose checkpoint a draft model would load only an MTP layer.
    "mla": {"architectures": ["DeepseekV2ForCausalLM"], "moe_layer_freq": 1},
    "sparse_mla": {"moe_layer_freq": 1},
}


def build(name, folder):
    """As `models.build`, which has the other names."""
    if name in models.CONFIGS:
        model = models.build(name, folder)
    else:
        torch.manual_seed(0)
        model = models.save(_BUILDERS[name](), folder)
    model.config.update(_FOR_SGLANG.get(name, {}))
    model.config.save_pretrained(folder)
    if name == "gemma3":  # SGLang knows the tower's weights by older names, and no test runs it
        path = f"{folder}/model.safetensors"
        save_file({k: x for k, x in load_file(path).items() if "vision_tower" not in k}, path)
    return model


def _from_config(auto_class, model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return auto_class.from_config(config, attn_implementation="eager")


def _encoder():
    settings = {"num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 256}
    return _from_config(
        transformers.AutoModel,
        "bert",
        vocab_size=models.VOCABULARY,
        hidden_size=256,
        initializer_range=0.08,
        max_position_embeddings=4096,
        **settings,
    )


def _llama4():
    """Its first layer has chunked local attention."""
    text = _TEXT | {
        "attention_chunk_size": CHUNK,
        "num_hidden_layers": 4,
        "intermediate_size_mlp": 256,
        "use_qk_norm": False,  # which SGLang computes in bfloat16
        "interleave_moe_layer_step": 8,
    }
    vision = _TOWER | {
        "image_size": 28,
        "vision_output_dim": 64,
        "projector_input_dim": 64,
        "projector_output_dim": 64,
    }
    return _from_config(
        transformers.AutoModelForImageTextToText, "llama4", text_config=text, vision_config=vision
    )


def _gemma3():
    model = _from_config(
        transformers.AutoModelForImageTextToText,
        "gemma3",
        text_config=_TEXT | models.MIXED | {"query_pre_attn_scalar": 128},
        vision_config=_TOWER | {"image_size": 64},
        mm_tokens_per_image=IMAGE_TOKENS,
        image_token_index=IMAGE,
        initializer_range=0.08,
    )
    return _with_images(model, "token_type_ids")


def _gemma4():
    """Its second layer has heads of 512."""
    text = {
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
    }
    model = _from_config(
        transformers.AutoModelForImageTextToText,
        "gemma4",
        text_config=_TEXT | models.MIXED | text,
        vision_config=_TOWER | {"num_key_value_heads": 1},
        image_token_id=IMAGE,
        video_token_id=IMAGE_END + 1,
        audio_token_id=IMAGE_END + 2,
        initializer_range=0.08,
    )
    for name, weight in model.named_parameters():
        if name.endswith("q_norm.weight"):
            weight.data *= 0.125  # Gemma 4 has no softmax scale but this
    return _with_images(model, "mm_token_type_ids")


def image_embeddings():
    """Stands for what a vision tower makes of any image."""
    rows = torch.randn(IMAGE_TOKENS, 256, generator=torch.Generator().manual_seed(0))
    return rows.bfloat16().float()


def _with_images(model, types_argument):
    def embed(model, args, kwargs):
        (ids,) = args
        is_image = ids == IMAGE
        embeds = model.get_input_embeddings()(ids)
        images = int(is_image.sum()) // IMAGE_TOKENS
        embeds[is_image] = image_embeddings().repeat(images, 1).to(embeds.dtype)
        return (), {"inputs_embeds": embeds, types_argument: is_image.long()}

    model.register_forward_pre_hook(embed, with_kwargs=True)
    return model


def _sparse_mla():
    settings = models.CONFIGS["mla"][1] | {"index_topk": TOP_K, "index_n_heads": 4}
    model = _from_config(transformers.AutoModelForCausalLM, "deepseek_v32", **settings)
    return models.with_chosen_keys(model)


def use_an_e4m3_cache(model):
    """Makes the model round its keys and values as such a cache does."""
    from transformers.masking_utils import eager_mask
    from transformers.models.mistral.modeling_mistral import eager_attention_forward

    def attend(module, q, k, v, *args, **kwargs):
        k, v = (
            (x / scale).to(torch.float8_e4m3fn).to(x.dtype) * scale
            for x, scale in zip((k, v), CACHE_SCALES, strict=True)
        )
        return eager_attention_forward(module, q, k, v, *args, **kwargs)

    transformers.AttentionInterface.register("e4m3_cache", attend)
    transformers.AttentionMaskInterface.register("e4m3_cache", eager_mask)
    model.set_attn_implementation("e4m3_cache")


_BUILDERS = {
    "encoder": _encoder,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "llama4": _llama4,
    "sparse_mla": _sparse_mla,
}
