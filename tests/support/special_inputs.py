"""Inputs of the model types that take more than text, one image or one sound. Each has two rows."""

import torch

TOKENS = 12


def _text(tokens=TOKENS):
    return torch.randint(4, 20, (2, tokens))


def _image(config, *frames):
    return torch.randn(2, *frames, 3, config.image_size, config.image_size)


def _padding(length, padded):
    """The second row ends in that much padding."""
    return (torch.arange(length) < torch.tensor([[length], [length - padded]])).long()


def _detr(config):
    columns = _padding(128, 64)[:, None].expand(-1, 128, -1)
    return {"pixel_values": torch.randn(2, 3, 128, 128), "pixel_mask": columns}


def _sam(config):
    points = 50 * torch.rand(2, 1, 3, 2)
    return {"pixel_values": _image(config.vision_config), "input_points": points}


def _siglip2_vision(config):
    return {
        "pixel_values": torch.randn(2, 16, 3 * config.patch_size**2),
        "pixel_attention_mask": _padding(16, 4),
        "spatial_shapes": torch.tensor([[4, 4], [3, 4]]),
    }


def _gemma4_vision(config):
    positions = torch.cartesian_prod(torch.arange(6), torch.arange(3)).repeat(2, 1, 1)
    positions[1, 9:] = -1  # padding
    pixels = torch.rand(2, 18, 3 * config.patch_size**2)
    return {"pixel_values": pixels, "pixel_position_ids": positions}


def _blip2(config):
    ids = _text()
    ids[:, -config.num_query_tokens :] = config.image_token_id
    return {"pixel_values": _image(config.vision_config), "input_ids": ids}


def _instructblip(config):
    question = {"qformer_input_ids": _text(7), "qformer_attention_mask": _padding(7, 2)}
    return _blip2(config) | question


def _idefics(config):
    pixels, sees = _image(config.vision_config, 1), torch.ones(2, TOKENS, 1, dtype=torch.long)
    return {"input_ids": _text(), "pixel_values": pixels, "image_attention_mask": sees}


def _kosmos2(config):
    is_image = (torch.arange(TOKENS) >= TOKENS - config.latent_query_num).expand(2, -1)
    pixels = _image(config.vision_config)
    return {"input_ids": _text(), "pixel_values": pixels, "image_embeds_position_mask": is_image}


def _pix2struct(config):
    patches = torch.rand(2, 10, 2 + config.vision_config.patch_embed_hidden_size)
    inputs = {"flattened_patches": patches, "attention_mask": _padding(10, 3)}
    return inputs | {"decoder_input_ids": _text(9)}


def _udop(config):
    boxes = torch.rand(2, TOKENS, 4).sort(-1).values
    return {"input_ids": _text(), "bbox": boxes, "decoder_input_ids": _text(9)}


def _series(config):
    return {"past_values": torch.randn(2, config.context_length, config.num_input_channels)}


def _forecast(config):
    past, future = config.context_length + max(config.lags_sequence), config.prediction_length
    return {
        "past_values": torch.randn(2, past),
        "past_time_features": torch.randn(2, past, config.num_time_features),
        "past_observed_mask": torch.ones(2, past),
        "future_values": torch.randn(2, future),
        "future_time_features": torch.randn(2, future, config.num_time_features),
    }


def _timesfm(config):
    length = 4 * config.patch_length
    padding = 1 - _padding(length, config.patch_length)
    return {"past_values": torch.randn(2, length), "past_values_padding": padding}


def _decisions(config):
    return {
        "states": torch.randn(2, 5, config.state_dim),
        "actions": torch.randn(2, 5, config.act_dim),
        "returns_to_go": torch.randn(2, 5, 1),
        "timesteps": torch.arange(5).expand(2, -1),
        "attention_mask": _padding(5, 2),
    }


INPUTS = {
    "audio-spectrogram-transformer": lambda config: {
        "input_values": torch.randn(2, config.max_length, config.num_mel_bins)
    },
    "blip-2": _blip2,
    "decision_transformer": _decisions,
    "gemma4_vision": _gemma4_vision,
    "idefics": _idefics,
    "instructblip": _instructblip,
    "kosmos-2": _kosmos2,
    "pix2struct": _pix2struct,
    "siglip2": lambda config: {"input_ids": _text()} | _siglip2_vision(config.vision_config),
    "siglip2_vision_model": _siglip2_vision,
    "timesfm": lambda config: _timesfm(config) | {"freq": torch.zeros(2, 1, dtype=torch.long)},
    "timesfm2_5": _timesfm,
    "udop": _udop,
    # A second input leaves out the packed cases, for which a speech synthesiser has no arguments.
    "vits": lambda config: {"input_ids": _text(), "speaker_id": None},
    "vjepa2": lambda config: {"pixel_values_videos": torch.randn(2, 4, 3, 32, 32)},
    **dict.fromkeys(
        ("conditional_detr", "deformable_detr", "detr", "rt_detr", "rt_detr_v2"), _detr
    ),
    **dict.fromkeys(("informer", "time_series_transformer"), _forecast),
    **dict.fromkeys(("patchtsmixer", "patchtst"), _series),
    **dict.fromkeys(("sam", "sam_hq"), _sam),
}
