"""Small configurations of every registered model, and a strategy for edge-case tables."""

import datetime as dt
import warnings
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from hypothesis import strategies as st

import kodachi as kd

SMALL_PARAMS = {
    "auto": {"models": ("tree(max_depth=2, smoothing=1.0)", "tree")},
    "bagging": {"n_estimators": 4},
    "calibrated": {"model": "boosting(n_estimators=40, learning_rate=0.3)", "cv": 2},
    "conformal": {"model": "tree", "dispersion_model": "tree", "coverage": 0.5, "cv": 2},
    "ensemble": {"models": ("tree(max_depth=2)", "tree"), "cv": 2},
    "extra_trees": {"n_estimators": 6},
    "forest": {"n_estimators": 6},
    "knn": {"n_neighbors": 2},
    "mlp": {"width": 32, "depth": 2, "n_networks": 2},
    "pipeline": {"transforms": ("impute", "standardize", "drop_correlated"), "model": "tree"},
}
# The rules do not cover the behavior of a wrapped scikit-learn estimator.
WRAPPER_MODELS = {"sklearn"}
MODEL_NAMES = [name for name in kd.registry().models if name not in WRAPPER_MODELS]
TREE_MODELS = ["tree", "forest", "extra_trees", "bagging", "boosting"]


def make_small_model(name):
    return kd.model(name, **SMALL_PARAMS.get(name, {}))


def parametrize_models(names=MODEL_NAMES, tasks=("classification", "regression")):
    """Parametrize a test by each model in `names` and each of `tasks` that it supports."""
    pairs = [
        (name, task) for name in names for task in tasks if task in make_small_model(name).tasks
    ]
    return pytest.mark.parametrize(
        ("model", "task"),
        [(make_small_model(name), task) for name, task in pairs],
        ids=[f"{name}-{task}" for name, task in pairs],
    )


def call_without_warnings(function, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", kd.KodachiWarning)
        return function(*args, **kwargs)


def fit_predict_outputs(model, task, frame, query=None, **options):
    fitted = call_without_warnings(kd.fit, model, frame, "y", task=task, **options)
    return call_without_warnings(fitted.outputs, frame if query is None else query)


def _make_column(kind, levels, scale):
    """Return a column of type `kind` from the integer `levels`. Negative levels are null."""
    converters = {
        "float": lambda level: level * scale,
        "integer": lambda level: level + 2**40,
        "text": lambda level: f"level {level}",
        "boolean": lambda level: level % 2 == 0,
        "decimal": lambda level: Decimal(level) / 4,
        "date": lambda level: dt.date(2020, 1, 1) + dt.timedelta(level),
        "datetime": lambda level: dt.datetime(2020, 1, 1) + dt.timedelta(seconds=level),
        "time": lambda level: dt.time(0, level // 60, level % 60),
        "duration": lambda level: dt.timedelta(milliseconds=level),
        "constant": lambda level: 0.1,
        "empty": lambda level: None,
    }
    return pl.Series([None if level < 0 else converters[kind](level) for level in levels.tolist()])


COLUMN_KINDS = [
    "float",
    "integer",
    "text",
    "boolean",
    "decimal",
    "date",
    "datetime",
    "time",
    "duration",
    "constant",
    "empty",
]
SCALES = [1.0, 1e-300, 1e-8, 1e12, 1e300]


@st.composite
def draw_table(draw, task, kinds=COLUMN_KINDS, scales=SCALES, min_rows=4):
    """Draw a frame with ties, nulls and extreme magnitudes, whose target `y` depends on x0."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n_rows = draw(st.integers(min_rows, 60))
    columns = {}
    for index, kind in enumerate(draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=5))):
        levels = rng.integers(0, draw(st.sampled_from([2, 5, 1000])), n_rows)
        if index == 0:
            signal = levels / max(levels.max(), 1) + rng.normal(0, 0.2, n_rows)
        levels[1:][rng.random(n_rows - 1) < draw(st.sampled_from([0, 0.2, 0.9]))] = -1
        columns[f"x{index}"] = _make_column(kind, levels, draw(st.sampled_from(scales)))
    if task == "regression":
        return pl.DataFrame(columns | {"y": signal + 2})  # positive, as a GLM requires
    classes = signal.argsort().argsort() * draw(st.integers(2, 3)) // n_rows
    return pl.DataFrame(columns | {"y": [f"class {code}" for code in classes]})
