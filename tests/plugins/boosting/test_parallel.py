"""The in-kernel scheduler, compared with a serial loop."""

import functools
from typing import NamedTuple

import numpy as np
import pytest

from kodachi.compiling import get_kernel_address, inline, kernel
from kodachi.errors import LimitError
from kodachi.limits import MAX_COLUMNS
from kodachi.runtime import Context
from kodachi_boosting.parallel import (
    ALWAYS_PARALLEL,
    WorkerGroup,
    allocate_task_counters,
    distribute_tasks,
    make_example_pointer,
    make_state_pointer,
    parallel_for,
    run_worker_group,
    run_worker_loop,
)

TASK_TYPE, MAX_TASKS = np.int64(0), 40


class CounterState(NamedTuple):
    group: WorkerGroup
    run_counts: np.ndarray
    """Shape (n_workers, max_tasks)."""
    failing_task: int


@inline
def count_run(pointer, task_index):
    state = pointer[0]
    if task_index == state.failing_task:
        raise ValueError("the task failed")
    state.run_counts[state.group.worker_index, task_index] += 1


@kernel(allocates=False)
def run_jobs(state, task_counts, totals):
    """Run one job per element of `task_counts`, and record the total runs after each."""
    pointer = make_state_pointer(state)
    if state.group.worker_index:
        run_worker_loop(state.group, pointer)
        return
    for job in range(len(task_counts)):
        parallel_for(state.group, pointer, TASK_TYPE, task_counts[job], ALWAYS_PARALLEL)
        for count in state.run_counts.flat:
            totals[job] += count


def schedule_jobs(task_counts, n_workers, threads, failing_task=-1):
    max_tasks = task_counts.max()
    counters, addresses = allocate_task_counters(max_tasks), np.zeros(2, np.int64)
    run_counts, totals = np.zeros((n_workers, max_tasks), np.int64), np.zeros_like(task_counts)
    states = [
        CounterState(WorkerGroup(counters, addresses, n_workers, index), run_counts, failing_task)
        for index in range(n_workers)
    ]
    pointer = make_example_pointer(states[0])
    addresses[0] = get_kernel_address(count_run, pointer, 0)
    addresses[1] = get_kernel_address(distribute_tasks, states[0].group, pointer, 0, 0)
    leader, *workers = (functools.partial(run_jobs, state, task_counts, totals) for state in states)
    run_worker_group(counters, leader, workers, Context(threads=threads))
    return run_counts, totals


@pytest.mark.parametrize(("n_workers", "threads"), [(1, 1), (2, 2), (4, 4), (4, 2), (4, 1)])
def test_parallel_for_runs_each_task_once_before_returning(n_workers, threads):
    task_counts = np.random.default_rng(0).integers(0, MAX_TASKS + 1, 5000)
    run_counts, totals = schedule_jobs(task_counts, n_workers, threads)
    expected = (np.arange(MAX_TASKS) < task_counts[:, np.newaxis]).sum(axis=0)
    np.testing.assert_array_equal(run_counts.sum(axis=0), expected)
    np.testing.assert_array_equal(totals, task_counts.cumsum())


def test_parallel_for_runs_one_task_per_column_of_widest_table():
    run_counts, _ = schedule_jobs(np.array([MAX_COLUMNS]), n_workers=2, threads=2)
    assert (run_counts.sum(axis=0) == 1).all()


def test_allocate_task_counters_rejects_count_that_overflows_job():
    with pytest.raises(LimitError, match="16,777,216 tasks"):
        allocate_task_counters(2**24)


@pytest.mark.parametrize("failing_task", [0, MAX_TASKS - 1])
def test_run_worker_group_propagates_task_exception(failing_task):
    task_counts = np.array([*[2] * 2000, MAX_TASKS])
    with pytest.raises(ValueError, match="the task failed"):
        schedule_jobs(task_counts, n_workers=2, threads=2, failing_task=failing_task)
