import json
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import (
    Executor,
    InterpreterPoolExecutor,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from pathlib import Path

import numpy as np
import pytest

import kodachi as kd
from kodachi.arrays import as_read_only
from kodachi.errors import (
    CancelledError,
    ClusterError,
    DataError,
    PluginError,
    SettingError,
    capture_warnings,
)
from kodachi.plugins import configure
from kodachi.runtime import Context, connect_cluster
from kodachi.runtime.worker import serialize_payload
from support import cluster_tasks as tasks
from support.clusters import LOOPBACK, dask_client, loopback_client  # noqa: F401 - a fixture


def collect_results(context, function, shared, items):
    """Return the results of `context.distribute`, in item order."""
    pairs = []
    context.distribute(function, shared, items, lambda *pair: pairs.append(pair))
    return [result for _, result in sorted(pairs, key=lambda pair: items.index(pair[0]))]


VALUES = as_read_only(np.random.default_rng(0).normal(size=1000))
ITEMS = range(12)
# Two workers each run a task, and an executor prefetches a few more that it cannot cancel.
MAX_TASKS_IN_FLIGHT = 16
SCHEDULER_TIMEOUT_SECONDS = 15
LOCAL_RESULTS = collect_results(Context(7), tasks.sample_projection, VALUES, ITEMS)


def wait_until(predicate):
    deadline = time.monotonic() + SCHEDULER_TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline, f"Timed out after {SCHEDULER_TIMEOUT_SECONDS} s."
        time.sleep(0.05)


def create_process_pool(workers=2):
    return ProcessPoolExecutor(workers, mp_context=multiprocessing.get_context("spawn"))


@pytest.fixture(scope="module")
def process_pool():
    with create_process_pool() as pool:
        yield pool


@pytest.fixture
def thread_pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@pytest.fixture(params=["process_pool", "dask_client"])
def remote(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["thread_pool", "process_pool", "dask_client"])
def executor(request):
    return request.getfixturevalue(request.param)


class IsolatedExecutor(Executor):
    """A pool whose workers cannot see the caller's files, as on other machines."""

    def __init__(self, pool):
        self.pool = pool

    def submit(self, function, /, *arguments):
        remapped = [
            argument / "missing" if isinstance(argument, Path) else argument
            for argument in arguments
        ]
        return self.pool.submit(function, *remapped)


def test_distribute_reports_each_local_result_once(executor):
    results = []
    Context(7, executor=executor).distribute(
        tasks.sample_projection, VALUES, ITEMS, lambda *pair: results.append(pair)
    )
    assert sorted(results) == list(zip(ITEMS, LOCAL_RESULTS, strict=True))


def test_distribute_accepts_no_items(executor):
    assert collect_results(Context(executor=executor), tasks.sample_projection, VALUES, []) == []


def test_distribute_passes_seed_one_thread_and_read_only_arrays(executor):
    context = Context(5, threads=4, executor=executor)
    assert collect_results(context, tasks.describe_context, VALUES, [0]) == [(5, 1, None, False)]


def test_distribute_sends_job_inline_without_shared_filesystem(process_pool):
    assert (
        collect_results(
            Context(7, executor=IsolatedExecutor(process_pool)),
            tasks.sample_projection,
            VALUES,
            ITEMS,
        )
        == LOCAL_RESULTS
    )


def test_distribute_serializes_shared_data_once_per_worker(remote, tmp_path):
    log = tasks.SerializationLog(tmp_path / "log")
    workers = set(collect_results(Context(executor=remote), tasks.get_process_id, log, range(20)))
    assert os.getpid() not in workers
    assert log.list_process_ids("pickled") == [os.getpid()]
    assert sorted(log.list_process_ids("unpickled")) == sorted(workers)


def test_dask_uses_all_workers_and_releases_data(dask_client):  # noqa: F811
    workers = collect_results(
        Context(executor=dask_client), tasks.get_process_id, VALUES, range(20)
    )
    assert len(set(workers)) == 2
    wait_until(lambda: not any(dask_client.has_what().values()))


def test_distribute_forwards_worker_warnings(executor):
    with pytest.warns(kd.KodachiWarning) as records:
        collect_results(Context(executor=executor), tasks.emit_warning, None, [1, 3])
    assert sorted(str(warning.message) for warning in records) == [
        "Item 1 is odd.",
        "Item 3 is odd.",
    ]


def test_capture_warnings_includes_worker_warnings(executor):
    with capture_warnings() as messages:
        collect_results(Context(executor=executor), tasks.emit_warning, None, [1])
    assert messages == ["Item 1 is odd."]


def test_worker_error_keeps_type_and_names_worker(remote):
    with pytest.raises(DataError, match="Invalid item") as raised:
        collect_results(Context(executor=remote), tasks.raise_data_error, None, ITEMS)
    assert raised.value.__notes__[0].startswith("Raised on worker ")


def test_missing_module_error_names_worker(remote, monkeypatch):
    module = types.ModuleType("only_here")
    module.Component = type("Component", (), {"__module__": "only_here"})
    monkeypatch.setitem(sys.modules, "only_here", module)
    worker = rf"Worker (tcp://{LOOPBACK}:\d+|\S+ \(process \d+\))"
    with pytest.raises(PluginError, match=f"{worker} cannot import .*'only_here'"):
        collect_results(Context(executor=remote), tasks.get_process_id, module.Component(), ITEMS)


def test_missing_plugin_error_names_worker(dask_client):  # noqa: F811
    def block_knn():
        configure(block=["knn"])
        time.sleep(0.1)

    blocked_worker = min(dask_client.nthreads())
    dask_client.run(block_knn, workers=[blocked_worker])
    try:
        with pytest.raises(PluginError, match=f"Worker {blocked_worker} has no model 'knn'"):
            collect_results(Context(executor=dask_client), tasks.make_model, None, ["knn"] * 40)
    finally:
        dask_client.run(configure)


def test_distribute_sends_plugin_file_and_its_edits(remote, tmp_path):
    file = tmp_path / "mine.py"
    source = "import kodachi as kd\n@kd.metric('values', better='lower')\ndef {}(t, p): return 0.0"
    try:
        for name in ("first", "second"):
            file.write_text(source.format(name))
            configure(files=[file])
            file.unlink()
            components = [name, kd.registry().metrics[name]]
            assert (
                collect_results(Context(executor=remote), tasks.make_metric, None, components)
                == [name] * 2
            )
    finally:
        configure()


def test_distribute_rejects_unpicklable_job(remote):
    with pytest.raises(ClusterError, match=r"cannot be sent.*lock"):
        collect_results(Context(executor=remote), tasks.get_process_id, threading.Lock(), ITEMS)


def test_cancel_skips_queued_tasks_without_waiting_for_running_ones(executor, tmp_path):
    context = Context(executor=executor)
    completed = []

    def cancel_context(item, result):
        completed.append(item)
        context.cancel()

    try:
        with pytest.raises(CancelledError):
            context.distribute(tasks.block_until_released, tmp_path, range(200), cancel_context)
        assert list(tmp_path.glob("finished-*")) == []
    finally:
        (tmp_path / "release").touch()
    # This task runs after any that are still queued.
    options = {} if isinstance(executor, Executor) else {"priority": -1, "pure": False}
    executor.submit(abs, 0, **options).result()
    assert len(completed) == 1
    assert len(list(tmp_path.glob("started-*"))) <= MAX_TASKS_IN_FLIGHT


def test_cancel_stops_short_dask_tasks_promptly(dask_client, tmp_path):  # noqa: F811
    context = Context(executor=dask_client)
    with pytest.raises(CancelledError):
        context.distribute(tasks.record_start, tmp_path, range(200), lambda *_: context.cancel())
    dask_client.submit(abs, 0, priority=-1, pure=False).result()
    assert len(list(tmp_path.iterdir())) <= 50


def test_distribute_starts_adaptive_cluster():
    pytest.importorskip("distributed")
    with loopback_client(workers=0) as client:
        client.cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=20)
        context = Context(7, executor=client)
        assert collect_results(context, tasks.sample_projection, VALUES, ITEMS) == LOCAL_RESULTS


