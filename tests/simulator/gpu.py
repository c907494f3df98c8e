"""The simulated GPU, and the few places where it takes the real one's."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch

from flashattn_ext._backends.cuda import extension, index_errors, launch
from flashattn_ext._core import families
from simulator.build import Build, runtime

_real_family_for = families.family_for
_FindLauncher = ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_char_p] * 3)

_builds: dict[str, Build] = {}
_kernels: dict[tuple[str, str], ctypes.CDLL] = {}
_load_errors: list[BaseException] = []


class Fault(AssertionError):
    """A kernel did what a GPU does not allow, or what works there only with luck."""


@_FindLauncher
def _find_launcher(build: bytes, kernel: bytes, symbol: bytes) -> int | None:
    """An exception cannot pass through the library, so it waits for the call's end."""
    key = build.decode(), kernel.decode()
    try:
        if key not in _kernels:
            _kernels[key] = _builds[key[0]].load_kernel(key[1])
        return ctypes.cast(_kernels[key][symbol.decode()], ctypes.c_void_p).value
    except BaseException as error:
        _load_errors.append(error)
        return None


@functools.cache
def _runtime() -> ctypes.CDLL:
    library = ctypes.CDLL(str(runtime()))
    library.simulator_configure.argtypes = [ctypes.c_int] * 2 + [ctypes.c_uint64] * 2
    library.simulator_lend.argtypes = [ctypes.c_uint64] * 2
    library.simulator_take_fault.restype = ctypes.c_char_p
    hook = ctypes.c_void_p.in_dll(library, "simulator_find_launcher")
    hook.value = ctypes.cast(_find_launcher, ctypes.c_void_p).value
    return library


class Gpu:
    """Change any attribute between calls. Each launch takes the next seed."""

    def __init__(
        self,
        sm_count: int = 4,
        seed: int = 0,
        capability: int = 90,
        instruction_limit: int = 2**29,
        build: Build | None = None,
    ) -> None:
        self.sm_count = sm_count
        self.seed = seed
        self.capability = capability
        self.instruction_limit = instruction_limit  # of one launch, counted per warp
        self.build = build or Build()
        self._always_lent: list[list[torch.Tensor]] = []
        self._capturing: Graph | None = None

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Calls native code, whose kernels may touch the tensors among the arguments and no more.

        A function of ctypes gets the tensors' addresses.
        """
        __tracebackhide__ = True
        lent: list[torch.Tensor] = []
        self._lend([self._always_lent, arguments, keywords], lent)
        arguments = [self._as_argument(function, argument, lent) for argument in arguments]
        _runtime().simulator_configure(
            self.capability, self.sm_count, self.seed << 8, self.instruction_limit
        )
        self.seed += 1
        try:
            return function(*arguments, **keywords)
        finally:
            _runtime().simulator_end_loans()
            if self._capturing:
                self._capturing.tensors += lent
            if _load_errors:
                raise _load_errors.pop() from None
            if fault := _runtime().simulator_take_fault():
                raise Fault(fault.decode()) from None

    def _lend(self, value: Any, lent: list[torch.Tensor]) -> Any:
        if isinstance(value, tuple | list | dict):
            for item in value.values() if isinstance(value, dict) else value:
                self._lend(item, lent)
        elif torch.is_tensor(value) and value.is_cpu and value.numel():
            last = sum(
                (size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True)
            )
            _runtime().simulator_lend(value.data_ptr(), (last + 1) * value.element_size())
            lent.append(value)
        return value

    def _as_argument(self, function: Any, argument: Any, lent: list[torch.Tensor]) -> Any:
        if isinstance(function, ctypes._CFuncPtr):
            return ctypes.c_void_p(argument.data_ptr()) if torch.is_tensor(argument) else argument
        if callable(argument):  # it may allocate a result or the workspace
            return lambda *sizes: self._lend(argument(*sizes), lent)
        return argument

    @contextlib.contextmanager
    def capture(self, graph: "Graph | None" = None) -> Iterator["Graph"]:
        """Records the library's launches in place of running them. torch's operations run now."""
        graph = self._capturing = graph or Graph(self)
        _runtime().cudaStreamBeginCapture(None, 0)
        try:
            yield graph
        finally:
            self._capturing = None
            _runtime().cudaStreamEndCapture(None, ctypes.byref(graph.handle))

    def install(self, patch: pytest.MonkeyPatch) -> None:
        """Sends the package's calls on CPU tensors here, until `patch` is undone."""
        patch.setattr(extension, "load", lambda: _Module(self))
        for name, module in list(sys.modules.items()):
            if name.startswith("flashattn_ext.") and "family_for" in vars(module):
                patch.setattr(module, "family_for", _family_for)

        patch.setattr(launch, "empty_strided", torch._C._dynamo.guards._empty_strided_cpu)
        patch.setattr(torch.cuda, "_exchange_device", lambda index: index)
        patch.setattr(torch.cuda, "synchronize", lambda device=None: None)
        patch.setattr(torch.cuda.device, "__init__", lambda self, _: setattr(self, "idx", -1))
        patch.setattr(torch.cuda.device, "__exit__", lambda *_: False)
        # A class, since libraries that are imported later name it in annotations.
        on_this_gpu = {"__init__": functools.partialmethod(Graph.__init__, self)}
        patch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (Graph,), on_this_gpu))
        patch.setattr(torch.cuda, "graph", self.capture)
        patch.setattr(
            torch._C, "_cuda_isCurrentStreamCapturing", lambda: bool(self._capturing), raising=False
        )

        words = index_errors._Words()
        patch.setattr(index_errors, "_words", words)
        patch.setattr(
            index_errors,
            "_pinned_block",  # which is called during a call, and so too late for `_always_lent`
            lambda: self._lend(torch.empty(index_errors._WORDS_PER_BLOCK, dtype=torch.int32), []),
        )
        self._always_lent.append(words.blocks)


class Graph:
    """Launches with their arguments, and the tensors that these point to."""

    def __init__(self, gpu: Gpu) -> None:
        self.handle = ctypes.c_void_p()
        self.tensors: list[torch.Tensor] = []
        self._gpu = gpu

    def replay(self) -> None:
        __tracebackhide__ = True
        self._gpu.call(lambda _: _runtime().cudaGraphLaunch(self.handle, None), self.tensors)


class _Module:
    """flashattn_ext._C, with every call made through `Gpu.call`."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def __getattr__(self, name: str) -> Callable[..., Any]:
        build = _builds.setdefault(self._gpu.build.key, self._gpu.build)
        return functools.partial(self._gpu.call, getattr(build.module, name))


def _family_for(q: torch.Tensor) -> families.Family:
    # A module that is first imported during a test keeps this function afterwards.
    if q.is_cpu and families.family_for is _family_for:
        return families.requested_family()
    return _real_family_for(q)
