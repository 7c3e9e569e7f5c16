"""The division of a round among 16 workers, checked by counting the tasks of each parallel loop."""

import numpy as np
import pytest

from kodachi.compiling import call_address, get_kernel_address, inline
from kodachi.data import Column, Dataset, Features, Target
from kodachi.runtime import Context
from kodachi_boosting import Softmax, Squared, workspace
from kodachi_boosting.config import BoostingConfig
from kodachi_boosting.histogram_booster import HistogramBooster, _run_batch
from kodachi_boosting.objective import TRAIN, BoostingObjective
from kodachi_boosting.parallel import make_example_pointer

N_WORKERS = 16
ROW_TASKS = {
    workspace.COMPUTE_GRADIENTS,
    workspace.INITIALIZE_ROOT,
    workspace.BUILD_PARTIAL_HISTOGRAMS,
    workspace.PARTITION_ROWS,
    workspace.SUM_LEAF_GRADIENTS,
    workspace.UPDATE_SCORES,
}


@inline
def count_tasks(group, pointer, task_type, n_tasks):
    """A serial scheduler that counts each type's tasks, and its waves of one task per worker."""
    group.task_counters[task_type, 0] += n_tasks
    group.task_counters[task_type, 1] += -(-n_tasks // group.n_workers)
    for task_index in range(n_tasks):
        call_address(group.task_addresses[task_type], (pointer, task_index), None)


def make_leader_state(n_rows, n_columns, n_classes, vector_leaves):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 64, (n_columns, n_rows), np.uint8).astype(np.float32)
    y = (x[0] + x[1]).astype(np.int32) % n_classes if n_classes else (x[0] + x[1]).astype(float)
    features = Features([Column(f"x{index}") for index in range(n_columns)], x)
    task = "classification" if n_classes else "regression"
    data = Dataset(features, Target("y", task, tuple(range(n_classes))), y)
    loss = Softmax() if n_classes else Squared()
    objective = BoostingObjective.from_dataset(data, loss, has_zero_init=False)
    config, roles = BoostingConfig(vector_leaves=vector_leaves), np.full(n_rows, TRAIN, np.uint8)
    booster = HistogramBooster(data, objective, roles, {}, config, Context(threads=N_WORKERS))
    assert len(booster.worker_states) == N_WORKERS
    return booster.worker_states[0]


def measure_utilization(state):
    """Run one round. Return, by task type, the mean fraction of workers that have a task."""
    counters, addresses = np.zeros((32, 2), np.int64), state.round_group.task_addresses.copy()
    pointer = make_example_pointer(state)
    addresses[-1] = get_kernel_address(count_tasks, state.round_group, pointer, 0, 0)
    groups = {
        name: getattr(state, name)._replace(task_counters=counters, task_addresses=addresses)
        for name in ("round_group", "tree_group")
    }
    _run_batch(state._replace(**groups), 0, np.zeros((2, 2)))
    return {
        task_type: n_tasks / (n_waves * N_WORKERS)
        for task_type, (n_tasks, n_waves) in enumerate(counters)
        if n_waves
    }


@pytest.mark.parametrize(
    ("n_rows", "n_columns", "n_classes", "vector_leaves"),
    [(100_000, 28, 0, False), (60_000, 40, 17, False), (60_000, 16, 20, True)],
)
def test_rows_and_columns_divide_evenly(n_rows, n_columns, n_classes, vector_leaves):
    state = make_leader_state(n_rows, n_columns, n_classes, vector_leaves)
    utilization = measure_utilization(state)
    assert utilization.keys() >= {*ROW_TASKS, workspace.SEARCH_COLUMN_BLOCK}
    assert min(utilization.values()) >= 0.8
    assert np.ptp(np.diff(state.rows.shard_offsets)) <= 1
    assert np.ptp(np.diff(state.workspace.block_offsets)) <= 1


def test_wide_table_divides_columns_evenly():
    state = make_leader_state(500, 4_000, 0, vector_leaves=False)
    assert measure_utilization(state)[workspace.SEARCH_COLUMN_BLOCK] >= 0.95


def test_many_classes_divide_trees_evenly():
    state = make_leader_state(5_000, 10, 30, vector_leaves=False)
    assert measure_utilization(state)[workspace.GROW_TREE] == 30 / 32
