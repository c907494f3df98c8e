"""What single tests change in SGLang or in the plugin, before the engine starts.

Each function takes effect in the engine's own process and in the scheduler's.
"""

import functools

import torch

from . import models, sglang_models


def scale_the_cache():
    """As a checkpoint does whose FP8 cache was calibrated."""
    from sglang.srt.layers.radix_attention import RadixAttention

    def init(layer, *args, original=RadixAttention.__init__, **kwargs):
        original(layer, *args, **kwargs)
        layer.k_scale, layer.v_scale = torch.tensor(sglang_models.CACHE_SCALES, dtype=torch.float32)

    RadixAttention.__init__ = init


def embed_images():
    """Takes the place of the image processor and the vision tower, for each run of image tokens."""
    from sglang.srt.managers import req_types
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    def load_no_processor(manager):
        manager.tokenizer = manager.processor = manager.mm_processor = None

    def image_after(start):
        return req_types.MultimodalDataItem(
            modality=req_types.Modality.IMAGE,
            offsets=[(start + 1, start + sglang_models.IMAGE_TOKENS)],
            precomputed_embeddings=sglang_models.image_embeddings(),
        )

    create = TokenizerManager._create_tokenized_object

    def create_with_images(manager, request, text, ids, embeds, _, types):
        images = [image_after(i) for i, x in enumerate(ids) if x == sglang_models.IMAGE_START]
        inputs = req_types.MultimodalProcessorOutput(
            mm_items=images,
            input_ids=ids,
            im_start_id=sglang_models.IMAGE_START,
            im_token_id=sglang_models.IMAGE,
            im_end_id=sglang_models.IMAGE_END,
        )
        return create(manager, request, text, ids, embeds, inputs if images else None, types)

    TokenizerManager.init_tokenizer_and_processor = load_no_processor
    TokenizerManager._create_tokenized_object = create_with_images


def rotate_in_place():
    """Llama 4 relies on the compiled rotary embedding, which overwrites q and k."""
    from sglang.srt.layers.rotary_embedding import RotaryEmbedding

    def forward(rotary, positions, q, k, original=RotaryEmbedding.forward):
        rotated_q, rotated_k = original(rotary, positions, q, k)
        return q.copy_(rotated_q), k.copy_(rotated_k)

    RotaryEmbedding.forward = forward


def allow_dcp():
    """SGLang has decode context parallelism only for GPUs."""
    from sglang.srt.distributed import parallel_state
    from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mha

    parallel_state.is_cuda = lambda: True
    forward_mha._is_cuda = True  # its other branch cannot write one rank's share of the cache


def choose_keys():
    """SGLang's indexer needs DeepGEMM."""
    from sglang.srt.layers.attention import dsa_backend
    from sglang.srt.layers.attention.dsa import dsa_indexer

    dsa_backend.is_cuda = lambda: False  # or the backend plans the indexer's work
    dsa_backend._supports_dsa_mha_one_shot = lambda _: True  # on the CPU too
    dsa_indexer._is_cuda = False
    dsa_indexer.Indexer.forward = lambda indexer, *, positions, **_: models.chosen_keys(
        positions, sglang_models.TOP_K
    )


def add_a_score_mod():
    from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend

    extend = FlashAttentionBackend.forward_extend
    FlashAttentionBackend.forward_extend = functools.partialmethod(extend, score_mod=abs)


def drop_sinks():
    _drop(sinks=None)


def drop_softcap():
    _drop(softcap=0.0)


def _drop(**wrong):
    import flashattn_ext

    attend = flashattn_ext.flash_attn_with_kvcache
    flashattn_ext.flash_attn_with_kvcache = lambda *args, **kwargs: attend(*args, **kwargs | wrong)


def change_the_version():
    import sglang

    sglang.__version__ = "1.0.2"


def remove_a_method():
    from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend

    del FlashAttentionBackend.prepare_paged_mha_query


def remove_a_function():
    from sglang.srt.model_executor.model_runner_components import attention_backend_setup

    del attention_backend_setup._build_full_attention_backend_from_str


def take_over_fa4():
    """As another plugin might."""
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS

    ATTENTION_BACKENDS["fa4"] = ATTENTION_BACKENDS["torch_native"]
