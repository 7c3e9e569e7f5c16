"""Detects a forked process in which Polars would deadlock."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from kodachi.errors import ForkError

_THREAD_DIRECTORY = Path("/proc/self/task")
_POLARS_THREAD_PATTERN = re.compile(rb"polars-\d|async-executor")

_parent_had_polars_threads = False
_has_lost_polars_threads = False


def raise_if_forked() -> None:
    """Raise `ForkError` if this process was forked after Polars had started its threads."""
    if _has_lost_polars_threads:
        raise ForkError(
            "This process was forked after Polars had started its threads, so reading or "
            "converting a table would deadlock. Call `predict_row`, which works after a fork; "
            "or use no table before the fork (with gunicorn's --preload, warm up in `post_fork`); "
            "or start processes with the 'spawn' method."
        )


def _has_polars_threads() -> bool:
    if "polars" not in sys.modules:
        return False
    if not _THREAD_DIRECTORY.is_dir():  # only Linux lists thread names
        return True
    for thread_directory in _THREAD_DIRECTORY.iterdir():
        with suppress(OSError):  # the thread has exited
            if _POLARS_THREAD_PATTERN.match((thread_directory / "comm").read_bytes()):
                return True
    return False


def _record_parent_state() -> None:
    global _parent_had_polars_threads
    _parent_had_polars_threads = _has_polars_threads()


def _record_child_state() -> None:
    global _has_lost_polars_threads
    _has_lost_polars_threads |= _parent_had_polars_threads


if sys.platform != "win32":
    os.register_at_fork(before=_record_parent_state, after_in_child=_record_child_state)
