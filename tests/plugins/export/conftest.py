import datetime as dt

import numpy as np
import polars as pl
import pytest

from support import export_engines as engines


class Engine:
    """Exports a model in one engine's format, and runs it there."""

    def __init__(self, name, directory, send_request):
        self.name, self._directory, self._send_request = name, directory, send_request
        self.is_sql = name in engines.SQL_ENGINES

    def predict(self, fitted, frame):
        if self.is_sql:
            fitted.export(path := self._directory / "model.sql", dialect=self.name)
            return engines.run_sql(self.name, path.read_bytes().decode(), frame)
        fitted.export(path := self._directory / "model.onnx")
        return engines.run_onnx(path, fitted, frame, self._send_request)

    def assert_matches(self, fitted, frame, tolerance=1e-9):
        expected = engines.predict_natively(fitted, frame)
        engines.assert_equal_predictions(self.predict(fitted, frame), expected, tolerance)


@pytest.fixture(scope="session")
def onnxruntime_worker():
    with engines.start_onnxruntime() as send_request:
        yield send_request


def _make_engine(request, tmp_path):
    is_runtime = request.param == "onnxruntime"
    send_request = request.getfixturevalue("onnxruntime_worker") if is_runtime else None
    return Engine(request.param, tmp_path, send_request)


engine, onnx_engine, sql_engine = (
    pytest.fixture(_make_engine, params=params, name=name)
    for name, params in (
        ("engine", engines.ONNX_ENGINES + engines.SQL_ENGINES),
        ("onnx_engine", engines.ONNX_ENGINES),
        ("sql_engine", engines.SQL_ENGINES),
    )
)


@pytest.fixture(scope="session")
def mixed_tables():
    """Training and new rows with every column kind. The new ones have unseen categories."""

    def generate(n_rows, seed, n_cities):
        rng = np.random.default_rng(seed)
        a, b = rng.normal(size=(2, n_rows))
        city, color = rng.integers(n_cities, size=n_rows), rng.integers(3, size=n_rows)
        microseconds = rng.integers(15 * 10**14, 17 * 10**14, n_rows)
        instants = pl.Series(microseconds).cast(pl.Datetime("us", "Europe/Rome"))
        frame = pl.DataFrame(
            {
                "a": a,
                "b": 1e9 + b,
                "count": rng.integers(10, size=n_rows),
                "flag": a + b > 0,
                "city": [f"c{index}" for index in city],
                "color": np.array(["red", "green", "blue"])[color],
                "instant": instants,
                "day": pl.Series(rng.integers(-900, 900, n_rows), dtype=pl.Int32).cast(pl.Date),
                "clock": instants.dt.time().shuffle(seed),
                "elapsed": [dt.timedelta(seconds=value) for value in rng.normal(9, 9, n_rows)],
                "key": [f"row-{seed}-{index}" for index in range(n_rows)],
                "constant": np.ones(n_rows),
                "empty": pl.Series([None] * n_rows, dtype=pl.String),
            }
        )
        hours = instants.dt.hour().to_numpy()
        value = a * b + a + (city % 3 == color) + np.sin(hours) + rng.normal(0, 0.3, n_rows)
        return frame.select(
            values.set(pl.Series(rng.random(n_rows) < 0.08), None) for values in frame
        ).with_columns(
            value=value,
            binary=np.where(value > 0.8, "high", "low"),
            multiclass=np.digitize(value, [-0.5, 0.5, 1.5]),
            claims=rng.poisson(np.exp(a / 2)),
            years=rng.uniform(0.1, 2, n_rows),
        )

    return generate(600, 0, 40), generate(120, 1, 44)
