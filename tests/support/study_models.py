"""Small models and tables for testing studies, which compile nothing."""

import queue
import time
import warnings

import attrs
import numpy as np
import polars as pl

from kodachi.errors import warn

ALL_TASKS = ("classification", "regression")

# A queue, because it has no state that would change a model's hash.
FIT_LOG = queue.SimpleQueue()


def drain_fit_log():
    """The (model, dataset) of every fit of a `Ridge` since the last call."""
    return [FIT_LOG.get() for _ in range(FIT_LOG.qsize())]


def make_table(rows=200, classes=2, *, seed=0, shift=0.0):
    """`y` depends on `a` and `b`, and not on `c`. 0 classes is regression."""
    rng = np.random.default_rng(seed)
    a, b, c, noise = rng.standard_normal((4, rows))
    y = 2 * a + b + noise
    if classes:
        class_boundaries = np.quantile(y, np.arange(1, classes) / classes) + shift
        y = np.array(list("pqrstu"))[np.searchsorted(class_boundaries, y)]
    return pl.DataFrame({"a": a, "b": b, "c": c, "y": y})


def build_design_matrix(features):
    return np.column_stack([np.ones(features.n_rows), np.nan_to_num(features.matrix())])


@attrs.frozen(eq=False)
class LinearPredictor:
    coefficients: np.ndarray

    def predict(self, features, context):
        scores = (build_design_matrix(features)[:, :, np.newaxis] * self.coefficients).sum(axis=1)
        if scores.shape[1] == 1:
            return scores
        exponentials = np.exp(4 * (scores - scores.max(axis=1, keepdims=True)))
        return exponentials / exponentials.sum(axis=1, keepdims=True)


@attrs.frozen
class Ridge:
    """Least squares on the target, or on each class's indicator."""

    tasks = ALL_TASKS
    l2: float = 1.0

    def fit(self, data, context):
        FIT_LOG.put((self, data))
        x = build_design_matrix(data.features)
        y = np.eye(data.target.n_outputs)[data.y] if data.target.classes else data.y[:, np.newaxis]
        weighted = x.T * data.mass
        return LinearPredictor(
            np.linalg.solve(weighted @ x + self.l2 * np.eye(x.shape[1]), weighted @ y)
        )

    def complexity(self):
        return 1, -self.l2


@attrs.frozen
class SharedRidge(Ridge):
    def work_key(self):
        return "ridge"

    def predict_together(self, variants, data, queries, context):
        FIT_LOG.put((tuple(variants), data))
        predictors = [Ridge(variant.l2).fit(data, context) for variant in variants]
        return [
            [predictor.predict(query, context) for query in queries] for predictor in predictors
        ]


@attrs.frozen
class FaultyModel:
    tasks = ALL_TASKS
    fault: str = "raises"

    def fit(self, data, context):
        if self.fault == "raises":
            raise ZeroDivisionError("injected failure")
        if self.fault == "hangs":
            deadline = time.monotonic() + 60
            while not context.stop_flag[0] and time.monotonic() < deadline:
                time.sleep(0.005)
        if self.fault == "warns":
            context.map(lambda index: warn(f"Part {index} of {data.n_rows} rows is odd."), range(4))
            warnings.warn("a library's complaint", RuntimeWarning, stacklevel=1)
        coefficients = Ridge().fit(data, context).coefficients
        return LinearPredictor(coefficients * np.nan if self.fault == "nan" else coefficients)
