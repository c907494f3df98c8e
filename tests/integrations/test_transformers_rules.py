"""Models whose layers say one thing and whose masks say another, and where documents begin."""

import copy
import inspect
import pickle

import pytest
import torch

from flashattn_ext.integrations import transformers as integration

transformers = pytest.importorskip("transformers")

from support import tiny_models  # noqa: E402

PACKED = [0, 1, 2, 3, 4, 0, 1, 2]


@pytest.fixture(autouse=True)
def _registered():
    integration.register()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def both(kind, **changes):
    """The same model under faext and under eager attention."""
    config = tiny_models.tiny_config(kind)
    config.update(changes)
    return [tiny_models.build(kind, config, name) for name in ("faext", "eager")]


def tokens(count, rows=1):
    return torch.randint(4, 20, (rows, count))


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def assert_same_output(models, **inputs):
    assert_close(*(model(**inputs)[0] for model in models))


def run_apart(model, ids, positions, lengths):
    parts = zip(ids.split(lengths, 1), positions.split(lengths, 1), strict=True)
    return torch.cat([model(x, position_ids=at)[0] for x, at in parts], dim=1)


def test_pegasus_x_decoder_does_not_see_later_tokens():
    models, source, target = both("pegasus_x"), tokens(8), tokens(6)
    assert_same_output(models, input_ids=source, decoder_input_ids=target)
    changed = torch.cat([target[:, :-1], target[:, -1:] + 1], dim=1)
    before, after = (models[0](source, decoder_input_ids=x).logits for x in (target, changed))
    assert torch.equal(before[:, :-1], after[:, :-1])
    assert not torch.equal(before[:, -1], after[:, -1])


def test_paligemma_without_token_type_ids():
    assert_same_output(both("paligemma"), input_ids=tokens(8))


@pytest.mark.parametrize("mask", [None, torch.ones(1, 8, dtype=torch.long)], ids=["none", "ones"])
def test_aimv2_text_tower_is_causal_only_with_a_mask(mask):
    towers = [model.text_model for model in both("aimv2")]
    assert_same_output(towers, input_ids=tokens(8), attention_mask=mask)


@pytest.mark.parametrize("offsets", [False, True], ids=["position_ids", "cu_seq_lens"])
@pytest.mark.parametrize(
    "kind", ["ministral3", "llama4_text", "gpt_bigcode", "gpt_oss", "opt", "bert"]
)
def test_flattened_documents_give_what_they_give_apart(kind, offsets):
    """In 5.17 the first three give their layers no position_ids; the rest have no packing rule."""
    ours, eager = both(kind)
    documents = [tokens(n) for n in (6, 1, 5)]
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=offsets)
    batch = collator([{"input_ids": x[0].tolist()} for x in documents])
    del batch["labels"]
    assert_close(ours(**batch)[0], torch.cat([eager(x)[0] for x in documents], dim=1))


@pytest.mark.parametrize(
    ("positions", "inputs"),
    [
        ([0, 1, 2, 2, 3, 4, 5, 6], {"attention_mask": torch.ones(1, 8)}),
        ([0, 1, 2, 2, 3, 4, 5, 6], {}),
        ([0, 0, 1, 2, 3, 4, 5, 6], {}),
        ([0, 1, 2, 3, 10, 11, 12, 13], {"use_cache": False}),
        ([0, 1, 2, 3, 10, 11, 12, 13], {}),
        (PACKED, {"attention_mask": torch.ones(1, 8)}),
    ],
    ids=["repeat-ones", "repeat", "repeated-start", "jump-no-cache", "jump", "restart-ones"],
)
def test_other_positions_split_a_row_only_where_eager_does(positions, inputs):
    positions = torch.tensor([positions])
    assert_same_output(both("llama"), input_ids=tokens(8), position_ids=positions, **inputs)


@pytest.mark.parametrize(
    ("positions", "lengths"),
    [
        ([3, 4, 5, 0, 1, 2, 0, 1], [3, 3, 2]),
        ([2, 3, 4, 2, 3, 4, 0, 1], [3, 3, 2]),
        ([0, 0, 1, 2, 0, 0, 1, 2], [1, 3, 1, 3]),
    ],
)
def test_positions_that_fall_back_to_their_start_begin_a_document(positions, lengths):
    (ours, eager), ids, positions = both("llama"), tokens(8), torch.tensor([positions])
    assert_close(ours(ids, position_ids=positions)[0], run_apart(eager, ids, positions, lengths))


def test_a_decoder_that_builds_no_mask_stays_causal_and_refuses_documents(monkeypatch):
    """Moshi is such a decoder in transformers 5.17."""
    (ours, eager), ids = both("llama"), tokens(8)
    ours.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    expected = eager(ids).logits
    monkeypatch.setattr(inspect.getmodule(ours), "create_causal_mask", lambda **_: None)
    assert_close(ours(ids).logits, expected)
    with pytest.raises(NotImplementedError, match=r"packed.*padded batch"):
        ours(ids, position_ids=torch.tensor([PACKED]))


def switched(model):
    model = copy.deepcopy(model)
    model.set_attn_implementation("faext")
    return model


@pytest.mark.parametrize(
    "obtain",
    [
        switched,
        lambda model: switched(model).forward,  # as PEFT calls a model
        lambda model: pickle.loads(pickle.dumps(switched(model))),
    ],
    ids=["switched", "forward", "pickled"],
)
def test_documents_stay_apart_however_the_model_was_obtained(obtain):
    eager, ids, positions = both("ministral3")[1], tokens(8), torch.tensor([PACKED])
    expected = run_apart(eager, ids, positions, [5, 3])
    assert_close(obtain(eager)(ids, position_ids=positions)[0], expected)


