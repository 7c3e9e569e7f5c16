"""Conformance checks for a `Transform`."""

import json
from typing import Any
from unittest import SkipTest

import attrs
import numpy as np

from kodachi.arrays import Floats
from kodachi.data import Dataset, Features
from kodachi.plugins import dump, restore
from kodachi.protocols import CrossFits, Transform, Transformer, get_source_indices
from kodachi.runtime import Context
from kodachi.testing import estimator_checks
from kodachi.testing.check import is_identical, require
from kodachi.testing.estimator_checks import EstimatorAdapter

# About five standard errors of a correlation over `N_ROWS` rows.
_MAX_NOISE_CORRELATION = 0.33


class TransformAdapter(EstimatorAdapter):
    component: Transform
    uses_all_kinds = True

    def fit(self, data: Dataset, context: Context) -> Any:
        fitted = self.component.learn(data, context)
        require(
            isinstance(fitted, Transformer),
            f"`learn` returned {fitted!r}",
            "Return an object with `columns`, `sources` and `apply`",
        )
        names = [column.name for column in fitted.columns]
        require(len(set(names)) == len(names), "Two output columns share a name", "Rename one")
        require(
            len(fitted.sources) == len(names)
            and all(
                indices and set(indices) <= set(range(data.features.n_columns))
                for indices in get_source_indices(fitted)
            ),
            f"`sources` is {fitted.sources!r}",
            "For each of `columns`, give the index of the input column that it derives from",
        )
        return fitted

    def compute_outputs(self, fitted: Any, data: Dataset, context: Context) -> Floats:
        result = fitted.apply(data.features, context)
        require(
            isinstance(result, Features)
            and (result.columns, result.n_rows) == (tuple(fitted.columns), data.n_rows),
            "`apply` does not return the declared `columns` for every row",
            "Return `Features(self.columns, values)`",
        )
        matrix: Floats = result.matrix()
        return matrix

    def save_and_load(self, fitted: Any, data: Dataset) -> Any:
        state = dump(fitted)
        json_state = attrs.evolve(state, data=json.loads(json.dumps(dict(state.data))))
        return restore(json_state, data.schema, Transformer)


def check_cross_fitting(estimator: EstimatorAdapter) -> None:
    transform, context = estimator.component, Context(threads=1)
    if not isinstance(transform, CrossFits):
        raise SkipTest("The transform does not implement the optional CrossFits protocol.")
    for case in estimator.cases:
        fitted, _ = transform.learn_and_apply(case.data, context)
        require(
            is_identical(estimator.compute_outputs(fitted, case.query, context), case.outputs),
            "`learn_and_apply` and `learn` return different transformers",
            "Fit the transformer on all rows, with the same random numbers, in both",
        )
        shuffled = attrs.evolve(case.data, y=np.random.default_rng(0).permutation(case.data.y))
        fitted, features = transform.learn_and_apply(shuffled, context)
        require(
            (features.columns, features.n_rows) == (tuple(fitted.columns), shuffled.n_rows),
            "`learn_and_apply` does not return the declared `columns` for every row",
            "Return the transformer and `Features(transformer.columns, values)`",
        )
        for column, values in zip(features.columns, features.matrix().T, strict=True):
            is_missing = np.isnan(values)
            filled = np.where(is_missing, values[~is_missing].sum() / (~is_missing).sum(), values)
            require(
                not abs(np.corrcoef(filled, shuffled.y)[0, 1]) > _MAX_NOISE_CORRELATION,
                f"The training values of {column.name!r} predict a shuffled target",
                "Compute each row's value from a fit that excludes that row",
            )


CHECKS = {**estimator_checks.CHECKS, "cross_fitting": check_cross_fitting}
