import datetime as dt
import subprocess
import sys

import polars as pl
import pytest

import kodachi as kd
from kodachi.runtime import forking

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and thread names")

PROGRAM = """
import os, signal, sys
import kodachi as kd

model = kd.load(sys.argv[1])
row = dict.fromkeys(column.name for column in model.schema.columns)
model.predict_row(row)

def call_in_child(function):
    if os.fork() == 0:
        signal.alarm(60)
        try:
            function()
            print("result", flush=True)
        except kd.errors.ForkError:
            print("error", flush=True)
        os._exit(0)
    os.wait()

call_in_child(lambda: model.predict(kd.read(sys.argv[2])))
frame = kd.read(sys.argv[2])
model.predict(frame)
call_in_child(lambda: model.predict(frame))
call_in_child(lambda: kd.read(sys.argv[2]))
call_in_child(lambda: model.predict_row(frame.row(0, named=True)))
"""


def test_forked_process_predicts_or_raises_without_deadlock(penguins, penguins_csv, tmp_path):
    kd.fit("tree", penguins, "species").save(tmp_path / "model.kodachi")
    command = [sys.executable, "-c", PROGRAM, tmp_path / "model.kodachi", penguins_csv]
    outcomes = subprocess.check_output(command, text=True).split()
    assert outcomes == ["result", "error", "error", "result"]


def test_predict_row_with_time_zone_raises_after_fork(monkeypatch):
    times = pl.datetime_range(
        dt.date(2024, 1, 1), dt.date(2024, 2, 1), "7h", time_zone="UTC", eager=True
    )
    frame = pl.DataFrame({"time": times, "y": times.dt.hour() / 7})
    fitted = kd.fit(kd.pipeline("datetime_features", "baseline"), frame, "y")
    monkeypatch.setattr(forking, "_has_lost_polars_threads", True)
    with pytest.raises(kd.errors.ForkError):
        fitted.predict_row(frame.row(0, named=True))
