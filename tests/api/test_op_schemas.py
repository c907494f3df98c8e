"""Exported programs hold calls of the ops, so a schema only gains optional arguments at its end.

These are the schemas of version 0.1.0.
"""

import pytest
import torch

import flashattn_ext  # noqa: F401 (it registers the ops)

FIELDS = (
    "Tensor? sinks, Tensor? alibi_slopes, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "Tensor? seqused_q, Tensor? seqused_k, Tensor? rng_state, float? softmax_scale, float softcap, "
    "float dropout_p, SymInt window_left, SymInt window_right, SymInt attention_chunk, "
    "SymInt? max_seqlen_q, SymInt? max_seqlen_k, bool deterministic, bool kv_cache=False, "
    "Tensor? block_table=None, Tensor? cache_batch_idx=None, Tensor? cache_leftpad=None, "
    "Tensor? q_descale=None, Tensor? k_descale=None, Tensor? v_descale=None, SymInt num_splits=0, "
    "bool batch_invariant=False, bool fp8=False"
)
# For each op, the arguments that come before FIELDS, and the results.
SCHEMAS = {
    "forward": ("Tensor[] inputs", "(Tensor, Tensor)"),
    "backward": ("Tensor out, Tensor lse, Tensor dout, Tensor? dlse, Tensor[] inputs", "Tensor[]"),
    "append_and_forward": (
        "Tensor k, Tensor v, Tensor? rotary_cos, Tensor? rotary_sin, bool rotary_interleaved, "
        "Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache",
        "(Tensor, Tensor)",
    ),
    "quantize": (
        "bool hadamard, SymInt seed, Tensor[] inputs",
        "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    ),
    "probs": ("Tensor lse, Tensor[] inputs", "Tensor"),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schema_only_grows_at_its_end(name):
    leading, results = SCHEMAS[name]
    current = getattr(torch.ops.flashattn_ext, name).default._schema
    schema = str(current)
    before, after = f"flashattn_ext::{name}({leading}, {FIELDS}", f") -> {results}"
    assert schema.startswith(before) and schema.endswith(after)
    added = schema.removeprefix(before).removesuffix(after).split(", ")[1:]
    assert all("=" in argument for argument in added)
    assert current.is_backward_compatible_with(torch._C.parse_schema(before + after))
