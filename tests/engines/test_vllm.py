"""The backend FAEXT in vLLM, held to transformers. `scripts/test_engine.sh vllm` runs this."""

import importlib.util
import os

import numpy as np
import pytest
import torch

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM: run scripts/test_engine.sh vllm", allow_module_level=True)

import transformers

from benchmarks.vllm_throughput import Load

from . import models, oracle, vllm_models
from .processes import Launcher
from .vllm_cases import COMPILED, SIMULATE, Case

ON_GPU = torch.cuda.is_available()
PROMPTS = oracle.prompts(ON_GPU)
# For the mean error. A value that is nearly a tie may round to e4m3 either way, and change by 6%.
E4M3_TOLERANCE = 1e-3
FP8 = {"kv_cache_dtype": "fp8"}
DCP = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, "max_num_batched_tokens": 12}


@pytest.fixture(scope="module")
def vllm(pytestconfig):
    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("simulate"):
            patch.setenv(SIMULATE, "1")
        launcher = Launcher("engines.vllm_runs", forks=not ON_GPU)
        yield launcher
        launcher.close()


def runs_kernels():
    """Then vLLM runs in bfloat16. On our tiled path it runs in float32."""
    return ON_GPU or SIMULATE in os.environ


def is_right(model, generations, e4m3=False):
    if runs_kernels():
        return oracle.is_right(model, generations, oracle.rounded_to(torch.bfloat16, model))
    if e4m3:
        return oracle.errors(model, generations).mean() <= E4M3_TOLERANCE
    return oracle.is_right(model, generations)


@pytest.fixture
def check(vllm, tmp_path):
    """Generates with a random model, whose calls must have these features."""

    def check(model, features, prompts=PROMPTS, **case):
        if isinstance(model, str):
            model = models.build(model, tmp_path)
        run = vllm.call("generate", Case(tmp_path, prompts, **case))
        assert run.calls >= {"attention", *features.split()}
        assert is_right(model, run.generations, e4m3="e4m3" in features)
        return run

    return check


def drafts_from(folder):
    draft = {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 2}
    return {"speculative_config": draft | {"attention_backend": "FAEXT"}}


def test_a_pretrained_model(vllm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.PRETRAINED)
    prompts = [tokenizer.encode(x) for x in ("The capital of France is", "1, 2, 3, 4, 5, 6,")]
    run = vllm.call("generate", Case(models.PRETRAINED, prompts))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        models.PRETRAINED, dtype=torch.float32, attn_implementation="eager"
    )
    assert "attention" in run.calls and is_right(model, run.generations)
    assert "Paris" in tokenizer.decode(run.generations[0].tokens)


def test_chunked_prefill_prefix_caching_and_speculation(check, tmp_path):
    run = check("gqa", "d=128", settings=drafts_from(tmp_path))
    assert run.cached_tokens > 0 and run.accepted_drafts > 0


@pytest.mark.parametrize(
    ("model", "features"), [("softcap", "softcap window d=256"), ("sinks", "sinks window")]
)
def test_windows_with(check, model, features):
    check(model, features)


@pytest.mark.parametrize(
    ("model", "dropped"), [("softcap", {"softcap": 0.0}), ("sinks", {"sinks": None})]
)
def test_dropping_a_feature_fails_the_check(vllm, tmp_path, model, dropped):
    model = models.build(model, tmp_path)
    run = vllm.call("generate", Case(tmp_path, PROMPTS[2:3], dropped=dropped))
    assert not is_right(model, run.generations)


def test_alibi(check, tmp_path):
    check(vllm_models.bloom(tmp_path), "alibi")


def test_heads_of_512(check, tmp_path):
    check(vllm_models.gemma4(tmp_path), "d=512 d=256 window")


def test_an_fp8_cache_with_a_scale_for_each_head(check, tmp_path):
    scales = ([0.02, 0.3], [0.5, 0.03])
    model = vllm_models.with_e4m3_cache(models.build("gqa", tmp_path), scales)
    check(model, "e4m3", settings=FP8, cache_scales=scales)


