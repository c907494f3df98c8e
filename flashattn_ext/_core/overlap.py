"""Refuses a call that would write to memory which it also reads, or writes twice.

The test is exact: views whose elements are interleaved, such as the q, k and v of a packed qkv, do
not overlap. csrc/api/overlap.h is the same rule for callers of the C library.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .footprint import Footprint, Storage, storages_of
from .problem import Append, Problem, Write

Arguments = dict[str, Tensor | None]

GRADIENT_BUFFERS = ("dq", "dk", "dv", "dbias")


def check_overlap(
    results: Arguments,
    inputs: Arguments,
    replaceable: Sequence[str] = (),
    sources: Sequence[str] = (),
) -> None:
    """Each of `results` must be apart from itself, from the other results, and from `inputs`.

    A result may take the place of an argument in `replaceable`, if it is the very same view.
    `sources` names the two inputs that two results are copies of. The second result may then be
    some of the first's channels, if its source is the same channels of the other source.
    """
    if torch.compiler.is_compiling():
        lists = [*results], [*results.values()], [*inputs], [*inputs.values()]
        torch.ops.flashattn_ext.check_overlap(*lists, replaceable, sources)
    else:
        _check(results, inputs, replaceable, sources)


def check_forward(problem: Problem, out: Tensor | None, new: Append | None) -> None:
    """out may replace q, since every kernel is done with a row of q before that row is written."""
    if out is not None:
        inputs = problem.tensors if new is None else problem.tensors | new.tensors
        check_overlap({"out": out}, inputs, replaceable=("q",))
    if new is not None:
        _check_caches(problem, new)


def check_write(write: Write) -> None:
    """The caches may overlap as in an append."""
    caches: Arguments = {"k_cache": write.k_cache, "v_cache": write.v_cache}
    inputs: Arguments = {"k": write.k, "v": write.v, "slots": write.slots}
    inputs |= {"k_descale": write.k_descale, "v_descale": write.v_descale}
    are_copies = _are_same_descales(write.k_descale, write.v_descale)
    check_overlap(caches, inputs, sources=("k", "v") if are_copies else ())


def check_backward(
    problem: Problem,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    buffers: Sequence[Tensor | None],
) -> None:
    if any(buffer is not None for buffer in buffers):
        results = dict(zip(GRADIENT_BUFFERS, buffers, strict=True))
        others = {"out": out, "lse": lse, "dout": dout, "dlse": dlse}
        check_overlap(results, problem.tensors | others)


def _check_caches(problem: Problem, new: Append) -> None:
    """The caches may overlap only where the keys and the values would write the same to them."""
    inputs = problem.tensors | new.tensors
    caches = {name: inputs.pop(name) for name in ("k_cache", "v_cache")}
    are_copies = new.rotary_cos is None and _are_same_descales(problem.k_descale, problem.v_descale)
    check_overlap(caches, inputs, sources=("k", "v") if are_copies else ())


def _are_same_descales(of_k: Tensor | None, of_v: Tensor | None) -> bool:
    if of_k is of_v:
        return True
    if of_k is None or of_v is None or torch.compiler.is_compiling() or of_k.is_meta:
        return False
    return of_k.is_set_to(of_v)


def _check(
    results: Arguments, inputs: Arguments, replaceable: Sequence[str], sources: Sequence[str]
) -> None:
    if torch._C._are_functorch_transforms_active():
        _check_not_transformed(
            next(n for n, x in results.items() if x is not None), results | inputs
        )
    written = storages_of(results)
    others = written + storages_of(inputs)
    agree = bool(sources) and _agree(written, storages_of({name: inputs[name] for name in sources}))
    for index, result in enumerate(written):
        name, tensor, begin, end = result
        if not (type(tensor) is Tensor and tensor.is_contiguous()):
            _check_strides(result)
        for other in others[len(written) if agree else index + 1 :]:
            other_name, _, other_begin, other_end = other
            if begin < other_end and other_begin < end and other_name != name:
                _check_apart(result, other, may_replace=other_name in replaceable)


def _check_not_transformed(written: str, arguments: Arguments) -> None:
    """The tensors of a torch.func transform have no memory of their own."""
    tensors = [x for x in arguments.values() if x is not None]
    if any(map(torch._C._functorch.is_functorch_wrapped_tensor, tensors)):
        raise NotImplementedError(
            f"This call writes to {written}, which is not possible under a torch.func transform. "
            "Make the call outside the transform, or in a form that returns new tensors."
        )


def _agree(copies: list[Storage], sources: list[Storage]) -> bool:
    first = _first_channel(copies)
    return first is not None and first == _first_channel(sources)


def _first_channel(pair: list[Storage]) -> int | None:
    whole, part = Footprint.of(pair[0]), Footprint.of(pair[-1])
    return part.first_channel_in(whole) if whole and part else None


def _check_strides(result: Storage) -> None:
    footprint = Footprint.of(result)
    if footprint and footprint.overlaps_itself():
        raise ValueError(
            f"{result[0]} has strides {footprint.strides} for its shape {footprint.shape}, so "
            "several of its elements share one address. Pass a tensor that is not expanded, such "
            "as one from torch.empty."
        )


def _check_apart(result: Storage, other: Storage, may_replace: bool) -> None:
    written, read = Footprint.of(result), Footprint.of(other)
    if not (written and read and written.overlaps(read)):
        return
    if not (may_replace and written.is_same_view(read)):
        name, other_name = result[0], other[0]
        raise ValueError(
            f"{name} overlaps {other_name}, and this call writes to {name}. Give each its own "
            f"memory, or pass {other_name}.clone(). {name} has {written}, and {other_name} has "
            f"{read}."
        )


def _check_lists(
    result_names: list[str],
    results: list[Tensor | None],
    input_names: list[str],
    inputs: list[Tensor | None],
    replaceable: list[str],
    sources: list[str],
) -> None:
    named = dict(zip(result_names, results, strict=True))
    _check(named, dict(zip(input_names, inputs, strict=True)), replaceable, sources)


# torch.compile cannot trace a look at a storage, but it runs an op on its fake tensors, which share
# storages as the real ones do. A composite op that calls no other then leaves nothing in the graph.
torch.library.define(
    "flashattn_ext::check_overlap",
    "(str[] result_names, Tensor?[] results, str[] input_names, Tensor?[] inputs, "
    "str[] replaceable, str[] sources) -> ()",
)
torch.library.impl("flashattn_ext::check_overlap", "CompositeImplicitAutograd", _check_lists)
