"""attn_implementation="faext" against transformers' eager attention."""

import copy
import itertools

import pytest
import torch
from support import accuracy

from flashattn_ext import BlockMask, _backends
from flashattn_ext.integrations import transformers as integration
from flashattn_ext.integrations.transformers import _mask, _planning

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,  # large enough for scores that a wrong mask or cap would change
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
MODELS = {
    "llama": {},
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 16},
    # Every token goes to every expert, so that rounding cannot change its route. With two experts,
    # the gradient of the router's bias would be a single number, and its error a matter of luck.
    "gpt_oss": {"sliding_window": 8, "num_local_experts": 4, "num_experts_per_tok": 4},
}
BATCHES = ("full", "left", "right", "position_ids", "cu_seq_lens")


@pytest.fixture(autouse=True)
def _registered():
    integration.register()
    torch.manual_seed(0)


def tiny(kind, auto=None, **changes):
    auto = auto or transformers.AutoModelForCausalLM  # slow to import, so not at collection
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | changes)
    model = auto.from_config(config, attn_implementation="faext", experts_implementation="eager")
    return model.eval()


def eager(model):
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    return model


def arrange(sequences, layout, device="cpu"):
    """The model's inputs for a list of token tensors, and where in them the tokens are."""
    lengths = [len(tokens) for tokens in sequences]
    if layout in ("position_ids", "cu_seq_lens"):
        ids = torch.cat(sequences)[None]
        inputs = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}
        if layout == "cu_seq_lens":
            offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
            inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        real = torch.ones_like(ids, dtype=torch.bool)
    else:
        side = "left" if layout == "left" else "right"
        ids, real = (
            torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
            for rows in (sequences, [torch.ones(n, dtype=torch.bool) for n in lengths])
        )
        inputs = {"attention_mask": real.long(), "position_ids": (real.cumsum(1) - 1).clamp(min=0)}
    inputs["input_ids"] = ids
    return {name: x.to(device) for name, x in inputs.items()}, real.to(device)


def random_tokens(*lengths):
    return [torch.randint(1, SIZES["vocab_size"], (n,)) for n in lengths]


def logits_and_gradients(model, inputs, real, seed):
    logits = model(**inputs, use_cache=False).logits[real]
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(logits, parameters, seed.to(logits))
    return {"logits": logits.detach(), **dict(zip(names, gradients, strict=True))}


