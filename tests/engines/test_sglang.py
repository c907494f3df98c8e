"""The plugin in SGLang, held to transformers. `scripts/test_engine.sh sglang` runs this."""

import importlib.util
import re
from concurrent.futures.process import BrokenProcessPool

import pytest
import torch

if importlib.util.find_spec("sglang") is None:
    pytest.skip("needs SGLang: run scripts/test_engine.sh sglang", allow_module_level=True)

import transformers
from huggingface_hub import snapshot_download

from . import models, oracle, sglang_models
from . import sglang_changes as changes
from .processes import Launcher

ON_GPU = torch.cuda.is_available()
PROMPTS = oracle.prompts(ON_GPU)
GREEDY = {"temperature": 0, "max_new_tokens": 32 if ON_GPU else 6, "ignore_eos": True}
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
SPARSE = {"attention_backend": "dsa", "dsa_prefill_backend": "fa3", "dsa_decode_backend": "fa3"}
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    # Without these, SGLang and its collectives look for an address that other machines can reach.
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # Norms, activations and rotary embeddings run in torch.
    "SGLANG_FORCE_FUSED_OP_BACKEND": "torch",
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    "TORCHDYNAMO_DISABLE": "1",
    # The prefix cache in Rust is built for one version of torch.
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
} | ({} if ON_GPU else {"SGLANG_USE_CPU_ENGINE": "1", "TRITON_INTERPRET": "1"})


class Engine:
    """One run of SGLang."""

    def __init__(self, launcher, folder):
        self._launcher, self._folder = launcher, folder
        self.model_path = str(folder / "model")

    def build(self, name):
        return sglang_models.build(name, self.model_path)

    def send(self, batches, *changes, environment=None, **options):
        options = {"model_path": self.model_path} | options
        try:
            return self._launcher.call(
                "run", self._folder, options, batches, changes, environment or {}
            )
        finally:
            print(self.log)

    def generate(self, batches, *changes, **options):
        """Returns the generations of all batches of prompts, which run one after the other."""
        request = {"sampling_params": GREEDY, "return_logprob": True, "top_logprobs_num": 8}
        replies = self.send([request | {"input_ids": x} for x in batches], *changes, **options)
        self.replies = [reply["meta_info"] for batch in replies for reply in batch]
        prompts = [prompt for batch in batches for prompt in batch]
        return list(map(_generation, prompts, self.replies))

    def total(self, statistic):
        return sum(reply[statistic] for reply in self.replies)

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def served(self, features):
        """Whether flashattn_ext served a call that had all of these features."""
        calls = (self._folder / "calls").read_text().splitlines()
        return any(set(features.split()) <= set(call.split()) for call in calls)


def _generation(prompt, reply):
    logprobs, tokens, _ = map(list, zip(*reply["output_token_logprobs"], strict=True))
    others = [{token: x for x, token, _ in step} for step in reply["output_top_logprobs"]]
    return oracle.Generation(prompt, tokens, logprobs, others)


@pytest.fixture(scope="module")
def launcher():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        launcher = Launcher("engines.sglang_rig")
        yield launcher
        launcher.close()


@pytest.fixture
def engine(launcher, tmp_path):
    return Engine(launcher, tmp_path)


def is_right(model, generations, dtype=DTYPE, e4m3_cache=False):
    if dtype == torch.float32 and not e4m3_cache:
        return oracle.is_right(model, generations)
    rounded = oracle.rounded_to(dtype, model)
    if e4m3_cache:
        sglang_models.use_an_e4m3_cache(rounded)
    return oracle.is_right(model, generations, rounded)


def drafts(engine, branches):
    """The model drafts for itself, a chain or a tree."""
    return {
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": engine.model_path,
        "speculative_num_steps": 3,
        "speculative_eagle_topk": branches,
        "speculative_num_draft_tokens": 4 if branches == 1 else 6,
    }


def accepts_drafts(engine):
    """Wrong attention in a draft model changes no result, but nearly all its tokens are rejected.

    Even a right one misses many here, since SGLang does not show it a prompt's first token.
    """
    steps = engine.total("spec_verify_ct")
    accepted = engine.total("completion_tokens") - len(engine.replies) - steps
    print(f"{accepted / steps:.2f} draft tokens for each step")
    return accepted >= steps / 4


