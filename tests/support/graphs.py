"""CUDA graphs, and what they forbid."""

import contextlib

import torch


def capture(function):
    """A CUDA graph of `function`, and the tensors that each replay refills."""
    function()  # whatever is set up at first use may not happen during capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results


@contextlib.contextmanager
def synchronising_is_an_error():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
