"""Prediction in kodachi against the same model, exported and run in onnxruntime.

onnxruntime runs in another Python, which times `InferenceSession.run` alone, on ready arrays.
kodachi's time includes encoding a Polars frame or a dict.
"""

import functools
import tempfile
from pathlib import Path

import kodachi as kd
from benchmarks.harness import Case, Contender
from benchmarks.tables import MissingDataError, load_table
from kodachi.runtime import get_thread_count
from support.export_engines import ONNXRUNTIME_PYTHON, convert_to_onnx_inputs, start_onnxruntime


@functools.cache
def fit_model(name, model):
    table = load_table(name)
    return kd.fit(model, table.train, table.target, task=table.task), table.test


def build_contenders(name, model, is_batch):
    if not ONNXRUNTIME_PYTHON:
        raise MissingDataError("onnxruntime's environment is absent; run `nox -s bench`")
    fitted, frame = fit_model(name, model)
    frame, row = frame if is_batch else frame.head(1), frame.row(0, named=True)
    with tempfile.TemporaryDirectory() as directory, start_onnxruntime() as send_request:
        fitted.export(path := Path(directory, "model.onnx"))
        inputs, repeats = convert_to_onnx_inputs(fitted, frame), 5 if is_batch else 200
        seconds = send_request(path, inputs, repeats=repeats, threads=get_thread_count())["seconds"]
    return {
        "kodachi": Contender(
            lambda: fitted.predict(frame) if is_batch else fitted.predict_row(row)
        ),
        "onnxruntime": Contender(lambda: None, seconds=min(seconds)),
    }


def list_cases():
    for name, model in (("adult", "boosting"), ("adult", "logistic"), ("diamonds", "boosting")):
        for size, is_batch in (("one row", False), ("batch", True)):
            build = functools.partial(build_contenders, name, model, is_batch)
            yield Case(f"{model}, {name}, {size}", build)
