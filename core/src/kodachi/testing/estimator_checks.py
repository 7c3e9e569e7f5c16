"""Checks shared by estimators: models and transforms."""

import abc
import functools
import pickle
from collections.abc import Collection
from contextlib import suppress
from typing import Any, ClassVar
from unittest import SkipTest

import attrs
import numpy as np

from kodachi.arrays import Floats
from kodachi.data import Column, Dataset, Features
from kodachi.errors import DataError, ExportError, ModelFileError, SettingError
from kodachi.fitting.fit import get_auxiliary_columns
from kodachi.graph import evaluate_expression, make_inputs, sort_topologically
from kodachi.plugins import dump
from kodachi.protocols import Savable, build_graph
from kodachi.runtime import Context
from kodachi.runtime.worker import serialize_payload
from kodachi.testing.check import fail, is_close, is_identical, require
from kodachi.testing.datasets import PROBLEMS, Problem, make_dataset

_PARALLEL_FIT_ROWS = 6_000


@attrs.frozen(eq=False)
class FitCase:
    """A problem, the object fitted on `data`, and its `outputs` for `query`."""

    problem: Problem
    data: Dataset
    query: Dataset
    fitted: Any
    outputs: Floats


class EstimatorAdapter(abc.ABC):
    """A common interface to a model or a transform, for the checks."""

    uses_all_kinds: ClassVar[bool] = False
    """Whether every check, and not only `check_column_kinds`, has a column of each kind."""

    def __init__(self, component: Any) -> None:
        self.component = component

    @abc.abstractmethod
    def fit(self, data: Dataset, context: Context) -> Any: ...

    @abc.abstractmethod
    def compute_outputs(self, fitted: Any, data: Dataset, context: Context) -> Floats:
        """Return the validated predictions or transformed features of `data`, as a 2-D array."""

    @abc.abstractmethod
    def save_and_load(self, fitted: Any, data: Dataset) -> Any:
        """Return `fitted` after a serialization round trip."""

    @property
    def problems(self) -> Collection[Problem]:
        return PROBLEMS

    def make_dataset(self, problem: Problem, **options: Any) -> Dataset:
        options.setdefault("all_kinds", self.uses_all_kinds)
        return make_dataset(problem, get_auxiliary_columns(self.component), **options)

    def fit_apply(self, data: Dataset, query: Dataset, seed: int = 0, threads: int = 1) -> Floats:
        context = Context(seed, threads)
        return self.compute_outputs(self.fit(data, context), query, context)

    @functools.cached_property
    def cases(self) -> list[FitCase]:
        """One fit per problem, except problems that the component rejects, such as 3 classes."""
        cases, rejections = [], []
        for problem in self.problems:
            data, query = self.make_dataset(problem), self.make_dataset(problem, seed=1)
            try:
                fitted = self.fit(data, Context(threads=1))
            except (DataError, SettingError) as rejection:
                rejections.append(rejection)
                continue
            outputs = self.compute_outputs(fitted, query, Context(threads=1)).copy()
            cases.append(FitCase(problem, data, query, fitted, outputs))
        if not cases:
            raise rejections[0]
        return cases


def check_outputs_not_aliased(estimator: EstimatorAdapter) -> None:
    for case in estimator.cases:
        with suppress(ValueError):
            estimator.compute_outputs(case.fitted, case.query, Context())[:] = -1
        require(
            is_identical(
                estimator.compute_outputs(case.fitted, case.query, Context()), case.outputs
            ),
            "Writing to a returned array changes the result of the next call",
            "Return a new array, and do not mutate the fitted state",
        )


def check_input_unchanged(estimator: EstimatorAdapter) -> None:
    for case in estimator.cases:
        data = estimator.make_dataset(case.problem)
        before = _take_snapshot(estimator.component, data)
        estimator.fit_apply(data, data)
        require(
            _take_snapshot(estimator.component, data) == before,
            "Fitting mutates the input data or the component's parameters",
            "Other fits share both. Work on a copy, and keep fitted state in the returned object",
        )


def _take_snapshot(component: object, data: Dataset) -> tuple[object, ...]:
    arrays = (data.features.matrix(), data.y, data.mass)
    attributes = {name: id(value) for name, value in getattr(component, "__dict__", {}).items()}
    return repr(component), attributes, [array.tobytes() for array in arrays]


def check_seed_determinism(estimator: EstimatorAdapter) -> None:
    for case in estimator.cases:
        require(
            is_identical(estimator.fit_apply(case.data, case.query), case.outputs),
            "Two fits with the same seed differ",
            "Take random numbers only from `context.rng()` or `context.child(index)`",
        )


def check_thread_determinism(estimator: EstimatorAdapter) -> None:
    case = estimator.cases[-1]
    data = estimator.make_dataset(case.problem, n_rows=_PARALLEL_FIT_ROWS)
    require(
        is_identical(*(estimator.fit_apply(data, case.query, threads=count) for count in (1, 3))),
        "Results with 1 and 3 threads are not bit-identical",
        "Parallelize with `context.map_blocks`, whose blocks are fixed, and reduce in order",
    )


def check_row_independence(estimator: EstimatorAdapter) -> None:
    for case in estimator.cases:
        for rows in (np.arange(case.query.n_rows)[::-5], np.array([3])):
            require(
                is_close(
                    estimator.compute_outputs(case.fitted, case.query.take(rows), Context()),
                    case.outputs[rows],
                ),
                "A row's result depends on the other rows in the batch",
                "Compute every statistic from the training rows, never from the query rows",
            )


