"""Runs one model type under "faext" and under eager attention, on each kind of batch."""

import contextlib
import enum
import inspect
import warnings
from dataclasses import dataclass, field, replace
from unittest import mock

import torch
import transformers
from transformers import masking_utils, modeling_utils

from flashattn_ext import _backends

from . import special_inputs, tiny_models
from .special_inputs import TOKENS

PADDINGS = {"left": (0, 5), "right": (10, 12), "middle": (3, 5), "nowhere": (0, 0)}
DOCUMENTS = (6, 1, 5)
REMEDIES = ("attn_implementation=", "Pass a padded batch")
TOLERANCE = 1e-3  # of an output's largest value; a wrong mask gives a hundred times as much
# In transformers 5.17 these decoders build their causal mask only if given an attention_mask, so
# eager would see later tokens without one. SDPA and faext stay causal.
CAUSAL_ONLY_WITH_A_MASK = ("moshi",)


class Verdict(enum.Enum):
    """A type gets the last of these that any of its cases gets."""

    NOT_CALLED = "matches eager, never calls faext, and says so"
    NOT_REACHED = "matches eager, but these inputs reach no layer that calls faext"
    MATCHES = "matches eager"
    REFUSED = "refused with a clear error"
    MISREPORTS = "calls faext, but says that it never does"
    CRASHED = "raises an error that names no remedy"
    DIFFERS = "differs from eager"


@dataclass
class Case:
    inputs: dict
    generates: bool = False
    packed: bool = False
    submodel: str = ""  # such as a vision tower
    # Queries that see no key get zeros from us, and the mean of all values from eager.
    keyless: dict = field(default_factory=dict)  # from a sequence's length to their indices


class CannotBuild(Exception):
    """The tiny model does not run under eager attention either."""


def sweep(kind):
    """Maps the name of each case that eager can run to its verdict, and a line of detail."""
    config, cases, expected = _eager_results(kind)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = tiny_models.build(kind, config, "faext")
    except Exception as error:
        return {"loading": _verdict_on_error(error)}
    says_idle = any("never calls" in str(warning.message) for warning in caught)
    return {name: _judge(model, cases[name], expected[name], says_idle) for name in expected}


def worst(results):
    return max((verdict for verdict, _ in results.values()), key=list(Verdict).index)


def _eager_results(kind):
    errors = []
    for widths in tiny_models.WIDTHS:
        try:
            config = tiny_models.tiny_config(kind, widths)
            tiny_models.check_size(kind, config)
            model = tiny_models.build(kind, config, "eager")
            cases = _cases(model)
            expected = {"plain": _run(model, _for_eager(kind, cases["plain"]))}
        except Exception as error:
            errors.append(_one_line(error))
            continue
        for name in list(cases)[1:]:
            # Not every model takes every input, or has a static cache.
            with contextlib.suppress(Exception), _watched_eager(cases[name]):
                expected[name] = _run(model, _for_eager(kind, cases[name]))
        return config, cases, expected
    raise CannotBuild(errors[0])


def _for_eager(kind, case):
    if case.packed and hasattr(
        inspect.getmodule(tiny_models.model_class(kind)), "create_compression_mask"
    ):
        # Sparse attention chooses its keys within documents only if it is given their offsets.
        offsets = torch.tensor([0, *DOCUMENTS]).cumsum(0).int()
        given = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), offsets)
        return replace(case, inputs=given | case.inputs)
    if kind not in CAUSAL_ONLY_WITH_A_MASK or "input_ids" not in case.inputs:
        return case
    ones = torch.ones_like(case.inputs["input_ids"])
    return replace(case, inputs={"attention_mask": ones} | case.inputs)


def _judge(model, case, expected, says_idle):
    try:
        with mock.patch.object(_backends, "forward", wraps=_backends.forward) as forward:
            outputs = _run(model, case, must_be_finite=False)
    except Exception as error:
        return _verdict_on_error(error)
    for name, right in expected.items():
        if name not in outputs or outputs[name].shape != right.shape:
            return Verdict.DIFFERS, f"{name} is missing, or has another shape"
        error = (outputs[name] - right).abs().max()
        if not error <= TOLERANCE * right.abs().max():
            return Verdict.DIFFERS, f"{name} is off by {error:.2g} in {right.abs().max():.2g}"
    if says_idle:
        return (Verdict.MISREPORTS if forward.called else Verdict.NOT_CALLED), ""
    return (Verdict.MATCHES if forward.called else Verdict.NOT_REACHED), ""