def test_wait_for_worker_ends_on_cancel_or_timeout(monkeypatch):
    pytest.importorskip("distributed")
    with loopback_client(workers=0) as client:
        context = Context(executor=client)
        threading.Timer(0.3, context.cancel).start()
        with pytest.raises(CancelledError):
            collect_results(context, tasks.sample_projection, VALUES, ITEMS)
        monkeypatch.setattr("kodachi.runtime.executors._WORKER_TIMEOUT_SECONDS", 0.2)
        with pytest.raises(ClusterError, match="had no worker"):
            collect_results(Context(executor=client), tasks.sample_projection, VALUES, ITEMS)
        wait_until(lambda: not client.cluster.scheduler.tasks)


@pytest.mark.parametrize("create_pool", [ThreadPoolExecutor, create_process_pool])
def test_distribute_raises_when_pool_shuts_down_during_job(create_pool):
    with create_pool(1) as pool, pytest.raises(ClusterError, match="shut down"):
        Context(executor=pool).distribute(
            tasks.sleep_seconds, 0.05, range(50), lambda *_: pool.shutdown(cancel_futures=True)
        )


def test_context_rejects_interpreter_pool():
    with InterpreterPoolExecutor(1) as pool, pytest.raises(ClusterError, match="subinterpreter"):
        Context(executor=pool)


