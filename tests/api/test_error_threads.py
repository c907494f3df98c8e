"""A bad index is reported to the thread whose call had it, and to no other."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.graphs import capture
from torch.utils.checkpoint import checkpoint

import flashattn_ext as fae
from flashattn_ext._backends.cuda import index_errors

pytestmark = [pytest.mark.families("sm90"), pytest.mark.simulated]

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def zeroed_buffers(family):
    """The NaN expected here must come from the kernels, not from poisoned buffers."""
    family.guards.fill = 0


@pytest.fixture
def good(family):
    return family.dense(BF16, 40, seqused_k=[40, 9])


@pytest.fixture
def bad(family):
    return family.dense(BF16, 40, seqused_k=[40, 41])


@pytest.fixture
def elsewhere():
    """Runs a function to its end in one other thread, which lives as long as the test."""
    with ThreadPoolExecutor(1) as thread:
        yield lambda function, *args: thread.submit(function, *args).result()


def forward(call):
    call.run(backward=False)
    torch.cuda.synchronize()


def assert_raises_once(function, *args):
    with pytest.raises(ValueError, match="seqused_k"):
        function(*args)
    function(*args)


@pytest.mark.parametrize("finder", ["check_errors", "the next call"])
def test_only_the_thread_at_fault_raises(good, bad, elsewhere, finder):
    forward(good)
    elsewhere(forward, bad)
    good.check()
    fae.check_errors()
    if finder == "check_errors":
        assert_raises_once(elsewhere, fae.check_errors)
    else:
        assert_raises_once(elsewhere, forward, good)


def test_two_threads_each_get_their_own_error(family, bad, elsewhere):
    forward(bad)
    elsewhere(forward, family.dense(BF16, 40, seqused_q=[40, -5]))
    with pytest.raises(ValueError, match="seqused_q"):
        elsewhere(fae.check_errors)
    assert_raises_once(fae.check_errors)


def test_the_error_of_a_thread_that_has_ended_is_not_lost(good, bad):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(forward, bad).result()
    forward(good)
    assert_raises_once(fae.check_errors)


def test_more_threads_than_a_block_has_words(good, bad, elsewhere):
    elsewhere(forward, good)
    for _ in range(index_errors._WORDS_PER_BLOCK):
        index_errors._words.claim()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(forward, bad).result()
        elsewhere(fae.check_errors)
        assert_raises_once(lambda: thread.submit(fae.check_errors).result())


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_autograds_thread_carries_no_error_to_another_caller(good, bad, elsewhere, mode):
    """On a GPU one thread runs every backward pass, and the forward calls of checkpointing.

    In the simulator backward runs in its caller's thread, so here both go to the same one.
    """
    torch.compiler.reset()
    attend = fae.flash_attn_func
    if mode == "compiled":
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    q, other_q = (call.q.detach().requires_grad_() for call in (bad, good))
    other = checkpoint(
        fae.flash_attn_func, other_q, good.k, good.v, **good.options, use_reentrant=False
    )
    out = attend(q, bad.k, bad.v, **bad.options)

    elsewhere(out.backward, bad.dout)
    torch.cuda.synchronize()
    elsewhere(other.backward, good.dout)
    elsewhere(fae.check_errors)
    assert q.grad[1].isnan().all()
    good.assert_accurate({"dq": other_q.grad})
    assert_raises_once(fae.check_errors)


def test_a_replay_reports_to_check_errors_and_not_to_the_capturing_threads_calls(
    family, good, elsewhere
):
    lengths = family.ints([40, 9])
    graph, out = capture(lambda: fae.flash_attn_func(*good.qkv, seqused_k=lengths))
    lengths[1] = 41
    elsewhere(graph.replay)
    torch.cuda.synchronize()
    assert out[1].isnan().all()
    forward(good)
    assert_raises_once(elsewhere, fae.check_errors)