@pytest.mark.families("tiled", "sm90")
@pytest.mark.parametrize("layout", BATCHES)
@pytest.mark.parametrize("kind", MODELS)
def test_logits_and_gradients_match_eager(family, kind, layout, monkeypatch):
    """As for a single call, eager attention in the same dtype sets the scale of the error."""
    dtype = torch.float16 if family.on_gpu else torch.float32
    model = tiny(kind).to(family.device, dtype)
    lengths = (40, 40, 40) if layout == "full" else (40, 5, 23)
    sequences = random_tokens(*lengths)
    seed = torch.randn(sum(lengths), SIZES["vocab_size"]).to(dtype)

    calls, backward = [], _backends.backward
    monkeypatch.setattr(_backends, "backward", lambda *a: calls.append(1) or backward(*a))
    ours = logits_and_gradients(model, *arrange(sequences, layout, family.device), seed)
    assert len(calls) == SIZES["num_hidden_layers"]

    # Always padded, because not every model's eager attention keeps packed sequences apart.
    batch = (*arrange(sequences, "right", family.device), seed)
    # Not float64: the eager softmax is in float32, where that dtype's mask value overflows.
    ref = logits_and_gradients(eager(model).float(), *batch)
    plain = logits_and_gradients(eager(model), *batch) if family.on_gpu else ref
    for name, expected in ref.items():
        error, plain_error = ((x[name].float() - expected).norm() for x in (ours, plain))
        # Norms, as the largest error of a small parameter is too much a matter of luck.
        allowed = 2 * plain_error + (2e-3 if family.on_gpu else 2e-5) * expected.norm()
        assert error <= allowed, f"{name}: error {error:.3g} against a bound of {allowed:.3g}"


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("lengths", [(6, 6), (11, 3)], ids=["full", "left"])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "mistral"])
def test_generation_matches_eager(kind, lengths, cache):
    model = tiny(kind, **({"sliding_window": 8} if kind == "mistral" else {}))
    inputs, _ = arrange(random_tokens(*lengths), "left")
    del inputs["position_ids"]
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    ours, expected = (
        torch.stack(m.generate(**inputs, **options, cache_implementation=cache).logits)
        for m in (model, eager(model))
    )
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def test_unfilled_static_cache_without_a_mask():
    model, ids = tiny("llama"), torch.stack(random_tokens(9, 9))
    cache = transformers.StaticCache(config=model.config, max_cache_len=32)
    with torch.no_grad():
        steps = [model(part, None, None, cache).logits for part in ids.split(5, dim=1)]
        torch.testing.assert_close(torch.cat(steps, 1), eager(model)(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("rows", [1, 2])
def test_packed_rows_of_a_batch(rows):
    model, ids = tiny("llama"), torch.stack(random_tokens(7, 7))
    positions = torch.tensor([[0, 1, 2, 0, 0, 1, 2], [0, 1, 0, 1, 2, 3, 4]])[:rows]
    ours, expected = (
        m(ids, position_ids=positions, use_cache=False).logits for m in (model, eager(model))
    )
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layout", ["right", "position_ids"])
def test_gradient_checkpointing_recomputes_with_the_same_mask(layout, reentrant):
    plain, (inputs, real) = tiny("gpt_oss").train(), arrange(random_tokens(12, 5), layout)
    checkpointed = copy.deepcopy(plain)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (plain, checkpointed):
        model(**inputs, use_cache=False).logits[real].square().mean().backward()
    for ours, expected in zip(checkpointed.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, expected.grad)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_right_padding_in_two_calls_trains_as_eager_does(kind, reentrant, monkeypatch):
    """The loss takes in the padded tokens too."""
    monkeypatch.setattr(_planning, "LEAST_TOKENS_FOR_TWO_CALLS", 0)
    ours, (inputs, _) = tiny(kind).train(), arrange(random_tokens(12, 9, 11), "right")
    if kind == "gpt_oss":  # its keys lie head by head, so only a single row takes two calls
        inputs = {name: x[2:] for name, x in inputs.items()}
    reference = eager(ours)
    if reentrant is not None:
        ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls, backward = [], _backends.backward
    monkeypatch.setattr(_backends, "backward", lambda *a: calls.append(1) or backward(*a))
    for model in (ours, reference):
        model(**inputs, use_cache=False).logits.square().mean().backward()
    assert len(calls) > SIZES["num_hidden_layers"]
    for x, expected in zip(ours.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(x.grad, expected.grad)


@pytest.mark.parametrize("layout", ["right", "position_ids"])
def test_a_compiled_model_follows_each_batch(layout):
    torch.compiler.reset()
    model = tiny("gemma2")
    compiled = torch.compile(model, backend="aot_eager")
    for lengths in ((12, 5), (5, 12)):
        inputs, _ = arrange(random_tokens(*lengths), layout)
        torch.testing.assert_close(compiled(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize(
    ("layout", "use_cache"),
    [(None, True), (None, False), ("left", False), ("position_ids", True), ("cu_seq_lens", False)],
)
def test_a_compiled_llama_has_no_graph_break(layout, use_cache):
    torch.compiler.reset()
    model = tiny("llama", num_hidden_layers=1)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for lengths in ((12, 5), (5, 12)):
        inputs, _ = arrange(random_tokens(*lengths), layout)
        inputs = inputs if layout else {"input_ids": inputs["input_ids"]}
        ours, expected = (m(**inputs, use_cache=use_cache).logits for m in (compiled, model))
        torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("layout", ["left", "position_ids"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_windows_and_documents_compile_at_any_length(kind, layout, monkeypatch):
    """With no mask that has a value for each score."""
    torch.compiler.reset()
    monkeypatch.setattr(_mask, "MOST_TRACED_SCORES", 100)
    model, problems = tiny(kind, sliding_window=4, num_hidden_layers=1), []
    inputs, _ = arrange(random_tokens(12, 1, 5), layout)
    inputs["position_ids"][0, 7:12] += 3  # without a cache, a jump begins a document too
    expected, forward = model(**inputs, use_cache=False).logits, _backends.forward
    monkeypatch.setattr(_backends, "forward", lambda *a: problems.append(a[0]) or forward(*a))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(**inputs, use_cache=False).logits, expected)
    (problem,) = problems
    assert problem.attn_mask is None or problem.attn_mask.shape[-2] == 1


def test_a_long_compiled_call_reads_its_rule_outside_the_graph(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(_mask, "MOST_TRACED_SCORES", 100)
    model, masks = tiny("gemma3_text", sliding_window=4, num_hidden_layers=1), []
    ids = torch.stack(random_tokens(11))
    expected, forward = model(ids).logits, _backends.forward
    monkeypatch.setattr(
        _backends, "forward", lambda *a, **k: masks.append(a[0].has_attn_mask) or forward(*a, **k)
    )
    torch.testing.assert_close(torch.compile(model, backend="eager")(ids).logits, expected)
    assert masks == [False]


@pytest.mark.parametrize("padded", [False, True])
def test_an_exported_llama_follows_each_batch(padded):
    def batch(*lengths):
        inputs, _ = arrange(random_tokens(*lengths), "left")
        return (inputs if padded else {"input_ids": inputs["input_ids"]}) | {"use_cache": False}

    model, example, other = tiny("llama", num_hidden_layers=1), batch(7, 7), batch(4, 20)
    tokens = {1: torch.export.Dim("tokens", max=4096)}
    shapes = {name: tokens if torch.is_tensor(x) else None for name, x in example.items()}
    exported = torch.export.export(model, (), example, dynamic_shapes=shapes).module()
    torch.testing.assert_close(exported(**other).logits, model(**other).logits)


@torch.no_grad()
def test_compiled_steps_build_their_masks_from_a_static_cache():
    torch.compiler.reset()
    model, (inputs, real) = tiny("llama", num_hidden_layers=1), arrange(random_tokens(7, 5), "left")
    compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=False)
    ids, cache = inputs["input_ids"], transformers.StaticCache(model.config, max_cache_len=12)
    mask = torch.nn.functional.pad(real, (0, 5), value=True)
    steps = [model(ids[:, :3], mask, None, cache).logits]
    steps += [compiled(x, mask, None, cache).logits for x in ids[:, 3:].split([2, 1, 1], dim=1)]
    expected = eager(model)(ids, real).logits
    torch.testing.assert_close(torch.cat(steps, 1)[real], expected[real], atol=1e-4, rtol=0)


def test_compiled_generation_from_a_static_cache():
    torch.compiler.reset()
    model, (inputs, _) = tiny("gemma2"), arrange(random_tokens(6, 3), "left")
    del inputs["position_ids"]
    compiling = transformers.CompileConfig(backend="aot_eager", mode=None)
    compiling._compile_all_devices = True  # on a GPU, a static cache alone turns compiling on
    inputs |= {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    ours = model.generate(**inputs, cache_implementation="static", compile_config=compiling)
    expected = eager(model).generate(**inputs)
    torch.testing.assert_close(ours.logits, expected.logits, atol=1e-4, rtol=0)


def test_cross_attention_does_not_mask_queries_by_the_encoders_padding():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.BartConfig(vocab_size=96, d_model=64, init_std=0.2, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation="faext").eval()
    inputs, _ = arrange(random_tokens(9, 4), "right")
    del inputs["position_ids"]
    inputs["decoder_input_ids"] = torch.stack(random_tokens(9, 9))
    ours, expected = (m(**inputs).last_hidden_state for m in (model, eager(model)))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", ["left", "right"])
def test_bidirectional_window(layout):
    model = tiny("modernbert", transformers.AutoModel, local_attention=8, head_dim=16)
    inputs, real = arrange(random_tokens(20, 13), layout)
    ours, expected = (m(**inputs).last_hidden_state[real] for m in (model, eager(model)))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def layer_call(dtype=torch.float32, mask=None, **kwargs):
    layer = tiny("llama").to(dtype).model.layers[0].self_attn
    q, k, v = torch.randn(3, 1, 4, 6, 64)
    return transformers.AttentionInterface()["faext"](layer, q, k, v, mask, **kwargs)[0]


def test_float32_inputs_take_the_autocast_or_weight_dtype():
    assert layer_call(torch.float16).dtype == torch.float16
    with torch.autocast("cpu", torch.bfloat16):
        assert layer_call().dtype == torch.bfloat16


@pytest.mark.parametrize("padding", [None, torch.tensor([[0, 1, 1, 0, 1, 1]])])
def test_a_layer_without_a_mask_rule_is_causal_if_it_says_so(padding):
    model = tiny("llama")
    mask = transformers.masking_utils.create_causal_mask(
        model.config, torch.zeros(1, 6, 64), padding, None
    )
    q, k, v = torch.randn(3, 1, 4, 6, 64)
    attend, layer = transformers.AttentionInterface()["faext"], model.model.layers[0].self_attn
    accuracy.assert_equal(attend(layer, q, k, v, padding)[0], attend(layer, q, k, v, mask)[0])


def test_dropout_and_a_window_pair_are_passed_on():
    def run(**kwargs):
        torch.manual_seed(0)
        return layer_call(**kwargs)

    accuracy.assert_equal(run(sliding_window=(2, 0), is_causal=False), run(sliding_window=3))
    assert not torch.equal(run(dropout=0.5), run())


@pytest.mark.parametrize(
    ("error", "name", "kwargs"),
    [
        (NotImplementedError, "block_indices", {"block_indices": torch.zeros(1, 4, 6, 2)}),
        (NotImplementedError, "output_attentions", {"output_attentions": True}),
        (ValueError, "mask has shape", {"mask": torch.ones(1, 1, 6, 7).bool()}),
        (ValueError, "mask has dtype", {"mask": torch.ones(1, 1, 6, 6).long()}),
        (ValueError, "attention_mask", {"mask": torch.ones(1, 7).bool()}),
        (ValueError, "cu_seq_lens_k", {"cu_seq_lens_q": torch.tensor([0, 6])}),
        (ValueError, "sliding_window", {"sliding_window": 0}),
    ],
)
def test_layer_refuses(error, name, kwargs):
    with pytest.raises(error, match=name):
        layer_call(**kwargs)


def make_mask(create, implementation="faext", padding=None, **kwargs):
    config = transformers.LlamaConfig(attention_chunk_size=4, attn_implementation=implementation)
    create = getattr(transformers.masking_utils, create)
    return create(config, torch.zeros(1, 10, 64), padding, None, **kwargs)


def assert_attends_by(scores_bias, mask, **kwargs):
    q, k, v = torch.randn(3, 1, 4, 10, 64)
    out = transformers.AttentionInterface()["faext"](torch.nn.Module(), q, k, v, mask, **kwargs)[0]
    expected = (q @ k.mT / 8 + scores_bias).softmax(-1) @ v
    torch.testing.assert_close(out, expected.transpose(1, 2))


RESTARTS = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 6]])
BLOCKS = torch.tensor([[-1, 0, 0, -1, -1, 1, 1, 1, -1, -1]])
MASKS = {
    "or": ("create_causal_mask", {"or_mask_function": lambda b, h, i, j: j == 5}),
    "and": ("create_causal_mask", {"and_mask_function": lambda b, h, i, j: j != 5}),
    "images": ("create_causal_mask", {"block_sequence_ids": BLOCKS}),
    "packed": ("create_causal_mask", {"position_ids": RESTARTS}),
    "packed-images": (
        "create_causal_mask",
        {"block_sequence_ids": BLOCKS, "position_ids": RESTARTS},
    ),
    "chunks": ("create_chunked_causal_mask", {}),
    "packed-chunks": ("create_chunked_causal_mask", {"position_ids": RESTARTS}),
    "padded": ("create_causal_mask", {"padding": RESTARTS != 4}),
}


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_mask_rules_match_eagers_mask(name, with_bias):
    create, options = MASKS[name]
    expected = make_mask(create, "eager", **options)
    bias = torch.randn(1, 4, 10, 10) if with_bias else None
    mask = make_mask(create, **options)
    assert_attends_by(expected + bias if with_bias else expected, mask, position_bias=bias)
    accuracy.assert_equal(mask.dense(), expected)


def test_text_needs_no_mask_in_a_model_of_images_and_chunks_need_only_ranges():
    text = make_mask("create_causal_mask", block_sequence_ids=torch.full((1, 10), -1))
    assert text.layout == make_mask("create_causal_mask").layout
    assert isinstance(make_mask("create_chunked_causal_mask").layout.mask, BlockMask)


def test_a_mask_that_the_model_edits_is_followed():
    mask, expected = (make_mask("create_causal_mask", name) for name in ("faext", "eager"))
    mask[..., 0] = expected[..., 0] = -1.0
    assert_attends_by(expected, mask)


def test_indices_select_among_the_keys_of_the_mask():
    indices = torch.tensor([[[0, 7, -1, i] for i in range(10)]])
    selected = (indices[..., None] == torch.arange(10)).any(2)
    expected = make_mask("create_causal_mask", "eager").masked_fill(~selected, -torch.inf)
    assert_attends_by(expected, make_mask("create_causal_mask"), indices=indices)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.bfloat16])
def test_a_mask_of_four_axes_replaces_causality_and_positions(dtype):
    model, ids = tiny("llama"), torch.stack(random_tokens(10, 10))
    visible = (torch.rand(2, 1, 10, 10) < 0.5) | torch.eye(10, dtype=torch.bool)
    additive = torch.where(visible, 0, -torch.inf)
    mask = visible if dtype == torch.bool else additive.to(dtype).nan_to_num()
    ours, expected = model(ids, mask, RESTARTS), eager(model)(ids, additive, RESTARTS)
    torch.testing.assert_close(ours.logits, expected.logits, atol=1e-4, rtol=0)


def test_t5_trains_its_position_bias():
    config = transformers.T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=32, num_layers=2)
    inputs, _ = arrange(random_tokens(9, 4), "right")
    del inputs["position_ids"]
    inputs["decoder_input_ids"] = inputs["labels"] = torch.stack(random_tokens(6, 6))
    gradients = []
    for name in ("faext", "eager"):
        torch.manual_seed(0)
        auto = transformers.AutoModelForSeq2SeqLM
        model = auto.from_config(copy.deepcopy(config), attn_implementation=name).eval()
        gradients.append(torch.autograd.grad(model(**inputs).loss, list(model.parameters())))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_offsets_with_padding_are_refused():
    inputs, _ = arrange(random_tokens(3, 4), "cu_seq_lens")
    with pytest.raises(ValueError, match="no attention_mask"):
        tiny("llama")(**inputs, attention_mask=torch.tensor([[1] * 6 + [0]]))


def test_offsets_of_another_batch_are_refused():
    inputs, _ = arrange(random_tokens(3, 4), "cu_seq_lens")
    inputs["cu_seq_lens_q"] += torch.tensor([0, 0, 1], dtype=torch.int32)
    with pytest.raises(ValueError, match="cu_seq_lens_q does not describe"):
        tiny("llama")(**inputs)


def assert_batch_follows_eager(model, tolerance, **options):
    """Prompts are prefilled in chunks, beside other requests' decode steps."""
    prompts = [x.tolist() for x in random_tokens(1, 70, 19, 45)]
    options |= {"num_blocks": 64, "max_batch_tokens": 32, "return_logprobs": True}
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(**options),
        progress_bar=False,
    )
    assert model.config._attn_implementation == "faext"
    assert [len(result.generated_tokens) for result in results.values()] == [6] * len(prompts)
    reference = eager(model).float().requires_grad_(False)
    for result in results.values():
        tokens = torch.tensor(result.prompt_ids + result.generated_tokens, device=model.device)
        logprobs = reference(tokens[None]).logits[0, -7:-1].log_softmax(-1)
        expected = logprobs.gather(1, tokens[-6:, None]).flatten().cpu()
        torch.testing.assert_close(torch.tensor(result.logprobs), expected, atol=tolerance, rtol=0)