@pytest.mark.parametrize("calls_between", [0, 1])
def test_an_interrupted_call_leaves_no_documents_behind(calls_between):
    def interrupt(*_):
        raise KeyboardInterrupt

    (ours, eager), ids = both("llama"), tokens(8)
    with ours.model.norm.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        ours(ids, position_ids=torch.tensor([PACKED]))
    for _ in range(calls_between):
        assert_same_output((ours, eager), input_ids=ids)
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": "static"}  # its masks are built before the call
    assert_close(*(model.generate(ids, **options).logits for model in (ours, eager)))


def test_documents_of_a_decoder_all_see_the_whole_encoder():
    ours, eager = both("bert", is_decoder=True, add_cross_attention=True)
    ids, positions = tokens(8), torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])
    options = {"encoder_hidden_states": torch.randn(1, 8, ours.config.hidden_size)}
    apart = [eager(part, use_cache=False, **options)[0] for part in ids.split([3, 5], dim=1)]
    packed = ours(ids, position_ids=positions, use_cache=False, **options)[0]
    assert_close(packed, torch.cat(apart, dim=1))


def test_t5gemma_encoder_window():
    config = tiny_models.tiny_config("t5gemma")
    config.encoder.sliding_window = 6
    models = [tiny_models.build("t5gemma", config, name) for name in ("faext", "eager")]
    assert_same_output([model.get_encoder() for model in models], input_ids=tokens(7))


@pytest.mark.parametrize("kind", ["mistral", "qwen2_moe", "gemma3_text"])
def test_window_of_a_decoder_that_attends_both_ways(kind):
    assert_same_output(both(kind, is_causal=False), input_ids=tokens(12), use_cache=False)


@pytest.mark.parametrize("kind", ["mistral", "modernbert"])
def test_padding_in_the_middle_takes_up_room_in_a_window(kind):
    mask = torch.ones(2, 12, dtype=torch.long)
    mask[0, 3:5] = mask[1, 7] = mask[1, 9] = 0
    assert_same_output(both(kind), input_ids=tokens(12, rows=2), attention_mask=mask)


@pytest.mark.parametrize("kind", ["layoutlm", "doge", "deepseek_v32"])
def test_a_model_that_computes_its_own_mask(kind):
    mask = torch.tensor([[1] * 8, [1] * 6 + [0] * 2])
    ids = tokens(8, rows=2)
    assert_close(*(model(ids, attention_mask=mask)[0][mask.bool()] for model in both(kind)))


@pytest.mark.parametrize("with_offsets", [False, True])
@pytest.mark.parametrize("kind", ["layoutlm", "moshi", "deepseek_v32"])
def test_a_model_that_computes_its_own_mask_keeps_documents_apart(kind, with_offsets):
    (ours, eager), documents = both(kind), [tokens(n) for n in (5, 3)]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_offsets)
    batch = collate([{"input_ids": x[0].tolist()} for x in documents])
    del batch["labels"]
    apart = [eager(x, attention_mask=torch.ones_like(x))[0] for x in documents]
    assert_close(ours(batch.pop("input_ids"), **batch)[0], torch.cat(apart, dim=1))


def test_such_a_model_needs_offsets_for_several_packed_rows():
    with pytest.raises(NotImplementedError, match="return_flash_attn_kwargs=True"):
        both("layoutlm")[0](tokens(8, rows=2), position_ids=torch.tensor([PACKED] * 2))


@pytest.mark.parametrize("is_switched", [False, True])
def test_minimax_m3_attends_to_the_blocks_that_it_selects(is_switched):
    ours, eager = both("minimax_m3_vl_text")
    assert any(getattr(layer, "indexer", None) for layer in ours.modules())
    ours = switched(eager) if is_switched else ours
    mask, ids = torch.tensor([[1] * 12, [0] * 3 + [1] * 9]), tokens(12, rows=2)
    assert_close(*(model(ids, attention_mask=mask)[0][mask.bool()] for model in (ours, eager)))


def test_gemma3_image_tokens_see_each_other():
    image = torch.tensor([[0, 1, 1, 1, 0, 1, 1, 0]])
    models, ids = both("gemma3"), tokens(8)
    assert_same_output(models, input_ids=ids, token_type_ids=image)
    assert not torch.allclose(models[0](ids, token_type_ids=image)[0], models[0](ids)[0])


def test_llama4_generates_past_its_first_chunk():
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    options |= {"input_ids": tokens(7, rows=2)}
    options |= {"attention_mask": torch.tensor([[1] * 7, [0] * 2 + [1] * 5])}
    assert_close(
        *(m.generate(**options).logits for m in both("llama4_text", attention_chunk_size=4))
    )


@pytest.mark.parametrize("kind", ["bloom", "gpt_neo", "deberta", "resnet"])
def test_a_model_that_never_calls_us_says_so_once_when_it_is_loaded(kind):
    with pytest.warns(UserWarning, match='never calls "faext"') as caught:
        tiny_models.build(kind, tiny_models.tiny_config(kind), "faext")
    named = [str(x.message).split()[0] for x in caught if "never calls" in str(x.message)]
    assert named == [tiny_models.model_class(kind).__name__]


def test_and_when_it_is_switched():
    model = tiny_models.build("resnet", tiny_models.tiny_config("resnet"), "eager")
    with pytest.warns(UserWarning, match='ResNetModel never calls "faext"'):
        model.set_attn_implementation("faext")


@pytest.mark.filterwarnings("error:.*never calls")
@pytest.mark.parametrize("kind", ["llama", "dpr", "git", "deepseek_vl_hybrid"])
def test_a_model_of_which_some_part_calls_us_loads_in_silence(kind):
    ours, eager = both(kind)
    assert_same_output((ours, eager), input_ids=tokens(8))
    switched(eager)
