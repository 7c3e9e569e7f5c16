"""The leaderboard that `Study.compare` returns."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import attrs
import polars as pl

from kodachi.errors import SettingError, StudyError, format_unknown_name
from kodachi.html import render_notebook_cell
from kodachi.model_selection.candidates import (
    ComponentCache,
    KeyedComponent,
    ModelLike,
    make_complexity_key,
)
from kodachi.model_selection.cross_validation import TrainingSet, cross_validate
from kodachi.model_selection.data_checks import Finding
from kodachi.model_selection.ranking import is_ranked, list_ties
from kodachi.model_selection.records import LeaderboardEntry, Ranking, Threshold
from kodachi.model_selection.run_store import RunStore
from kodachi.model_selection.thresholds import OutOfFoldPredictions, ThresholdRule
from kodachi.plugins import registry
from kodachi.protocols import Better, Model, Outcomes
from kodachi.text import format_summary


@attrs.frozen(eq=False, slots=False, repr=False)
class Board:
    """The leaderboard: candidates sorted by validation score, best first.

    `Study.compare` creates it.

    Args:
        ranking: The scores and notes.
        training: The training set and its folds.
        store: The storage that holds the out-of-fold predictions.
        components: The study's models and metrics.

    Examples:
        >>> board = kd.Study(penguins, "sex", cv=2).compare(["logistic"])
        >>> board.table["model"].to_list()
        ['logistic', 'baseline']
        >>> board.best() == kd.model("logistic")
        True
    """

    _ranking: Ranking
    _training: TrainingSet
    _store: RunStore
    _components: ComponentCache

    @functools.cached_property
    def table(self) -> pl.DataFrame:
        """One row per candidate. The columns from `mean` to `tied` are for the primary metric.

        If a race stopped any candidate, `stopped_after` has the number of folds that it ran.
        """
        entries = self._ranking.entries
        mean_columns = [
            _to_float_series(
                entry.mean_scores[i] if entry.mean_scores else None for entry in entries
            )
            for i in range(len(self.metrics))
        ]
        table = pl.DataFrame(
            {
                "model": [entry.model.name for entry in entries],
                "mean": mean_columns[0],
                "std_error": _to_float_series(entry.std_error for entry in entries),
                "train": _to_float_series(entry.train_score for entry in entries),
                "gap": _to_float_series(entry.gap for entry in entries),
                "gap_low": _to_float_series(entry.gap_low for entry in entries),
                "gap_high": _to_float_series(entry.gap_high for entry in entries),
                "tied": pl.Series(list_ties(entries, self.better), dtype=pl.Boolean),
                **dict(zip(self.metrics[1:], mean_columns[1:], strict=True)),
                "seconds": _to_float_series(entry.seconds for entry in entries),
                "error": pl.Series([entry.error for entry in entries], dtype=pl.String),
            }
        )
        stopped_after = [entry.stopped_after for entry in entries]
        return (
            table.with_columns(stopped_after=pl.Series(stopped_after))
            if any(stopped_after)
            else table
        )

    @property
    def summary(self) -> pl.DataFrame:
        """`table` as it is displayed, without the columns that `tied` and `notes` summarize."""
        return self.table.drop("gap_low", "gap_high", "error")

    @property
    def heading(self) -> str:
        """The table's caption: the primary metric and its direction."""
        return f"{self.metric} on held-out training rows ({self.better} is better)"

    @property
    def fold_scores(self) -> pl.DataFrame:
        """The primary metric per fold, in the columns `model`, `fold` and `score`."""
        rows = [
            (entry.model.name, fold_number, score)
            for entry in self._ranking.entries
            for fold_number, score in enumerate(entry.fold_scores, 1)
        ]
        return pl.DataFrame(rows, {"model": str, "fold": int, "score": float}, orient="row")

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of all metrics."""
        return tuple(metric.name for metric in self._ranking.metrics)

    @property
    def metric(self) -> str:
        """The name of the primary metric, which determines the ranking."""
        return self.metrics[0]

    @property
    def better(self) -> Better:
        """The direction of the primary metric: "higher" or "lower"."""
        return self._ranking.better

    @property
    def notes(self) -> tuple[str, ...]:
        """Messages about ties, the baseline, grid boundaries, errors and warnings."""
        return self._ranking.notes

    @property
    def findings(self) -> tuple[Finding, ...]:
        """ID-like columns, target leakage and duplicate rows in the training set."""
        return self._training.findings

    @property
    def simplicity(self) -> tuple[str, ...]:
        """The names of the ranked candidates, in ascending order of complexity."""
        return tuple(entry.model.name for entry in self._sort_by_complexity())

    def best(self, *, simplest: bool = False) -> Model[Any]:
        """Return the unfitted model with the best mean score.

        Args:
            simplest: Whether to apply the one-standard-error rule, which selects the simplest
                model within one standard error of the best.

        Raises:
            StudyError: Every candidate except the baseline failed.
        """
        entries = self._ranking.entries
        failed = [entry for entry in entries if entry.error]
        if failed and sum(not (entry.error or entry.stopped_after) for entry in entries) == 1:
            raise StudyError(
                "Only the baseline finished, so there is no model to select. "
                f"{failed[0].model.name}: {failed[0].error}"
            )
        selected = entries[0]
        if simplest and selected.std_error and not math.isnan(margin := selected.std_error):
            selected = next(e for e in self._sort_by_complexity() if (e.gap or 0) <= margin)
        return self.model(selected.model.name)

    def model(self, name: str) -> Model[Any]:
        """Return the unfitted model of one candidate.

        Args:
            name: A value of the `model` column, or that candidate's spec.
        """
        return self._components.load_component(registry().models, self._find_entry(name).model)

    def out_of_fold(self, model: ModelLike | None = None) -> pl.DataFrame:
        """Return a candidate's out-of-fold predictions. A stopped one runs its remaining folds.

        Args:
            model: The candidate or its name on the leaderboard. Defaults to the best.

        Returns:
            The columns `row` (an index into `study.train`), `fold`, `truth` and `prediction`, and
            one probability column per class.
        """
        return self._load_predictions(model).to_frame()

    def outcomes(self, model: ModelLike | None = None) -> Outcomes:
        """Return out-of-fold probabilities or values, as input for `kodachi.scoring`'s curves.

        Args:
            model: The candidate or its name on the leaderboard. Defaults to the best.
        """
        return self._load_predictions(model).build_outcomes()

    def thresholds(self, model: ModelLike | None = None) -> pl.DataFrame:
        """Return a candidate's out-of-fold precision-recall curve.

        Args:
            model: The candidate or its name on the leaderboard. Defaults to the best.

        Returns:
            The columns `threshold`, `precision`, `recall`, `false_alarms` (false positives) and
            `misses` (false negatives).
        """
        return self._load_predictions(model).build_threshold_curve().to_frame()

    def threshold(self, rule: ThresholdRule | float, model: ModelLike | None = None) -> Threshold:
        """Return the threshold that `Study.finalize` would use, with its out-of-fold statistics.

        Args:
            rule: A threshold rule, such as `RecallAtLeast(0.9)`, or a fixed probability.
            model: The candidate or its name on the leaderboard. Defaults to the best.
        """
        return self._load_predictions(model).resolve_threshold(rule)

    def _repr_html_(self) -> str:
        return render_notebook_cell(self.heading, self.summary, (*self.findings, *self.notes))

    def __repr__(self) -> str:
        return format_summary(self.heading, self.summary, (*self.findings, *self.notes))

    def _sort_by_complexity(self) -> list[LeaderboardEntry]:
        ranked = filter(is_ranked, self._ranking.entries)
        return sorted(ranked, key=lambda entry: make_complexity_key(entry.complexity))

    def _find_entry(self, model: ModelLike | None) -> LeaderboardEntry:
        entries = self._ranking.entries
        if model is None:
            return entries[0]
        if isinstance(model, str):
            entries_by_name = {entry.model.name: entry for entry in entries}
            entries_by_spec = {entry.model.description: entry for entry in entries}
            if (match := entries_by_name.get(model) or entries_by_spec.get(model)) is None:
                raise SettingError(format_unknown_name("leaderboard model", model, entries_by_name))
            return match
        (candidate,) = self._components.add_components(registry().models, [model])
        for entry in entries:
            if entry.model.component_hash == candidate.key.component_hash:
                return entry
        raise SettingError(
            f"This {candidate.key.name} is not on the leaderboard. Compare it first."
        )

    def _load_predictions(self, model: ModelLike | None) -> OutOfFoldPredictions:
        entry = self._find_entry(model)
        if entry.stopped_after:
            self._fit_remaining_folds(entry)
        n_folds = len(self._training.folds)
        results = [
            result
            for fold_index in range(n_folds)
            if (result := self._store.load_fold_result(entry.model.component_hash, fold_index))
        ]
        if len(results) < n_folds:
            reason = entry.error or "They are missing from the run directory. Compare again."
            raise StudyError(f"{entry.model.name} has no out-of-fold predictions. {reason}")
        return OutOfFoldPredictions.from_fold_results(self._training, results)

    def _fit_remaining_folds(self, entry: LeaderboardEntry) -> None:
        candidate = KeyedComponent(self.model(entry.model.name), entry.model)
        with self._components.preserve_hashes():
            (result,) = cross_validate(self._training, [candidate], self._store)
        if isinstance(result, str):
            raise StudyError(f"{entry.model.name} failed on a fold. {result}")


def _to_float_series(values: Iterable[float | None]) -> pl.Series:
    return pl.Series(list(values), dtype=pl.Float64)
