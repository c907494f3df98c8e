"""The suites of wide heads and MLA: their cases, and the check of their results."""

from dataclasses import replace

import pytest
from support.benchmarks import ScriptedTimer, errors

from benchmarks.cases.problem import Cache, Problem
from benchmarks.cases.suites import load_cases
from benchmarks.measure.implementations import CUDNN, EFFICIENT, FA2, ours

MLA = Problem((2, 2), 3, 1, 576, cache=Cache((70, 20), 70, 16, 2), causal=True, latent_dim=512)
TINY = {
    "wide": Problem((70,), 4, 2, 512, causal=True, backward=True),
    "mla": MLA,
    "sparse": replace(MLA, lengths=(1, 1), cache=Cache((9, 9), 9, pool=50), causal=False),
}


def test_the_names_give_the_work():
    wide, mla = ({case.name: case.problem for case in load_cases(x)} for x in ("wide", "mla"))
    assert (len(wide), len(mla)) == (4, 8)
    gemma = Problem((8192,), 16, 2, 512, causal=True, backward=True)
    assert wide["train gemma 1x8192 16/2 d512 causal"] == gemma
    assert mla["128x1x4096 128"].flops == 2 * 128 * 128 * 4096 * (576 + 512)
    assert mla["16x2x8192 16"].kv_bytes == 2 * 16 * 8192 * 576
    assert mla["1x1x8192 16"].cache == Cache((8192,), 8192, page_size=64, copies=16)
    assert mla["sparse 128x131072 128 top2048"].flops == 2 * 128 * 128 * 2048 * (576 + 512)


@pytest.mark.parametrize("name", TINY)
def test_our_results_pass_the_check(name):
    assert errors([ours("tiled")], TINY[name], ScriptedTimer()) == [None]


@pytest.mark.parametrize("name", TINY)
def test_only_the_efficient_kernel_is_a_peer_and_only_without_a_cache(name):
    supports = [peer.supports(TINY[name]) for peer in (CUDNN, FA2, EFFICIENT)]
    assert supports == [False, False, name == "wide"]
