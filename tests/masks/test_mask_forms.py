"""Every form in which a mask can be given, against lengths, head sizes and strides."""

import pytest
import torch
from support import accuracy, masks, reference
from support.masks import MASKS, on_each_d64_kernel, on_each_kernel, with_forms
from torch.nn.attention import flex_attention as flex

import flashattn_ext

BF16 = torch.bfloat16
HEAD_DIMS = (32, 40, 64, 96, 128, (192, 128), 256)
LENGTHS = ((1, 300), (70, 63), (129, 257), (333, 191), (256, 384))

pytestmark = on_each_kernel


@pytest.mark.sweep(mask=MASKS, lengths=LENGTHS, d=HEAD_DIMS, deterministic=(False, True))
def test_forms(family, dtype, mask, lengths, d, deterministic):
    call = family.dense(dtype, *lengths, heads=2, d=d, deterministic=deterministic)
    with_forms(family, call, mask).check()


@on_each_d64_kernel
@pytest.mark.parametrize("axes", masks.BROADCASTS + masks.FEWER_AXES)
def test_a_bool_mask_that_is_broadcast(family, axes):
    call = family.dense(BF16, 140, 203, heads=4, kv_heads=2)
    mask = masks.patchy(masks.shape_of(call, axes))
    if mask.numel() > 1:
        mask.view(-1)[-1] = False
    masks.with_bool(family, call, mask).check()


@on_each_d64_kernel
@pytest.mark.parametrize("nk", [203, 208])
@pytest.mark.parametrize("view", masks.VIEWS)
def test_strides_of_a_bool_mask(family, view, nk):
    call = family.dense(BF16, 140, nk, heads=2)
    masks.with_bool(family, call, masks.patchy(call.scores_shape), view).check(backward=nk == 203)


@on_each_d64_kernel
@pytest.mark.parametrize("view", [masks.odd_rows, masks.transposed, masks.expanded])
def test_from_dense_takes_any_strides(family, view):
    call = family.dense(BF16, 140, 203, heads=2)
    mask = view(family, masks.patchy(call.scores_shape))
    block_mask = flashattn_ext.BlockMask.from_dense(mask)
    assert torch.equal(block_mask.to_dense().expand(mask.shape), mask)
    call.masked(block_mask, mask).check(backward=False)


@pytest.mark.parametrize("mask", ["from_dense", "blocks_64", "wild_ranges"])
def test_one_block_mask_serves_any_head_size_and_dtype(family, mask):
    first = with_forms(family, family.dense(BF16, 150, 270, heads=2), mask)
    first.check()
    second = family.dense(torch.float16, 150, 270, heads=2, kv_heads=1, d=256)
    second.masked(first.options["attn_mask"], first.dense_mask).check()


@pytest.mark.sweep(form=masks.CAUSAL_FORMS, lengths=((300, 300), (140, 333), (333, 140)))
def test_a_causal_mask_equals_the_causal_option(family, dtype, form, lengths):
    call = family.dense(dtype, *lengths, batch=1, heads=2, d=128)
    call.replace(causal=True).assert_accurate(masks.with_causal_mask(family, call, form).run())


@pytest.mark.parametrize("stacked", ["qkv", "kv"])
def test_the_functions_for_stacked_inputs(family, stacked):
    def attend(q, k, v, **options):
        if stacked == "qkv":
            qkv = torch.stack([q, k, v], dim=2)
            return flashattn_ext.flash_attn_qkvpacked_func(qkv, return_lse=True, **options)
        kv = torch.stack([k, v], dim=2)
        return flashattn_ext.flash_attn_kvpacked_func(q, kv, return_lse=True, **options)

    call = with_forms(family, family.dense(BF16, 150, heads=2), "blocks_64", "shared")
    call.assert_accurate(call.differentiate(attend))


def test_the_mask_mod_of_a_flex_mask_is_read_at_each_call(family):
    call = family.dense(BF16, 150, 270, heads=2)
    call = masks.with_flex(family, call, torch.rand(1, 1, 150, 270) < 0.5)  # all blocks partial
    call.check(backward=False)
    call.dense_mask.logical_not_()
    call.check(backward=False)


def prefix_lm(b, h, i, j):
    return (j <= i) | (j < 50 + 100 * b)


def dilated_window(b, h, i, j):
    return ((i - j).abs() < 100) & ((i - j) % (h + 2) == 0)


def documents_and_padding(b, h, i, j):
    return (i // 90 == j // 90) & (i < 180)


@pytest.mark.families("tiled", "sm90")
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_agreement_with_flex_attention(family):
    """The masks share one test, because even eager FlexAttention takes seconds to load."""
    call = family.dense(BF16, 200, 300, heads=2)
    heads_first = [x.transpose(1, 2).float() for x in call.qkv]
    for mask_mod in (prefix_lm, dilated_window, documents_and_padding):
        arguments = (mask_mod, *call.scores_shape)
        flex_mask = flex.create_block_mask(*arguments, device=family.device)
        theirs = flex.flex_attention(*heads_first, block_mask=flex_mask).transpose(1, 2).double()
        dense = flex.create_mask(*arguments, device=family.device)
        allowed = accuracy.bound(theirs, reference.attention(*call.qkv, attn_mask=dense)[0], BF16)
        for mask in (flex_mask, flashattn_ext.create_block_mask(*arguments, device=family.device)):
            ours = flashattn_ext.flash_attn_func(*call.qkv, attn_mask=mask)
            accuracy.assert_within(out=(ours, theirs, allowed))
