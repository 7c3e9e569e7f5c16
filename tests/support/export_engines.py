"""The engines that run an exported model. Each returns the columns of `kodachi predict`.

`nox -s engines` provides onnxruntime and PostgreSQL, through the two environment variables below.
"""

import json
import os
import sqlite3
import subprocess
import warnings
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import polars as pl

from kodachi.errors import KodachiWarning

ONNXRUNTIME_PYTHON = os.environ.get("KODACHI_ONNXRUNTIME_PYTHON")
POSTGRES_URL = os.environ.get("KODACHI_POSTGRES_URL")
ONNX_ENGINES = ["reference", *(["onnxruntime"] if ONNXRUNTIME_PYTHON else [])]
SQL_ENGINES = ["sqlite", "duckdb", *(["postgres"] if POSTGRES_URL else [])]

_POSTGRES_TYPES = {
    pl.String: "TEXT",
    pl.Boolean: "BOOLEAN",
    pl.Int64: "BIGINT",
    pl.Date: "DATE",
    pl.Datetime: "TIMESTAMP",
    pl.Time: "TIME",
    pl.Duration: "INTERVAL",
}


def predict_natively(fitted, frame):
    """Return kodachi's own results, in the columns that an engine returns."""
    with warnings.catch_warnings(action="ignore", category=KodachiWarning):
        outputs = fitted.outputs(frame)
        bounds = fitted.predict_interval(frame).to_dict() if fitted.coverage else {}
    probabilities = dict(zip(_list_probability_names(fitted), outputs.T, strict=False))
    return pl.DataFrame({"prediction": fitted.decide(outputs), **probabilities, **bounds})


def assert_equal_predictions(actual, expected, tolerance):
    """Require equal labels, and values within `tolerance` of the size of their column."""
    assert actual.columns == expected.columns
    for name, values in expected.to_dict().items():
        if values.dtype.is_float():
            scale = 1 if name.startswith("probability_") else values.abs().mean()
            np.testing.assert_allclose(actual[name], values, rtol=0, atol=tolerance * scale)
        else:
            assert actual[name].to_list() == values.to_list()


def convert_to_onnx_inputs(fitted, frame):
    """Return each input's values as a list, as docs/export.md specifies them."""
    kinds = {column.name: column.kind for column in fitted.schema.columns}
    if fitted.schema.target.exposure:
        kinds[fitted.schema.target.exposure] = "number"
    columns = {}
    for name, kind in kinds.items():
        values = frame[name]
        if kind == "category":
            columns[name] = values.cast(pl.String).fill_null("").to_list()
        elif kind not in ("text", "identifier", "empty"):
            if values.dtype.is_temporal():
                ticks = values.cast(pl.Datetime("us")) if kind.startswith("date") else values
                ticks = ticks.to_physical() // (1000 if kind == "time" else 1)
                values = ticks // 10**6 + pl.Series((ticks % 10**6).to_numpy() / 1e6)
            columns[name] = values.cast(pl.Float64).fill_null(np.nan).to_list()
    return columns


@contextmanager
def start_onnxruntime():
    """Yield a function that sends one request to `onnxruntime_worker.py`."""
    command = [ONNXRUNTIME_PYTHON, "-I", Path(__file__).with_name("onnxruntime_worker.py")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as worker:

        def send_request(path, columns, **options):
            request = {"path": str(path), "columns": columns, **options}
            print(json.dumps(request), file=worker.stdin, flush=True)
            response = json.loads(worker.stdout.readline())
            if "error" in response:
                raise RuntimeError(response["error"])
            return response

        yield send_request


def run_onnx(path, fitted, frame, send_request=None):
    """Check the model, and run it with onnxruntime's `send_request` or the reference evaluator."""
    import onnx.reference

    onnx.checker.check_model(path, full_check=True)
    columns = convert_to_onnx_inputs(fitted, frame)
    if send_request:
        outputs = send_request(path, columns)["outputs"]
    else:
        evaluator = onnx.reference.ReferenceEvaluator(str(path))
        inputs = {
            name: np.array(values, object if isinstance(values[0], str) else np.float64)
            for name, values in columns.items()
        }
        with np.errstate(all="ignore"):
            results = [result.tolist() for result in evaluator.run(None, inputs)]
        outputs = dict(zip(evaluator.output_names, results, strict=True))
    probabilities = np.array(outputs.pop("probabilities", [])).T
    return pl.DataFrame(
        outputs | dict(zip(_list_probability_names(fitted), probabilities, strict=True))
    )


def run_sql(dialect, query, frame, table="rows"):
    """Load `frame` into a new `table`, and return the result of `query`."""
    connect = {"sqlite": _load_sqlite, "duckdb": _load_duckdb, "postgres": _load_postgres}[dialect]
    with closing(connect(frame, _quote(table))) as connection:
        cursor = connection.execute(query)
        names = [column[0] for column in cursor.description]
        return pl.DataFrame(cursor.fetchall(), names, orient="row", infer_schema_length=None)


def _load_sqlite(frame, table):
    def convert(values):
        if values.dtype == pl.Duration:
            return [None if value is None else value.total_seconds() for value in values]
        if values.dtype.is_temporal():
            return [None if value is None else value.isoformat() for value in values]
        return values.to_list()

    connection = sqlite3.connect(":memory:")
    connection.execute(f"CREATE TABLE {table} ({', '.join(map(_quote, frame.columns))})")
    connection.executemany(
        f"INSERT INTO {table} VALUES ({', '.join('?' * frame.width)})",
        zip(*map(convert, frame), strict=True),
    )
    return connection


def _load_duckdb(frame, table):
    import duckdb

    connection = duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})
    connection.register("arrow_table", frame.to_arrow())
    return connection.execute(f"CREATE TABLE {table} AS FROM arrow_table")


def _load_postgres(frame, table):
    import psycopg

    def declare(name, dtype):
        suffix = "TZ" if getattr(dtype, "time_zone", None) else ""
        return f"{_quote(name)} {_POSTGRES_TYPES.get(dtype.base_type(), 'FLOAT8')}{suffix}"

    connection = psycopg.connect(POSTGRES_URL)
    columns = ", ".join(declare(*item) for item in frame.schema.items())
    connection.execute(f"CREATE TEMPORARY TABLE {table} ({columns})")
    with connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
        for row in frame.iter_rows():
            copy.write_row(row)
    return connection


def _quote(name):
    return '"' + name.replace('"', '""') + '"'


def _list_probability_names(fitted):
    return [f"probability_{label}" for label in fitted.classes]
