import inspect
import threading
import warnings
from functools import partial

import polars as pl
import pytest

import kodachi as kd
from kodachi.errors import warn


@pytest.mark.parametrize(
    "call",
    [
        lambda frame: kd.fit("baseline", frame, "sex"),
        lambda frame: kd.Study(frame, "sex"),
        lambda frame: kd.Context().run_interruptibly(partial(warn, "From the background thread.")),
        lambda frame: kd.score("r2", pl.Series([1.0, 1.0]), pl.Series([1.0, 2.0])),
    ],
)
def test_warning_points_at_calling_line(penguins, call):
    with pytest.warns(kd.KodachiWarning) as records:
        call(penguins)
    locations = {(record.filename, record.lineno) for record in records}
    assert locations == {(__file__, call.__code__.co_firstlineno)}


def test_warning_from_pool_worker_points_at_calling_line():
    # The barrier's action runs on the last thread to arrive, with no frame of this file above it.
    barrier = threading.Barrier(4, partial(warn, "From a worker."), timeout=60)
    context = kd.Context(threads=4)
    line_number = inspect.currentframe().f_lineno + 2
    with pytest.warns(kd.KodachiWarning) as records:
        context.map(partial(context.map, barrier.wait), [[60, 60]] * 2)
    assert [(record.filename, record.lineno) for record in records] == [(__file__, line_number)]


def test_warning_filter_matches_calling_module():
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", module=__name__)
        with pytest.raises(kd.KodachiWarning):
            kd.Context().run_interruptibly(partial(warn, "From the background thread."))
