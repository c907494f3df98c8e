"""Gives each run of an engine a process of its own."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor


class Launcher:
    """Calls the functions of `module`, each time in a new process that has imported it.

    An engine changes global state as it runs, and never frees all of its memory. It also takes many
    seconds to import, so by default each process is a fork of one that has done that. A fork cannot
    use CUDA if that import has touched it.
    """

    def __init__(self, module, forks=True):
        self._module = module
        self._parent = self._spawn() if forks else None

    def call(self, function, *args):
        if self._parent:
            return self._parent.submit(_call_in_a_fork, self._module, function, args).result()
        with self._spawn() as process:
            return process.submit(_call, self._module, function, args).result()

    def close(self):
        if self._parent:
            self._parent.shutdown(cancel_futures=True)

    def _spawn(self):
        # The module sets the environment, so it goes before all that a call's arguments import.
        spawn = multiprocessing.get_context("spawn")
        return ProcessPoolExecutor(1, spawn, importlib.import_module, (self._module,))


def _call(module, function, args):
    return getattr(importlib.import_module(module), function)(*args)


def _call_in_a_fork(*call):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        return fork.submit(_call, *call).result()