def check_zero_count_rows(estimator: EstimatorAdapter) -> None:
    for case in estimator.cases:
        counts = np.random.default_rng(0).integers(0, 3, case.data.n_rows, np.int32)
        results = [
            estimator.fit_apply(
                attrs.evolve(
                    case.data, counts=counts, y=np.where(counts, case.data.y, replacement)
                ),
                case.query,
            )
            for replacement in (case.data.y.min(), case.data.y.max())
        ]
        require(
            is_close(*results),
            "Rows with a count of 0 affect the fit, which leaks into out-of-bag scores",
            "Start from `data.drawn()`, or weight each row by `data.mass`",
        )


def check_degenerate_data(estimator: EstimatorAdapter) -> None:
    for case in estimator.cases:
        data, query = _add_degenerate_columns(case.data), _add_degenerate_columns(case.query)
        if case.problem.n_classes > 2:
            data = data.take(np.flatnonzero(data.y != 1))
        is_missing = np.random.default_rng(0).random((query.features.n_columns, query.n_rows)) < 0.3
        masked = Features(
            query.features.columns, np.where(is_missing, np.nan, query.features.matrix().T)
        )
        try:
            estimator.fit_apply(data, attrs.evolve(query, features=masked))
        except Exception as error:
            error.add_note(
                "The data had a constant column, an empty column, missing values unseen in "
                "training and, with 3 classes, a class without rows. Handle each case."
            )
            raise


def _add_degenerate_columns(data: Dataset) -> Dataset:
    columns = (*data.features.columns, Column("constant"), Column("void", "empty"))
    degenerate = np.full(data.n_rows, 0.1), np.full(data.n_rows, np.nan)
    values = [*data.features.matrix().T, *degenerate]
    features = Features(columns, values, raw_columns=data.features.raw_columns)
    return attrs.evolve(data, features=features)


def check_column_kinds(estimator: EstimatorAdapter) -> None:
    problem = estimator.cases[0].problem
    data, query = (estimator.make_dataset(problem, seed=seed, all_kinds=True) for seed in (0, 1))
    try:
        estimator.fit_apply(data, query)
    except Exception as error:
        error.add_note(
            "The data had Boolean, date, datetime, time, duration, text, identifier and empty "
            "columns. Handle each `Column.kind`, or ignore those that do not apply."
        )
        raise


def check_pickle_round_trip(estimator: EstimatorAdapter) -> None:
    case = estimator.cases[0]
    try:
        fitted = pickle.loads(serialize_payload(case.fitted))
    except (TypeError, pickle.PicklingError) as error:
        fail(f"The fitted object cannot be pickled: {error}", "Keep only data in it")
    require(
        is_identical(estimator.compute_outputs(fitted, case.query, Context()), case.outputs),
        "The fitted object's results change after pickling, which a cluster requires",
        "Pickle all of its state, and no memory address",
    )


def check_save_round_trip(estimator: EstimatorAdapter) -> None:
    for case in _get_savable_cases(estimator):
        loaded = estimator.save_and_load(case.fitted, case.data)
        require(
            is_identical(estimator.compute_outputs(loaded, case.query, Context()), case.outputs),
            "The results change after saving and loading",
            "Write all fitted state in `to_state`, at full precision, and read it in `from_state`",
        )


def check_corrupt_state_rejected(estimator: EstimatorAdapter) -> None:
    case = _get_savable_cases(estimator)[0]
    state = dump(case.fitted)
    for name, array in state.arrays.items():
        corrupt = attrs.evolve(state, arrays={**state.arrays, name: np.stack([array, array])})
        try:
            type(case.fitted).from_state(corrupt, case.data.schema)
        except ModelFileError:
            continue
        fail(
            f"`from_state` accepts an array {name!r} of the wrong shape",
            "A file may be corrupt: read each array with `state.array(name, dtype, *shape)`",
        )


def check_export_graph(estimator: EstimatorAdapter) -> None:
    for case in estimator.cases:
        features = case.query.features
        try:
            graph = build_graph(case.fitted, make_inputs(features.n_columns), features.columns)
        except ExportError as error:
            raise SkipTest(str(error)) from None
        outputs = evaluate_expression(graph, features.matrix())
        is_inexact = any(node.operator == "inexact" for node in sort_topologically([graph]))
        tolerance = 1e-5 if is_inexact else 1e-9
        require(
            outputs.shape == case.outputs.shape
            and np.allclose(outputs, case.outputs, tolerance, tolerance, equal_nan=True),
            f"`to_graph` describes other outputs than the fitted object's own ({case.problem})",
            "Use the same formula, for missing values too, and return one column per output",
        )


def _get_savable_cases(estimator: EstimatorAdapter) -> list[FitCase]:
    if not isinstance(estimator.cases[0].fitted, Savable):
        raise SkipTest("The fitted object is not `kodachi.Savable`, so it cannot be saved.")
    return estimator.cases


CHECKS = {
    "outputs": check_outputs_not_aliased,
    "keeps_input": check_input_unchanged,
    "repeatable": check_seed_determinism,
    "threads": check_thread_determinism,
    "rows_apart": check_row_independence,
    "undrawn_rows": check_zero_count_rows,
    "awkward_data": check_degenerate_data,
    "column_types": check_column_kinds,
    "travels": check_pickle_round_trip,
    "saving": check_save_round_trip,
    "damaged_file": check_corrupt_state_rejected,
    "export": check_export_graph,
}
