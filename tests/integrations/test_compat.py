"""`compat.install()` changes the whole process, so it is only ever called in a child."""

import importlib.metadata
import importlib.util
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from support import accuracy
from support.inference import cached

import flashattn_ext
from flashattn_ext.compat import _binding, _private, _public


def run_child(code):
    root = Path(flashattn_ext.__file__).parents[1]
    command = [sys.executable, "-c", textwrap.dedent(code)]
    child = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr


def test_install_provides_the_modules_and_metadata_only_on_request():
    run_child("""
        import importlib.metadata, importlib.util, sys, types
        import pytest
        import flashattn_ext.compat, flashattn_ext.integrations.transformers
        assert not {"flash_attn", "transformers"} & sys.modules.keys()

        sys.modules["flash_attn"] = types.ModuleType("flash_attn")
        with pytest.raises(RuntimeError, match="flash_attn is already imported"):
            flashattn_ext.compat.install()
        del sys.modules["flash_attn"]

        flashattn_ext.compat.install()
        finders = len(sys.meta_path)
        flashattn_ext.compat.install()
        assert len(sys.meta_path) == finders

        import flash_attn.flash_attn_interface as interface
        from flash_attn import __version__, flash_attn_func, flash_attn_with_kvcache
        from flash_attn.bert_padding import index_first_axis, pad_input, unpad_input
        from flash_attn_2_cuda import varlen_bwd
        assert interface.flash_attn_func is flash_attn_func
        assert interface._wrapped_flash_attn_forward is interface._flash_attn_forward
        assert importlib.util.find_spec("flash_attn").name == "flash_attn"
        assert importlib.util.find_spec("flash_attn.cute") is None
        for name in ("flash-attn", "flash_attn"):
            assert importlib.metadata.version(name) == __version__ == "2.8.3"
        with pytest.raises(importlib.metadata.PackageNotFoundError):
            importlib.metadata.version("flash-attn-4")
        assert interface.flash_attn_with_kvcache is flash_attn_with_kvcache
        assert interface.flash_attn_gpu.varlen_bwd is varlen_bwd

        import flash_attn.layers.rotary, flash_attn_3.flash_attn_interface, flash_attn_interface
        from flash_attn.bert_padding import unpad_input_for_concatenated_sequences
        from flash_attn.ops.triton.rotary import apply_rotary
        assert callable(flash_attn.layers.rotary.apply_rotary_emb)
        newer = flash_attn_3.flash_attn_interface
        assert newer.flash_attn_func is flash_attn_interface.flash_attn_func
        assert importlib.metadata.version("flash_attn_3") == "3.0.0"
        assert importlib.util.find_spec("flash_attn_3._C") is None  # xformers would call its ops
    """)


