"""Limits BLAS to one thread, so that its summation order does not depend on the core count."""

import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

lazy from threadpoolctl import ThreadpoolController

_is_limited: ContextVar[bool] = ContextVar("is_blas_limited", default=False)


@functools.cache
def _list_libraries() -> list[Any]:
    importlib.import_module("scipy.linalg")  # loads SciPy's own BLAS, so that it is limited too
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _has_thread_local_limit(library: Any) -> bool:
    if library.internal_api == "openblas":
        return bool(library.threading_layer == "openmp")
    return bool(library.internal_api == "mkl")


def _apply_limit(*, thread_local: bool) -> ExitStack:
    """Limit the libraries of one scope. Closing the result restores their previous limits."""
    restore_stack = ExitStack()
    for library in _list_libraries():
        if _has_thread_local_limit(library) == thread_local:
            # OpenBLAS's public setter ignores all threads but the first that called it, which may
            # be the user's thread or one whose block has already exited.
            set_limit = getattr(library, "_real_set_num_threads", library.set_num_threads)
            restore_stack.callback(set_limit, library.num_threads)
            set_limit(1)
    return restore_stack


class _ProcessWideLimit:
    """A reference-counted limit on the libraries that have one setting for all threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._restore_stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._reference_count == 0:
                self._restore_stack = _apply_limit(thread_local=False)
            self._reference_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._restore_stack.close()


_process_wide_limit = _ProcessWideLimit()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run BLAS on the calling thread, so that its summation order is the same on any core count.

    The limit also covers the workers of a `Context.map` inside the block.

    Yields:
        None. The previous limit is restored when the last concurrent block exits.

    Examples:
        >>> from kodachi.runtime import limit_blas_threads
        >>> with limit_blas_threads():
        ...     print(np.ones(3) @ np.ones(3))
        3.0
    """
    with _process_wide_limit, _apply_limit(thread_local=True), _is_limited.set(True):
        yield


def inherit_blas_limit(function: Callable[[], None]) -> None:
    """Call `function` on a worker thread, under the limit of the thread that submitted it."""
    with _apply_limit(thread_local=True) if _is_limited.get() else ExitStack():
        function()
