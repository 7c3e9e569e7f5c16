"""The process's thread pool, which all parallel maps share."""

import functools
import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from kodachi.errors import SettingError, copy_caller_context
from kodachi.runtime.blas import inherit_blas_limit

_CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")

POLL_INTERVAL_SECONDS = 0.1
"""The timeout of every wait. Polars' SIGINT handler makes the OS restart a wait without one."""

_enclosing_jobs: ContextVar[tuple[object, ...]] = ContextVar("enclosing_jobs", default=())


def get_thread_count() -> int:
    """Return `KODACHI_THREADS` if it is set, else the number of CPUs available to this process.

    Raises:
        SettingError: If `KODACHI_THREADS` is not a positive integer.

    Examples:
        >>> from kodachi.runtime import get_thread_count
        >>> kd.Context().threads == get_thread_count()
        True
    """
    value = os.environ.get("KODACHI_THREADS")
    if not value:
        return _count_available_cpus()
    if not value.isdecimal() or int(value) < 1:
        raise SettingError(
            f"KODACHI_THREADS is {value!r}. Set it to a positive integer, or unset it."
        )
    return int(value)


@functools.cache
def _count_available_cpus() -> int:
    """Return the number of CPUs in the affinity mask, capped by the cgroup CPU quota."""
    quota, period = _CPU_QUOTA_PATH.read_text().split() if _CPU_QUOTA_PATH.exists() else ("max", "")
    cpu_limit = math.inf if quota == "max" else math.ceil(int(quota) / int(period))
    return int(min(os.process_cpu_count() or 1, cpu_limit))


class _MapJob:
    """One call of `map_in_order`. Each thread that joins it claims items until none is left."""

    def __init__(
        self, function: Callable[[Any], Any], items: Sequence[Any], n_threads: int, pool_size: int
    ) -> None:
        self._function = function
        self._items = items
        self._unclaimed_indices = iter(range(1, len(items)))
        self.results: list[Any] = [None] * len(items)
        self.errors: dict[int, BaseException] = {}
        self.max_busy_workers = pool_size - 1
        self.n_requested_workers = min(n_threads, len(items)) - 1
        self.n_running_workers = 0
        self.id = object()
        self.lineage = (*_enclosing_jobs.get(), self.id)
        with _enclosing_jobs.set(self.lineage):
            self._context = copy_caller_context()

    def run_as_caller(self) -> None:
        with _enclosing_jobs.set(self.lineage):
            self._run_item(0)
            self._consume_items()

    def run_as_worker(self) -> None:
        self._context.copy().run(inherit_blas_limit, self._consume_items)

    def _consume_items(self) -> None:
        while not self.errors and (index := next(self._unclaimed_indices, None)) is not None:
            self._run_item(index)

    def _run_item(self, index: int) -> None:
        try:
            self.results[index] = self._function(self._items[index])
        except BaseException as error:
            self.errors[index] = error  # re-raised in the calling thread
            if isinstance(error, KeyboardInterrupt):
                raise


class _ThreadPool:
    """Assigns workers to jobs, oldest first, while fewer than a job's `max_busy_workers` are busy.

    The pool therefore grows to the largest size requested, and a smaller request is still a limit.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(sys.maxsize, thread_name_prefix="kodachi")
        self._condition = threading.Condition()
        self._open_jobs: list[_MapJob] = []
        self._n_busy_workers = 0

    def run_job(self, job: _MapJob) -> None:
        """Run `job` on the calling thread and on workers, and wait for the workers that joined."""
        try:
            self._open_job(job)
            job.run_as_caller()
        finally:
            with self._condition:
                if job in self._open_jobs:
                    self._open_jobs.remove(job)
        while nested_job := self._wait_for_workers(job):
            self._run_claimed_job(nested_job)

    def _open_job(self, job: _MapJob) -> None:
        with self._condition:
            self._open_jobs.append(job)
            self._condition.notify_all()
            for _ in range(job.n_requested_workers):
                if self._n_busy_workers < job.max_busy_workers:
                    self._executor.submit(self._run_worker)
                    self._n_busy_workers += 1

    def _wait_for_workers(self, job: _MapJob) -> _MapJob | None:
        """Return None when `job` is complete, or a job nested in it for the caller to join."""
        with self._condition:
            while job.n_running_workers:
                if nested_job := self._claim_job(lambda other: job.id in other.lineage):
                    return nested_job
                self._condition.wait(POLL_INTERVAL_SECONDS)
        return None

    def _run_worker(self) -> None:
        while True:
            with self._condition:
                job = self._claim_job(lambda job: self._n_busy_workers <= job.max_busy_workers)
                if job is None:
                    self._n_busy_workers -= 1
                    return
            with suppress(KeyboardInterrupt):  # the job's caller re-raises it
                self._run_claimed_job(job)

    def _claim_job(self, is_eligible: Callable[[_MapJob], bool]) -> _MapJob | None:
        job = next(filter(is_eligible, self._open_jobs), None)
        if job is not None:
            job.n_running_workers += 1
            job.n_requested_workers -= 1
            if job.n_requested_workers == 0:
                self._open_jobs.remove(job)
        return job

    def _run_claimed_job(self, job: _MapJob) -> None:
        try:
            job.run_as_worker()
        finally:
            with self._condition:
                job.n_running_workers -= 1
                if job.n_running_workers == 0:
                    self._condition.notify_all()


# By process ID: a forked child inherits the pool object but none of its threads.
_thread_pools: dict[int, _ThreadPool] = {}


def map_in_order[ItemT, ResultT](
    function: Callable[[ItemT], ResultT],
    items: Sequence[ItemT],
    n_threads: int,
    pool_size: int,
    on_interrupt: Callable[[], None],
) -> list[ResultT]:
    """Return `function` of each item, in order, computed on up to `n_threads` threads.

    Together with the maps around it and inside it, the call uses at most `pool_size` threads.
    The calling thread also processes items, starting with the first, and never waits for a worker
    that has not started. Nested and concurrent calls therefore cannot deadlock.
    """
    process_id = os.getpid()
    pool = _thread_pools.get(process_id) or _thread_pools.setdefault(process_id, _ThreadPool())
    job = _MapJob(function, items, n_threads, pool_size)
    try:
        pool.run_job(job)
    except BaseException as interrupt:
        job.errors[-1] = interrupt  # stops the workers from claiming more items
        on_interrupt()
        raise
    if job.errors:
        raise job.errors[min(job.errors)]
    return job.results