def test_an_installed_package_keeps_its_other_submodules(tmp_path):
    sources = {
        "flash_attn/__init__.py": "raise ImportError('its compiled module does not load')",
        "flash_attn/flash_attn_interface.py": "raise ImportError('the same')",
        "flash_attn/modules/mha.py": "from flash_attn import flash_attn_func",
        "flash_attn/layers/__init__.py": "",
        "flash_attn/layers/rotary.py": "class RotaryEmbedding: ...",
        "flash_attn/ops/fused_dense.py": "",
        "flash_attn_interface.py": "theirs = True",
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    run_child(f"""
        import importlib.metadata, sys
        sys.path.insert(0, {str(tmp_path)!r})
        import flash_attn_interface, flashattn_ext.compat, pytest
        with pytest.warns(UserWarning, match="FlashAttention 3 keeps its own kernels"):
            flashattn_ext.compat.install()
        assert sys.modules["flash_attn_interface"].theirs

        import flash_attn.ops.fused_dense
        from flash_attn.flash_attn_interface import flash_attn_func
        from flash_attn.layers.rotary import RotaryEmbedding
        from flash_attn.modules import mha
        from flash_attn.ops.triton.rotary import apply_rotary
        assert mha.flash_attn_func is flash_attn_func
    """)


@pytest.mark.skipif(not importlib.util.find_spec("xformers"), reason="needs xformers")
def test_xformers_imports_and_attends():
    if "mslk" in importlib.metadata.requires("xformers"):  # which has its attention from 0.0.36 on
        pytest.importorskip("mslk")
    run_child("""
        import flashattn_ext.compat, torch
        flashattn_ext.compat.install()
        import xformers.ops

        # Its op, which calls the compiled module, is registered for CUDA tensors alone.
        from xformers.ops.fmha.flash import _flash_bwd, _flash_fwd
        q, k, v, dout = torch.randn(4, 2, 70, 4, 64)
        lengths, options = (None, None, None, 70, 70), (0.0, 0.2, True, -1, -1)
        out, lse, rng_state = _flash_fwd._init_fn(q, k, v, *lengths, *options, False, None)
        tensors = (dout, q, k, v, out, lse)
        grads = _flash_bwd._init_fn(False, *tensors, *lengths[1:], *options, rng_state)
        attend = lambda *qkv: flashattn_ext.flash_attn_func(*qkv, *options[:3])
        ours, pull = torch.func.vjp(attend, q, k, v)
        torch.testing.assert_close((out, *grads), (ours, *pull(dout)))
    """)


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
@pytest.mark.parametrize("version", [2, 3])
def test_transformers_finds_flash_attention_and_runs_it(version):
    run_child(f"""
        import flashattn_ext.compat, torch
        flashattn_ext.compat.install()

        from transformers.utils import import_utils
        import_utils.is_torch_cuda_available = lambda: True  # its one other condition
        assert import_utils.is_flash_attn_{version}_available()
        assert import_utils.is_flash_attn_greater_or_equal("2.8.0")
        assert not import_utils.is_flash_attn_4_available()

        from transformers.modeling_flash_attention_utils import _flash_attention_forward
        q, k, v = torch.randn(3, 2, 9, 4, 16)
        sinks, lengths = torch.randn(4), torch.tensor([9, 5], dtype=torch.int32)
        out = _flash_attention_forward(
            q, k, v, torch.arange(9) < lengths[:, None], query_length=9, is_causal=True,
            sliding_window=4, softcap=2.0, s_aux=sinks,
            attn_implementation="flash_attention_{version}",
        )
        expected = flashattn_ext.flash_attn_func(
            q, k, v, causal=True, window_size=(3, 0), softcap=2.0, sinks=sinks,
            seqused_q=lengths, seqused_k=lengths,
        )
        torch.testing.assert_close(out, expected)
    """)


@pytest.mark.families("tiled", "sm90")
@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_private_passes_by_position(family, layout, dropout_p):
    options = {"softmax_scale": 0.2, "window_size": (20, 5), "softcap": 5.0, "alibi": "H"}
    call = family.single(layout, torch.float16, 40, 70, kv_heads=2, dropout_p=dropout_p, **options)
    rest = (dropout_p, 0.2, False, 20, 5, 5.0, call.options["alibi_slopes"])
    forward, backward = _private._flash_attn_forward, _private._flash_attn_backward
    if call.packed:
        rest = (call.options["cu_seqlens_q"], call.options["cu_seqlens_k"], 40, 70, *rest)
        forward = _private._flash_attn_varlen_forward
        backward = _private._flash_attn_varlen_backward

    out, lse, probs, rng_state = forward(*call.qkv, *rest, True)
    call.keep = ~probs.signbit() if dropout_p else None
    dq, dk, dv = (family.empty(x.shape, x.dtype) for x in call.qkv)
    backward(call.dout, *call.qkv, out, lse, dq, dk, dv, *rest, False, rng_state)
    call.assert_accurate({"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv})


@pytest.mark.families("tiled", "sm90")
@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_the_compiled_module_by_position(family, layout, dropout_p):
    options = {"softmax_scale": 0.2, "window_size": (20, 5), "softcap": 5.0, "alibi": "H"}
    call = family.single(layout, torch.float16, 40, 70, kv_heads=2, dropout_p=dropout_p, **options)
    slopes, mask = call.options["alibi_slopes"], (False, 20, 5, 5.0)
    forward, backward = _binding.fwd, _binding.bwd
    in_forward = in_backward = (slopes, dropout_p, 0.2, *mask)
    if call.packed:
        forward, backward = _binding.varlen_fwd, _binding.varlen_bwd
        offsets = (call.options["cu_seqlens_q"], call.options["cu_seqlens_k"])
        rest = (slopes, 40, 70, dropout_p, 0.2, False, *mask)
        in_forward, in_backward = (*offsets, None, None, None, *rest), (*offsets, *rest)

    out = family.empty(call.dout.shape, torch.float16)
    _, lse, probs, rng_state = forward(*call.qkv, out, *in_forward, True, None)
    call.keep = ~probs.signbit() if dropout_p else None
    dq = family.empty(call.q.shape, torch.float16)
    tensors = (call.dout, *call.qkv, out, lse, dq, None, None)
    _, dk, dv, _ = backward(*tensors, *in_backward, False, None, rng_state)
    call.assert_accurate({"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv})
    with pytest.raises(NotImplementedError, match="generator is given"):
        forward(*call.qkv, None, *in_forward, False, torch.Generator())


def test_s_aux_is_sinks():
    attend = _public.FUNCTIONS["flash_attn_qkvpacked_func"]
    qkv, sinks = torch.randn(1, 5, 3, 2, 8), torch.randn(2)
    expected = flashattn_ext.flash_attn_qkvpacked_func(qkv, sinks=sinks)
    accuracy.assert_equal(attend(qkv, s_aux=sinks), expected)
    with pytest.raises(ValueError, match="s_aux and sinks"):
        attend(qkv, s_aux=sinks, sinks=sinks)


def test_leftpad_k_raises():
    q, offsets = torch.randn(5, 2, 8), torch.tensor([0, 5], dtype=torch.int32)
    with pytest.raises(NotImplementedError, match="leftpad_k"):
        _private._flash_attn_varlen_forward(
            q, q, q, offsets, offsets, 5, 5, 0.0, None, False, leftpad_k=offsets[:1]
        )


def test_the_cache_call_takes_s_aux(family):
    call = cached(family, torch.bfloat16, 1, [70, 9], sinks=True)
    options = {"s_aux" if name == "sinks" else name: x for name, x in call.options.items()}
    call.assert_accurate(
        {"out": _public.FUNCTIONS["flash_attn_with_kvcache"](*call.qkv, **options)}
    )


def test_a_paged_call_may_give_its_lengths_as_offsets(family):
    call = cached(family, torch.bfloat16, [3, 20], [70, 33], page_size=16, causal=True)
    offsets = (call.options["cu_seqlens_q"], family.offsets([70, 33]))
    out, lse, _, _ = _private._flash_attn_varlen_forward(
        *call.qkv, *offsets, 20, 70, 0.0, None, True, block_table=call.options["block_table"]
    )
    call.assert_accurate({"out": out, "lse": lse})