def test_a_pretrained_model(engine):
    path = snapshot_download(models.PRETRAINED, allow_patterns=["*.json", "model.safetensors"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    prompts = [tokenizer.encode(x) for x in ("The capital of France is", "1, 2, 3, 4, 5, 6,")]
    generations = engine.generate([prompts], model_path=path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager"
    )
    assert is_right(model, generations)
    assert "Paris" in tokenizer.decode(generations[0].tokens)
    assert engine.served("d=64 causal page=1")
    assert "The attention backend 'fa3' runs on flashattn_ext" in engine.log


def test_chunked_prefill_prefix_caching_and_a_chain_of_drafts(engine):
    model = engine.build("gqa")
    generations = engine.generate([PROMPTS[:-1], PROMPTS[-1:]], page_size=16, **drafts(engine, 1))
    assert is_right(model, generations)
    assert engine.served("d=128 causal page=16") and not engine.served("batch_invariant")
    assert engine.served("captured") == ON_GPU
    assert engine.replies[-1]["cached_tokens"] >= 32 and accepts_drafts(engine)


def test_softcap_and_a_window_in_deterministic_mode_under_the_name_fa4(engine):
    model = engine.build("softcap")
    options = {"attention_backend": "fa4", "enable_deterministic_inference": True}
    assert is_right(model, engine.generate([PROMPTS], chunked_prefill_size=4096, **options))
    assert engine.served("d=256 softcap window batch_invariant")


def test_sinks_count_once_in_a_tree_of_drafts(engine):
    model = engine.build("sinks")
    assert is_right(model, engine.generate([PROMPTS], **drafts(engine, 2)))
    assert engine.served("sinks window") and engine.served("sinks non-causal")
    assert accepts_drafts(engine)


def test_a_tree_of_drafts_over_a_small_cache_for_the_windows(engine):
    """The later requests get slots in the full cache that the windows' cache does not have."""
    model = engine.build("sinks")
    prompts = [[first, *PROMPTS[-1]] for first in range(3, 11 if ON_GPU else 7)]
    options = {"swa_full_tokens_ratio": 0.08, **drafts(engine, 2)}
    assert is_right(model, engine.generate([[prompt] for prompt in prompts], **options))
    assert accepts_drafts(engine)


@pytest.mark.parametrize("feature", ["sinks", "softcap"])
def test_dropping_a_feature_fails_the_check(engine, feature):
    model = engine.build(feature)
    generations = engine.generate([PROMPTS[:3]], getattr(changes, f"drop_{feature}"))
    assert engine.served("window") and not engine.served(feature)
    assert not is_right(model, generations)


def test_float16_over_a_scaled_e4m3_cache_with_a_tree_of_drafts(engine):
    model = engine.build("gqa")
    options = {
        "dtype": "float16",
        "kv_cache_dtype": "fp8_e4m3",
        "page_size": 16,
        **drafts(engine, 2),
    }
    generations = engine.generate([PROMPTS], changes.scale_the_cache, **options)
    assert is_right(model, generations, torch.float16, e4m3_cache=True)
    assert engine.served("e4m3-cache k_descale non-causal") and not engine.served("e4m3-q")
    assert accepts_drafts(engine)


def test_chunked_local_attention_in_mixed_batches(engine):
    model = engine.build("llama4")
    generations = engine.generate(
        [PROMPTS], changes.rotate_in_place, enable_mixed_chunk=True, page_size=16
    )
    assert is_right(model, generations)
    assert engine.served("chunks")


def test_chunked_local_attention_with_a_chain_of_drafts(engine, tmp_path):
    model = engine.build("llama4")
    sglang_models.build("gqa", tmp_path / "draft")
    options = drafts(engine, 1) | {"speculative_draft_model_path": str(tmp_path / "draft")}
    assert is_right(model, engine.generate([PROMPTS], changes.rotate_in_place, **options))
    assert engine.served("chunks captured" if ON_GPU else "chunks")


@pytest.mark.parametrize(("name", "features"), [("gemma3", "key_ranges"), ("gemma4", "d=512")])
def test_images(engine, name, features):
    model = engine.build(name)
    image = [sglang_models.IMAGE] * sglang_models.IMAGE_TOKENS
    image = [sglang_models.IMAGE_START, *image, sglang_models.IMAGE_END]
    text = list(range(10, 60))
    prompts = [text[:3] + image + text + image + text[:2], text[::-1], text[:3] + image]
    # Chunks of this size would cut the images.
    options = {"enable_multimodal": True, "chunked_prefill_size": 8, "mm_attention_backend": "sdpa"}
    generations = engine.generate(
        [[text], [text + image, *prompts]], changes.embed_images, **options
    )
    assert is_right(model, generations)
    assert engine.served("key_ranges window") and engine.served(features)
    assert engine.total("cached_tokens") > 0


@pytest.mark.parametrize("has_cache", [True, False])
def test_an_encoder(engine, has_cache):
    model = engine.build("encoder")
    options = {"is_embedding": True, "chunked_prefill_size": -1, "disable_radix_cache": True}
    options["prefill_only_disable_kv_cache"] = not has_cache
    (replies,) = engine.send([{"input_ids": PROMPTS}], **options)

    @torch.no_grad()
    def embed(model):
        first = [model(torch.tensor([x])).last_hidden_state[0, 0] for x in PROMPTS]
        return torch.nn.functional.normalize(torch.stack(first).float())

    expected = embed(model)
    errors = (torch.tensor([reply["embedding"] for reply in replies]) - expected).abs()
    if ON_GPU:
        assert errors.mean() <= 1.25 * (embed(model.bfloat16()) - expected).abs().mean()
    else:
        assert errors.max() <= 1e-5
    assert engine.served("non-causal page=1" if has_cache else "non-causal unpaged")


def test_mla_with_a_tree_of_drafts(engine):
    model = engine.build("mla")
    assert is_right(model, engine.generate([PROMPTS], page_size=16, **drafts(engine, 2)))
    assert engine.served("d=192 causal") and engine.served("qv causal page=16")
    assert engine.served("qv non-causal page=1") and accepts_drafts(engine)


def test_mla_prefill_over_chunks_of_the_prefix(engine):
    model = engine.build("mla")
    limits = {"SGLANG_CHUNKED_PREFIX_CACHE_THRESHOLD": "1", "SGLANG_MAX_KV_CHUNK_CAPACITY": "32"}
    assert is_right(model, engine.generate([PROMPTS], environment=limits))
    assert engine.served("d=192 non-causal unpaged")


@pytest.mark.skipif(ON_GPU, reason="the tests lack SGLang's collectives for GPUs")
def test_mla_with_decode_context_parallelism(engine):
    model = engine.build("mla")
    generations = engine.generate([PROMPTS[:2]], changes.allow_dcp, tp_size=2, dcp_size=2)
    assert is_right(model, generations)
    assert engine.served("qv causal")


def test_sparse_mla(engine):
    """The first prompt is so short that it runs dense. SGLang has no float32 cache here."""
    model = engine.build("sparse_mla")
    generations = engine.generate(
        [PROMPTS[:1], PROMPTS[1:]],
        changes.choose_keys,
        environment={"SGLANG_DSA_FUSE_TOPK": "0", "SGLANG_OPT_USE_TOPK_V2": "0"},
        dtype="bfloat16",
        chunked_prefill_size=512 if ON_GPU else 64,
        **SPARSE,
    )
    assert is_right(model, generations, torch.bfloat16)
    assert engine.served("d=576 indices") and engine.served("d=192 unpaged")


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "features"), [("sinks", "sinks window"), ("mla", "qv")])
def test_cuda_graphs_of_prefill_and_decode(engine, name, features):
    model = engine.build(name)
    generations = engine.generate([PROMPTS], page_size=16, disable_prefill_cuda_graph=False)
    assert is_right(model, generations)
    assert engine.served(f"captured {features}")
    assert re.search("Prefill batch.* cuda graph: True", engine.log)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gqa", "mla"])
