"""The selected model and its test scores, which `Study.finalize` returns."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import polars as pl

from kodachi.data import build_frame
from kodachi.errors import capture_warnings
from kodachi.fitting.fitted_model import Fitted
from kodachi.fitting.outputs import BOUND_NAMES
from kodachi.inspection import partial_dependence, permutation_importance
from kodachi.inspection.perturbation import check_count, subsample_rows
from kodachi.model_selection.candidates import ComponentCache, MetricLike, resolve_metrics
from kodachi.model_selection.cross_validation import TrainingSet
from kodachi.model_selection.data_checks import Finding
from kodachi.model_selection.holdout import build_holdout_outcomes
from kodachi.model_selection.leaderboard import Board
from kodachi.model_selection.records import (
    HoldoutEvaluation,
    HoldoutPredictions,
    Threshold,
    build_score_frame,
)
from kodachi.model_selection.subgroups import score_subgroups
from kodachi.protocols import Metric, Model, Outcomes
from kodachi.resampling import Holdout
from kodachi.runtime import Context
from kodachi.text import format_summary

# The only upward import in core: `final.report()` is the natural call for a report.
lazy from kodachi.reporting import render_final_html, write_report

_IMPORTANCE_VALIDATION_FRACTION = 0.25
# Permutation importance predicts every row once per column, so wide tables use fewer rows.
_IMPORTANCE_CELL_BUDGET = 40_000
_MIN_IMPORTANCE_ROWS = 300
_MAX_IMPORTANCE_COLUMNS = 100
_MIN_MINORITY_ROWS = 500


@attrs.frozen(eq=False, slots=False, repr=False, kw_only=True)
class Final:
    """The final result: a model refitted on the whole training set, and its test scores.

    `Study.finalize` creates it.

    Args:
        opening: The test set evaluation of this model.
        openings: All of the study's test set evaluations. Each after the first has a `reason`.
        board: The leaderboard from which the model was selected, if any.
        training: The training `rows`, with their `roles`, `target`, `folds` and `seed`.
        procedure: A one-sentence description of the split.
        predictions: The targets and predictions of the test set.
        load_model: Returns the unfitted model.
        load_fitted: Returns the fitted model.
        load_metric: Returns the metric that ranked the candidates.
        load_test_column: Returns a column of the test set by name, aligned with `outcomes`.
        data_name: The name of the data file, or the study's `source` if that is a string.
        refit_model: Fits the model on all rows, and attaches the given test scores.

    Examples:
        >>> final = kd.Study(penguins, "sex").finalize("logistic", metric="accuracy")
        >>> final.scores.columns
        ['metric', 'value', 'low', 'high', 'baseline', 'method', 'reason']
        >>> len(final.fitted.predict(penguins))
        333
    """

    opening: HoldoutEvaluation
    openings: tuple[HoldoutEvaluation, ...]
    board: Board | None
    training: TrainingSet
    procedure: str
    _predictions: HoldoutPredictions
    _load_model: Callable[[], Model[Any]]
    _load_fitted: Callable[[], Fitted[Any]]
    _load_metric: Callable[[], Metric]
    load_test_column: Callable[[str], pl.Series]
    data_name: str | None
    _refit_model: Callable[[pl.DataFrame], Fitted[Any]]

    @property
    def name(self) -> str:
        """The model's name, as the leaderboard shows it."""
        return self.opening.model.name

    @property
    def model(self) -> Model[Any]:
        """The unfitted model, which holds the selected hyperparameters."""
        return self._load_model()

    @property
    def metric(self) -> Metric:
        """The metric that ranked the candidates, or without a leaderboard the first of `scores`."""
        return self._load_metric()

    @functools.cached_property
    def fitted(self) -> Fitted[Any]:
        """The model fitted on the whole training set, with its decision threshold."""
        return self._load_fitted()

    @functools.cached_property
    def scores(self) -> pl.DataFrame:
        """The test scores, one row per `metric`.

        `low` and `high` bound the 95% confidence interval of `value`. `method` names the interval's
        method, or `reason` explains its absence. `baseline` is the baseline's test score. A model
        with prediction intervals also has the metrics `coverage` and `mean_width`.
        """
        return build_score_frame(self.opening.scores)

    @property
    def threshold(self) -> Threshold | None:
        """The decision threshold, if one was requested."""
        return self.opening.threshold

    @property
    def outcomes(self) -> Outcomes:
        """The test targets with the predicted probabilities or values, for curves and residuals."""
        return build_holdout_outcomes(self.opening, self._predictions)

    @property
    def decisions(self) -> Outcomes:
        """The test targets with the predicted labels, for a confusion matrix."""
        return build_holdout_outcomes(self.opening, self._predictions, "labels")

    @property
    def bounds(self) -> pl.DataFrame | None:
        """The test rows' prediction intervals, if any, in the columns `lower` and `upper`."""
        bounds = self._predictions.bounds
        return None if bounds is None else build_frame(bounds.T, BOUND_NAMES)

    @property
    def findings(self) -> tuple[Finding, ...]:
        """ID-like columns, target leakage and duplicate rows in the training set."""
        return self.training.findings

    @property
    def notes(self) -> tuple[str, ...]:
        """The reason for each repeated test set evaluation, and this evaluation's warnings."""
        reevaluation_notes = [
            f"The test set was evaluated again on {evaluation.time.partition('T')[0]}, "
            f"for {evaluation.model.name}: {evaluation.reason}"
            for evaluation in self.openings[1:]
        ]
        return (*reevaluation_notes, *self.opening.notes)

    def refit(self) -> Fitted[Any]:
        """Return the model fitted on all rows, including the test set.

        It keeps the threshold, the out-of-fold errors that calibrate its prediction intervals, and
        `scores`, as its `test_scores`. It replaces the model file of a run directory, but not
        `fitted`.
        """
        return self._refit_model(self.scores)

    def score_subgroups(
        self, by: str | Sequence[str], metric: MetricLike | Sequence[MetricLike] | None = None
    ) -> pl.DataFrame:
        """Return the test scores by subgroup: the keys, `rows`, and the columns of `scores`.

        Args:
            by: The columns whose values define the subgroups.
            metric: One or several metrics. Defaults to the one that ranked the candidates.
        """
        keys = {name: self.load_test_column(name) for name in ([by] if isinstance(by, str) else by)}
        metrics = resolve_metrics(ComponentCache(), metric or self.metric, self.training.target)
        context = Context(self.training.seed)
        return score_subgroups(self.opening, self._predictions, keys, metrics, context, "rows")

    def importance(
        self,
        metric: Metric | str | None = None,
        *,
        repeats: int = 3,
        max_fit_rows: int | None = None,
    ) -> pl.DataFrame:
        """Return the permutation importance of each feature, without using the test set.

        The model is refitted on 75% of the training set and scored on the other 25%. Of more
        than 100 features, the 100 that matter most are returned.

        Args:
            metric: The metric or its name. The default is that of `permutation_importance`.
            repeats: The number of permutations per feature.
            max_fit_rows: Refit on a random sample of this size, or larger if a class is rare.
        """
        model, training = self.model, self.training
        resampler = Holdout(_IMPORTANCE_VALIDATION_FRACTION)
        (fold,) = resampler.split(training.row_metadata, training.seed)
        context = Context(training.seed)
        if max_fit_rows is not None:
            check_count("max_fit_rows", max_fit_rows, 1)
            max_fit_rows = max(max_fit_rows, training.count_rows_for_minority(_MIN_MINORITY_ROWS))
        rows = subsample_rows(training.rows[fold.train], max_fit_rows, context)
        subset = attrs.evolve(training, rows=rows, folds=())
        # The comparison and the final refit have already reported these warnings.
        with capture_warnings(include_third_party=True):
            fitted, data = context.run_interruptibly(lambda: subset.fit_model(model, None, context))
            row_budget = _IMPORTANCE_CELL_BUDGET // data.features.n_columns
            return permutation_importance(
                fitted,
                training.rows[fold.held_out],
                metric,
                weight=training.roles.weight,
                repeats=repeats,
                max_rows=max(_MIN_IMPORTANCE_ROWS, row_budget),
                max_columns=_MAX_IMPORTANCE_COLUMNS,
                seed=training.seed,
            )

    def partial_dependence(self, column: str) -> pl.DataFrame:
        """Return the mean prediction over the training set for each value of one feature.

        Args:
            column: The feature's name.
        """
        weight = self.training.roles.weight
        return partial_dependence(self.fitted, self.training.rows, column, weight=weight)

    def report(
        self, path: str | os.PathLike[str], *, by: str | Sequence[str] | None = None
    ) -> None:
        """Write a self-contained HTML report.

        Args:
            path: The output file.
            by: The columns to show subgroups for, one at a time. Defaults to the most important
                features that have few distinct values.
        """
        write_report(self, path, [by] if isinstance(by, str) else by)

    def _repr_html_(self) -> str:
        return render_final_html(self)

    def __repr__(self) -> str:
        heading = f"{self.name} on {len(self._predictions.truth):,} test rows, with 95% intervals"
        thresholds = [self.threshold] if self.threshold else []
        return format_summary(heading, self.scores, (*thresholds, *self.findings, *self.notes))
