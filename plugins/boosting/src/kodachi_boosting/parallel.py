"""A spin-waiting scheduler for parallel loops inside a kernel, whose tasks take microseconds.

Worker 0, the leader, publishes a job of numbered tasks, and all workers claim them one at a time
with atomic operations. The leader waits only for tasks that another worker has claimed, never for
a worker to start. A busy or nested thread pool therefore costs speed but cannot deadlock.

A task function has the signature `(pointer, task_index)`, where `pointer[0]` is the state of the
worker that runs it. It is called by address, so it is compiled once and not into each caller.
"""

import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
lazy from llvmlite import ir
lazy from numba import typeof, types
lazy from numba.core import cgutils

from kodachi.arrays import Indices
from kodachi.compiling import CACHE_LINE_BYTES, call_address, inline, intrinsic
from kodachi.errors import CancelledError, LimitError
from kodachi.runtime import Context

type StatePointer = Any

ALWAYS_PARALLEL: Any = np.True_
"""For `is_parallel`. Numba would compile `parallel_for` again for the literal `True`."""

# Rows of `task_counters`, each on its own cache line. There is one claim counter per task.
_JOB, _COMPLETED_COUNT, _HAS_FAILED, _FIRST_CLAIM = range(4)
_INT64_PER_CACHE_LINE = CACHE_LINE_BYTES // 8
_SHUTDOWN_JOB = -1
# A job is one integer, so that it is read atomically: sequence number, task type and task count.
_TASK_COUNT_BITS, _TASK_TYPE_BITS = 24, 8
_MAX_SPINS_BEFORE_YIELD = 5_000
_YIELD_SYMBOL = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


class WorkerGroup(NamedTuple):
    """One worker's view of the workers that run parallel loops together."""

    task_counters: Indices
    task_addresses: Indices
    """The address of each task type's function, followed by that of `distribute_tasks`."""
    n_workers: int
    worker_index: int
    """0 for the leader."""


def allocate_task_counters(max_tasks: int) -> Indices:
    if max_tasks >= 1 << _TASK_COUNT_BITS:
        raise LimitError(
            f"A parallel loop has {max_tasks:,} tasks; the limit is {2**_TASK_COUNT_BITS - 1:,}."
        )
    return np.zeros((_FIRST_CLAIM + max_tasks, _INT64_PER_CACHE_LINE), np.int64)


def make_example_pointer(state: object) -> object:
    """Return an argument for `get_kernel_address` that Numba types as a pointer to `state`."""
    return SimpleNamespace(_numba_type_=types.CPointer(typeof(state)))


def run_worker_group(
    task_counters: Indices,
    leader: Callable[[], None],
    workers: Sequence[Callable[[], None]],
    context: Context,
) -> None:
    """Run `leader`, concurrently with as many of `workers` as the pool has threads for."""
    task_counters[:] = 0

    def run_leader() -> None:
        try:
            leader()
        except CancelledError:
            if not task_counters[_HAS_FAILED, 0]:  # otherwise the worker's exception propagates
                raise

    def run_worker(worker: Callable[[], None]) -> None:
        try:
            worker()
        except BaseException:
            task_counters[_HAS_FAILED, 0] = 1
            raise
        finally:
            task_counters[_JOB, 0] = _SHUTDOWN_JOB

    try:
        context.map(run_worker, [run_leader, *workers])
    finally:
        task_counters[_JOB, 0] = _SHUTDOWN_JOB  # a canceled leader may never have started