def test_deterministic_mode_gives_the_same_bits_alone_as_in_a_batch(engine, name):
    model = engine.build(name)
    batches = [PROMPTS, *([prompt] for prompt in PROMPTS)]
    options = {"enable_deterministic_inference": True, "chunked_prefill_size": 4096}
    generations = engine.generate(batches, **options)
    together, alone = generations[: len(PROMPTS)], generations[len(PROMPTS) :]
    assert together == alone
    assert is_right(model, together)
    assert engine.served("batch_invariant captured")


@pytest.mark.skipif(ON_GPU, reason="the tests lack SGLang's kernels for this backend on a GPU")
def test_the_plugin_does_nothing_until_it_is_chosen(engine):
    model = engine.build("gqa")
    off = {"FLASHATTN_EXT_SGLANG": ""}
    generations = engine.generate([PROMPTS[:1]], environment=off, attention_backend="torch_native")
    assert is_right(model, generations)
    assert not engine.served("")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (changes.change_the_version, "SGLang is at 1.0.2, and the plugin is made for 1.0.1"),
        (changes.remove_a_method, "no method prepare_paged_mha_query"),
        (changes.remove_a_function, "no attribute '_build_full_attention_backend_from_str'"),
    ],
)
def test_sglang_stops_if_the_plugin_cannot_start(engine, change, message):
    with pytest.raises(SystemExit, match=message):
        engine.send([], change)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gqa", {"attention_backend": "torch_native"}, "--attention-backend is 'torch_native'"),
        ("gqa", {"decode_attention_backend": "triton"}, "--attention-backend is 'triton'"),
        ("gqa", {"kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype is 'fp8_e5m2'"),
        ("mla", {"attention_backend": "fa4"}, "--attention-backend is 'fa4'"),
        (
            "sparse_mla",
            SPARSE | {"dsa_prefill_backend": "flashmla_sparse"},
            "--dsa-prefill-backend",
        ),
    ],
)
def test_settings_that_we_do_not_serve_are_refused(engine, name, options, message):
    engine.build(name)
    with pytest.raises(ValueError, match=f"^FLASHATTN_EXT_SGLANG is 1, but {message}"):
        engine.send([], chunked_prefill_size=512, **options)


