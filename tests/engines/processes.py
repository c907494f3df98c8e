"""Gives each run of an engine a process of its own, and imports the engine only once."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor


class Launcher:
    """Calls the functions of `module`, each time in a new fork of a process that has imported it.

    An engine takes many seconds to import, changes global state as it runs, and never frees all of
    its memory. The process that forks must not touch CUDA, so it cannot be pytest's.
    """

    def __init__(self, module):
        self._module = module
        # The module sets the environment, so it goes before all that a call's arguments import.
        spawn = multiprocessing.get_context("spawn")
        self._parent = ProcessPoolExecutor(1, spawn, importlib.import_module, (module,))

    def call(self, function, *args):
        return self._parent.submit(_call_in_a_fork, self._module, function, args).result()

    def close(self):
        self._parent.shutdown(cancel_futures=True)


def _call_in_a_fork(module, function, args):
    function = getattr(importlib.import_module(module), function)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        return fork.submit(function, *args).result()
