"""Checks one rank's arguments, for ring attention and head-parallel attention alike."""

from torch import Tensor

from .._core.describe import describe
from .._core.families import family_for
from .._core.problem import E4M3, Problem
from .._core.scalars import WindowSize
from .._core.validate import validate
from .._pytorch.autograd import check_constants, check_no_tangents
from . import _zigzag
from ._agreement import Facts, check_served, tensor_facts
from ._peers import Peers


def describe_shards(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    peers: Peers,
    *,
    softmax_scale: float | None,
    causal: bool,
    softcap: float,
    deterministic: bool,
    window_size: WindowSize = (-1, -1),
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Problem, Facts]:
    """The checked problem on this rank's shards, after autocast, and what all ranks must share."""
    _, problem = describe(
        (q, k, v),
        {"sinks": sinks},
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        deterministic=deterministic,
    )
    # The local attention would check these too, but only once the others are waiting for it.
    validate(problem)
    if problem.k.dtype is E4M3:
        raise NotImplementedError(
            f"k has dtype {E4M3}, but distributed attention has no FP8. Convert q, k and v to "
            "bfloat16 or float16."
        )
    family_for(q)
    check_no_tangents(problem)
    check_constants(problem)

    check_served("q", q, peers)
    _zigzag.check_shard("q", q, dim=1)
    _zigzag.check_shard("k", k, dim=1)

    facts: Facts = {}
    for name in ("q", "k", "v", "alibi_slopes", "sinks"):
        facts |= tensor_facts(name, getattr(problem, name))
    return problem, facts | {
        "softmax_scale": problem.softmax_scale,
        "causal": bool(causal),
        "window_size": (problem.window_left, problem.window_right),
        "softcap": problem.softcap,
        "deterministic": problem.deterministic,
    }
