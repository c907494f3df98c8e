"""Checks and times a group of workloads side by side."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Literal

import torch
from torch import Tensor

from ..cases.inputs import Inputs, make_inputs
from ..cases.problem import Problem
from ..report.results import Row
from .implementations import Call, Implementation
from .masks import build_mask
from .neighbours import Neighbour
from .reference import RESULT_NAMES, Reference
from .timing import Method, Replay, Step, Timer, burst_ms, estimate_ms

# "gpu" times graph replays, "eager" eager GPU calls, "host" the host's share of those, and "cpu"
# calls on the CPU.
Clock = Literal["gpu", "eager", "host", "cpu"]
# What is timed of a workload: all of it, its backward pass alone, or the building of its mask.
Timed = Literal["all", "backward", "mask"]
# How long each workload runs. `run.method_of` has the times.
Bursts = Literal["full", "medium", "short"]


@dataclass(frozen=True)
class Workload:
    """One implementation running one problem in one dtype."""

    implementation: Implementation
    problem: Problem
    dtype: torch.dtype
    neighbour: Neighbour | None = None  # spins on another stream while this workload is timed
    timed: Timed = "all"
    explained: bool = False  # its outcome names the kernels

    def vary(self, **changes: Any) -> "Workload":
        """The same workload, with these fields of its problem changed."""
        return replace(self, problem=replace(self.problem, **changes))


@dataclass
class Outcome:
    """What was measured of a workload: the time of one call in each round, or why it failed."""

    rounds_ms: list[float] = field(default_factory=list)
    peak_bytes: int | None = None  # GPU memory beyond the inputs, the results included
    kept_share: float = 1.0  # of the query-key pairs, by the problem's attn_mask
    plan: str | None = None  # the kernels that `explain` names
    error: str | None = None

    @property
    def ms(self) -> float | None:
        return None if self.error else fmean(self.rounds_ms)


Outcomes = dict[Workload, Outcome]


@dataclass(frozen=True)
class Measurement:
    """Workloads to time side by side, and how their outcomes become rows of the results."""

    section: str
    name: str
    workloads: Sequence[Workload]
    rows: Callable[[Outcomes], list[Row]]
    clock: Clock = "gpu"
    bursts: Bursts | None = None  # by default, full for a suite and medium for a report
    # The implementations whose errors go into the rows, and are no failure of the run.
    may_fail: Collection[str] = ()
    # For what is no single attention call, such as a whole model: times it in place of workloads.
    own_rows: Callable[[Timer, Method], list[Row]] | None = None


@dataclass(frozen=True)
class _Prepared:
    step: Step  # keeps alive the tensors that a captured graph knows only by address
    replay: Replay
    estimate_ms: float


def measure(workloads: Iterable[Workload], timer: Timer, method: Method) -> Outcomes:
    """Checks every workload's result, and then times the workloads in turn, round after round.

    A workload that raises or gives a wrong result gets an error, and the others go on. Workloads
    with the same problem and dtype share their inputs.
    """
    outcomes = {workload: Outcome() for workload in workloads}
    references: dict[tuple[Problem, torch.dtype], Reference] = {}
    prepared: dict[Workload, _Prepared] = {}
    for workload, outcome in outcomes.items():
        with recording_failure(outcome, timer.device), workload.implementation.context():
            key = workload.problem, workload.dtype
            if key not in references:
                references[key] = Reference(workload.problem, make_inputs(*key, timer.device))
            prepared[workload] = _prepare_and_check(workload, references[key], timer, outcome)

    order = list(prepared)
    for _ in range(method.rounds):
        for workload in order:
            ready, outcome = prepared[workload], outcomes[workload]
            beside = workload.neighbour.running() if workload.neighbour else nullcontext()
            with (
                recording_failure(outcome, timer.device),
                workload.implementation.context(),
                beside,
            ):
                step_ms = burst_ms(timer, ready.replay, method, ready.estimate_ms)
                outcome.rounds_ms.append(step_ms / workload.problem.calls_per_step)
        order.reverse()  # so that a drift in the GPU's temperature favours no workload
    return outcomes


def _prepare_and_check(
    workload: Workload, reference: Reference, timer: Timer, outcome: Outcome
) -> _Prepared:
    problem, inputs = workload.problem, reference.inputs
    call = workload.implementation.bind(problem, inputs)
    step = _make_step(call, inputs)
    if workload.explained:
        outcome.plan = _kernel_names(call, inputs)
    if inputs.mask:
        outcome.kept_share = inputs.mask.kept_share
    if workload.timed == "backward":
        step = _backward_step(call, inputs)
    elif workload.timed == "mask":
        reference.check(_named(step(), call, workload))  # a mask is right if attention with it is
        step = _mask_step(problem, inputs)
    if timer.device.type == "cuda":
        # This eager run also loads kernels and builds plans, which cannot happen during a capture.
        outcome.peak_bytes = _peak_gpu_bytes(step)
    replay, results = timer.prepare(step)
    reference.check(_named(results, call, workload))
    return _Prepared(step, replay, estimate_ms(timer, replay))


def _kernel_names(call: Call, inputs: Inputs) -> str | None:
    if call.explain is None:
        return None
    k, v = inputs.cache.copies[0] if inputs.cache else (inputs.k, inputs.v)
    explanation = call.explain(inputs.q, k, v)
    plans = [explanation.forward, None if inputs.dout is None else explanation.backward]
    return " + ".join(
        f"{plan.kernel} ({plan.splits} splits)" if plan.splits > 1 else plan.kernel
        for plan in plans
        if plan
    )


def _named(results: Sequence[Tensor], call: Call, workload: Workload) -> dict[str, Tensor]:
    """A step's results by name, in this library's layout."""
    names = RESULT_NAMES[1:] if workload.timed == "backward" else RESULT_NAMES
    return {
        name: result if name == "dbias" else _laid_out(result, call)
        for name, result in zip(names, results, strict=False)
    }


def _laid_out(tensor: Tensor, call: Call) -> Tensor:
    return (tensor.transpose(1, 2) if call.heads_first else tensor).detach()


def _leaves(call: Call, inputs: Inputs) -> list[Tensor]:
    """q, k and v for this call, and then the bias if there is one."""
    qkv = [_laid_out(tensor, call) for tensor in (inputs.q, inputs.k, inputs.v)]
    for leaf in qkv:
        leaf.requires_grad_(inputs.dout is not None)
    return qkv if inputs.bias is None else [*qkv, inputs.bias]


def _make_step(call: Call, inputs: Inputs) -> Step:
    """One repetition: a forward call, one on each copy of a cache, or forward and backward."""
    if inputs.cache:
        q = _laid_out(inputs.q, call)
        copies = [(_laid_out(k, call), _laid_out(v, call)) for k, v in inputs.cache.copies]
        return lambda: [call.attend(q, k, v) for k, v in copies][-1:]
    leaves = _leaves(call, inputs)
    qkv = leaves[:3]
    if inputs.dout is None:
        return lambda: [call.attend(*qkv)]
    dout = _laid_out(inputs.dout, call)
    # Sinks are learned, so their gradient counts in the time. It is not checked.
    learned = leaves if inputs.sinks is None else [*leaves, inputs.sinks]

    def forward_and_backward() -> list[Tensor]:
        out = call.attend(*qkv)
        return [out.detach(), *torch.autograd.grad(out, learned, dout)[: len(leaves)]]

    return forward_and_backward


def _backward_step(call: Call, inputs: Inputs) -> Step:
    if inputs.dout is None:
        raise ValueError("the backward pass is to be timed, but the problem has none")
    leaves, dout = _leaves(call, inputs), _laid_out(inputs.dout, call)
    out = call.attend(*leaves[:3])
    return lambda: torch.autograd.grad(out, leaves, dout, retain_graph=True)


def _mask_step(problem: Problem, inputs: Inputs) -> Step:
    if not problem.mask or not inputs.mask:
        raise ValueError("the building of a mask is to be timed, but the problem has none")
    rule, form = inputs.mask, problem.mask.form

    def build() -> list[Tensor]:
        build_mask(rule, form)
        return []

    return build


def _peak_gpu_bytes(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


@contextmanager
def recording_failure(outcome: Outcome, device: torch.device) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        outcome.error = f"{type(error).__name__}: {first_line}"
        if device.type == "cuda":
            # A fault in a kernel ends the CUDA context. Then this raises, as nothing more can run.
            torch.cuda.synchronize()
