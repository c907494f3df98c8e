"""Where the transformers integration reads a tensor's values, which makes the host wait."""

import traceback

import pytest
import torch
from support import graphs
from torch.overrides import TorchFunctionMode

from flashattn_ext import _backends
from flashattn_ext.integrations import transformers as integration

transformers = pytest.importorskip("transformers")
masking = pytest.importorskip("transformers.masking_utils")

from support import tiny_models  # noqa: E402

READS = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "cpu", "equal"}
READS |= {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"}
MASKS = {
    "none": None,
    "ones": [[1] * 9] * 2,
    "left": [[1] * 9, [0] * 3 + [1] * 6],
    "right": [[1] * 9, [1] * 6 + [0] * 3],
    "holes": [[1, 0, 1, 1, 0, 0, 1, 1, 1], [0, 1, 1, 1, 1, 1, 0, 1, 1]],
}
KINDS = ("llama", "mistral", "gemma2", "llama4_text")


class Reads(TorchFunctionMode):
    """Notes, for each read under the integration, the function by which transformers called it."""

    def __init__(self):
        super().__init__()
        self.callers = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in READS or indexes_by_mask(function, args):
            frames = traceback.extract_stack()
            ours = [x.name for x in frames if x.filename.startswith(integration.__path__[0])]
            # The tiled path reads lengths, where the kernels do not.
            if not any(x.filename.startswith(_backends.__path__[0]) for x in frames):
                self.callers += ours[:1]
        return function(*args, **kwargs or {})


def indexes_by_mask(function, args):
    if function.__name__ not in ("__getitem__", "__setitem__"):
        return False
    indices = args[1] if isinstance(args[1], tuple) else args[1:2]
    return any(torch.is_tensor(x) and x.dtype == torch.bool for x in indices)


@pytest.fixture(autouse=True)
def _registered():
    integration.register()
    with torch.no_grad():
        yield


def build(kind, implementation="faext"):
    config = tiny_models.tiny_config(kind)
    if kind == "llama4_text":
        config.attention_chunk_size = 4
    return tiny_models.build(kind, config, implementation)


def new_cache(model, is_static):
    if is_static:
        return transformers.StaticCache(model.config, max_cache_len=16)
    return transformers.DynamicCache(config=model.config)


def step(model, ids, mask, cache):
    return model(ids, mask, None, cache).logits


@pytest.mark.parametrize("is_static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("padding", MASKS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_decode_step_reads_nothing(kind, padding, is_static):
    ids, results = torch.randint(4, 20, (2, 10)), []
    mask = MASKS[padding] and torch.tensor([[*row, 1] for row in MASKS[padding]])
    for model in (build(kind), build(kind, "eager")):
        cache = new_cache(model, is_static)
        step(model, ids[:, :9], None if mask is None else mask[:, :9], cache)
        with Reads() as reads:
            results.append(step(model, ids[:, 9:], mask, cache))
        assert reads.callers == []
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_prefill_without_a_mask_reads_nothing(kind, is_static):
    model, ids = build(kind), torch.randint(4, 20, (2, 9))
    cache = new_cache(model, is_static)
    with Reads() as reads:
        parts = [step(model, part, None, cache) for part in ids.split([3, 6], dim=1)]
    assert reads.callers == []
    expected = build(kind, "eager")(ids).logits
    torch.testing.assert_close(torch.cat(parts, dim=1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("padding", ["ones", "left", "right", "holes", "packed"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_no_layer_reads_in_a_padded_or_packed_batch(kind, padding):
    if padding == "packed":
        inputs = {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 0, 1, 2]])}
    else:
        inputs = {"attention_mask": torch.tensor(MASKS[padding])}
    model = build(kind)
    with Reads() as reads:
        model(torch.randint(4, 20, (2, 9)), **inputs, use_cache=False)
    assert set(reads.callers) == {"prepare_mask"}


@pytest.mark.parametrize("kind", ["deepseek_v3", "dots3_note_text", "gemma4_text"])
def test_models_that_pages_would_slow_keep_cache_leftpad(kind):
    if kind not in tiny_models.model_types():
        pytest.skip(f"this transformers has no {kind}")
    mask = integration.prepare_mask(
        batch_size=2,
        q_length=1,
        kv_length=9,
        q_offset=8,
        mask_function=masking.causal_mask_function,
        attention_mask=torch.tensor(MASKS["left"]),
        config=tiny_models.tiny_config(kind),
    )
    assert mask.layout.begins.tolist() == [0, 3]


def test_a_compiled_decode_step_copies_no_keys(monkeypatch):
    torch.compiler.reset()
    model, ids = build("llama"), torch.randint(4, 20, (2, 9))
    mask, cache = torch.tensor(MASKS["holes"]), new_cache(model, is_static=True)
    step(model, ids[:, :8], mask[:, :8], cache)
    problems, forward = [], _backends.forward
    monkeypatch.setattr(_backends, "forward", lambda *a: problems.append(a[0]) or forward(*a))
    logits = step(torch.compile(model, backend="eager", fullgraph=True), ids[:, 8:], mask, cache)
    assert [x.k.data_ptr() for x in problems] == [x.keys.data_ptr() for x in cache.layers]
    expected = build("llama", "eager")(ids, mask).logits[:, 8:]
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.gpu
def test_a_padded_decode_step_does_not_synchronise():
    real = torch.tensor(MASKS["holes"], device="cuda").bool()
    q, k, v = (torch.randn(2, 2, n, 64, device="cuda").half() for n in (1, 9, 9))
    sizes = {"batch_size": 2, "q_length": 1, "kv_length": 9, "q_offset": 8, "device": q.device}
    with graphs.synchronising_is_an_error():
        mask = integration.prepare_mask(
            **sizes, mask_function=masking.causal_mask_function, attention_mask=real
        )
        out = integration.attention(torch.nn.Module(), q, k, v, mask)[0]
    scores = (q.float() @ k.float().mT / 8).masked_fill(~real[:, None, None], -torch.inf)
    expected = (scores.softmax(-1) @ v.float()).transpose(1, 2)
    torch.testing.assert_close(out.float(), expected, atol=5e-3, rtol=0)