def test_an_encoder_with_windows(vllm, tmp_path):
    model = vllm_models.modern_bert(tmp_path)
    settings = {"runner": "pooling", "skip_tokenizer_init": False}
    settings |= {"max_num_batched_tokens": 4096, "pooler_config": {"task": "token_embed"}}
    states, calls = vllm.call("embed", Case(tmp_path, PROMPTS, settings))
    assert calls >= {"attention", "window"}
    with torch.no_grad():
        expected = [model(torch.tensor([prompt])).last_hidden_state[0] for prompt in PROMPTS]
    expected = torch.nn.functional.normalize(torch.cat(expected), dim=-1)
    errors = torch.cat([torch.from_numpy(x) for x in states]) - expected
    assert errors.norm(dim=-1).max() <= (0.05 if runs_kernels() else oracle.FLOAT32_TOLERANCE)


def test_an_image_sees_itself(check, tmp_path):
    model, prompts = vllm_models.gemma3_with_images(tmp_path, PROMPTS[:3])
    settings = {"skip_tokenizer_init": False, "mm_encoder_attn_backend": "TORCH_SDPA"}
    check(model, "key_ranges window", prompts, settings=settings)


def test_chunked_local_attention(check, tmp_path):
    """vLLM cuts the chunks into a batch of their own, and has no whole graphs of that."""
    check(vllm_models.llama4(tmp_path), "d=64", settings={"enforce_eager": True})


def test_smaller_values_than_keys(check, tmp_path):
    model, published = vllm_models.mimo(tmp_path)
    check(model, "d=192 window sinks", settings={"hf_overrides": published})


def test_cross_attention(vllm):
    name, start = "openai/whisper-tiny", [50258, 50259, 50359, 50363]
    sound = np.sin(np.arange(16000) ** 1.1 / 20, dtype=np.float32)
    prompt = {
        "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (sound, 16000)}},
        "decoder_prompt": {"prompt_token_ids": start},
    }
    settings = {"skip_tokenizer_init": False, "mm_encoder_attn_backend": "TORCH_SDPA"}
    settings |= {"max_model_len": 448, "max_num_batched_tokens": 1500, "max_num_seqs": 1}
    run = vllm.call("generate", Case(name, [prompt], settings | {"kv_cache_memory_bytes": 1 << 26}))
    assert "attention" in run.calls and is_right(vllm_models.whisper(name, sound), run.generations)


class TestMla:
    def test_absorbed_and_expanded(self, check):
        """The long prompt's first two chunks are expanded, and the second has a context."""
        prompts = [*PROMPTS[:3], (PROMPTS[1] * 100)[:430]]
        settings = {"max_num_batched_tokens": 200, "max_model_len": 512}
        check("mla", "qv d=192", prompts, settings=settings)

    def test_an_fp8_cache(self, check, tmp_path):
        scales = (0.05, 0.05)
        model = vllm_models.with_e4m3_cache(models.build("mla", tmp_path), scales)
        all_absorbed = {"max_num_batched_tokens": 128}  # an expanded chunk is not rounded
        check(model, "qv e4m3", settings=FP8 | all_absorbed, cache_scales=scales)

    def test_a_smaller_latent(self, check, tmp_path):
        check(models.build("mla", tmp_path, kv_lora_rank=256), "qv", PROMPTS[:3])

    def test_writing_rows_without_rotary_channels(self, vllm):
        """vLLM's DeepSeek cannot be built like that, so this calls the layer's method alone."""
        latents = np.arange(3 * 512).reshape(3, 512) % 101
        cache = vllm.call("write_latents", latents, [17, -1, 2])
        expected = np.zeros((32, 512))
        expected[[17, 2]] = latents[[0, 2]]
        assert np.array_equal(cache, expected)

    def test_sparse(self, check, tmp_path):
        """While a sequence has no more keys than the indexer picks, vLLM expands its heads."""
        prompts = PROMPTS if ON_GPU else [PROMPTS[0], PROMPTS[1] * 2]
        settings = {"block_size": 64, "max_num_batched_tokens": 100}
        model = vllm_models.sparse_mla(tmp_path)
        check(model, "indices d=192", prompts, settings=settings, picks_keys=True)


