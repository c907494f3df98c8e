"""Each way of running a mask, against the dense mask that transformers builds for eager."""

import itertools

import pytest
import torch

from flashattn_ext.integrations import transformers as integration

transformers = pytest.importorskip("transformers")
masking = pytest.importorskip("transformers.masking_utils")

KEYS = 9
RULES = {
    "full": lambda: masking.bidirectional_mask_function,
    "causal": lambda: masking.causal_mask_function,
    "causal-1": lambda: masking.sliding_window_causal_mask_function(1),
    "causal-4": lambda: masking.sliding_window_causal_mask_function(4),
    "both-ways-2": lambda: masking.sliding_window_bidirectional_mask_function(2),
}
# The number of queries, the position of the first, and the position of the first key.
STEPS = {
    "no-cache": (KEYS, 0, 0),
    "cached": (4, KEYS - 4, 0),
    "decode": (1, KEYS - 1, 0),
    "sliding-cache": (3, KEYS + 2, 5),
    "static-prefill": (5, 0, 0),
    "static-decode": (1, 5, 0),
}


def paddings(tokens):
    """Batches of masks: none, then padding on the left, the right, both sides, and anywhere."""
    at = torch.arange(tokens)
    runs = itertools.combinations(range(tokens + 1), 2)
    yield from (None, at >= at[:, None], at <= at[:, None])
    yield torch.stack([(begin <= at) & (at < end) for begin, end in runs] + [at < 0])
    yield torch.rand(8, tokens) < 0.6


def dense_attention(q, k, v, visible):
    """Zero for a query that sees no key."""
    scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~visible, torch.finfo(q.dtype).min)
    return ((scores.softmax(-1) * visible) @ v).transpose(1, 2)


def results(attend, tensors, seed, dtype):
    inputs = [x.detach().to(dtype).requires_grad_() for x in tensors]
    out = attend(*inputs)
    return [x.double() for x in (out, *torch.autograd.grad(out, inputs, seed.to(dtype)))]


def check_mask(family, **arguments):
    dtype = torch.float16 if family.on_gpu else torch.float32
    mask = transformers.AttentionMaskInterface()["faext"](**arguments)
    visible = masking.eager_mask(**arguments) == 0
    batch, _, queries, keys = visible.shape
    tensors = [torch.randn(batch, 2, n, 64).to(family.device, dtype) for n in (queries, keys, keys)]
    seed = torch.randn(batch, queries, 2, 64).to(family.device, dtype)

    def faext(q, k, v):
        return transformers.AttentionInterface()["faext"](torch.nn.Module(), q, k, v, mask)[0]

    def dense(q, k, v):
        return dense_attention(q, k, v, visible)

    ours, plain = (results(attend, tensors, seed, dtype) for attend in (faext, dense))
    exact = results(dense, tensors, seed, torch.float64)
    for name, x, y, expected in zip(("out", "dq", "dk", "dv"), ours, plain, exact, strict=True):
        # dq and dk are zero where a query sees one key, so the inputs set the scale of rounding.
        allowed = 2 * (y - expected).norm() + 2 * torch.finfo(dtype).eps * x.numel() ** 0.5
        assert (x - expected).norm() <= allowed, f"{name} under {mask.layout}"


@pytest.mark.families("tiled", "sm80", "sm90")
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("rule", RULES)
def test_output_and_gradients_follow_the_dense_mask(family, rule, step):
    integration.register()
    queries, q_offset, kv_offset = STEPS[step]
    for padding in paddings(q_offset + queries):
        check_mask(
            family,
            batch_size=2 if padding is None else len(padding),
            q_length=queries,
            kv_length=KEYS,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=RULES[rule](),
            attention_mask=None if padding is None else padding.to(family.device),
            device=family.device,
        )
