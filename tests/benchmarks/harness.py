"""Times kodachi and its peers on the same rows, in one run, warm, with the same threads.

A module in `cases/` yields cheap `Case` objects; data is made only for those that are run:

    def build_tree_fit(table):
        def fit_ours():
            return kd.fit(kd.model("tree"), table.train, target=table.target)

        matrix, y = table.build_train_matrix(np.float32), table.train_y  # untimed
        return {
            "kodachi": Contender(fit_ours, table.score_fitted),
            "scikit-learn": Contender(lambda: Tree().fit(matrix, y), table.score_peer),
        }

    def list_cases():
        yield Case("tree fit, 100k × 28", lambda: build_tree_fit(generate_table(100_000)), target=6)
        yield Case("tree fit, adult", lambda: build_tree_fit(load_table("adult")), target=6)

The first contender is ours. Run some with `PYTHONPATH=tests python -m benchmarks "tree fit"`.
"""

import ctypes
import gc
import re
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

REPEAT_SECONDS = 1.0
LONG_RUN_SECONDS = 2.0


class Contender(NamedTuple):
    run: Callable[[], Any]
    loss: Callable[[Any], float] | None = None
    """The test loss of what `run` returned. It is not timed."""
    seconds: float | None = None
    """The time, if another process measured it. `run` is then not called."""


class Case(NamedTuple):
    name: str
    contenders: Callable[[], Mapping[str, Contender]]
    target: float | Mapping[str, float] = 1.0
    """The ratio to reach: against the fastest peer, or against each named one."""
    long: bool = False
    """Run only with `--long`."""


class Measurement(NamedTuple):
    seconds: float
    loss: float | None
    peak_mb: float | None


def measure_contender(contender, *, warm_up):
    """The best time of several runs, and the memory that one run adds to the process.

    A run that takes seconds is not repeated, since warming up is then a small part of it. Ours is
    always run once beforehand, as it may have to compile.
    """
    if contender.seconds is not None:
        return Measurement(contender.seconds, None, None)
    if warm_up:
        contender.run()
    resident = _reset_peak_memory()
    result, best_seconds = _time_call(contender.run)
    peak = None if resident is None else _read_status_mb("VmHWM") - resident
    loss = float(contender.loss(result)) if contender.loss else None
    del result
    deadline = time.perf_counter() + REPEAT_SECONDS
    repeats = 0
    while best_seconds < LONG_RUN_SECONDS and repeats < 200 and time.perf_counter() < deadline:
        best_seconds = min(best_seconds, _time_call(contender.run)[1])
        repeats += 1
    return Measurement(best_seconds, loss, peak)


def _time_call(run):
    start = time.perf_counter()
    result = run()
    return result, time.perf_counter() - start


def _reset_peak_memory():
    """The resident size, to which the peak is reset. None where the system cannot do that."""
    if sys.platform != "linux":
        return None
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or a run could reuse what an earlier one freed, unseen
    Path("/proc/self/clear_refs").write_text("5")
    return _read_status_mb("VmRSS")


def _read_status_mb(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
