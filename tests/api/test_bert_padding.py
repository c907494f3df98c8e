"""Between padded batches and packed tokens."""

import pytest
import torch

from flashattn_ext import bert_padding, flash_attn_varlen_func
from flashattn_ext.bert_padding import index_first_axis, pad_input, unpad_input

MASK = torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]])  # padded right, empty, padded left


def numbered_tokens():
    return torch.arange(1.0, 13.0).view(3, 4, 1, 1).repeat(1, 1, 2, 5)


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int32, torch.int64])
def test_unpad(mask_dtype):
    packed, indices, cu_seqlens, longest, used = unpad_input(numbered_tokens(), MASK.to(mask_dtype))
    assert packed.shape == (5, 2, 5)
    assert packed[:, 0, 0].tolist() == [1, 2, 10, 11, 12]
    assert (indices.tolist(), indices.dtype) == ([0, 1, 9, 10, 11], torch.int64)
    assert (cu_seqlens.tolist(), cu_seqlens.dtype) == ([0, 2, 2, 5], torch.int32)
    assert (used.tolist(), used.dtype) == ([2, 0, 3], torch.int32)
    assert (longest, type(longest)) == (3, int)


def test_unused_tokens_are_packed_but_not_counted():
    unused = torch.tensor([[0, 0, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0]])
    _, indices, cu_seqlens, longest, used = unpad_input(numbered_tokens(), MASK, unused)
    assert indices.tolist() == [0, 1, 2, 3, 4, 9, 10, 11]
    assert (cu_seqlens.tolist(), longest, used.tolist()) == ([0, 4, 5, 8], 4, [2, 0, 3])


def test_a_mask_that_keeps_nothing():
    packed, indices, cu_seqlens, longest, _ = unpad_input(numbered_tokens(), 0 * MASK)
    assert (packed.shape, cu_seqlens.tolist(), longest) == ((0, 2, 5), [0, 0, 0, 0], 0)
    assert not pad_input(packed, indices, 3, 4).any()


def test_pad_undoes_unpad_and_gradients_flow_through_both():
    x = numbered_tokens().requires_grad_()
    packed, indices, *_ = unpad_input(x, MASK)
    padded = pad_input(packed, indices, 3, 4)
    kept = MASK[..., None, None].expand_as(x)
    assert torch.equal(padded, x * kept)
    padded.backward(3 * x.detach())
    assert torch.equal(x.grad, 3 * x * kept)


def test_index_first_axis():
    x = torch.arange(12.0).view(4, 3).requires_grad_()
    picked = index_first_axis(x, torch.tensor([3, 0]))
    assert picked.tolist() == [[9, 10, 11], [0, 1, 2]]
    picked.sum().backward()
    assert x.grad[:, 0].tolist() == [1, 0, 0, 1]


def test_index_put_and_residual():
    x, rows = torch.arange(12.0).view(4, 3).requires_grad_(), torch.tensor([3, 0])
    picked, residual = bert_padding.index_first_axis_residual(x, rows)
    put = bert_padding.index_put_first_axis(picked, rows, 4)
    assert put[:, 1].tolist() == [1, 0, 0, 10]
    (put + residual).sum().backward()
    assert x.grad[:, 0].tolist() == [2, 1, 1, 2]


def test_rows_of_several_sequences():
    unpad = bert_padding.unpad_input_for_concatenated_sequences
    lengths = torch.tensor([[1, 2, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0]])
    packed, indices, cu_seqlens, longest = unpad(numbered_tokens(), lengths)
    assert packed[:, 0, 0].tolist() == [1, 2, 3, 9, 10, 11, 12]
    assert indices.tolist() == [0, 1, 2, 8, 9, 10, 11]
    assert (cu_seqlens.tolist(), cu_seqlens.dtype, longest) == ([0, 1, 3, 7], torch.int32, 4)
    with pytest.raises(ValueError, match="fit in their rows"):
        unpad(numbered_tokens(), 2 * lengths)


def test_a_padded_batch_through_the_varlen_function(family, dtype):
    call = family.dense(dtype, 150, batch=3, causal=True, seqused_q=[150, 0, 40])
    call.options["seqused_k"] = lengths = call.options["seqused_q"]
    mask = torch.arange(150, device=family.device) < lengths[:, None]
    q, k, v = (x.detach().requires_grad_() for x in call.qkv)

    packed_q, indices, cu_seqlens, longest, _ = unpad_input(q, mask)
    packed_k, packed_v = (index_first_axis(x.flatten(0, 1), indices) for x in (k, v))
    packed_out = flash_attn_varlen_func(
        packed_q, packed_k, packed_v, cu_seqlens, cu_seqlens, longest, longest, causal=True
    )
    out = pad_input(packed_out, indices, 3, 150)
    out.backward(call.dout)

    call.assert_accurate({"out": out.detach(), "dq": q.grad, "dk": k.grad, "dv": v.grad})