@intrinsic
def make_state_pointer(typing_context: Any, state: Any) -> Any:
    """Return a pointer to a stack copy of `state`, valid until the calling function returns."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.data_model_manager[state].as_data(builder, arguments[0])
        return cgutils.alloca_once_value(builder, data)

    return types.CPointer(state)(state), generate_code


def _get_counter_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.gep(data, [builder.mul(arguments[1], arguments[1].type(_INT64_PER_CACHE_LINE))])


@intrinsic
def _load_atomic(typing_context: Any, counters: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = _get_counter_pointer(context, builder, signature, arguments)
        return builder.load_atomic(counter, "acquire", 8)

    return counters.dtype(counters, counters.dtype), generate_code


def _make_atomic_update(operation: str) -> Callable[..., int]:
    """Return an atomic read-modify-write intrinsic, whose result is the previous value."""

    @intrinsic
    def update_counter(typing_context: Any, counters: Any, index: Any, value: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            counter = _get_counter_pointer(context, builder, signature, arguments)
            return builder.atomic_rmw(operation, counter, arguments[2], "acq_rel")

        return counters.dtype(counters, counters.dtype, counters.dtype), generate_code

    return update_counter


_fetch_add, _fetch_max, _swap_atomic = map(_make_atomic_update, ("add", "max", "xchg"))


@intrinsic
def _yield_cpu(typing_context: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        yield_type = ir.FunctionType(cgutils.int32_t, [])
        builder.call(cgutils.get_or_insert_function(builder.module, yield_type, _YIELD_SYMBOL), [])

    return types.void(), generate_code


@inline
def _claim_tasks(group: WorkerGroup, pointer: StatePointer, job: int) -> None:
    """Run each task of `job` that no other worker has claimed."""
    counters, n_tasks = group.task_counters, job & ((1 << _TASK_COUNT_BITS) - 1)
    address = group.task_addresses[(job >> _TASK_COUNT_BITS) & ((1 << _TASK_TYPE_BITS) - 1)]
    # A worker always starts at the same task, whose rows are in its CPU cache.
    task_index, n_completed = group.worker_index * n_tasks // group.n_workers, 0
    for _ in range(n_tasks):
        claim = _FIRST_CLAIM + task_index
        if _load_atomic(counters, claim) < job and _fetch_max(counters, claim, job) < job:
            call_address(address, (pointer, task_index), None)
            n_completed += 1
        task_index = task_index + 1 if task_index + 1 < n_tasks else 0
    if n_completed:
        _fetch_add(counters, _COMPLETED_COUNT, n_completed)


@inline
def run_task(group: WorkerGroup, pointer: StatePointer, task_type: np.int64) -> None:
    """Run a single task of `task_type` on the calling worker."""
    call_address(group.task_addresses[task_type], (pointer, 0), None)


@inline
def parallel_for(
    group: WorkerGroup, pointer: StatePointer, task_type: np.int64, n_tasks: int, is_parallel: bool
) -> None:
    """Run `n_tasks` tasks of `task_type` in any order, and return when all have completed."""
    if group.n_workers > 1 and n_tasks > 1 and is_parallel:
        call_address(group.task_addresses[-1], (group, pointer, task_type, n_tasks), None)
    else:
        for task_index in range(n_tasks):
            call_address(group.task_addresses[task_type], (pointer, task_index), None)


@inline
def distribute_tasks(
    group: WorkerGroup, pointer: StatePointer, task_type: int, n_tasks: int
) -> None:
    """Publish a job, run its unclaimed tasks, and wait for those that other workers claimed."""
    counters = group.task_counters
    sequence_number = (_load_atomic(counters, _JOB) >> (_TASK_COUNT_BITS + _TASK_TYPE_BITS)) + 1
    job = (sequence_number << _TASK_TYPE_BITS | task_type) << _TASK_COUNT_BITS | n_tasks
    _swap_atomic(counters, _COMPLETED_COUNT, 0)
    _swap_atomic(counters, _JOB, job)
    if not _load_atomic(counters, _HAS_FAILED):
        _claim_tasks(group, pointer, job)
    spin_count = 0
    while _load_atomic(counters, _COMPLETED_COUNT) < n_tasks:
        if _load_atomic(counters, _HAS_FAILED):
            raise CancelledError("A worker thread raised an exception.")
        spin_count += 1
        if spin_count > _MAX_SPINS_BEFORE_YIELD:
            _yield_cpu()


@inline
def run_worker_loop(group: WorkerGroup, pointer: StatePointer) -> None:
    """Run tasks of each job that the leader publishes, until the group shuts down."""
    previous_job = spin_count = 0
    while True:
        job = _load_atomic(group.task_counters, _JOB)
        if job == _SHUTDOWN_JOB:
            return
        if job == previous_job:
            spin_count += 1
            if spin_count > _MAX_SPINS_BEFORE_YIELD:
                _yield_cpu()
        else:
            _claim_tasks(group, pointer, job)
            previous_job, spin_count = job, 0
