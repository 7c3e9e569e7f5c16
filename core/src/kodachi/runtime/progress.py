"""A progress line on standard error, displayed only on a terminal."""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_INITIAL_DELAY_SECONDS = 1.0
_REDRAW_INTERVAL_SECONDS = 0.1
_BAR_WIDTH = 20
_CLEAR_LINE = "\r\x1b[K"

_display_lock = threading.Lock()


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def show_status(line: str) -> None:
    """Replace the progress line. An empty `line` clears it."""
    if _is_terminal():
        visible = line[: shutil.get_terminal_size().columns - 1]
        print(f"{_CLEAR_LINE}{visible}", end="", file=sys.stderr, flush=True)


def format_progress(label: str, completed_steps: int, total: int | None) -> str:
    """Return the progress line, which has a bar if `total` is known."""
    if not total:
        return f"{label}: {completed_steps:,}"
    bar = "#" * (_BAR_WIDTH * min(completed_steps, total) // total)
    return f"[{bar:-<{_BAR_WIDTH}}] {label}: {completed_steps:,} of {total:,}"


@contextmanager
def track_progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that adds completed steps. Only the outermost tracker is displayed."""
    if not _is_terminal() or not _display_lock.acquire(blocking=False):
        yield lambda steps: None
        return
    completed_steps = 0
    next_draw_time = time.monotonic() + _INITIAL_DELAY_SECONDS
    counter_lock = threading.Lock()

    def advance_progress(steps: int) -> None:
        nonlocal completed_steps, next_draw_time
        with counter_lock:
            completed_steps += steps
            if time.monotonic() >= next_draw_time:
                next_draw_time = time.monotonic() + _REDRAW_INTERVAL_SECONDS
                show_status(format_progress(label, completed_steps, total))

    try:
        yield advance_progress
    finally:
        show_status("")
        _display_lock.release()
