"""Models with their real head sizes, against transformers' eager attention."""

import copy

import pytest
import torch

import flashattn_ext
from flashattn_ext.integrations import transformers as integration

transformers = pytest.importorskip("transformers")
tiny_models = pytest.importorskip("support.tiny_models")
# Imported here, since the simulator replaces parts of torch.cuda that this import reads.
deepseek = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")

pytestmark = pytest.mark.families("tiled", "sm90", "sm80-99k")

SMALL = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}


def assert_as_close_as_eager(family, ours, plain, ref):
    """Eager attention in the same dtype sets the scale of the error. Each is a dict of results."""
    for name, expected in ref.items():
        error, plain_error = ((x[name].float() - expected).norm() for x in (ours, plain))
        allowed = 2 * plain_error + (2e-3 if family.on_gpu else 1e-4) * expected.norm()
        assert error <= allowed, f"{name}: error {error:.3g} against a bound of {allowed:.3g}"


def gemma4(implementation):
    """One layer with a window and heads of 256, and one with heads of 512."""
    config = transformers.AutoConfig.for_model(
        "gemma4_text",
        **SMALL,
        num_key_value_heads=2,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=8,
        vocab_size_per_layer_input=96,
        hidden_size_per_layer_input=16,
    )
    return tiny_models.build("gemma4_text", config, implementation)


def train_and_decode(model, tokens):
    layer = model.model.layers[1].self_attn
    assert layer.head_dim == 512
    weights = {name: getattr(layer, name).weight for name in ("q_proj", "k_proj", "v_proj")}
    for weight in weights.values():
        weight.requires_grad_()
    logits = model(tokens, use_cache=False).logits
    gradients = torch.autograd.grad(logits.float().square().sum() / 64, list(weights.values()))
    with torch.no_grad():
        cache = model(tokens[:, :-1], use_cache=True).past_key_values
        decoded = model(tokens[:, -1:], past_key_values=cache).logits
    return {
        "logits": logits.detach(),
        "decoded": decoded,
        **dict(zip(weights, gradients, strict=True)),
    }


def test_gemma4_matches_eager(family):
    integration.register()
    dtype = torch.float16 if family.on_gpu else torch.float32
    tokens = torch.randint(3, 96, (2, 40)).to(family.device)
    ours, plain = (gemma4(name).to(family.device, dtype) for name in ("faext", "eager"))
    models = ours, plain, copy.deepcopy(plain).float()
    assert_as_close_as_eager(family, *(train_and_decode(model, tokens) for model in models))


def deepseek_v3():
    config = transformers.AutoConfig.for_model(
        "deepseek_v3", **SMALL, num_key_value_heads=4, num_hidden_layers=1, q_lora_rank=32
    )
    assert (config.kv_lora_rank, config.qk_rope_head_dim) == (512, 64)
    return tiny_models.build("deepseek_v3", config, "eager")


def layer_call(model, tokens):
    """The first attention layer, its keyword arguments, and its result."""
    layer, calls = model.model.layers[0].self_attn, []
    hook = layer.register_forward_hook(
        lambda _, args, kwargs, result: calls.append((kwargs, result[0])), with_kwargs=True
    )
    model(tokens, use_cache=False)
    hook.remove()
    return layer, *calls[0]


def absorbed(layer, hidden_states, position_embeddings, chunks):
    """The layer as docs/mla.md computes it, with the tokens appended to a cache in `chunks`."""
    q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(hidden_states)))
    q_nope, q_rope = q.unflatten(-1, (-1, 192)).split([128, 64], dim=-1)
    latent, k_rope = layer.kv_a_proj_with_mqa(hidden_states)[:, :, None].split([512, 64], dim=-1)
    q_rope, k_rope = deepseek.apply_rotary_pos_emb_interleave(
        q_rope, k_rope, *position_embeddings, unsqueeze_dim=2
    )
    w_key, w_value = layer.kv_b_proj.weight.view(-1, 256, 512).chunk(2, dim=1)
    q = torch.cat([torch.einsum("bnhd,hdr->bnhr", q_nope, w_key), q_rope], dim=-1)
    rows = torch.cat([layer.kv_a_layernorm(latent), k_rope], dim=-1)

    cache, outs, length = torch.full_like(rows, torch.nan), [], 0
    for queries, new in zip(q.split(chunks, dim=1), rows.split(chunks, dim=1), strict=True):
        options = {"cache_seqlens": length, "softmax_scale": layer.scaling, "causal": True}
        tensors = queries, cache, cache[..., :512], new, new[..., :512]
        outs.append(flashattn_ext.flash_attn_with_kvcache(*tensors, **options))
        length += new.shape[1]
    return layer.o_proj(torch.einsum("bnhr,hvr->bnhv", torch.cat(outs, 1), w_value).flatten(2))


def test_the_absorbed_call_matches_a_deepseek_v3_layer(family):
    dtype = torch.float16 if family.on_gpu else torch.float32
    chunks = [40, 3, 1]  # a prefill, a speculative step and a decode
    tokens = torch.randint(3, 96, (2, sum(chunks))).to(family.device)
    model = deepseek_v3().to(family.device, dtype)
    layer, arguments, plain = layer_call(model, tokens)
    ours = absorbed(layer, arguments["hidden_states"], arguments["position_embeddings"], chunks)
    *_, ref = layer_call(model.float(), tokens)
    by_chunk = (dict(enumerate(x.split(chunks, dim=1))) for x in (ours, plain, ref))
    assert_as_close_as_eager(family, *by_chunk)
