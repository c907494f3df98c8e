"""The benchmarks' use of CUDA graphs, events and streams, against stand-ins that log each call.

The tests marked `gpu` in test_benchmarks.py run the same code on a device.
"""

import gc
import itertools
from types import SimpleNamespace

import pytest
import torch

from benchmarks.measure import neighbours
from benchmarks.measure.timing import GraphTimer


@pytest.fixture
def log(monkeypatch):
    calls, pool_numbers = [], itertools.count(1)

    class Graph:
        def capture_begin(self, pool=None):
            calls.append(("begin", pool))

        def capture_end(self):
            calls.append("end")

        def replay(self):
            calls.append("replay")

        def pool(self):
            return next(pool_numbers)

    def event(enable_timing):
        return SimpleNamespace(
            record=lambda: calls.append("record"),
            synchronize=lambda: calls.append("wait"),
            elapsed_time=lambda end: 12.0,
        )

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "Event", event)
    monkeypatch.setattr(torch.cuda, "Stream", lambda priority: f"priority {priority}")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: calls.append("synchronize"))
    return calls


@pytest.fixture
def timer(log):
    timer = GraphTimer(torch.device("cpu"))
    log.clear()
    return timer


def test_a_step_is_captured_without_gc_and_its_results_are_poisoned_before_the_replay(timer, log):
    def step():
        log.append(("step", gc.isenabled()))
        return [torch.ones(2)]

    _, (result,) = timer.prepare(step)
    assert log == [("begin", 1), ("step", False), "end", "replay"]
    assert result.isnan().all()
    assert gc.isenabled()


def test_only_the_timed_replays_lie_between_the_events(timer, log):
    assert timer.time_ms(lambda: log.append("replay"), 1, 2) == 6.0
    assert log == ["replay", "record", "replay", "replay", "record", "wait"]


def test_a_failed_capture_is_ended_and_the_next_gets_a_new_pool(timer, log):
    with pytest.raises(ZeroDivisionError):
        timer.prepare(lambda: 1 / 0)
    assert log == [("begin", 1), "end", ("begin", None), "end"]
    assert gc.isenabled()
    log.clear()
    timer.prepare(list)
    assert log[0] == ("begin", 2)


def test_a_neighbour_is_stopped_even_if_the_timed_call_fails(log, monkeypatch):
    stop, launch = torch.zeros(1, dtype=torch.int32), {}
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: stop)
    monkeypatch.setattr(neighbours, "_spin", lambda: launch.update)
    with pytest.raises(KeyError), neighbours.Neighbour(8, 512).running():
        assert stop.item() == 0
        raise KeyError
    assert stop.item() == 1
    assert log == ["synchronize", "synchronize"]
    assert launch == {
        "grid": (8, 1, 1),
        "block": (512, 1, 1),
        "args": [stop],
        "stream": "priority -1",
    }
