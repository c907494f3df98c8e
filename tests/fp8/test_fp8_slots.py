"""Large dense e4m3 calls on Hopper, which transpose V once into slots of the workspace."""

import pytest
import torch
from support.accuracy import assert_identical
from support.build import needs_build, skip_unless_built_for
from support.inference import quantised
from support.storage import E4M3

import flashattn_ext as fae

BF16 = torch.bfloat16
MASKS = {
    "full": {},
    "causal": {"causal": True},
    "sliding": {"causal": True, "window_size": (1300, 0)},
    "chunks": {"attention_chunk": 1500},
}


def assert_slots_change_no_bit(family, call):
    """Lengths on the device keep a call from the slots. Their heads must have gone round."""
    call = quantised(family, call, "qkv", "block")
    batch, keys = call.k.shape[:2]
    ragged = call.replace(seqused_k=family.ints([keys] * batch), num_splits=1)
    slots, without = (
        fae.explain(*each.qkv, **each.options).forward.workspace_bytes for each in (call, ragged)
    )
    assert 16 * without < slots < call.v.nbytes
    assert_identical(call.run(), ragged.run())


@pytest.mark.families("sm90")
class TestResults:
    @pytest.mark.sweep(
        d=(48, 128, (192, 128), 160, 256),
        queries=(2200, 2304),
        mask=MASKS,
        group=(1, 2, 3),
        softcap=(0.0, 5.0),
    )
    def test_sweep(self, family, d, queries, mask, group, softcap):
        options = {"d": d, "heads": 8 * group, "kv_heads": 8, "softcap": softcap} | MASKS[mask]
        call = family.dense(BF16, queries, 2500, batch=12, sinks=True, **options)
        assert_slots_change_no_bit(family, call)

    def test_queries_that_see_no_key(self, family):
        call = family.dense(BF16, 4000, 3000, batch=8, heads=8, d=128, causal=True)
        assert_slots_change_no_bit(family, call)

    @pytest.mark.simulated(sm_count=2)
    @pytest.mark.memcheck
    @pytest.mark.parametrize("d", [128, 256])
    def test_few_queries_of_many_heads(self, family, d):
        batch = 3 if family.simulator else 200
        call = family.dense(BF16, 70, 380, batch=batch, heads=16, kv_heads=2, d=d)
        assert_slots_change_no_bit(family, call)


@needs_build
@pytest.mark.parametrize("d", [64, 128, 256])
def test_the_workspace_stays_bounded(monkeypatch, d):
    skip_unless_built_for(90)
    monkeypatch.delenv("FLASHATTN_EXT_KERNELS", raising=False)

    def workspace(tokens):
        x = torch.empty((), dtype=E4M3).expand(4, tokens, 16, d)
        return fae.explain(x, x, x, compute_capability=90).forward.workspace_bytes

    assert workspace(256) == 0
    assert 1 << 20 < max(workspace(1 << log2) for log2 in range(9, 22)) <= 49 << 20
