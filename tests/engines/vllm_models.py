"""The models that only vLLM's tests use. Each is saved in `folder`, and returned as the oracle."""

import numpy as np
import PIL.Image
import safetensors.torch
import tokenizers
import torch
import transformers

from . import models
from .models import MIXED

SMALL = models.CONFIGS["mqa"][1] | {"num_key_value_heads": 2}
IMAGE_TOKENS = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}


def _random(auto_class, config, folder):
    torch.manual_seed(0)
    return models.save(auto_class.from_config(config, attn_implementation="eager"), folder)


def _tokenizer(**special):
    """Its words are the tokens' numbers, but for the last few."""
    last = ["\n" * count for count in range(1, 5)] + list(special.values())
    words = [*map(str, range(models.VOCABULARY - len(last))), *last]
    vocabulary = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "0")
    tokenizer = tokenizers.Tokenizer(vocabulary)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, extra_special_tokens=special
    )


def bloom(folder):
    model = models.build("alibi", folder)
    for layer in model.transformer.h:
        layer.mlp.gelu_impl = torch.nn.GELU()  # as in vLLM, where transformers approximates it
    return model


def sinks_on_one_kv_head(folder):
    return models.build("sinks", folder, num_key_value_heads=1, layer_types=["full_attention"] * 2)


def gemma4(folder):
    sizes = {"head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 0}
    config = transformers.Gemma4TextConfig(**SMALL | MIXED | sizes)
    return _random(transformers.AutoModelForCausalLM, config, folder)


def llama4(folder):
    dense = {
        "moe_layers": [],
        "interleave_moe_layer_step": 0,
        "intermediate_size_mlp": 256,
        "head_dim": 64,
    }
    config = transformers.Llama4TextConfig(
        **SMALL | dense, attention_chunk_size=32, no_rope_layers=[1, 0]
    )
    return _random(transformers.AutoModelForCausalLM, config, folder)


def mimo(folder):
    sizes = {"head_dim": 192, "v_head_dim": 128, "mlp_layer_types": ["dense"] * 2}
    config = transformers.MiMoV2FlashConfig(**SMALL | MIXED | sizes)
    model = _random(transformers.AutoModelForCausalLM, config, folder)
    # vLLM reads the names of Xiaomi's own config.
    published = {
        "add_swa_attention_sink_bias": True,
        "hybrid_layer_pattern": [1, 0],
        "layernorm_epsilon": config.rms_norm_eps,
        "partial_rotary_factor": 0.334,
        "rope_theta": config.rope_parameters["full_attention"]["rope_theta"],
        "sliding_window_size": models.WINDOW,
        "swa_head_dim": 192,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_rope_theta": config.rope_parameters["sliding_attention"]["rope_theta"],
        "swa_v_head_dim": 128,
    }
    return model, published


def whisper(name, sound):
    """The pretrained model, as a decoder that has heard `sound`."""
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    listen = transformers.WhisperFeatureExtractor.from_pretrained(name)
    heard = listen(sound, sampling_rate=16000, return_tensors="pt").input_features

    def play_the_sound(model, args):
        return heard.to(model.dtype), None, args[0]

    model.register_forward_pre_hook(play_the_sound)
    return model


def modern_bert(folder):
    settings = {key: value for key, value in SMALL.items() if key != "sliding_window"}
    config = transformers.ModernBertConfig(**settings, local_attention=models.WINDOW)
    _tokenizer().save_pretrained(folder)
    return _random(transformers.AutoModel, config, folder)


def sparse_mla(folder):
    # On the CPU, Triton's interpreter takes 10 ms for each token, layer and head.
    few = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    settings = models.CONFIGS["mla"][1] | few | {"index_n_heads": 1, "index_topk": 128}
    config = transformers.DeepseekV32Config(**settings)
    return models.with_chosen_keys(_random(transformers.AutoModelForCausalLM, config, folder))


def gemma3_with_images(folder, texts):
    """Also vLLM's prompts: the texts, and the same with an image of 16 tokens inside."""
    tokenizer = _tokenizer(**IMAGE_TOKENS)
    boi, eoi, image_token = tokenizer.convert_tokens_to_ids(list(IMAGE_TOKENS.values()))
    pixels = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=16).save_pretrained(folder)
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=SMALL | MIXED | {"head_dim": 64, "query_pre_attn_scalar": 64},
        vision_config=vision | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 8},
        mm_tokens_per_image=16,
        boi_token_index=boi,
        eoi_token_index=eoi,
        image_token_index=image_token,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    image = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))

    def show_the_image(model, args, kwargs):
        in_image = args[0] == image_token
        if in_image.any():
            kwargs["pixel_values"] = pixels(image, return_tensors="pt").pixel_values.to(model.dtype)
        return args, kwargs | {"token_type_ids": in_image.long()}

    model.register_forward_pre_hook(show_the_image, with_kwargs=True)
    texts = [[token // 2 for token in text] for text in texts]  # no special ones
    with_images = [
        {"prompt_token_ids": [*text, boi, *text[:5]], "multi_modal_data": {"image": image}}
        for text in texts
    ]
    models.save(model, folder)
    _rename_weights(folder, "vision_tower.", "vision_tower.vision_model.")  # as Google's have it
    return model, [texts[-1], *with_images]


def _rename_weights(folder, old, new):
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    renamed = {name.replace(old, new): weight for name, weight in weights.items()}
    safetensors.torch.save_file(renamed, folder / "model.safetensors")


def with_e4m3_cache(model, scales):
    """Makes the model attend to keys and values that have been through such a cache."""

    def rounded(x, scale):
        scale = torch.tensor(scale).view(-1, 1, 1)
        stored = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return (stored.float() * scale).to(x.dtype)

    class Cache(transformers.DynamicCache):
        def update(self, k, v, *args, **kwargs):
            return super().update(*map(rounded, (k, v), scales), *args, **kwargs)

    def give_the_cache(model, args, kwargs):
        return args, kwargs | {"cache": Cache(config=model.config)}

    model.register_forward_pre_hook(give_the_cache, with_kwargs=True)
    return model
