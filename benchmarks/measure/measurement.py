"""Checks and times a group of workloads side by side."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

import torch
from torch import Tensor

from ..cases.inputs import Inputs, make_inputs
from ..cases.problem import Problem
from ..report.results import Row
from .implementations import Call, Implementation
from .neighbours import Neighbour
from .reference import Reference
from .timing import Method, Replay, Step, Timer, burst_ms, estimate_ms

# "gpu" times graph replays, "host" the host's share of eager GPU calls, "cpu" calls on the CPU.
Clock = Literal["gpu", "host", "cpu"]


@dataclass(frozen=True)
class Workload:
    """One implementation running one problem in one dtype."""

    implementation: Implementation
    problem: Problem
    dtype: torch.dtype
    neighbour: Neighbour | None = None  # spins on another stream while this workload is timed


@dataclass
class Outcome:
    """What was measured of a workload: the time of one call in each round, or why it failed."""

    rounds_ms: list[float] = field(default_factory=list)
    peak_bytes: int | None = None  # GPU memory beyond the inputs, the results included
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
        with _recording_failure(outcome, timer.device), workload.implementation.context():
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
                _recording_failure(outcome, timer.device),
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
    call = workload.implementation.bind(workload.problem, reference.inputs)
    step = _make_step(call, reference.inputs)
    if timer.device.type == "cuda":
        # This eager run also loads kernels and builds plans, which cannot happen during a capture.
        outcome.peak_bytes = _peak_gpu_bytes(step)
    replay, results = timer.prepare(step)
    reference.check([result.transpose(1, 2) if call.heads_first else result for result in results])
    return _Prepared(step, replay, estimate_ms(timer, replay))


def _make_step(call: Call, inputs: Inputs) -> Step:
    """One repetition: a forward call, one on each copy of a cache, or forward and backward."""

    def laid_out(tensor: Tensor) -> Tensor:
        return (tensor.transpose(1, 2) if call.heads_first else tensor).detach()

    if inputs.cache:
        q = laid_out(inputs.q)
        copies = [(laid_out(k), laid_out(v)) for k, v in inputs.cache.copies]
        return lambda: [call.attend(q, k, v) for k, v in copies][-1:]
    qkv = [laid_out(tensor) for tensor in (inputs.q, inputs.k, inputs.v)]
    if inputs.dout is None:
        return lambda: [call.attend(*qkv)]
    dout = laid_out(inputs.dout)
    for leaf in qkv:
        leaf.requires_grad_()

    def forward_and_backward() -> list[Tensor]:
        out = call.attend(*qkv)
        return [out.detach(), *torch.autograd.grad(out, qkv, dout)]

    return forward_and_backward


def _peak_gpu_bytes(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


@contextmanager
def _recording_failure(outcome: Outcome, device: torch.device) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        outcome.error = f"{type(error).__name__}: {first_line}"
        if device.type == "cuda":
            # A fault in a kernel ends the CUDA context. Then this raises, as nothing more can run.
            torch.cuda.synchronize()
