"""The immutable records that a study stores.

`run_format.STORED_KEYS` maps each field to its key in a run directory. A new field needs an entry
there, and a default so that existing run directories still load.
"""

from collections.abc import Iterable
from typing import Any

import attrs
import polars as pl

from kodachi.arrays import AnyArray, Codes, Floats, Indices
from kodachi.data.roles import ColumnRoles
from kodachi.protocols import Better, Fold

SCORE_SCHEMA = {
    "metric": pl.String,
    **dict.fromkeys(("value", "low", "high", "baseline"), pl.Float64),
    **dict.fromkeys(("method", "reason"), pl.String),
}


@attrs.frozen
class SplitConfig:
    """The parameters that determine the split. `test` and `cv` are resampler descriptions."""

    roles: ColumnRoles
    test: str
    cv: str | None
    seed: int
    detectors: tuple[str, ...] | None
    """None in a run directory of format version 1, which resumes with any `detect`."""


@attrs.frozen
class Structure:
    """What a study inferred about its table, in addition to the explicit column roles."""

    has_copies: bool = False
    key: str | None = None
    time: tuple[str, ...] = ()
    """One column, or the calendar fields from the year down."""
    excluded: tuple[str, ...] = ()
    """The columns that are not features, in addition to those in `ignore`."""


@attrs.frozen(eq=False)
class StructureCodes:
    """The inferred group and time rank of each row, which replace those of the column roles."""

    groups: Indices | None = None
    time: Indices | None = None


@attrs.frozen
class StudyManifest:
    """The configuration of a study and a summary of its data."""

    config: SplitConfig
    n_rows: int
    column_hashes: dict[str, str]
    """By column name, in frame order. Empty without a run directory."""
    notes: tuple[str, ...]
    structure: Structure
    source: Any = None


@attrs.frozen(eq=False)
class StudySplit:
    """The row indices of the training set, the test set and the cross-validation folds."""

    train: Indices
    test: Indices
    folds: tuple[Fold, ...]
    """Indices into the training set."""
    codes: StructureCodes


@attrs.frozen(eq=False)
class FoldResult:
    """The predictions of one candidate that was fitted on one fold."""

    validation_outputs: Floats
    train_outputs: Floats
    """For the rows that `TrainingSet.sample_train_indices` selects."""
    seconds: float
    warnings: tuple[str, ...]
    kodachi_version: str


@attrs.frozen
class ComponentKey:
    """Identifies a model or a metric across processes."""

    name: str
    """`description`, with a numeric suffix if several components have the same one."""
    description: str
    """The spec from which `parse_spec` rebuilds the component."""
    component_hash: str
    """Verifies that the rebuilt component is the same one."""


@attrs.frozen
class LeaderboardEntry:
    """One candidate's row of the leaderboard. An entry with an `error` has no scores."""

    model: ComponentKey
    complexity: tuple[float, ...] | None
    error: str | None = None
    mean_scores: tuple[float, ...] = ()
    """One per metric. The scores below are for the primary (first) metric only."""
    fold_scores: tuple[float, ...] = ()
    std_error: float | None = None
    train_score: float | None = None
    gap: float | None = None
    """The absolute difference from the best mean score."""
    gap_low: float | None = None
    gap_high: float | None = None
    seconds: float | None = None
    stopped_after: int | None = None
    """The number of folds after which a race stopped it. The scores are for those folds."""


@attrs.frozen
class Ranking:
    """The stored form of a leaderboard."""

    metrics: tuple[ComponentKey, ...]
    better: Better
    entries: tuple[LeaderboardEntry, ...]
    """Best first."""
    notes: tuple[str, ...]


