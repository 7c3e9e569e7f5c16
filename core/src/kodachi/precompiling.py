"""Fills the compile cache by running every registered component on generated tables."""

import functools
import io
import itertools
import multiprocessing
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from kodachi.data import Task
from kodachi.errors import DataError, ModelFileError, SettingError, capture_warnings
from kodachi.fitting.factories import pipeline
from kodachi.fitting.fit import fit
from kodachi.fitting.fitted_model import Fitted, load
from kodachi.model_selection import Study
from kodachi.plugins import configure, registry
from kodachi.plugins.catalog import Catalog
from kodachi.protocols import Model
from kodachi.runtime import Context
from kodachi.runtime.worker import serialize_payload, worker_initializers
from kodachi.scoring import score
from kodachi.settings import get_params, replace_params

_TARGET = "target"
_NESTED_MODEL_ROWS, _SMALL_TABLE_ROWS, _LARGE_TABLE_ROWS = 100, 300, 70_000
# Enough rows and trees for vectorized prediction.
_BATCH_ROWS, _VECTORIZED_ENSEMBLE_SIZE = 3_000, 10
# Lowering these makes a fit quick without changing its kernels.
_COST_PARAMETERS = ("n_estimators", "epochs", "max_iter", "n_neighbors")
# A model with one of these mostly runs the kernels of other models.
_NESTED_MODEL_PARAMETERS = ("model", "models")
# The parameter through which a model receives a component of each catalog.
_PARAMETER_BY_CATALOG = {"impurities": "impurity", "splitters": "splitter", "losses": "loss"}


class _Problem(NamedTuple):
    task: Task
    n_classes: int = 0


# Tree kernels are specialized for the class count, so larger counts compile on first use.
_PROBLEMS = (_Problem("classification", 3), _Problem("classification", 2), _Problem("regression"))


class Step(NamedTuple):
    """A unit of work for one process."""

    label: str
    function: Callable[[Any], None]
    argument: object


def list_steps() -> list[Step]:
    """Return the steps, ordered so that concurrent ones rarely need the same kernels."""
    components = registry()
    steps, late_steps = [], []
    for plugin in components.origins:
        names = components.list_components(plugin).get("models", [])
        models = [model for name in names if (model := _make_default(components.models, name))]
        nested = [model for model in models if _select_params(model, _NESTED_MODEL_PARAMETERS)]
        if plain := [model for model in models if model not in nested]:
            steps.append(Step(f"the models of {plugin}", _run_models, plain))
        late_steps += [Step(type(model).__name__, _run_nested_model, model) for model in nested]
    steps.append(Step("the metrics", _run_metrics, list(components.metrics)))
    steps.append(Step("the transforms", _run_transforms, list(components.transforms)))
    for catalog, parameter in _PARAMETER_BY_CATALOG.items():
        for name in components.catalogs[catalog]:
            steps.append(Step(f"{parameter} {name!r}", _run_variants, {parameter: name}))
    steps += [Step("the default comparison", _run_study, problem) for problem in _PROBLEMS]
    return steps + late_steps


def run_steps(steps: Sequence[Step], context: Context) -> list[str]:
    """Run `steps` in `context.threads` processes, and return a message for each that failed.

    Threads would not help, since Numba compiles under a global lock.
    """
    pool = ProcessPoolExecutor(
        min(context.threads, len(steps)),
        multiprocessing.get_context("spawn"),
        _initialize_process,
        (registry().blocked, serialize_payload(list(worker_initializers.values()))),
    )
    failures = []
    try:
        labels = {pool.submit(_run_step, serialize_payload(step)): step.label for step in steps}
        with context.progress("Compiling", len(steps)) as advance:
            for future in as_completed(labels):
                if error := future.exception():
                    failures.append(f"{labels[future]}: {error!r}")
                advance(1)
    except KeyboardInterrupt:
        pool.terminate_workers()  # they would otherwise run the remaining steps
        raise
    pool.shutdown()
    return failures


def _initialize_process(blocked_plugins: Sequence[str], initializers: bytes) -> None:
    # Some kernels run only on several threads.
    os.environ.update(KODACHI_PACKAGED_KERNELS="0", KODACHI_THREADS="2")
    sys.stderr = io.StringIO()  # only the parent process displays progress
    configure(block=blocked_plugins)
    for initialize in pickle.loads(initializers):
        initialize()


def _run_step(payload: bytes) -> None:
    step: Step = pickle.loads(payload)
    with capture_warnings(include_third_party=True):
        step.function(step.argument)


