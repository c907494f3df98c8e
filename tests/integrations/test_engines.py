"""The adapter for vLLM, under the calls that its backend makes."""

import pytest
import torch
from support.accuracy import assert_equal
from support.inference import cached

from flashattn_ext import merge_attention
from flashattn_ext.integrations import vllm

BF16 = torch.bfloat16

# A prefill, two decodes, and an empty request that pads the batch to a captured size.
QUERIES, KEYS = [70, 1, 1, 0], [100, 130, 48, 0]


def vllm_step(call, **changes):
    """The keywords of a decoder layer. Its scales are 0-d, and are sent whatever the dtype."""
    get = call.options.get
    one = torch.ones((), device=call.q.device).expand(len(get("seqused_k")), call.k.shape[-2])
    return {
        "q": call.q,
        "k": call.k,
        "v": call.v,
        "out": None,
        "cu_seqlens_q": get("cu_seqlens_q"),
        "max_seqlen_q": get("max_seqlen_q"),
        "seqused_k": get("seqused_k"),
        "max_seqlen_k": get("max_seqlen_k"),
        "softmax_scale": get("softmax_scale", call.q.shape[-1] ** -0.5),
        "causal": True,
        "alibi_slopes": get("alibi_slopes"),
        "window_size": list(get("window_size", (-1, -1))),
        "block_table": get("block_table"),
        "softcap": get("softcap", 0),
        "scheduler_metadata": torch.zeros(5, dtype=torch.int32, device=call.q.device),
        "fa_version": 3,
        **{f"{name}_descale": get(f"{name}_descale", one) for name in "qkv"},
        "dynamic_causal": None,
        "num_splits": 32,
        "s_aux": None if get("sinks") is None else get("sinks").to(BF16),
        "mask_mod": None,
        "aux_tensors": None,
    } | changes


LAYERS = {
    "plain": {},
    "sliding with sinks": {"window_size": (31, 0), "sinks": True},
    "softcap": {"softcap": 5.0, "softmax_scale": 0.2},
    "e4m3 cache": {"e4m3": "kv", "descale": "expanded"},
}
each_layer = pytest.mark.parametrize("layer", LAYERS)


class TestVllm:
    @each_layer
    def test_a_step_writes_to_its_slice_of_the_output(self, family, layer):
        call = cached(family, BF16, QUERIES, KEYS, page_size=16, causal=True, **LAYERS[layer])
        buffer = family.empty((80, 4, 64), BF16)
        vllm.flash_attn_varlen_func(**vllm_step(call, out=buffer[:72]))
        call.assert_accurate({"out": buffer[:72]})
        assert_equal(buffer[72:], torch.nan, "the padding")

    def test_keys_and_values_side_by_side_in_head_major_pages(self, family):
        call = cached(family, BF16, QUERIES, KEYS, page_size=32, causal=True, alibi="H")
        pool = torch.cat([call.k, call.v], dim=-1).transpose(1, 2).contiguous()
        k, v = pool.transpose(1, 2).split(64, dim=-1)
        call.assert_accurate({"out": vllm.flash_attn_varlen_func(**vllm_step(call, k=k, v=v))})

    @pytest.mark.families("tiled", "sm90")
    def test_e4m3_queries(self, family):
        options = {"e4m3": "qkv", "descale": "expanded", "sinks": True, "causal": True}
        call = cached(family, BF16, QUERIES, KEYS, page_size=16, **options)
        call.assert_accurate({"out": vllm.flash_attn_varlen_func(**vllm_step(call))})

    def test_cascade_attention(self, family):
        """All queries attend to the shared prefix as one sequence, and then each to its suffix."""
        call = cached(family, BF16, [1, 3, 1], [100, 130, 49], page_size=16, causal=True)
        table = call.options["block_table"]
        table[1:, :3] = table[0, :3]
        whole = {"cu_seqlens_q": family.ints([0, 5]), "seqused_k": family.ints([48])}
        prefix = vllm_step(
            call.replace(**whole, max_seqlen_q=5, max_seqlen_k=48, block_table=table[:1]),
            causal=False,
        )
        suffix = vllm_step(call, seqused_k=call.options["seqused_k"] - 48, block_table=table[:, 3:])
        parts = [
            vllm.flash_attn_varlen_func(**x, return_softmax_lse=True) for x in (prefix, suffix)
        ]
        out, lse = merge_attention(*zip(*parts, strict=True))
        call.assert_accurate({"out": out, "lse": lse})

    def test_an_encoder_has_no_cache(self, family):
        call = family.packed(BF16, [70, 9])
        tensors = dict(zip("qkv", call.qkv, strict=True))
        out = vllm.flash_attn_varlen_func(**tensors, **call.options, window_size=None, fa_version=2)
        call.assert_accurate({"out": out})

    @pytest.mark.parametrize("name", ["q_v", "mask_mod", "dynamic_causal", "cp_world_size"])
    def test_what_we_lack_is_not_ignored(self, family, name):
        call = cached(family, BF16, [1], [9], page_size=16)
        with pytest.raises(NotImplementedError, match=f"^{name} "):
            vllm.flash_attn_varlen_func(**vllm_step(call, **{name: 2}))