PAGED_MODELS = MODELS | {
    # Its layers are not told of the window.
    "phimoe": {"sliding_window": 8, "num_local_experts": 2},
}


@pytest.mark.parametrize("kind", PAGED_MODELS)
def test_generate_batch(kind, monkeypatch):
    pytest.importorskip("psutil")  # with which transformers measures the host's memory
    calls, forward = [], _backends.forward
    monkeypatch.setattr(_backends, "forward", lambda *a: calls.append(a[0]) or forward(*a))
    assert_batch_follows_eager(tiny(kind, **PAGED_MODELS[kind]), 1e-4, use_cuda_graph=False)
    assert any(problem.cu_seqlens_q is not None for problem in calls)


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_generate_batch_on_the_gpu(kind, graphs):
    model = tiny(kind).to("cuda", torch.float16)
    assert_batch_follows_eager(model, 0.02, use_cuda_graph=graphs)


@torch.no_grad()
def test_the_step_that_fills_a_static_cache_is_not_compiled_again():
    torch.compiler.reset()
    model, graphs = tiny("llama", num_hidden_layers=1), []
    compiling = transformers.CompileConfig(
        fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None
    )
    compiling._compile_all_devices = True
    options = {"max_new_tokens": 4, "cache_implementation": "static", "compile_config": compiling}
    model.generate(torch.stack(random_tokens(5, 5)), **options)
    assert len(graphs) == 1