@pytest.mark.skipif(ON_GPU, reason="the tests lack vLLM's collectives for GPUs")
class TestDecodeContextParallelism:
    """The prompts are short, since on the CPU vLLM's kernel that combines the ranks is slow."""

    def test_with_sinks(self, check, tmp_path):
        model = vllm_models.sinks_on_one_kv_head(tmp_path)
        settings = DCP | {"cp_kv_cache_interleave_size": 4}
        check(model, "key_ranges sinks", [PROMPTS[0], PROMPTS[2]], settings=settings)

    def test_mla(self, check):
        check("mla", "key_ranges qv", [PROMPTS[0], PROMPTS[2]], settings=DCP)


@pytest.mark.parametrize(("model", "features"), [("sinks", "sinks window"), ("mla", "qv")])
def test_the_batch_invariant_mode(check, model, features):
    """Without a GPU vLLM's other layers are not invariant, so there the mode only reaches us."""
    prompts = PROMPTS if ON_GPU else PROMPTS[2:3]
    mode = {"environment": {"VLLM_BATCH_INVARIANT": "1"}, "also_alone": ON_GPU}
    run = check(model, f"{features} batch_invariant", prompts, **mode)
    assert "d=192" not in run.calls  # expanded MLA would round differently
    assert not ON_GPU or run.alone == run.generations


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported"),
        (FP8, "the head size is 40, but an FP8 cache needs a multiple of 16"),
    ],
    ids=["e5m2", "head size"],
)
def test_what_we_lack_is_refused_at_the_start(vllm, tmp_path, settings, message):
    models.build("mqa", tmp_path, head_dim=40)
    with pytest.raises(ValueError, match=message):
        vllm.call("generate", Case(tmp_path, PROMPTS, settings))


def test_an_engine_in_a_spawned_process(check):
    """As under `vllm serve`. That process unpickles the config before it loads any plugin."""
    spawned = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    check("mla", "qv", PROMPTS[:1], environment=spawned)


def test_nothing_changes_until_we_are_chosen(vllm, tmp_path):
    model = models.build("mqa", tmp_path)
    run = vllm.call("generate", Case(tmp_path, PROMPTS[:1], {"attention_backend": "TRITON_ATTN"}))
    assert not run.calls and is_right(model, run.generations)


def test_the_benchmark_times_each_load(vllm):
    loads = [Load(2, 20, 2), Load(3, 5, 1)]
    rates = vllm.call("benchmark", "FAEXT", loads, vllm_models.SMALL)
    assert list(rates) == loads and min(rates.values()) > 0


@pytest.mark.gpu
class TestOnTheGpu:
    @pytest.mark.parametrize("model", ["gqa", "softcap", "sinks", "alibi"])
    def test_as_exact_as_triton(self, vllm, tmp_path, model):
        model = models.build(model, tmp_path)

        def error(backend):
            run = vllm.call("generate", Case(tmp_path, PROMPTS, {"attention_backend": backend}))
            assert run.graphs == "FULL" and bool(run.calls) == (backend == "FAEXT")
            return oracle.errors(model, run.generations).mean()

        assert error("FAEXT") <= 1.1 * error("TRITON_ATTN")

    @pytest.mark.parametrize("model", ["sinks", "mla"])
    def test_under_torch_compile(self, check, model):
        run = check(model, "", settings={"compilation_config": COMPILED})
        assert run.graphs == "FULL_AND_PIECEWISE"

    def test_float16_over_an_fp8_cache(self, check, tmp_path):
        model = vllm_models.with_e4m3_cache(models.build("gqa", tmp_path), (1.0, 1.0))
        check(model, "e4m3", settings=FP8 | {"dtype": "float16"})
