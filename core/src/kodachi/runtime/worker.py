"""The worker side of distributed execution: deserializes a job once, then runs its tasks."""

import copyreg
import operator
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from types import LazyImportType
from typing import Any, NamedTuple

lazy import cloudpickle

from kodachi.errors import PluginError, capture_warnings

# Workers are not notified when a job ends, so they evict all but the most recent ones.
_MAX_CACHED_JOBS = 2
_PICKLE_PROTOCOL = 5  # the first that preserves an array's read-only flag

_job_cache: dict[str, Callable[[Any], Any]] = {}
_job_cache_lock = threading.Lock()

current_worker: ContextVar[str | None] = ContextVar("current_worker", default=None)
"""The name of this worker while it runs a task."""

worker_initializers: dict[str, Callable[[], object]] = {}
"""Functions that workers call before they deserialize a job. They load the plugin files."""


class TaskResult(NamedTuple):
    payload: bytes
    warning_messages: list[str]


def _reduce_lazy_import(proxy: LazyImportType) -> tuple[Any, ...]:
    """Pickle an unresolved `lazy import` as the object that it imports."""
    return operator.getitem, ((proxy.resolve(),), 0)


# cloudpickle copies a function's globals without resolving them, and the proxies do not pickle.
copyreg.pickle(LazyImportType, _reduce_lazy_import)


def serialize_payload(value: object) -> bytes:
    """Serialize with cloudpickle, which also handles definitions in scripts and notebooks."""
    payload: bytes = cloudpickle.dumps(value, protocol=_PICKLE_PROTOCOL)
    return payload


def run_task(
    item: bytes, job_id: str, job_source: bytes | Path, initializers: bytes
) -> TaskResult | None:
    """Run a job on one item. Return None if `job_source` is a path that does not exist here."""
    worker_name = _get_worker_name()
    with current_worker.set(worker_name):
        try:
            if (job := _load_job(job_id, job_source, initializers)) is None:
                return None
            with capture_warnings() as messages:
                return TaskResult(serialize_payload(job(_deserialize_payload(item))), messages)
        except Exception as error:
            error.add_note(f"Raised on worker {worker_name}.")
            raise


def _load_job(
    job_id: str, source: bytes | Path, initializers: bytes
) -> Callable[[Any], Any] | None:
    with _job_cache_lock:
        if job_id not in _job_cache:
            if isinstance(source, Path) and not source.exists():
                return None
            for initialize in _deserialize_payload(initializers):
                initialize()
            payload = source.read_bytes() if isinstance(source, Path) else source
            _job_cache[job_id] = _deserialize_payload(payload)
            for stale_id in list(_job_cache)[:-_MAX_CACHED_JOBS]:
                del _job_cache[stale_id]
        return _job_cache[job_id]


def _deserialize_payload(payload: bytes) -> Any:
    try:
        return pickle.loads(payload)
    except (ImportError, AttributeError) as error:
        raise PluginError(
            f"Worker {current_worker.get()} cannot import code that the job requires: {error}. "
            "Install the same plugins on every worker."
        ) from error


def _get_worker_name() -> str:
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):  # Dask is imported, but this process is not a Dask worker
            return str(distributed.get_worker().address)
    return f"{socket.gethostname()} (process {os.getpid()})"