@attrs.frozen
class Threshold:
    """A decision threshold and its out-of-fold statistics, which are None without folds.

    Args:
        value: The smallest probability at which the positive class is predicted.
        rule: A description of the rule that selected `value`.
        recall: The out-of-fold recall.
        precision: The out-of-fold precision.
        false_alarms: The number of false positives, or their weight sum.
        negatives: The number of negative rows, or their weight sum.
        price: The additional false positives caused by the `confidence` of `RecallAtLeast`.
        min_recall: The recall that `RecallAtLeast` requested.

    Examples:
        >>> board = kd.Study(penguins, "sex", cv=2).compare(["logistic"])
        >>> threshold = board.threshold(0.3)
        >>> threshold.value, threshold.recall > 0.9
        (0.3, True)
    """

    value: float
    rule: str
    recall: float | None = None
    precision: float | None = None
    false_alarms: float | None = None
    negatives: float | None = None
    price: float | None = None
    min_recall: float | None = None

    def __str__(self) -> str:
        text = f"Threshold {self.value:.4g} ({self.rule})."
        if self.recall is not None:
            text += (
                f" Out-of-fold recall is {self.recall:.3f}, with {self.false_alarms:,.0f} "
                f"false positives among {self.negatives:,.0f} negative rows."
            )
        if self.price is not None:
            text += f" The confidence margin causes {self.price:,.0f} of the false positives."
        return text


@attrs.frozen
class Score:
    """A test score with its 95% confidence interval, or the `reason` why it has no interval."""

    metric: str
    value: float
    low: float | None
    high: float | None
    baseline: float
    method: str | None
    reason: str | None
    better: Better
    gain_low: float | None = None
    """With `gain_high`, the paired interval of the primary metric's gain over the baseline."""
    gain_high: float | None = None


def build_score_frame(scores: Iterable[Score]) -> pl.DataFrame:
    """Return one row per score, with the columns of `Final.scores`."""
    rows = [[getattr(score, name) for name in SCORE_SCHEMA] for score in scores]
    return pl.DataFrame(rows, SCORE_SCHEMA, orient="row")


@attrs.frozen
class HoldoutEvaluation:
    """The record of one evaluation on the test set.

    Args:
        number: The sequence number within the study, starting at 1.
        time: The ISO 8601 timestamp, in UTC.
        model: The `name`, `description` and `component_hash` of the evaluated model.
        threshold: The decision threshold, if any.
        reason: The `reopen` argument of `Study.finalize`. None for the first evaluation, and for
            one that only changes `coverage`.
        board_number: The number of the leaderboard from which the model was selected, if any.
        classes: The sorted class labels of the training set and the test set together.
        positive: The index of the positive class in `classes`, if any.
        scores: One test score per metric.
        notes: The warnings of the refit and the evaluation.
        coverage: The `coverage` argument of `Study.finalize`.

    Examples:
        >>> final = kd.Study(penguins, "sex").finalize("baseline", metric="accuracy")
        >>> final.opening.number, final.opening.model.name, final.opening.reason
        (1, 'baseline', None)
    """

    number: int
    time: str
    model: ComponentKey
    threshold: Threshold | None
    reason: str | None
    board_number: int | None
    classes: tuple[Any, ...]
    positive: int | None
    scores: tuple[Score, ...]
    notes: tuple[str, ...]
    coverage: float | None = None


@attrs.frozen(eq=False)
class HoldoutPredictions:
    """The test set's targets and predictions: enough for any metric or curve, with no features."""

    truth: AnyArray
    outputs: Floats
    baseline_outputs: Floats
    """One row, because the baseline predicts a constant. NaN if it is unknown."""
    labels: Codes | None = None
    """The predicted class codes, after applying the decision threshold if there is one."""
    weights: Floats | None = None
    groups: Indices | None = None
    time: Indices | None = None
    exposure: Floats | None = None
    """If set, `outputs` are already scaled by it, and `baseline_outputs` is a rate."""
    bounds: Floats | None = None
    """The prediction intervals, with shape (n_rows, 2), scaled like `outputs`."""
    baseline_bounds: Floats | None = None

    def take(self, rows: Indices) -> HoldoutPredictions:
        """Return the predictions of the rows at some indices."""
        arrays = attrs.asdict(self, recurse=False).items()
        return attrs.evolve(
            self,
            **{
                name: array[rows]
                for name, array in arrays
                if array is not None and not name.startswith("baseline_")
            },
        )