def test_an_old_transformers_is_refused(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.16.2")
    with pytest.raises(ImportError, match=r"5\.17 or newer"):
        integration.register()


PRETRAINED = "distilbert/distilgpt2"
PROMPTS = ("It was the best of times, it was", "Water boils at", "The capital of France is")


@pytest.fixture(scope="module")
def pretrained():
    integration.register()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            PRETRAINED, attn_implementation="faext"
        )
    except OSError as error:
        pytest.skip(f"cannot load {PRETRAINED} from the Hugging Face hub: {error}")
    return model.requires_grad_(False), [torch.tensor(tokenizer.encode(p)) for p in PROMPTS]


def greedy(model, sequences, layout, steps=3):
    """The longer sequences and the last logits. `generate` can only continue left-padded rows."""
    for _ in range(steps):
        inputs, real = arrange(sequences, layout)
        logits = model(**inputs, use_cache=False).logits[real]
        rows = logits.split([len(tokens) for tokens in sequences])
        sequences = [torch.cat([s, x[-1:].argmax(1)]) for s, x in zip(sequences, rows, strict=True)]
    return [tokens.tolist() for tokens in sequences], logits


@pytest.mark.xdist_group("pretrained")
@pytest.mark.parametrize("layout", ["left", "right", "position_ids"])
def test_pretrained_model_gives_eagers_logits_and_text(pretrained, layout):
    model, prompts = pretrained
    model.set_attn_implementation("eager")
    expected_text, expected_logits = greedy(model, prompts, layout)
    model.set_attn_implementation("faext")
    assert model.config._attn_implementation == "faext"
    text, logits = greedy(model, prompts, layout)
    assert text == expected_text
    torch.testing.assert_close(logits, expected_logits, atol=1e-3, rtol=0)  # logits reach 100

    if layout == "left":
        inputs, _ = arrange(prompts, layout)
        del inputs["position_ids"]
        generated = model.generate(**inputs, max_new_tokens=3, do_sample=False, pad_token_id=0)
        assert generated[:, -3:].tolist() == [tokens[-3:] for tokens in expected_text]
