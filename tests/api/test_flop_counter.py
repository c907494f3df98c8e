"""FlopCounterMode counts the ops, and so shows what selective checkpointing recomputes."""

from functools import partial

import pytest
import torch
from support.accuracy import assert_identical
from support.inference import cached
from torch.utils import flop_counter
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import flashattn_ext as fae

pytestmark = pytest.mark.families("tiled", "sm90")

BF16 = torch.bfloat16
OPS = torch.ops.flashattn_ext


def counted(function):
    """The result, and the FLOPs of each op."""
    with flop_counter.FlopCounterMode(display=False) as counter:
        result = function()
    return result, counter.get_flop_counts()["Global"]


def as_sdpa(lengths, heads=4, d=64, dv=64):
    """What torch counts for its own attention over sequences of those (queries, keys)."""
    forward = backward = 0
    for nq, nk in lengths:
        q, k, v = (1, heads, nq, d), (1, heads, nk, d), (1, heads, nk, dv)
        forward += flop_counter.sdpa_flop_count(q, k, v)
        backward += flop_counter.sdpa_backward_flop_count((1, heads, nq, dv), q, k, v)
    return {OPS.forward: forward, OPS.backward: backward}


def test_a_dense_call(family):
    call = family.dense(BF16, 30, 50, kv_heads=2, d=(64, 32), causal=True)
    results, counts = counted(call.run)
    assert counts == as_sdpa([(30, 50)] * 2, dv=32)
    call.assert_accurate(results)


def test_each_sequence_has_its_own_lengths(family):
    call = family.packed(BF16, [30, 7], [20, 50], seqused_k=[20, 41], spare=5)
    assert counted(call.run)[1] == as_sdpa([(30, 20), (7, 41)])


@pytest.mark.parametrize("new", [0, 2])
def test_a_cache_counts_the_keys_that_it_holds(family, new):
    call = cached(family, BF16, 2, [20, 4], new=new, heads=4, d=64, page_size=16)
    held = call.options["cache_seqlens"].tolist()
    _, counts = counted(lambda: call.function(*call.qkv, **call.options))
    assert sum(counts.values()) == as_sdpa([(2, n + new) for n in held])[OPS.forward]


@pytest.mark.families("tiled")
def test_meta_tensors_count_the_longest_keys(family):
    qkv = torch.empty(2, 30, 3, 4, 64, device="meta", requires_grad=True)
    _, counts = counted(lambda: fae.flash_attn_qkvpacked_func(qkv).sum().backward())
    assert counts == as_sdpa([(30, 30)] * 2)
    offsets = torch.empty(3, dtype=torch.int32, device="meta")
    _, counts = counted(lambda: fae.flash_attn_varlen_qkvpacked_func(qkv[0], offsets, 20))
    assert counts == {OPS.forward: as_sdpa([(30, 20)])[OPS.forward]}


@pytest.mark.parametrize(("saved", "forward_passes"), [([], 2), ([OPS.forward.default], 1)])
def test_selective_checkpointing_saves_the_recomputation(family, saved, forward_passes):
    call = family.dense(BF16, 70, dropout_p=0.2, deterministic=True)
    contexts = partial(create_selective_checkpoint_contexts, saved)

    def attend(q, k, v, **options):
        return call.function(q * 0.5, k, v, return_lse=True, **options)

    def seeded(function):
        torch.manual_seed(5)
        return call.differentiate(function)

    checkpointed = partial(checkpoint, attend, use_reentrant=False, context_fn=contexts)
    results, counts = counted(lambda: seeded(lambda q, k, v, **rest: checkpointed(q, k, v, **rest)))
    assert counts[OPS.forward] == forward_passes * as_sdpa([(70, 70)] * 2)[OPS.forward]
    assert_identical(results, seeded(attend))
