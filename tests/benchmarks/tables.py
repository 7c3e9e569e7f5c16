"""The tables that benchmarks run on, generated or real, with each peer's form of them."""

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl


class MissingDataError(Exception):
    """A case needs a public data set that is not there."""


@dataclass
class Table:
    train: pl.DataFrame
    test: pl.DataFrame
    target: str
    task: str

    @functools.cached_property
    def features(self):
        return [name for name in self.train.columns if name != self.target]

    @functools.cached_property
    def categories(self):
        """The training categories of each text column."""
        text = [name for name in self.features if self.train[name].dtype == pl.String]
        return {name: pl.Enum(self.train[name].drop_nulls().unique().sort()) for name in text}

    @functools.cached_property
    def classes(self):
        return self.train[self.target].unique().sort().to_numpy()

    @property
    def train_y(self):
        return self._encode_target(self.train)

    @property
    def test_y(self):
        return self._encode_target(self.test)

    def build_train_matrix(self, dtype=np.float64, order="C"):
        """Rows by columns, with categories as codes and NaN for missing."""
        return self._build_matrix(self.train, dtype, order)

    def build_test_matrix(self, dtype=np.float64, order="C"):
        return self._build_matrix(self.test, dtype, order)

    def score_outputs(self, outputs):
        """Log loss of probabilities, clipped at 1e-15, or RMSE of values."""
        outputs, truth = np.asarray(outputs), self.test_y
        if self.task == "regression":
            return np.sqrt(np.mean((outputs.ravel() - truth) ** 2))
        return -np.log(np.maximum(outputs[np.arange(len(truth)), truth], 1e-15)).mean()

    def score_fitted(self, fitted):
        return self.score_outputs(fitted.outputs(self.test))

    def score_peer(self, estimator):
        predict = estimator.predict if self.task == "regression" else estimator.predict_proba
        return self.score_outputs(predict(self.build_test_matrix()))

    def _encode_target(self, frame):
        y = frame[self.target].to_numpy()
        return y.astype(np.float64) if self.task == "regression" else self.classes.searchsorted(y)

    def _build_matrix(self, frame, dtype, order):
        codes = frame.select(self.features).cast(self.categories, strict=False)
        numbers = codes.select(pl.all().to_physical().cast(pl.Float64))
        return np.array(numbers.to_numpy(), dtype, order=order)


def generate_table(rows, columns=28, classes=2, *, shape="numeric", seed=0):
    """A noisy target of sums, products and waves of the first columns. 0 classes is regression.

    `shape` is "numeric", "categories", "nulls", "sorted" or "ties". Values are float64 numbers that
    float32 holds exactly, so that every peer sees the same ones.
    """
    rng = np.random.default_rng(seed)
    total_rows = rows + min(max(rows // 4, 500), 100_000)
    x = rng.standard_normal((columns, total_rows), np.float32)
    if shape == "ties":
        x = np.round(x)
    informative = x[:12]
    terms = np.concatenate(
        [informative, informative * np.roll(informative, 1, axis=0), np.sin(2 * informative)]
    )
    scores = rng.standard_normal((max(classes, 1), len(terms)), np.float32) @ terms
    scores += rng.standard_normal(scores.shape, np.float32) * (0.3 * scores.std())
    y = scores.argmax(axis=0) if classes else scores[0].astype(np.float64)
    series = [_build_column(f"x{index}", x[index], shape, index, rng) for index in range(columns)]
    frame = pl.DataFrame([*series, pl.Series("y", y)])
    train = frame[:rows].sort("y", "x0") if shape == "sorted" else frame[:rows]
    return Table(train, frame[rows:], "y", "classification" if classes else "regression")


def _build_column(name, values, shape, index, rng):
    if shape == "categories" and index % 4:
        category_count = (4, 20, 200)[index % 4 - 1]
        codes = np.clip((values + 2.5) / 5 * category_count, 0, category_count - 1).astype(int)
        return pl.Series(name, rng.permutation(category_count)[codes]).cast(pl.String)
    if shape == "nulls":
        values = np.where(rng.random(len(values)) < 0.8, np.nan, values)
    return pl.Series(name, values.astype(np.float64), nan_to_null=True)


def find_data_directory():
    directory = Path(os.environ.get("KODACHI_DATA", Path(__file__).parents[3] / "shared" / "data"))
    if not (directory / "datasets.json").exists():
        raise MissingDataError("no data directory; pass one with --data")
    return directory


def load_table(name, seed=0):
    """A data set that datasets.json lists, split at random into 75% training rows."""
    listing = json.loads((find_data_directory() / "datasets.json").read_text())
    entry = next((entry for entry in listing if entry["name"] == name), None)
    if entry is None:
        raise MissingDataError(f"datasets.json does not list {name}")
    frame = pl.read_parquet(find_data_directory() / entry["file"])
    order = np.random.default_rng(seed).permutation(frame.height)
    train, test = np.split(order, [3 * frame.height // 4])
    task = "regression" if entry["task"] == "regression" else "classification"
    return Table(frame[train], frame[test], entry["target"], task)
