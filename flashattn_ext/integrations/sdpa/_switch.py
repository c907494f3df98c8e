"""Puts our functions in the place of torch's, and takes them out again.

The aten op is replaced in the dispatcher, below every name that Python or C++ has for it. It is a
composite op, so its kernel runs above autograd, and torch.compile traces through it.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch._subclasses import FakeTensorMode
from torch.nested._internal import ops as jagged_ops
from torch.nn.attention.bias import CausalBias

from ... import __version__
from . import _calls, _multihead
from ._handle import Handle, active

SDPA = "scaled_dot_product_attention"
MULTIHEAD = "_native_multi_head_attention"

_lock = threading.Lock()
_undo = contextlib.ExitStack()


def enable() -> Handle:
    """Sends every SDPA call that we can serve to our kernels, in all threads. The rest stay.

    Code that torch.compile has compiled holds one attention or the other, so switching on or off
    makes it compile again. Switch once, and not at every step.

    Returns:
        A handle that counts the calls. Its `remove`, or the end of its `with` block, undoes this.
        Dropping it does not.
    """
    global _undo
    with _lock:
        if not active:
            with contextlib.ExitStack() as undo:
                _replace_kernels(undo)
                _replace_python_functions(undo)
                _separate_compiled_code(undo)
                _undo = undo.pop_all()
        handle = Handle(_release)
        active.append(handle)
    return handle


def _release(handle: Handle) -> None:
    with _lock:
        if handle in active:
            active.remove(handle)
            if not active:
                _undo.close()


def _replace_kernels(undo: contextlib.ExitStack) -> None:
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        # A composite kernel serves every device, but can be looked up only by one of them.
        kernel = _kernel(_calls.dense, SDPA, "CPU")
        library.impl(SDPA, kernel, "CompositeImplicitAutograd", with_keyset=True)
        for key in ("CPU", "CUDA", "NestedTensorCPU", "NestedTensorCUDA"):
            if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{MULTIHEAD}", key):
                kernel = _kernel(_multihead.self_attention, MULTIHEAD, key)
                library.impl(MULTIHEAD, kernel, key, with_keyset=True)


def _kernel(ours: Callable[..., Any], op: str, dispatch_key: str) -> Callable[..., Any]:
    original = torch.library.get_kernel(f"aten::{op}", dispatch_key)

    @torch.compiler.disable  # or Dynamo would take the kernel of an eager call for user code
    def kernel(keyset: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        return ours(functools.partial(original.call_boxed, keyset), *args, **kwargs)

    return kernel


def _replace_python_functions(undo: contextlib.ExitStack) -> None:
    jagged = functools.partial(_calls.jagged, jagged_ops.jagged_scaled_dot_product_attention)
    _replace(undo, jagged_ops, "jagged_scaled_dot_product_attention", jagged)
    original = CausalBias._dispatch

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return _calls.causal_bias(original, *args, **kwargs)

    _replace(undo, CausalBias, "_dispatch", staticmethod(dispatch))


def _replace(undo: contextlib.ExitStack, owner: object, name: str, value: object) -> None:
    undo.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, value)


def _separate_compiled_code(undo: contextlib.ExitStack) -> None:
    """torch's caches know a graph by its call of SDPA, and not by the kernel behind that call."""
    config = torch.compiler.config
    undo.callback(setattr, config, "cache_key_tag", config.cache_key_tag)
    config.cache_key_tag += f"+flashattn_ext-{__version__}"  # for the caches on disk
    undo.callback(_clear_caches_in_memory)
    _clear_caches_in_memory()


def _clear_caches_in_memory() -> None:
    torch._dynamo.reset_code_caches()
    FakeTensorMode.cache_clear()
