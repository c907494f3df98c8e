"""Attention with the arguments and the meaning of torch's `scaled_dot_product_attention` (SDPA).

arguments.py  checks the arguments, and makes a Call of them
dense.py      runs a Call on `flash_attn_func`
jagged.py     runs a Call of nested tensors on `flash_attn_varlen_func`
"""

from torch import Tensor

from . import dense, jagged
from .arguments import Call, check_head_sizes, read


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, on our kernels.

    Heads come before tokens. There may be any number of leading axes, which broadcast. A query that
    sees no key gets zeros. Nothing falls back to torch: `integrations.sdpa.enable` does that.

    Args:
        query: (..., H, Nq, d), with d at most 512. float16 or bfloat16; on CPU also float32 or
            float64. query, key and value may all be jagged nested tensors.
        key: (..., Hk, Nk, d).
        value: (..., Hk, Nk, dv).
        attn_mask: Broadcasts to (..., H, Nq, Nk). In a bool tensor, True keeps a key. A tensor of
            float32 or query's dtype is added to the scores, and is differentiable; -inf, or its
            dtype's lowest value, hides a key. Or a `CausalBias` of `torch.nn.attention.bias`.
        dropout_p: The fraction of attention weights to drop. Pass 0.0 when evaluating.
        is_causal: Query i keeps only the keys j <= i. So the first query meets the first key,
            whereas under `flash_attn_func`'s `causal` the last ones meet.
        scale: None means d ** -0.5.
        enable_gqa: Let Hk be any divisor of H.

    Returns:
        (..., H, Nq, dv). In memory, its heads and tokens are in the same order as query's.

    Raises:
        ValueError: An argument is wrong.
        NotImplementedError: The call is valid, but this GPU, build or version cannot run it.
    """
    call = read(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    check_head_sizes(call)
    return run(call)


def run(call: Call) -> Tensor:
    if call.dropout_p == 1:  # the kernels would divide by the fraction that is kept
        return run(call._replace(dropout_p=0.0)) * 0
    return dense.attend(call) if call.nested is None else jagged.attend(call, *call.nested)
