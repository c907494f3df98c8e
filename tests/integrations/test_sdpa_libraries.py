"""Tiny models of diffusers and timm give their own results and gradients after `sdpa.enable`."""

import pytest
import torch

from flashattn_ext.integrations import sdpa


def flux(diffusers):
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=32, pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )  # fmt: skip
    arguments = {
        "hidden_states": torch.randn(2, 16, 4),
        "encoder_hidden_states": torch.randn(2, 7, 32),
        "pooled_projections": torch.randn(2, 32),
        "timestep": torch.rand(2),
        "img_ids": torch.randn(16, 3),
        "txt_ids": torch.randn(7, 3),
        "joint_attention_kwargs": {"attention_mask": torch.rand(2, 1, 1, 23) < 0.8},
    }
    return model, arguments, 2


def wan(diffusers):
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, in_channels=4, out_channels=4, text_dim=16,
        freq_dim=32, ffn_dim=32, num_layers=2, rope_max_seq_len=32,
    )  # fmt: skip
    arguments = {
        "hidden_states": torch.randn(1, 4, 2, 8, 8),
        "timestep": torch.tensor([500]),
        "encoder_hidden_states": torch.randn(1, 12, 16),
    }
    return model, arguments, 4


def sd3(diffusers):
    model = diffusers.SD3Transformer2DModel(
        sample_size=8, patch_size=1, in_channels=4, out_channels=4, num_layers=2,
        attention_head_dim=8, num_attention_heads=4, caption_projection_dim=32,
        joint_attention_dim=32, pooled_projection_dim=16, pos_embed_max_size=8,
    )  # fmt: skip
    arguments = {
        "hidden_states": torch.randn(2, 4, 8, 8),
        "encoder_hidden_states": torch.randn(2, 7, 32),
        "pooled_projections": torch.randn(2, 16),
        "timestep": torch.tensor([100, 500]),
    }
    return model, arguments, 2


def unet(diffusers):
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4, cross_attention_dim=16,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), attention_head_dim=2,
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )  # fmt: skip
    arguments = {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": 10,
        "encoder_hidden_states": torch.randn(2, 7, 16),
        "encoder_attention_mask": torch.arange(7) < torch.tensor([[7], [4]]),
    }
    return model, arguments, 8


def vae(diffusers):
    model = diffusers.AutoencoderKL(block_out_channels=(16,), norm_num_groups=4)
    return model, {"sample": torch.randn(2, 3, 8, 8)}, 2


TIMM = {
    "vit_tiny_patch16_224": {"img_size": 48, "embed_dim": 24, "depth": 2},
    "beit_base_patch16_224": {"img_size": 48, "embed_dim": 24, "depth": 2, "init_values": 1.0},
    "swin_tiny_patch4_window7_224": {
        "img_size": 56, "embed_dim": 24, "depths": (2,), "num_heads": (3,),
    },
}  # fmt: skip


def assert_matches_and_is_served(model, run, calls):
    def results():
        out = run()
        dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
        grads = torch.autograd.grad(out, list(model.parameters()), dout, materialize_grads=True)
        with torch.inference_mode():
            return out, run(), torch.cat([x.flatten() for x in grads])

    model.eval()
    expected = results()
    with sdpa.enable() as handle:
        actual = results()
    assert (handle.served, handle.passed_on) == (2 * calls, {})
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 * theirs.abs().max().item())


@pytest.mark.parametrize("build", [flux, wan, sd3, unet, vae])
def test_diffusers(build):
    torch.manual_seed(0)
    model, arguments, calls = build(pytest.importorskip("diffusers"))
    assert_matches_and_is_served(model, lambda: model(**arguments).sample, calls)


@pytest.mark.parametrize("name", TIMM)
def test_timm(name, monkeypatch):
    timm = pytest.importorskip("timm")
    # timm calls SDPA in Swin only at this setting, which is TIMM_FUSED_ATTN=2.
    monkeypatch.setattr(timm.layers.config, "_USE_FUSED_ATTN", 2)
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=10, **TIMM[name])
    for parameter_name, parameter in model.named_parameters():
        if "relative_position_bias" in parameter_name or parameter_name.startswith("head"):
            torch.nn.init.normal_(parameter)  # they start near zero, and would hide an error
    images = torch.randn(2, 3, *[TIMM[name]["img_size"]] * 2)
    assert_matches_and_is_served(model, lambda: model(images), 2)
