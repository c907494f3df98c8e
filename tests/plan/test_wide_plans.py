"""Which kernels absorbed MLA gets. Unless a test says otherwise, the family has no WGMMA."""

import pytest
import torch
from support.build import needs_build, skip_unless_built_for

from flashattn_ext import explain

pytestmark = needs_build


@pytest.fixture(autouse=True)
def small_tiles_on_hopper(monkeypatch):
    skip_unless_built_for(90)
    monkeypatch.setenv("FLASHATTN_EXT_KERNELS", "sm80-99k")


def mla_plan(batch, queries, keys, heads, dtype=torch.bfloat16, **options):
    q = torch.empty((), dtype=torch.bfloat16).expand(batch, queries, heads, 576)
    cache = torch.empty(576, dtype=dtype).expand(batch * keys // 64, 64, 1, 576)
    options["block_table"] = torch.empty((), dtype=torch.int32).expand(batch, keys // 64)
    options |= {"cache_seqlens": keys, "causal": True, "compute_capability": 90}
    return explain(q, cache, cache[..., :512], **options).forward


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((128, 1, 4096, 16), "decode_d576v512_q16"),
        ((1, 1, 8192, 8), "decode_d576v512_q16"),
        ((256, 1, 256, 16), "decode_d576v512_q16"),
        ((16, 2, 8192, 16), "decode_d576v512_q32"),
        ((128, 1, 4096, 128), "prefill_d576v512_q64"),
        ((1, 512, 8192, 16), "prefill_d576v512_q64"),
    ],
    ids=str,
)
def test_the_tile_fits_the_rows(shape, kernel):
    assert kernel in mla_plan(*shape).kernel


@pytest.mark.parametrize(
    ("shape", "kernel"),
    [
        ((128, 1, 4096, 16), "sm80_decode"),
        ((1, 1, 8192, 16), "sm80_decode"),
        ((16, 2, 8192, 16), "sm90"),
    ],
    ids=str,
)
def test_hopper_takes_wgmma_for_more_than_16_rows(monkeypatch, shape, kernel):
    monkeypatch.setenv("FLASHATTN_EXT_KERNELS", "sm90")
    assert mla_plan(*shape).kernel.startswith(kernel)


@pytest.mark.parametrize("forced", ["sm80-99k", "sm90"])
def test_few_heads_decode_from_an_e4m3_cache(monkeypatch, forced):
    monkeypatch.setenv("FLASHATTN_EXT_KERNELS", forced)
    assert "decode_d576v512_q16" in mla_plan(128, 1, 4096, 16, torch.float8_e4m3fn).kernel


@pytest.mark.parametrize("invariant", [False, True])
def test_the_keys_of_a_lone_sequence_are_split(invariant):
    assert mla_plan(1, 1, 32768, 128, batch_invariant=invariant).splits > 8
