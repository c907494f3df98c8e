"""Each way of running a mask, against the dense mask that transformers builds for eager."""

import itertools

import pytest
import torch

from flashattn_ext import _backends
from flashattn_ext.integrations import transformers as integration
from flashattn_ext.integrations.transformers import _layouts, _mask, _planning, _tracing

transformers = pytest.importorskip("transformers")
masking = pytest.importorskip("transformers.masking_utils")

KEYS = 9
RULES = {
    "full": lambda _: masking.bidirectional_mask_function,
    "causal": lambda _: masking.causal_mask_function,
    "causal-1": lambda _: masking.sliding_window_causal_mask_function(1),
    "causal-4": lambda _: masking.sliding_window_causal_mask_function(4),
    "both-ways-2": lambda _: masking.sliding_window_bidirectional_mask_function(2),
    "chunked-4": lambda row: masking.chunked_causal_mask_function(4, row % 3),
    "image": lambda row: masking.or_masks(
        masking.causal_mask_function, masking.blockwise_overlay(image_tokens(row))
    ),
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


def image_tokens(row):
    token = torch.arange(2 * KEYS, device=row.device) + row[:, None]
    return torch.where(token % 5 < 3, token // 5, -1)


def paddings(tokens):
    """Batches of masks: none, then padding on the left, the right, both sides, and anywhere."""
    at = torch.arange(tokens)
    runs = itertools.combinations(range(tokens + 1), 2)
    yield from (None, at >= at[:, None], at <= at[:, None])
    yield torch.stack([(begin <= at) & (at < end) for begin, end in runs] + [at < 0])
    yield torch.rand(8, tokens) < 0.6
    yield (torch.rand(8, tokens) < 0.6) | (at >= tokens - 4)  # real queries after gaps
    yield at >= at[: max(tokens - 4, 1), None]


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
    if queries == keys:  # with no cache, they are views of the projections' results
        tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
    seed = torch.randn(batch, queries, 2, 64).to(family.device, dtype)

    def faext(q, k, v):
        return transformers.AttentionInterface()["faext"](torch.nn.Module(), q, k, v, mask)[0]

    def dense(q, k, v):
        return dense_attention(q, k, v, visible)

    ours, plain = (results(attend, tensors, seed, dtype) for attend in (faext, dense))
    with torch.no_grad():  # only then may a call take the decode kernel
        inferred = faext(*tensors).double()
    exact = results(dense, tensors, seed, torch.float64)
    names = ("out", "dq", "dk", "dv", "out without gradients")
    ours, plain, exact = [*ours, inferred], [*plain, plain[0]], [*exact, exact[0]]
    for name, x, y, expected in zip(names, ours, plain, exact, strict=True):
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
        batch = 2 if padding is None else len(padding)
        check_mask(
            family,
            batch_size=batch,
            q_length=queries,
            kv_length=KEYS,
            q_offset=q_offset,
            kv_offset=kv_offset,
            mask_function=RULES[rule](torch.arange(batch, device=family.device)),
            attention_mask=None if padding is None else padding.to(family.device),
            device=family.device,
        )


@pytest.mark.families("tiled")
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("rule", RULES)
def test_layouts_that_read_no_value_follow_the_dense_mask(family, rule, step, monkeypatch):
    """They serve export and CUDA graphs, where a static cache's offset stays a tensor."""
    integration.register()
    for module in (_tracing, _planning, _mask):
        monkeypatch.setattr(module, "can_read", lambda tensor: False)
    queries, q_offset, kv_offset = STEPS[step]
    for padding in (None, torch.rand(3, q_offset + queries) < 0.7):
        check_mask(
            family,
            batch_size=3,
            q_length=queries,
            kv_length=KEYS,
            q_offset=torch.tensor(q_offset) if step.startswith("static") else q_offset,
            kv_offset=kv_offset,
            mask_function=RULES[rule](torch.arange(3)),
            attention_mask=padding,
        )


@pytest.mark.parametrize(
    ("rule", "padding", "has_mask"),
    [
        ("causal", slice(3), False),
        ("full", slice(6, None), False),
        ("causal", slice(6, None), True),
    ],
)
def test_padding_at_one_end_needs_no_bool_mask_and_no_copy(rule, padding, has_mask, monkeypatch):
    integration.register()
    real = torch.ones(2, KEYS, dtype=torch.bool)
    real[1, padding] = False
    sizes = {"batch_size": 2, "q_length": KEYS, "kv_length": KEYS, "attention_mask": real}
    mask = transformers.AttentionMaskInterface()["faext"](**sizes, mask_function=RULES[rule](None))
    q, k, v = torch.randn(3, 2, KEYS, 2, 64).transpose(2, 3)
    problems, forward = [], _backends.forward
    monkeypatch.setattr(_backends, "forward", lambda *a: problems.append(a[0]) or forward(*a))
    transformers.AttentionInterface()["faext"](torch.nn.Module(), q, k, v, mask)
    (problem,) = problems
    assert (problem.has_attn_mask, problem.attn_mask) == (has_mask, None)
    assert problem.k.data_ptr() == k.data_ptr()


@pytest.fixture
def two_calls(monkeypatch):
    """Right padding takes two calls at any size."""
    integration.register()
    monkeypatch.setattr(_planning, "LEAST_TOKENS_FOR_TWO_CALLS", 0)
    monkeypatch.setattr(_planning, "MOST_PADDING_FOR_TWO_CALLS", 1)


@pytest.mark.families("tiled", "sm80", "sm90")
@pytest.mark.parametrize("lengths", [(195, 200, 200), (200, 0, 130, 1), (70,)], ids=str)
def test_right_padding_in_two_calls_follows_the_dense_mask(family, lengths, two_calls, monkeypatch):
    real = (torch.arange(200) < torch.tensor(lengths)[:, None]).to(family.device)
    problems, forward = [], _backends.forward
    monkeypatch.setattr(_backends, "forward", lambda *a: problems.append(a[0]) or forward(*a))
    check_mask(
        family,
        batch_size=len(lengths),
        q_length=200,
        kv_length=200,
        mask_function=masking.causal_mask_function,
        attention_mask=real,
        device=family.device,
    )
    assert [x.has_attn_mask for x in problems] == [False] * 4  # with gradients, and without


@pytest.mark.parametrize(
    ("rule", "padding", "tokens", "is_split"),
    [
        ("causal", slice(-5, None), 2048, True),
        ("causal", slice(-5, None), 128, False),
        ("causal", slice(-1000, None), 2048, False),
        ("causal", [0, -1], 2048, False),
        ("causal-4", slice(-5, None), 2048, False),
    ],
    ids=["little", "small-batch", "much", "both-ends", "window"],
)
def test_only_a_little_right_padding_takes_two_calls(rule, padding, tokens, is_split):
    real = torch.ones(8, tokens, dtype=torch.bool)
    real[:4, padding] = False
    sizes = {"batch_size": 8, "q_length": tokens, "kv_length": tokens, "attention_mask": real}
    mask = _mask.prepare_mask(**sizes, mask_function=RULES[rule](None))
    assert isinstance(mask.layout, _layouts.RightPadded) == is_split


CACHES = {
    "by-head": lambda x: x,
    "by-token": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "part-of-a-buffer": lambda x: x.repeat(2, 1, 3, 1)[3:, :, x.shape[2] : 2 * x.shape[2]],
    "shared-by-rows": lambda x: x[:1].expand_as(x),
}


@pytest.mark.families("tiled", "sm80", "sm90")
@pytest.mark.parametrize(
    "names", [*zip(CACHES, CACHES, strict=True), ("by-head", "by-token")], ids=str
)
def test_a_decode_step_skips_any_padding_in_any_cache(family, names, monkeypatch):
    integration.register()
    real = torch.stack([torch.rand(700) < 0.7, torch.arange(700) >= 5, torch.arange(700) < 0])
    arguments = {"batch_size": 3, "q_length": 1, "kv_length": 700, "q_offset": 699}
    arguments |= {"attention_mask": real.to(family.device), "device": family.device}
    arguments |= {"mask_function": masking.causal_mask_function}
    q, k, v = (torch.randn(3, 2, n, 64).to(family.device, torch.float16) for n in (1, 700, 700))
    k, v = CACHES[names[0]](k), CACHES[names[1]](v)
    problems, forward = [], _backends.forward
    monkeypatch.setattr(_backends, "forward", lambda *a: problems.append(a[0]) or forward(*a))
    out = integration.attention(torch.nn.Module(), q, k, v, _mask.prepare_mask(**arguments))[0]
    expected = dense_attention(
        q.double(), k.double(), v.double(), masking.eager_mask(**arguments) == 0
    )
    torch.testing.assert_close(out.double(), expected, atol=1e-3, rtol=0)
    (problem,) = problems
    assert (problem.k.data_ptr() == k.data_ptr()) == (names[0] == names[1])


@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize(
    ("padding", "head_dim", "in_place"),
    [(slice(0, 3), 64, True), (slice(0, 3), 20, False), (slice(2, 4), 64, True)],
    ids=["left", "left-unaligned", "middle"],
)
def test_a_padded_decode_step_passes_no_mask(padding, head_dim, in_place, queries, monkeypatch):
    """A mask would rule out the decode kernel."""
    integration.register()
    real = torch.ones(2, KEYS, dtype=torch.bool)
    real[0, padding] = False
    arguments = {"batch_size": 2, "q_length": queries, "kv_length": KEYS, "attention_mask": real}
    arguments |= {"q_offset": KEYS - queries, "mask_function": masking.causal_mask_function}
    mask = transformers.AttentionMaskInterface()["faext"](**arguments)
    q, k, v = (torch.randn(2, 2, n, head_dim) for n in (queries, KEYS, KEYS))
    problems, forward = [], _backends.forward
    monkeypatch.setattr(_backends, "forward", lambda *a: problems.append(a[0]) or forward(*a))
    out = transformers.AttentionInterface()["faext"](torch.nn.Module(), q, k, v, mask)[0]
    torch.testing.assert_close(out, dense_attention(q, k, v, masking.eager_mask(**arguments) == 0))
    (problem,) = problems
    assert not problem.has_attn_mask
    assert (problem.k.data_ptr() == k.data_ptr()) == in_place
