"""Times two ways of running one piece of a model side by side, such as a training step."""

from collections.abc import Callable
from functools import partial
from statistics import fmean

import torch

from ..report.results import Row
from .measurement import Clock, Measurement
from .timing import GraphTimer, Method, Step, Timer, burst_ms, estimate_ms

# The most that a result may differ from the baseline's, as a share of its norm. Both sides round to
# 16 bits in every layer, which adds up to a few percent.
MOST_DIFFERENCE = 0.1

# Makes the subject's step and the baseline's, which must give the same results.
MakeSteps = Callable[[torch.device], tuple[Step, Step]]


def steps_measurement(section: str, name: str, make_steps: MakeSteps, clock: Clock) -> Measurement:
    own_rows = partial(_compare, name, make_steps)
    return Measurement(section, name, (), lambda _: [], clock, own_rows=own_rows)


def _compare(name: str, make_steps: MakeSteps, timer: Timer, method: Method) -> list[Row]:
    steps = make_steps(timer.device)
    # The first run also compiles, and loads kernels, which cannot happen during a capture.
    difference = _difference(*steps)
    if not difference <= MOST_DIFFERENCE:
        raise ValueError(f"the results differ from the baseline's by {difference:.2g} of its norm")
    subject, baseline = _time_ms(steps, timer, method)
    figures = {"subject": subject, "baseline": baseline, "difference": difference}
    return [{"comparison": name, "kernels": "ours", "unit": "ms", "work_ratio": 1, **figures}]


def _difference(subject: Step, baseline: Step) -> float:
    pairs = zip(subject(), baseline(), strict=True)
    shares = [(x.float() - y.float()).norm() / y.float().norm() for x, y in pairs]
    return torch.stack(shares).max().item()  # which, unlike Python's max, keeps a NaN


def _time_ms(steps: tuple[Step, Step], timer: Timer, method: Method) -> list[float]:
    replays = [timer.prepare(step)[0] if isinstance(timer, GraphTimer) else step for step in steps]
    estimates = [estimate_ms(timer, replay) for replay in replays]
    rounds_ms: list[list[float]] = [[], []]
    order = [0, 1]
    for _ in range(method.rounds):
        for side in order:
            rounds_ms[side].append(burst_ms(timer, replays[side], method, estimates[side]))
        order.reverse()
    return [fmean(each) for each in rounds_ms]