def test_a_draft_model_on_another_backend_is_refused(engine):
    engine.build("gqa")
    with pytest.raises(ValueError, match="--speculative-draft-attention-backend is 'triton'"):
        engine.send([], speculative_draft_attention_backend="triton", **drafts(engine, 1))


def assert_the_scheduler_stops(engine, message, *changes, **options):
    with pytest.raises(BrokenProcessPool):  # SGLang then kills all its processes
        engine.generate([PROMPTS[:1]], *changes, **options)
    assert message in engine.log


def test_another_backend_under_our_name_is_refused(engine):
    engine.build("gqa")
    message = "built a TorchNativeAttnBackend, which does not run on flashattn_ext"
    assert_the_scheduler_stops(engine, message, changes.take_over_fa4, attention_backend="fa4")


def test_a_score_mod_is_refused(engine):
    engine.build("gqa")
    message = "gives its attention a score_mod"
    assert_the_scheduler_stops(engine, message, changes.add_a_score_mod, attention_backend="fa4")


def test_a_cache_of_another_16_bit_dtype_is_refused(engine):
    engine.build("gqa")
    message = "set --kv-cache-dtype to auto or fp8_e4m3"
    assert_the_scheduler_stops(engine, message, dtype="float16", kv_cache_dtype="bf16")


def test_an_e4m3_cache_for_sparse_mla_is_refused(engine):
    engine.build("sparse_mla")
    options = {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3", "chunked_prefill_size": 512}
    message = "Pass --kv-cache-dtype bfloat16"
    assert_the_scheduler_stops(engine, message, changes.choose_keys, **SPARSE, **options)


def test_a_tree_of_drafts_with_chunked_local_attention_is_refused(engine, tmp_path):
    engine.build("llama4")
    sglang_models.build("gqa", tmp_path / "draft")
    options = drafts(engine, 2) | {"speculative_draft_model_path": str(tmp_path / "draft")}
    assert_the_scheduler_stops(engine, "--speculative-eagle-topk is 2, but", **options)