def _verdict_on_error(error):
    is_clear = isinstance(error, NotImplementedError) and any(x in str(error) for x in REMEDIES)
    return (Verdict.REFUSED if is_clear else Verdict.CRASHED), _one_line(error)


def _one_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


@torch.no_grad()
def _run(model, case, must_be_finite=True):
    torch.manual_seed(0)  # some models draw random numbers even when evaluating
    inputs = {name: x.clone() if torch.is_tensor(x) else x for name, x in case.inputs.items()}
    model = model.get_submodule(case.submodel)
    if case.generates:
        return {"logits": torch.stack(model.generate(**inputs).logits).clamp(min=-1e4)}
    outputs = {name: _compared(x, case) for name, x in _float_tensors(model(**inputs))}
    if must_be_finite and not (outputs and all(x.isfinite().all() for x in outputs.values())):
        raise ValueError("the model has no finite output")
    return outputs


def _compared(output, case):
    length = output.shape[1] if output.ndim > 1 else None
    if length not in case.keyless:
        return output
    return output[:, [token for token in range(length) if token not in case.keyless[length]]]


def _float_tensors(value, name="output"):
    if name.endswith("attentions"):  # only eager forms the weights
        return
    if torch.is_tensor(value) and value.is_floating_point() and value.numel():
        yield name, value
    elif isinstance(value, dict | tuple | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _float_tensors(part, f"{name}.{key}")


@contextlib.contextmanager
def _watched_eager(case):
    """Notes the padded tokens that see no key, and keeps packed documents apart.

    Eager attention often lets documents mix, so it gets a block-diagonal mask. Running them one by
    one would not do for models with recurrent layers or convolutions, which mix them whatever the
    attention does.
    """
    document = torch.repeat_interleave(torch.tensor(DOCUMENTS))
    apart = document[:, None] != document

    def eager_mask(**arguments):
        """Some models choose keys by their mask, or add keys to it."""
        if (arguments["q_length"], arguments["kv_length"]) != apart.shape:
            return masking_utils.eager_mask(**arguments)
        mask = masking_utils.eager_mask(**arguments | {"allow_is_bidirectional_skip": False})
        return mask.masked_fill(apart, torch.finfo(mask.dtype).min)

    def get_interface(implementation, eager):
        def attention(module, query, key, value, attention_mask=None, *args, **kwargs):
            if "attention_mask" in case.inputs and attention_mask is not None:
                tokens = (attention_mask.amax(-1) < -1e30).nonzero()[:, -1].tolist()
                case.keyless.setdefault(query.shape[2], set()).update(tokens)
            if case.packed and query.shape[2] == key.shape[2] == TOKENS:
                mask = torch.zeros(1, 1, 1, 1) if attention_mask is None else attention_mask
                attention_mask = torch.where(apart, torch.finfo(torch.float32).min, mask)
            return eager(module, query, key, value, attention_mask, *args, **kwargs)

        return attention

    patch = mock.patch.object(
        modeling_utils.ALL_ATTENTION_FUNCTIONS, "get_interface", get_interface
    )
    masks = {"eager": eager_mask} if case.packed else {}
    with patch, mock.patch.dict(transformers.AttentionMaskInterface._global_mapping, masks):
        yield


def _cases(model):
    names = inspect.signature(model.forward).parameters
    inputs = _inputs(model, names)
    cases = {"plain": Case(inputs)}
    masks = _masks(inputs) if "attention_mask" in names else {}
    for side, mask in masks.items():
        keyless = {TOKENS: set(range(*PADDINGS[side]))} if side == "left" else {}
        cases[f"padded {side}"] = Case(inputs | {"attention_mask": mask}, keyless=keyless)
    if set(inputs) == {"input_ids"}:
        cases |= _packed_cases(model, inputs["input_ids"][:1], names)
    if model.can_generate():
        cases |= _generating_cases(inputs, masks.get("left"))
    return cases | _tower_cases(model)


def _tower_cases(model):
    """A text prompt never reaches a model's encoders of images and sound, so they run alone."""
    cases, seen = {}, {id(model.config)}
    for name, part in model.named_modules():
        if isinstance(part, transformers.PreTrainedModel) and id(part.config) not in seen:
            seen.add(id(part.config))
            with contextlib.suppress(AttributeError, TypeError):  # its config lacks a size
                inputs = _inputs(part, inspect.signature(part.forward).parameters)
                if inputs and "input_ids" not in inputs:
                    cases[f"{name} alone"] = Case(inputs, submodel=name)
    return cases


def _inputs(model, names):
    """Models that generate from text get text alone, since images need a processor's tokens."""
    torch.manual_seed(0)
    config, inputs = model.config, {}
    if config.model_type in special_inputs.INPUTS:
        return special_inputs.INPUTS[config.model_type](config)
    if "input_ids" in names:
        inputs["input_ids"] = torch.randint(4, 20, (2, TOKENS))
        end = getattr(config.get_text_config(), "eos_token_id", None)
        if not model.can_generate() and isinstance(end, int):
            inputs["input_ids"][:, -1] = max(end, 20)  # CLIP pools this token, or the highest
    if "decoder_input_ids" in names:
        inputs["decoder_input_ids"] = torch.randint(4, 20, (2, TOKENS - 3))
    pixels = names.get("pixel_values")
    needs_pixels = hasattr(model, "logit_scale") or (pixels and pixels.default is pixels.empty)
    if "input_ids" in names and not needs_pixels:
        return inputs
    if "grid_thw" in names:
        return _patches(config, next(iter(names)))
    for name in ("pixel_values", "pixel_values_videos"):
        if name in names:
            return inputs | {name: _pixels(getattr(config, "vision_config", config))}
    if "input_values" in names:
        if hasattr(config, "audio_channels"):  # a codec, with many samples to a token
            return inputs | {"input_values": torch.randn(2, config.audio_channels, 12000)}
        return inputs | {"input_values": torch.randn(2, 4000)}
    if "input_features" in names:
        return inputs | {"input_features": _audio_features(config)}
    return inputs


def _pixels(config):
    size = getattr(config, "image_size", None) or 64
    size = size if isinstance(size, list | tuple) else (size, size)
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    return torch.randn(2, *frames, getattr(config, "num_channels", 3), *size)


def _patches(config, name):
    """Two images of different sizes, end to end."""
    grid = torch.tensor([[1, 4, 4], [1, 4, 8]])
    size = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
    return {name: torch.randn(int(grid.prod(1).sum()), size), "grid_thw": grid}


def _audio_features(config):
    if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        return torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)
    names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
    return torch.randn(2, 64, next((getattr(config, n) for n in names if hasattr(config, n)), 80))


