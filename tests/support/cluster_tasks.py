"""Task functions for the tests of `Context.distribute`, in a module that workers can import."""

import itertools
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import attrs

import kodachi as kd
from kodachi.errors import DataError, warn

_FIT_COUNTER = itertools.count()
_RELEASE_TIMEOUT_SECONDS = 20


class SerializationLog:
    """Appends a line to a file each time it is pickled or unpickled."""

    def __init__(self, path):
        self.path = path

    def record(self, event):
        with self.path.open("a") as log:
            log.write(f"{event} {os.getpid()}\n")

    def list_process_ids(self, event):
        lines = [line.split() for line in self.path.read_text().splitlines()]
        return [int(process) for logged_event, process in lines if logged_event == event]

    def __getstate__(self):
        self.record("pickled")
        return self.path

    def __setstate__(self, path):
        self.path = path
        self.record("unpickled")


def sample_projection(shared, item, context):
    return shared @ context.child(item).rng().normal(size=len(shared))


def get_process_id(shared, item, context):
    time.sleep(0.02)
    return os.getpid()


def describe_context(shared, item, context):
    return context.seed, context.threads, context.executor, shared.flags.writeable


def emit_warning(shared, item, context):
    warn(f"Item {item} is odd.")
    return item


def raise_data_error(shared, item, context):
    raise DataError("Invalid item.")


def make_model(shared, item, context):
    return type(kd.model(item)).__name__


def make_metric(shared, item, context):
    return kd.registry().metrics.resolve(item).label


def sleep_seconds(shared, item, context):
    time.sleep(shared)


def record_start(directory, item, context):
    (directory / f"started-{item}").touch()
    time.sleep(0.02)


def block_until_released(directory, item, context):
    """Return at once in the first task. Every other task waits for the file `release`."""
    (directory / f"started-{item}").touch()
    with suppress(FileExistsError):
        (directory / "first").touch(exist_ok=False)
        return
    deadline = time.monotonic() + _RELEASE_TIMEOUT_SECONDS
    while not (directory / "release").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    (directory / f"finished-{item}").touch()
    time.sleep(0.02)


def kill_worker_once(marker, caller_pid):
    """Kill this process if it is the first worker to delete the `marker` file."""
    if os.getpid() != caller_pid:
        with suppress(FileNotFoundError):
            Path(marker).unlink()
            os.kill(os.getpid(), signal.SIGKILL)


def sample_or_kill_worker(shared, item, context):
    values, marker, caller_pid = shared
    if item >= 3:
        kill_worker_once(marker, caller_pid)
    return sample_projection(values, item, context)


@attrs.frozen
class WorkerKillingTree:
    """A tree model that kills one worker, on that worker's third fit."""

    marker: str
    caller_pid: int
    tasks = ("classification",)

    def fit(self, data, context):
        if next(_FIT_COUNTER) >= 2:
            kill_worker_once(self.marker, self.caller_pid)
        return kd.model("tree", max_features=2).fit(data, context)