def test_serialize_payload_resolves_lazy_imports():
    namespace = {"__name__": "__main__"}
    exec(
        "lazy from colorsys import rgb_to_hsv\ndef convert(): return rgb_to_hsv(0, 0, 0)", namespace
    )
    assert pickle.loads(serialize_payload(namespace["convert"]))() == (0, 0, 0)


@pytest.fixture
def marker(tmp_path):
    """A file that makes one worker kill itself. Teardown checks that this happened."""
    (tmp_path / "marker").touch()
    yield str(tmp_path / "marker")
    assert not (tmp_path / "marker").exists()


def test_study_is_deterministic_after_dask_worker_dies(dask_client, penguins, marker):  # noqa: F811
    def compute_fold_scores(executor):
        model = tasks.WorkerKillingTree(marker, os.getpid())
        leaderboard = kd.Study(penguins, "species").compare([model], executor=executor)
        assert leaderboard.table["error"].null_count() == 2
        return leaderboard.fold_scores

    assert compute_fold_scores(dask_client).equals(compute_fold_scores(None))
    dask_client.wait_for_workers(2)


def test_bagging_is_deterministic_after_dask_worker_dies(dask_client, penguins, marker):  # noqa: F811
    model = kd.model("bagging", base=tasks.WorkerKillingTree(marker, os.getpid()), n_estimators=12)
    remote, local = (kd.fit(model, penguins, "species", executor=e) for e in (dask_client, None))
    assert remote.predict_proba(penguins).equals(local.predict_proba(penguins))
    dask_client.wait_for_workers(2)


def test_cli_runs_plugin_file_on_scheduler(dask_client, penguins_csv, tmp_path):  # noqa: F811
    (tmp_path / "mine.py").write_text(
        "import kodachi as kd\n"
        "@kd.metric('labels', better='lower')\n"
        "def misses(truth, predicted): return float((truth != predicted).mean())"
    )

    def run_compare(*options):
        command = [sys.executable, "-m", "kodachi", "compare", penguins_csv, "--target=species"]
        command += ["--model=tree", "--metric=misses", "--plugin=mine.py", "--json", *options]
        stdout = subprocess.check_output(command, cwd=tmp_path)
        return [(row["model"], row["mean"]) for row in json.loads(stdout)["leaderboard"]]

    def count_executed_tasks():
        return sum(dask_client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    before = count_executed_tasks()
    assert run_compare("--scheduler", dask_client.scheduler.address) == run_compare()
    assert count_executed_tasks() >= before + 10


def test_distribute_recovers_after_only_dask_worker_dies(marker):
    pytest.importorskip("distributed")
    shared = VALUES, marker, os.getpid()
    with loopback_client(workers=1) as client:
        assert (
            collect_results(Context(7, executor=client), tasks.sample_or_kill_worker, shared, ITEMS)
            == LOCAL_RESULTS
        )


def test_distribute_rejects_shut_down_executor(thread_pool):
    thread_pool.shutdown()
    with pytest.raises(ClusterError, match="rejected a task"):
        collect_results(Context(executor=thread_pool), tasks.sample_projection, VALUES, ITEMS)


def test_distribute_raises_when_cluster_closes():
    pytest.importorskip("distributed")
    with loopback_client(workers=1) as client, pytest.raises(ClusterError):
        Context(executor=client).distribute(
            tasks.sleep_seconds, 0.2, range(100), lambda item, result: client.cluster.close()
        )


def test_distribute_falls_back_after_pool_process_dies(marker):
    shared = VALUES, marker, os.getpid()
    with (
        create_process_pool(1) as pool,
        pytest.warns(kd.KodachiWarning, match="executor is broken"),
    ):
        assert (
            collect_results(Context(7, executor=pool), tasks.sample_or_kill_worker, shared, ITEMS)
            == LOCAL_RESULTS
        )


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork")
def test_context_rejects_forking_pool():
    pool = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork"))
    with pool, pytest.raises(SettingError, match=r"get_context\('spawn'\)"):
        Context(executor=pool)


def test_context_rejects_non_executor():
    with pytest.raises(SettingError, match="Executor or a Dask client; got 4"):
        Context(executor=4)


def test_connect_cluster_yields_working_client(dask_client):  # noqa: F811
    with connect_cluster(dask_client.scheduler.address) as client:
        assert (
            collect_results(Context(7, executor=client), tasks.sample_projection, VALUES, ITEMS)
            == LOCAL_RESULTS
        )


def test_connect_cluster_names_unreachable_scheduler(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("kodachi.runtime.executors._CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as unresponsive_socket:
        unresponsive_socket.bind((LOOPBACK, 0))
        address = f"tcp://{LOOPBACK}:{unresponsive_socket.getsockname()[1]}"
        with (
            pytest.raises(ClusterError, match=f"Cannot reach.*{address}"),
            connect_cluster(address),
        ):
            pass