@functools.cache
def _generate_tables(
    problem: _Problem, n_rows: int = _SMALL_TABLE_ROWS
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return a table with every column type and missing values, and one of complete numbers."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(3, n_rows))
    signal = numbers[0] + numbers[1] * numbers[2] + rng.normal(size=n_rows) / 2
    ranks = signal.argsort().argsort()
    target = ranks * problem.n_classes // n_rows if problem.n_classes else np.exp(signal / 2)
    numeric = pl.DataFrame({"a": numbers[0], "b": numbers[1], "c": numbers[2], _TARGET: target})
    words = [f"word{index}" for index in range(40)]
    offsets = pl.Series(rng.integers(0, 10**14, n_rows))
    mixed = numeric.with_columns(
        incomplete=pl.Series(np.where(rng.random(n_rows) < 0.1, np.nan, signal)),
        integer=rng.integers(0, 10, n_rows),
        boolean=numbers[1] > 0,
        category=pl.Series(rng.choice(words[:3], n_rows)).scatter([0, 1], None),
        large_category=rng.choice(words, n_rows),
        text=pl.Series(" ".join(row) for row in rng.choice(words, (n_rows, 8))),
        date=pl.Series(rng.integers(0, 10**4, n_rows)).cast(pl.Date),
        timestamp=offsets.cast(pl.Datetime),
        duration=offsets.shuffle(0).cast(pl.Duration),
        time=(offsets.shuffle(1) // 2).cast(pl.Time),
    )
    return mixed, numeric


def _make_default[ComponentT](catalog: Catalog[ComponentT], name: str) -> ComponentT | None:
    with suppress(SettingError):  # it has a required parameter
        return catalog.make(name)
    return None


def _select_params(model: Model[Any], names: Iterable[str]) -> list[str]:
    return [name for name in names if name in get_params(model)]


def _reduce_cost(model: Model[Any], value: int = 2) -> Model[Any]:
    return replace_params(model, dict.fromkeys(_select_params(model, _COST_PARAMETERS), value))


def _list_problems(model: Model[Any]) -> list[_Problem]:
    return [problem for problem in _PROBLEMS if problem.task in model.tasks]


def _fit_and_predict(model: Model[Any], table: pl.DataFrame, problem: _Problem) -> None:
    """Call a model as a user would, before and after saving it."""
    instances = [fit(model, table, _TARGET, task=problem.task)]
    with tempfile.TemporaryDirectory() as directory, suppress(ModelFileError):
        instances[0].save(Path(directory, "model.kodachi"))
        instances.append(load(Path(directory, "model.kodachi")))
    for fitted in instances:
        fitted.predict(table.head(2))
        fitted.predict(table)
        fitted.predict(table.sample(_BATCH_ROWS, with_replacement=True, seed=0))
        fitted.predict_row(table.row(0, named=True))
        fitted.explain(table.head(1))


def _run_models(models: Sequence[Model[Any]]) -> None:
    for model in models:
        problems = _list_problems(model)
        fit(model, _generate_tables(problems[0])[0], _TARGET, task=problems[0].task)
        for problem in problems:
            for table in _generate_tables(problem):
                _fit_and_predict(_reduce_cost(model, _VECTORIZED_ENSEMBLE_SIZE), table, problem)
        if _select_params(model, _COST_PARAMETERS):  # some kernels run only on a large table
            problem = problems[-1]
            for table in _generate_tables(problem, _LARGE_TABLE_ROWS):
                features = table.drop("text", strict=False)
                fitted = fit(_reduce_cost(model), features, _TARGET, task=problem.task)
                fitted.predict(features.head(_BATCH_ROWS))


def _run_nested_model(model: Model[Any]) -> None:
    for problem in _list_problems(model):
        table = _generate_tables(problem)[1].head(_NESTED_MODEL_ROWS)
        fit(model, table, _TARGET, task=problem.task).predict(table)


def _run_variants(params: Mapping[str, str]) -> None:
    """Fit each model that has the parameters in `params`."""
    for name in registry().models:
        if (model := _make_default(registry().models, name)) and _select_params(model, params):
            for problem in _list_problems(model):
                with suppress(SettingError, DataError):  # the value does not suit the problem
                    variant = replace_params(_reduce_cost(model), params)
                    fit(variant, _generate_tables(problem)[0], _TARGET, task=problem.task)


def _run_transforms(names: Sequence[str]) -> None:
    for name, problem in itertools.product(names, _PROBLEMS):
        if transform := _make_default(registry().transforms, name):
            with suppress(SettingError, DataError):  # it does not suit the problem
                model = pipeline(transform, "baseline")
                _fit_and_predict(model, _generate_tables(problem)[0], problem)


def _run_metrics(names: Sequence[str]) -> None:
    for problem in _PROBLEMS:
        table = _generate_tables(problem)[1]
        fitted: Fitted[Any] = fit("baseline", table, _TARGET, task=problem.task)
        prediction = fitted.predict_proba(table) if problem.n_classes else fitted.predict(table)
        for name, weight in itertools.product(names, (None, table["a"].abs())):
            with suppress(SettingError, DataError):  # the metric does not support the task
                score(name, table[_TARGET], prediction, weight=weight)


def _run_study(problem: _Problem) -> None:
    study = Study(_generate_tables(problem)[0], _TARGET, task=problem.task, cv=2)
    study.finalize(study.compare().best()).importance(repeats=1)
