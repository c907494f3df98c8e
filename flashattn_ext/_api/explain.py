"""Says what a call would run, without running it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor
from typing_extensions import Unpack

from .._backends import tiled
from .._backends.cuda import extension, launch, masks, sm100_gate
from .._core import scalars
from .._core.describe import describe
from .._core.families import Family, family_for, requested_family
from .._core.options import spell_out_options
from .._core.problem import Options, Problem
from .._core.scalars import MaxSeqlen, WindowSize
from .._core.validate import validate
from .._masks.arguments import AttnMask, with_mask_and_bias
from .kvcache import CacheSeqlens, cache_ends

H100_SM_COUNT = 132

_IF_SM100_PASSES = "This holds if the sm100 kernels pass their check at first use on that GPU."
_SM100_FORWARD_LIMITS = (
    "Forward runs on the sm80 kernels. The sm100 ones take head sizes up to 192 for q and 128 for "
    "v, and no dropout, decode, KV cache, batch_invariant, attn_mask, attn_bias, or e4m3 keys with "
    "16-bit queries."
)
_SM100_HAS_NO_BACKWARD = "Backward runs on the sm80 kernels: the sm100 ones are forward only."


@dataclass(frozen=True)
class Plan:
    """How one pass would run."""

    kernel: str
    tile_q: int  # query rows per tile
    tile_kv: int  # keys per tile
    splits: int  # thread blocks (CTAs) among which one tile's work is split, as in split-KV
    workspace_bytes: int

    def __str__(self) -> str:
        return (
            f"{self.kernel}, tiles of {self.tile_q} queries x {self.tile_kv} keys, "
            f"splits {self.splits}, workspace {self.workspace_bytes:,} bytes"
        )


@dataclass(frozen=True)
class Explanation:
    """How a call would run.

    `family` says which architecture's kernels it gets: sm80, sm80-99k, sm90, sm100, or tiled for
    the implementation in PyTorch operations. These are the values of FLASHATTN_EXT_KERNELS.
    """

    family: str
    forward: Plan
    backward: Plan | None  # None for a KV cache or e4m3 inputs, which are forward only
    notes: tuple[str, ...] = ()
    dbias_kernel: str | None = (
        None  # the one that backward adds for an attn_bias that requires grad
    )

    def __str__(self) -> str:
        backward = self.backward or "none"
        plans = f"family:   {self.family}\nforward:  {self.forward}\nbackward: {backward}"
        if self.dbias_kernel:
            plans += f"\ndbias:    {self.dbias_kernel}"
        return plans + "".join(f"\nnote:     {note}" for note in self.notes)


@spell_out_options
def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: MaxSeqlen = None,
    max_seqlen_k: MaxSeqlen = None,
    block_table: Tensor | None = None,
    cache_seqlens: CacheSeqlens = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    compute_capability: int | tuple[int, int] | None = None,
    sm_count: int | None = None,
    attn_mask: AttnMask = None,
    attn_bias: Tensor | None = None,
    tree_mask: Tensor | None = None,
    key_ranges: Tensor | None = None,
    **options: Unpack[Options],
) -> Explanation:
    """Which kernels, tiles, splits and workspace a call would use. Nothing is launched.

    The arguments are those of `flash_attn_func`, or with `cu_seqlens_q` those of
    `flash_attn_varlen_func`. Only shapes and dtypes are read, so the tensors may be expanded views.
    Of `attn_mask` and `attn_bias` the layout counts too, and whether the bias requires grad.

    With `block_table`, `tree_mask`, `key_ranges` or a `cache_*` argument, k and v are a KV cache,
    as in `flash_attn_with_kvcache`. The plan then names the decode kernel if only that would run,
    and otherwise the prefill kernel.

    Args:
        compute_capability: Plan for such a GPU, given as 90 or (9, 0), rather than for q's device.
            It need not be present, and the tensors may be on the CPU.
        sm_count: That GPU's number of multiprocessors. By default an H100's 132.
    """
    kv_cache = not (cache_seqlens is cache_batch_idx is cache_leftpad is None)
    kv_cache |= cu_seqlens_k is None and not (tree_mask is key_ranges is None)
    if kv_cache:
        options["seqused_k"] = cache_ends(q, cache_seqlens, options.get("seqused_k"), cu_seqlens_q)
    _, problem = describe(
        (q, k, v),
        options,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        dropout_p=dropout_p,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
        kv_cache=kv_cache,
        block_table=block_table,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        tree_mask=tree_mask,
        key_ranges=key_ranges,
    )
    problem = with_mask_and_bias(problem, attn_mask, attn_bias).for_autograd().writing_to(out)
    validate(problem)
    gpu = _described_gpu(compute_capability, sm_count)
    family = family_for(q) if gpu is None else requested_family()
    if family is Family.TILED:
        tiles = (tiled.tile_size(), tiled.tile_size())
        backward = None if problem.is_forward_only else Plan("tiled_backward", *tiles, 1, 0)
        dbias = "tiled_dbias" if problem.needs_dbias else None
        return Explanation(family.label, Plan("tiled_forward", *tiles, 1, 0), backward, (), dbias)
    notes = []
    if family is Family.AUTO and gpu is None:
        family = sm100_gate.automatic_family(q.get_device())
    elif family is Family.AUTO and gpu is not None and sm100_gate.is_candidate(gpu[0]):
        family, notes = Family.SM100, [_IF_SM100_PASSES]
    with torch.cuda.device(q.device if gpu is None else -1):
        plans = _plan(_as_launched(problem), family, gpu)
    return replace(plans, notes=(*notes, *_fallbacks(plans)))


def _fallbacks(plans: Explanation) -> Iterator[str]:
    if plans.family == Family.SM100.label:
        if not plans.forward.kernel.startswith(plans.family):
            yield _SM100_FORWARD_LIMITS
        if plans.backward:
            yield _SM100_HAS_NO_BACKWARD


def _described_gpu(
    capability: int | tuple[int, int] | None, sm_count: int | None
) -> tuple[int, int] | None:
    if capability is None:
        if sm_count is not None:
            raise ValueError(
                f"sm_count is {sm_count!r}, but compute_capability is None. Pass both or neither."
            )
        return None
    if scalars.is_pair(capability):
        major, minor = cast(tuple[int, int], capability)
        capability = major * 10 + minor
    sm_count = H100_SM_COUNT if sm_count is None else sm_count
    return (
        scalars.integer("compute_capability", capability, 10, "a value such as 90 or (9, 0)"),
        scalars.integer("sm_count", sm_count, 1, "a positive number"),
    )


def _as_launched(problem: Problem) -> Problem:
    """The problem as the kernels would get it, on stand-ins that take next to no memory."""

    def stand_in(tensor: Tensor, like: Tensor) -> Tensor:
        head_dim = like.shape[-1] if problem.kv_cache else launch.padded_head_dim(like)
        row = torch.empty(head_dim, dtype=tensor.dtype, device="cpu")
        return row.expand(*tensor.shape[:-1], head_dim)

    problem = masks.for_kernels(problem, allocate=None)
    q, k = stand_in(problem.q, like=problem.k), stand_in(problem.k, like=problem.k)
    v = stand_in(problem.v, like=problem.v)
    if _starts_alike(problem.k, problem.v) and v.shape[-1] <= k.shape[-1]:
        v = k[..., : v.shape[-1]]
    qv = None if problem.qv is None else stand_in(problem.qv, like=problem.v)
    return problem._replace(q=q, k=k, v=v, qv=qv)


def _starts_alike(k: Tensor, v: Tensor) -> bool:
    """Whether the two have the same first channels in memory, as in absorbed MLA."""
    same_layout = k.stride() == v.stride() and k.storage_offset() == v.storage_offset()
    return same_layout and k.untyped_storage() is v.untyped_storage()


def _plan(problem: Problem, family: Family, gpu: tuple[int, int] | None) -> Explanation:
    binding = extension.load()
    chosen, *forward, _ = binding.plan_forward(problem, family, gpu)
    if problem.is_forward_only:
        return Explanation(Family(chosen).label, Plan(*forward), None)
    deterministic = launch.is_deterministic(problem)
    _, *backward, dbias = binding.plan_backward(problem, family, deterministic, gpu)
    return Explanation(Family(chosen).label, Plan(*forward), Plan(*backward), dbias_kernel=dbias)
