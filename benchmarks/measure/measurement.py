"""Checks and times a group of entries side by side."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

import torch
from torch import Tensor

from .contestants import Call, Contestant
from .inputs import Inputs, make_inputs
from .neighbours import Neighbour
from .problem import Problem
from .reference import Reference
from .results import Row
from .timing import Method, Replay, Step, Timer, burst_ms, estimate_ms

# "gpu" times graph replays, "host" the host's share of eager GPU calls, "cpu" calls on the CPU.
Clock = Literal["gpu", "host", "cpu"]


@dataclass(frozen=True)
class Entry:
    contestant: Contestant
    problem: Problem
    dtype: torch.dtype
    neighbour: Neighbour | None = None  # runs beside the bursts


@dataclass
class Outcome:
    rounds_ms: list[float] = field(default_factory=list)
    peak_bytes: int | None = None  # GPU memory beyond the inputs, the results included
    error: str | None = None

    @property
    def ms(self) -> float | None:
        return None if self.error else fmean(self.rounds_ms)


Outcomes = dict[Entry, Outcome]


@dataclass(frozen=True)
class Heat:
    """Entries to race, and how their outcomes become rows of one section of the results."""

    section: str
    name: str
    entries: Sequence[Entry]
    rows: Callable[[Outcomes], list[Row]]
    clock: Clock = "gpu"


@dataclass(frozen=True)
class _Runner:
    step: Step  # owns tensors that a captured graph knows only by address
    replay: Replay
    estimate_ms: float


def race(entries: Iterable[Entry], timer: Timer, method: Method) -> Outcomes:
    """An entry that raises or gives a wrong result gets an error, and the others go on."""
    outcomes = {entry: Outcome() for entry in entries}
    references: dict[tuple[Problem, torch.dtype], Reference] = {}
    runners: dict[Entry, _Runner] = {}
    for entry, outcome in outcomes.items():
        with _recording_failure(outcome, timer.device), entry.contestant.context():
            key = entry.problem, entry.dtype
            if key not in references:
                references[key] = Reference(entry.problem, make_inputs(*key, timer.device))
            runners[entry] = _qualify(entry, references[key], timer, outcome)

    order = list(runners)
    for _ in range(method.rounds):
        for entry in order:
            runner, outcome = runners[entry], outcomes[entry]
            beside = entry.neighbour.running() if entry.neighbour else nullcontext()
            with _recording_failure(outcome, timer.device), entry.contestant.context(), beside:
                step_ms = burst_ms(timer, runner.replay, method, runner.estimate_ms)
                outcome.rounds_ms.append(step_ms / entry.problem.calls_per_step)
        order.reverse()  # so that a drift in temperature favours nobody
    return outcomes


def _qualify(entry: Entry, reference: Reference, timer: Timer, outcome: Outcome) -> _Runner:
    call = entry.contestant.bind(entry.problem, reference.inputs)
    step = _make_step(call, reference.inputs)
    if timer.device.type == "cuda":
        # This eager run also loads kernels and builds plans, which cannot happen during a capture.
        outcome.peak_bytes = _peak_gpu_bytes(step)
    replay, results = timer.prepare(step)
    reference.check([result.transpose(1, 2) if call.heads_first else result for result in results])
    return _Runner(step, replay, estimate_ms(timer, replay))


def _make_step(call: Call, inputs: Inputs) -> Step:
    """The forward call, on each copy of a cache in turn, or followed by backward if with a dout."""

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
