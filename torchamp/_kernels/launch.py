"""Compiling and starting Numba's kernels without harm to the program around them."""

import contextlib
import functools
import multiprocessing
import os
import threading
import types
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

# Reordering sums lets the loops vectorise. NaN and inf keep their meaning.
# Numba's cache sees a change here only once the kernels' own file changes.
_MATH = {"reassoc", "contract", "nsz"}

inline: Any = numba.njit(inline="always", fastmath=_MATH)
# Inlined by the compiler and not by Numba, which is quicker to build. It can neither make nor
# return an array, since it counts no references: each count is an atomic write that threads share.
_UNCOUNTED: Any = {"_nrt": False}
helper: Any = numba.njit(fastmath=_MATH, error_model="numpy", forceinline=True, **_UNCOUNTED)


def kernel(function: Callable[..., None], parallel: bool = True) -> Any:
    """Its first argument is the number of threads, which `launch` supplies."""
    return numba.njit(cache=True, parallel=parallel, fastmath=_MATH, nogil=True)(function)


def thread_count() -> int:
    most = 1 if _is_forked else getattr(numba.config, "NUMBA_NUM_THREADS")  # noqa: B009
    return min(torch.get_num_threads(), most)


def as_operand(value: Any) -> Any:
    return value.detach().contiguous().numpy() if isinstance(value, Tensor) else value


def launch(compiled: Any, *operands: Tensor | np.ndarray | float | tuple[Any, ...]) -> None:
    arrays = [as_operand(value) for value in operands]
    with _lock:
        threads = thread_count()
        if _is_forked:
            compiled = _serial(compiled)
        else:
            _set_threads(threads)
        compiled(threads, *arrays)


def _set_threads(threads: int) -> None:
    """Numba's start-up fixes the start method, and resets the thread count shared with torch."""
    torch_threads = torch.get_num_threads()
    is_unchosen = not _has_threads() and multiprocessing.get_start_method(allow_none=True) is None
    numba.set_num_threads(threads)
    if is_unchosen:
        multiprocessing.set_start_method(None, force=True)
    if torch.get_num_threads() != torch_threads:
        torch.set_num_threads(torch_threads)


@functools.cache
def _serial(compiled: Any) -> Any:
    """The same kernel without OpenMP. The cache tells the two apart only by their names."""
    function = types.FunctionType(compiled.py_func.__code__, compiled.py_func.__globals__)
    function.__qualname__ += "_serial"
    return kernel(function, parallel=False)


def _has_threads() -> bool:
    with contextlib.suppress(ValueError):
        return bool(numba.threading_layer())
    return False


def _after_fork() -> None:
    """GNU OpenMP does not survive a fork: Numba ends a child that uses it, and torch hangs."""
    global _lock, _is_forked
    _lock, _is_forked = threading.Lock(), _has_threads()
    if _is_forked:
        torch.set_num_threads(1)


# Numba's fallback thread pool aborts if two Python threads enter it.
_lock = threading.Lock()
# A worker may be the first to import this, after its parent ran Numba code of its own.
_is_forked = multiprocessing.parent_process() is not None and _has_threads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