def _masks(inputs):
    """The second row is padded, by the same share of its length for audio as for text."""
    names = [name for name in ("input_ids", "input_values", "input_features") if name in inputs]
    if not names:
        return {}
    length = inputs[names[0]].shape[1]
    masks = {}
    for side, (begin, end) in PADDINGS.items():
        masks[side] = torch.ones(2, length, dtype=torch.long)
        masks[side][1, begin * length // TOKENS : end * length // TOKENS] = 0
    return masks


def _packed_cases(model, input_ids, names):
    """transformers builds no packing rule if there is a cache, as there is by default."""
    features = [{"input_ids": ids.tolist()} for ids in input_ids[0].split(DOCUMENTS)]

    def batch(**options):
        inputs = transformers.DataCollatorWithFlattening(**options)(features)
        return {name: x for name, x in inputs.items() if name != "labels"}

    packed = "position_ids" in names or _passes_positions_on(model, batch())
    cases = {
        "packed": Case(batch(), packed=packed),
        "packed with offsets": Case(batch(return_flash_attn_kwargs=True), packed=packed),
    }
    if "use_cache" in names:
        cases["packed without a cache"] = Case(batch() | {"use_cache": False}, packed=packed)
    return cases


def _passes_positions_on(model, inputs):
    """DPR accepts any keyword and discards it. Such a model has no packed input."""
    received = []

    def record(module, args, kwargs):
        received.extend((*args, *kwargs.values()))

    with contextlib.ExitStack() as hooks, contextlib.suppress(Exception):
        for module in list(model.modules())[1:]:
            hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        model(**inputs)
    return any(x is inputs["position_ids"] for x in received)


def _generating_cases(inputs, left_padding):
    inputs = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    inputs |= {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1}
    inputs |= {"output_logits": True, "return_dict_in_generate": True}
    padded = inputs if left_padding is None else inputs | {"attention_mask": left_padding}
    static = padded | {"cache_implementation": "static"}
    return {
        "generating": Case(inputs, generates=True),
        "generating padded": Case(padded, generates=True),
        "generating from a static cache": Case(static, generates=True),
    }
