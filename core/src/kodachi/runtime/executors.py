"""Runs a job on a `concurrent.futures.Executor` or a Dask cluster, one task per item."""

import abc
import pickle
import queue
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any
lazy from concurrent.futures import InterpreterPoolExecutor

lazy from distributed import Client, KilledWorker

from kodachi.errors import ClusterError, KodachiError, SettingError, copy_caller_context, warn
from kodachi.runtime.threads import POLL_INTERVAL_SECONDS
from kodachi.runtime.worker import run_task, serialize_payload, worker_initializers

_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_TIMEOUT_SECONDS = 120  # long enough for a dead worker to be restarted
_MAX_ATTEMPTS = 4


@contextmanager
def connect_cluster(address: str) -> Iterator[object]:
    """Connect to a Dask scheduler.

    Args:
        address: The scheduler's address, as `tcp://HOST:PORT`.

    Yields:
        A Dask client to pass as `executor`. It is closed when the block exits.

    Raises:
        ClusterError: If Dask is not installed, `address` is empty or the connection fails.

    Examples:
        >>> from kodachi.runtime import connect_cluster
        >>> with connect_cluster("tcp://scheduler:8786") as client:  # doctest: +SKIP
        ...     fitted = kd.fit("forest", penguins, target="species", executor=client)
    """
    try:
        client_class = Client  # triggers the lazy import
    except ImportError:
        raise ClusterError("A cluster requires Dask. Install kodachi's `dask` extra.") from None
    if not address:  # Dask would start a local cluster
        raise ClusterError("The scheduler address is empty. Specify it as tcp://HOST:PORT.")
    try:
        client = client_class(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise ClusterError(
            f"Cannot reach a Dask scheduler at {address!r}: {error}. Check that it is running."
        ) from error
    with client:
        yield client


def validate_executor(instance: object, attribute: object, executor: object) -> None:
    """An attrs validator that accepts None, a Dask client or an executor that does not fork."""
    if executor is None:
        return
    if not (isinstance(executor, Executor) or _is_dask_client(executor)):
        raise SettingError(
            f"executor must be a concurrent.futures.Executor or a Dask client; got {executor!r}."
        )
    if isinstance(executor, InterpreterPoolExecutor):
        raise ClusterError(
            "An InterpreterPoolExecutor cannot run kodachi, because NumPy cannot be imported in a "
            "subinterpreter. Use a ProcessPoolExecutor, or no executor to run on threads."
        )
    # ProcessPoolExecutor has no public accessor for its start method.
    mp_context = getattr(executor, "_mp_context", None)
    if mp_context is not None and mp_context.get_start_method() == "fork":
        raise SettingError(
            "The process pool uses the 'fork' start method, and Polars deadlocks after a fork. "
            "Create the pool with mp_context=multiprocessing.get_context('spawn')."
        )


def _is_dask_client(executor: object) -> bool:
    return "distributed" in sys.modules and isinstance(executor, Client)


def run_on_executor[ItemT, ResultT](
    executor: object,
    job: Callable[[ItemT], ResultT],
    items: Sequence[ItemT],
    on_result: Callable[[int, ResultT], None],
    raise_if_cancelled: Callable[[], None],
) -> None:
    """Run `job` on each item, and call `on_result(index, result)` in completion order.

    If the executor breaks, as a process pool does when one process dies, this warns and returns
    without running the remaining items.
    """
    completed: queue.SimpleQueue[Any] = queue.SimpleQueue()
    pending: dict[Any, tuple[int, int]] = {}

    def submit_tasks(indices: Sequence[int], attempt: int) -> None:
        if attempt == _MAX_ATTEMPTS:
            raise ClusterError(f"A task was lost in all {attempt} attempts. Check the worker logs.")
        try:
            futures = backend.submit([items[index] for index in indices], attempt)
            for index, future in zip(indices, futures, strict=True):
                pending[future] = index, attempt
                future.add_done_callback(completed.put)
        except BrokenExecutor, KodachiError:
            raise
        except Exception as error:  # each executor raises a different type after shutdown
            raise ClusterError(
                f"The executor rejected a task ({error}). Check that it is still running."
            ) from error

    with _open_backend(executor, job, raise_if_cancelled) as backend:
        try:
            submit_tasks(range(len(items)), 0)
            while pending:
                future = _wait_for_next(completed, raise_if_cancelled)
                index, attempt = pending.pop(future)
                try:
                    result = backend.get_result(future)
                except _JobUnavailableError:
                    submit_tasks([index], attempt + 1)
                else:
                    on_result(index, result)
        except BrokenExecutor as error:
            warn(f"The executor is broken, so the remaining tasks run in this process: {error}")
        finally:
            backend.cancel(pending)


def _wait_for_next(
    completed: queue.SimpleQueue[Any], raise_if_cancelled: Callable[[], None]
) -> Any:
    while True:
        raise_if_cancelled()
        with suppress(queue.Empty):
            return completed.get(timeout=POLL_INTERVAL_SECONDS)


@contextmanager
def _open_backend(
    executor: object, job: Callable[[Any], Any], raise_if_cancelled: Callable[[], None]
) -> Iterator[_ExecutorBackend]:
    if isinstance(executor, ThreadPoolExecutor):
        yield _ThreadBackend(executor, job)
    elif isinstance(executor, Executor):
        with tempfile.TemporaryDirectory(prefix="kodachi-", ignore_cleanup_errors=True) as path:
            yield _FileBackend(executor, job, Path(path))
    else:
        yield _DaskBackend(executor, job, raise_if_cancelled)


class _JobUnavailableError(Exception):
    """A task did not run because its worker did not have the serialized job."""


class _ExecutorBackend(abc.ABC):
    """Submits one job's tasks to one type of executor. The futures are that executor's own."""

    @abc.abstractmethod
    def submit(self, items: Sequence[Any], attempt: int) -> Iterable[Any]: ...

    def get_result(self, future: Any) -> Any:
        if isinstance(future, Future) and future.cancelled():
            raise ClusterError(
                "The executor was shut down before all tasks had run. "
                "Keep it open until the call returns."
            )
        return future.result()

    def cancel(self, futures: Collection[Any]) -> None:
        for future in futures:
            future.cancel()


class _ThreadBackend(_ExecutorBackend):
    """Runs tasks in this process, without serialization."""

    def __init__(self, executor: Executor, job: Callable[[Any], Any]) -> None:
        self._executor = executor
        self._job = job

    def submit(self, items: Sequence[Any], attempt: int) -> Iterable[Any]:
        return (self._executor.submit(copy_caller_context().run, self._job, item) for item in items)


class _SerializingBackend(_ExecutorBackend):
    """Runs tasks in other processes. The job is serialized once for all items."""

    def __init__(self, job: Callable[[Any], Any]) -> None:
        self._job_id = uuid.uuid4().hex
        self._initializers = _serialize_for_worker(list(worker_initializers.values()))
        self._payload = _serialize_for_worker(job)

    def get_result(self, future: Any) -> Any:
        if (result := super().get_result(future)) is None:
            raise _JobUnavailableError
        for message in result.warning_messages:
            warn(message)
        return pickle.loads(result.payload)


class _FileBackend(_SerializingBackend):
    """Shares the job through a private temporary file, since an `Executor` cannot broadcast.

    If a worker on another machine cannot see the file, the task is retried with the job inline.
    """

    def __init__(self, executor: Executor, job: Callable[[Any], Any], directory: Path) -> None:
        super().__init__(job)
        self._executor = executor
        self._path = directory / self._job_id
        self._path.write_bytes(self._payload)

    def submit(self, items: Sequence[Any], attempt: int) -> Iterable[Any]:
        arguments = self._job_id, self._payload if attempt else self._path, self._initializers
        for item in items:
            yield self._executor.submit(run_task, _serialize_for_worker(item), *arguments)


class _DaskBackend(_SerializingBackend):
    """Broadcasts the job with `scatter`, and again for each retry.

    Dask reschedules a dead worker's tasks, but cancels them if no other worker holds the job.
    `Client.get_executor` is unsuitable: it never completes a future whose worker dies between
    computing the result and transferring it.
    """

    def __init__(
        self, client: Any, job: Callable[[Any], Any], raise_if_cancelled: Callable[[], None]
    ) -> None:
        super().__init__(job)
        self._client = client
        self._raise_if_cancelled = raise_if_cancelled
        self._scattered_jobs: list[Any] = []

    def submit(self, items: Sequence[Any], attempt: int) -> Iterable[Any]:
        if attempt == len(self._scattered_jobs):
            with _request_worker(self._client, self._raise_if_cancelled):
                _check_worker_versions(self._client)
                self._scattered_jobs += self._client.scatter(
                    [self._payload], broadcast=True, hash=False
                )
        # One graph: the scheduler would handle a cancellation only after every separate submission.
        futures: list[Any] = self._client.map(
            run_task,
            [_serialize_for_worker(item) for item in items],
            job_id=self._job_id,
            job_source=self._scattered_jobs[-1],
            initializers=self._initializers,
            pure=False,
        )
        return futures

    def get_result(self, future: Any) -> Any:
        try:
            return super().get_result(future)
        except CancelledError:
            raise _JobUnavailableError from None
        except KilledWorker as error:
            raise ClusterError(
                f"A task killed every worker that ran it, most recently "
                f"{error.last_worker.address}. The workers may need more memory."
            ) from error

    def cancel(self, futures: Collection[Any]) -> None:
        if futures and self._client.status == "running":
            self._client.cancel(list(futures))


@contextmanager
def _request_worker(client: Any, raise_if_cancelled: Callable[[], None]) -> Iterator[None]:
    """Wait until the cluster has a worker. An adaptive cluster starts one only for a task."""
    if client.nthreads():
        yield
        return
    placeholder_task = client.submit(int, pure=False)
    deadline = time.monotonic() + _WORKER_TIMEOUT_SECONDS
    try:
        while not client.nthreads():
            raise_if_cancelled()
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"The Dask cluster had no worker for {_WORKER_TIMEOUT_SECONDS} s. "
                    "Start one and retry."
                )
            time.sleep(POLL_INTERVAL_SECONDS)
        yield
    finally:
        placeholder_task.release()


def _check_worker_versions(client: Any) -> None:
    """Check kodachi's version on each worker first, since one without it cannot run `run_task`."""
    expected = metadata.version("kodachi")
    remedy = f"Install version {expected} on every worker."
    for address, version in client.run(metadata.version, "kodachi", on_error="return").items():
        if isinstance(version, ImportError):
            raise ClusterError(f"Worker {address} does not have kodachi. {remedy}")
        if isinstance(version, str) and version != expected:
            raise ClusterError(f"Worker {address} has kodachi {version}. {remedy}")


def _serialize_for_worker(value: object) -> bytes:
    try:
        return serialize_payload(value)
    except (TypeError, pickle.PicklingError) as error:
        raise ClusterError(
            f"The job cannot be sent to another process: {error}. "
            "Store only picklable parameters in a model, or run without an executor."
        ) from error
