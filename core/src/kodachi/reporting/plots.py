"""The plots of the report, available as `kodachi.plots`.

Plots of predictions take a truth and a prediction as `kodachi.score` does, or one `Outcomes`, such
as `final.outcomes` or `board.outcomes()`.
"""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import Floats
from kodachi.data import Label
from kodachi.errors import SettingError
from kodachi.fitting.fitted_model import Fitted
from kodachi.model_selection import Board, Threshold
from kodachi.protocols import Needs, Outcomes
from kodachi.reporting.binning import (
    compute_actual_and_expected,
    compute_coverage_by_width,
    compute_lift,
)
from kodachi.reporting.figure import (
    ACCENT_COLOR,
    CONTRAST_COLOR,
    HEIGHT_INCHES,
    MUTED_COLOR,
    WIDTH_INCHES,
    Plot,
    add_legend,
    create_plot,
    format_label,
    set_row_labels,
)
from kodachi.scoring import calibration_curve, confusion_matrix, precision_recall_curve, roc_curve
from kodachi.scoring.inputs import Prediction, Values, parse_outcomes
from kodachi.text import get_non_null_columns

__all__ = [
    "Plot",
    "actual_vs_expected",
    "calibration",
    "confusion",
    "importance",
    "interval_coverage",
    "leaderboard",
    "learning_curve",
    "lift",
    "partial_dependence",
    "precision_recall",
    "residuals",
    "roc",
    "thresholds",
]

_ANNOTATED_RECALLS = (0.25, 0.5, 0.75, 0.9)
_LABELED_DTYPES = (pl.String, pl.Boolean, pl.Time, pl.Duration)  # plotted as one row per value
_MAX_BARS = 15
_MAX_LINES = 8
_ROWS_PER_CALIBRATION_BIN = 30
_MAX_POINTS = 1_000
_MAX_ANNOTATED_CLASSES = 10
_MAX_LABELED_CLASSES = 30


def leaderboard(board: Board) -> Plot:
    """Return a plot of the best candidates' mean scores, with standard errors.

    A candidate that the race stopped is hollow, since its mean is over fewer folds.

    Args:
        board: The leaderboard from `Study.compare`.

    Examples:
        >>> board = kd.Study(penguins, "sex", cv=2).compare(["baseline"])
        >>> kd.plots.leaderboard(board).figure.get_suptitle()
        'Candidates'
    """
    table = board.table.filter(pl.col("mean").is_finite())[:_MAX_BARS]
    x_label = f"{board.metric} ({board.better} is better)"
    with create_plot("Candidates", x_label, height=_compute_height(table)) as (plot, axes):
        rows = np.array(set_row_labels(axes, table["model"]))
        errors = table["std_error"].fill_null(0).fill_nan(0).to_numpy()
        is_stopped = np.array([bool(row.get("stopped_after")) for row in table.to_dicts()], bool)
        means = table["mean"].to_numpy()
        axes.errorbar(means[~is_stopped], rows[~is_stopped], xerr=errors[~is_stopped], fmt="o")
        if is_stopped.any():
            style: dict[str, Any] = {"color": MUTED_COLOR, "markerfacecolor": "white", "fmt": "o"}
            stopped = axes.errorbar(
                means[is_stopped], rows[is_stopped], xerr=errors[is_stopped], **style
            )
            _add_title_legend(plot, [stopped], ["stopped early"])
        axes.grid(axis="y", alpha=0.25)
    return plot


def importance(table: pl.DataFrame, metric: str = "score") -> Plot:
    """Return a bar chart of the most important features.

    Args:
        table: The frame from `permutation_importance` or `final.importance()`.
        metric: The metric's name, for the axis label.

    Examples:
        >>> table = pl.DataFrame({"column": ["age"], "importance": [0.3], "std_error": [0.1]})
        >>> kd.plots.importance(table).figure.get_suptitle()
        'Permutation importance'
    """
    top = table[:_MAX_BARS]
    x_label = f"deterioration in {format_label(metric)} when permuted"
    with create_plot("Permutation importance", x_label, height=_compute_height(top)) as (
        plot,
        axes,
    ):
        errors = top["std_error"].cast(pl.Float64).fill_null(0)
        rows = set_row_labels(axes, top["column"])
        axes.barh(rows, top["importance"], xerr=errors, color=ACCENT_COLOR, ecolor=MUTED_COLOR)
    return plot


def partial_dependence(table: pl.DataFrame) -> Plot:
    """Return a partial dependence plot. For two classes, it shows the second.

    Args:
        table: The frame from `partial_dependence`.

    Examples:
        >>> table = pl.DataFrame({"age": [20, 40], "prediction": [1.0, 3.0]})
        >>> kd.plots.partial_dependence(table).figure.get_suptitle()
        'Dependence on age'
    """
    values, *means = table.get_columns()
    means_by_range = sorted(means, key=lambda mean: -np.ptp(mean.to_numpy()))[:_MAX_LINES]
    plotted = means[-1:] if len(means) == 2 else sorted(means_by_range, key=lambda mean: mean.name)
    response_label = format_label(plotted[0].name) if len(plotted) == 1 else "probability"
    is_categorical = values.dtype in _LABELED_DTYPES
    labels = (response_label, "") if is_categorical else (format_label(values.name), response_label)
    height = max(HEIGHT_INCHES, _compute_height(table) if is_categorical else 0)
    with create_plot(f"Dependence on {format_label(values.name)}", *labels, height) as (plot, axes):
        for mean in plotted:
            if is_categorical:
                axes.plot(mean, set_row_labels(axes, values), "o")
            else:
                axes.plot(values.to_list(), mean, ".-")
        if len(plotted) > 1:
            title = "classes with the largest range" if len(plotted) < len(means) else None
            add_legend(plot, [mean.name for mean in plotted], title)
        if values.dtype in (pl.Date, pl.Datetime):
            plot.figure.autofmt_xdate()
    return plot


def learning_curve(fitted: Fitted[Any]) -> Plot:
    """Return a plot of a forest's out-of-bag error by tree count, or boosting's loss by iteration.

    Args:
        fitted: A fitted forest or boosting model.

    Raises:
        SettingError: The model has no learning curve.

    Examples:
        >>> fitted = kd.fit("forest(n_estimators=20)", penguins, target="sex")
        >>> kd.plots.learning_curve(fitted).figure.get_suptitle()
        'Learning curve'
    """
    curve = getattr(fitted.predictor, "curve", None)
    if curve is None:
        raise SettingError(f"{fitted.description} has no learning curve. Use a forest or boosting.")
    steps, *lines = get_non_null_columns(_downsample_rows(curve))
    with create_plot("Learning curve", steps.name) as (plot, axes):
        for line in lines:
            axes.plot(steps, line)
        add_legend(plot, [line.name.replace("_", " ") for line in lines])
    return plot


def thresholds(board: Board, model: str | None = None, chosen: Threshold | None = None) -> Plot:
    """Return the out-of-fold precision-recall curve, annotated with decision thresholds.

    Args:
        board: The leaderboard of a binary classification study.
        model: The candidate's name. The default is the best candidate.
        chosen: A threshold to highlight, such as `final.threshold`.

    Examples:
        >>> board = kd.Study(penguins, "sex", cv=2).compare(["baseline"])
        >>> kd.plots.thresholds(board).figure.get_suptitle()
        'Thresholds, out of fold'
    """
    table = board.thresholds(model)
    with create_plot("Thresholds, out of fold", "recall", "precision") as (plot, axes):
        axes.plot(*_downsample_rows(table).select("recall", "precision"))
        marked = table[np.unique(np.searchsorted(table["recall"], _ANNOTATED_RECALLS))]
        axes.plot(marked["recall"], marked["precision"], "o", color=ACCENT_COLOR)
        for value, *point in marked.select("threshold", "recall", "precision").iter_rows():
            axes.annotate(f"{value:.2g}", tuple(point), (4, 4), textcoords="offset points")
        if chosen and chosen.recall and chosen.precision:
            axes.plot(chosen.recall, chosen.precision, "D", label=f"chosen: {chosen.value:.2g}")
            axes.legend(loc="lower left")
        axes.set(xlim=(-0.02, 1.05), ylim=(-0.02, 1.08))
    return plot


def confusion(truth: Values | Outcomes, prediction: Prediction | None = None) -> Plot:
    """Return a heatmap of the confusion matrix, with colors normalized by true class.

    Args:
        truth: The true labels, or an `Outcomes` that replaces `prediction`.
        prediction: Predicted labels, or the frame from `predict_proba`.

    Examples:
        >>> kd.plots.confusion(["a", "b"], ["a", "a"]).figure.get_suptitle()
        'Confusion matrix'
    """
    matrix = confusion_matrix(truth, prediction)
    counts, names = (
        matrix[:, 1:].to_numpy(),
        [format_label(name, 20) for name in matrix.columns[1:]],
    )
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    height = HEIGHT_INCHES if len(names) <= _MAX_ANNOTATED_CLASSES else WIDTH_INCHES
    with create_plot("Confusion matrix", "predicted", "true", height) as (plot, axes):
        axes.imshow(fractions, cmap="Greens", vmin=0, vmax=1, aspect="auto", interpolation="none")
        if len(names) <= _MAX_LABELED_CLASSES:
            needs_rotation = len(names) * max(map(len, names)) > 36
            axes.set_xticks(range(len(names)), names, rotation=90 * needs_rotation)
            axes.set_yticks(range(len(names)), names)
            axes.tick_params(labelsize=min(9.5, 170 / len(names)))
        if len(names) <= _MAX_ANNOTATED_CLASSES:
            for (row, column), count in np.ndenumerate(counts):
                text_color = "white" if fractions[row, column] > 0.6 else "black"
                axes.text(column, row, f"{count:,.0f}", ha="center", va="center", color=text_color)
    return plot


def residuals(truth: Values | Outcomes, prediction: Prediction | None = None) -> Plot:
    """Return a scatter plot of residuals against predictions, for a systematic sample of rows.

    Args:
        truth: The true values, or an `Outcomes` that replaces `prediction`.
        prediction: The predicted values.

    Examples:
        >>> kd.plots.residuals([1.0, 2.0], [1.5, 1.8]).figure.get_suptitle()
        'Residuals'
    """
    outcomes = _parse_plot_outcomes(truth, prediction, "values", None)
    points = pl.DataFrame({"x": outcomes.predicted, "y": outcomes.truth - outcomes.predicted})
    with create_plot("Residuals", "predicted", "true − predicted") as (plot, axes):
        axes.plot(*_downsample_rows(points.sort("y")), ".", alpha=0.4, markeredgewidth=0)
        axes.axhline(0, color=MUTED_COLOR, linestyle="--", linewidth=1)
        axes.locator_params(axis="x", nbins=5)
    return plot


def lift(outcomes: Outcomes, exposure: Floats | None = None) -> Plot:
    """Return the actual and the expected mean target in up to ten quantiles of the prediction.

    Args:
        outcomes: Predicted values, or probabilities with a positive class.
        exposure: Each row's exposure. Means are then rates, and quantiles have equal exposure.

    Examples:
        >>> final = kd.Study(penguins, "sex").finalize("baseline", metric="accuracy")
        >>> kd.plots.lift(final.outcomes).figure.get_suptitle()
        'Lift'
    """
    table = compute_lift(outcomes, exposure)
    x_label = f"quantile of the predicted {'value' if exposure is None else 'rate'}"
    positions = np.arange(1, table.height + 1)
    with create_plot("Lift", x_label, _describe_response(outcomes, exposure)) as (plot, axes):
        bars = axes.bar(positions, table["actual"], color=ACCENT_COLOR, alpha=0.75)
        (line,) = axes.plot(positions, table["expected"], "o-", color=CONTRAST_COLOR)
        mean = np.average(table["actual"], weights=table["weight"])
        overall = axes.axhline(float(mean), color=MUTED_COLOR, linestyle="--", linewidth=1)
        axes.set_xticks(positions)
        _add_title_legend(plot, [bars, line, overall], ["actual", "expected", "all rows"])
    return plot


def actual_vs_expected(
    values: pl.Series, outcomes: Outcomes, exposure: Floats | None = None
) -> Plot:
    """Return the actual and the expected mean target by a column's quantiles or categories.

    Each bar spans two standard errors of their difference on either side.

    Args:
        values: The column, aligned with `outcomes`. Rows with a missing value are omitted.
        outcomes: Predicted values, or probabilities with a positive class.
        exposure: Each row's exposure. Means are then rates.

    Examples:
        >>> final = kd.Study(penguins, "sex").finalize("baseline", metric="accuracy")
        >>> island = final.load_test_column("island")
        >>> kd.plots.actual_vs_expected(island, final.outcomes).figure.get_suptitle()
        'By island'
    """
    table, name = compute_actual_and_expected(values, outcomes, exposure), format_label(values.name)
    response_label = _describe_response(outcomes, exposure)
    is_categorical = table["value"].dtype in _LABELED_DTYPES
    labels = (response_label, "") if is_categorical else (name, response_label)
    height = max(HEIGHT_INCHES, _compute_height(table) if is_categorical else 0)
    with create_plot(f"By {format_label(values.name, 24)}", *labels, height) as (plot, axes):
        margins = 2 * table["std_error"].to_numpy()
        if is_categorical:
            rows = set_row_labels(axes, table["value"])
            actual = axes.errorbar(table["actual"], rows, xerr=margins, fmt="o", elinewidth=1)
            (expected,) = axes.plot(table["expected"], rows, "x")
        else:
            positions = table["value"].to_list()
            actual = axes.errorbar(positions, table["actual"], margins, fmt="o", elinewidth=1)
            (expected,) = axes.plot(positions, table["expected"], "x-")
        _add_title_legend(plot, [actual, expected], ["actual", "expected"])
        if values.dtype in (pl.Date, pl.Datetime):
            plot.figure.autofmt_xdate()
    return plot


def interval_coverage(outcomes: Outcomes, bounds: pl.DataFrame, nominal: float) -> Plot:
    """Return the coverage of prediction intervals in quantiles of their width, with 95% bounds.

    Args:
        outcomes: The true and the predicted values.
        bounds: The frame from `predict_interval` or `final.bounds`, aligned with `outcomes`.
        nominal: The coverage that the intervals should have.

    Examples:
        >>> final = kd.Study(penguins, "body_mass_g", cv=3).finalize("linear", coverage=0.8)
        >>> kd.plots.interval_coverage(final.outcomes, final.bounds, 0.8).figure.get_suptitle()
        'Interval coverage'
    """
    widths, coverages, low, high = compute_coverage_by_width(outcomes, bounds).to_numpy().T
    labels = "mean width of the prediction intervals", "fraction of rows inside"
    with create_plot("Interval coverage", *labels) as (plot, axes):
        points = axes.errorbar(widths, coverages, [coverages - low, high - coverages], fmt="o")
        line = axes.axhline(nominal, color=CONTRAST_COLOR, linestyle="--", linewidth=1)
        axes.set_ylim(min(low.min(), 2 * nominal - 1) - 0.02, 1.01)
        axes.locator_params(axis="x", nbins=5)
        _add_title_legend(plot, [points, line], ["test rows", "nominal"])
    return plot


def roc(
    truth: Values | Outcomes, prediction: Prediction | None = None, positive: Label | None = None
) -> Plot:
    """Return the ROC curve of the positive class, or one-vs-rest curves of the most frequent ones.

    Args:
        truth: The true labels, or an `Outcomes` that replaces the other arguments.
        prediction: Probabilities of the positive class, or the frame from `predict_proba`.
        positive: The positive class. The default is as for `score`.

    Examples:
        >>> kd.plots.roc([0, 1], [0.2, 0.9]).figure.get_suptitle()
        'ROC curve'
    """
    outcomes = _parse_plot_outcomes(truth, prediction, "probabilities", positive)
    return _plot_class_curves(
        "ROC curve", outcomes, roc_curve, "false_positive_rate", "true_positive_rate"
    )


def precision_recall(
    truth: Values | Outcomes, prediction: Prediction | None = None, positive: Label | None = None
) -> Plot:
    """Return the precision-recall curve of the positive class, or of the most frequent ones.

    Args:
        truth: The true labels, or an `Outcomes` that replaces the other arguments.
        prediction: Probabilities of the positive class, or the frame from `predict_proba`.
        positive: The positive class. The default is as for `score`.

    Examples:
        >>> kd.plots.precision_recall([0, 1], [0.2, 0.9]).figure.get_suptitle()
        'Precision and recall'
    """
    outcomes = _parse_plot_outcomes(truth, prediction, "probabilities", positive)
    title = "Precision and recall"
    return _plot_class_curves(
        title, outcomes, precision_recall_curve, "recall", "precision", diagonal=False
    )


def calibration(
    truth: Values | Outcomes, prediction: Prediction | None = None, positive: Label | None = None
) -> Plot:
    """Return the calibration curve of the positive class, or of the top label if there is none.

    Args:
        truth: The true labels, or an `Outcomes` that replaces the other arguments.
        prediction: Probabilities of the positive class, or the frame from `predict_proba`.
        positive: The positive class. The default is as for `score`.

    Examples:
        >>> kd.plots.calibration([0, 1], [0.2, 0.9]).figure.get_suptitle()
        'Calibration'
    """
    outcomes = _parse_plot_outcomes(truth, prediction, "probabilities", positive)
    if outcomes.positive is None:
        is_correct = (outcomes.predicted.argmax(axis=1) == outcomes.truth).astype(np.int32)
        top = outcomes.predicted.max(axis=1)
        probabilities, classes = np.column_stack([1 - top, top]), ("other", "most probable class")
        outcomes = Outcomes(is_correct, probabilities, outcomes.weights, 2, 1, classes)
    n_bins = int(np.clip(len(outcomes.truth) // _ROWS_PER_CALIBRATION_BIN, 3, 10))
    curve = functools.partial(calibration_curve, n_bins=n_bins)
    return _plot_class_curves("Calibration", outcomes, curve, "predicted", "observed", ".-")


def _describe_response(outcomes: Outcomes, exposure: Floats | None) -> str:
    if outcomes.positive is not None:
        return f"fraction that is {format_label(outcomes.format_value(outcomes.positive), 24)}"
    return "mean target" if exposure is None else "target per unit of exposure"


def _add_title_legend(plot: Plot, artists: list[Any], names: list[str]) -> None:
    """Add a legend to the right of the title, where it cannot cover the data."""
    spacing = {"borderaxespad": 0, "columnspacing": 1, "handletextpad": 0.4}
    plot.figure.legend(artists, names, loc="upper right", ncols=len(names), **spacing)


def _parse_plot_outcomes(
    truth: Values | Outcomes, prediction: Prediction | None, needs: Needs, positive: Label | None
) -> Outcomes:
    outcomes = parse_outcomes(truth, prediction, needs, positive, None)
    prediction_type = "probabilities" if outcomes.predicted.ndim == 2 else "labels"
    if (prediction_type if outcomes.n_classes else "values") != needs:
        raise SettingError(f"This plot requires outcomes with predicted {needs}.")
    return outcomes


def _plot_class_curves(
    title: str,
    outcomes: Outcomes,
    curve: Callable[[Outcomes], pl.DataFrame],
    x: str,
    y: str,
    style: str = "-",
    *,
    diagonal: bool = True,
) -> Plot:
    counts = np.bincount(outcomes.truth)
    top_codes = np.argsort(-counts, kind="stable")[: min(_MAX_LINES, np.count_nonzero(counts))]
    codes = sorted(top_codes.tolist()) if outcomes.positive is None else [outcomes.positive]
    with create_plot(title, x.replace("_", " "), y.replace("_", " ")) as (plot, axes):
        for code in codes:
            axes.plot(
                *_downsample_rows(curve(attrs.evolve(outcomes, positive=code))).select(x, y), style
            )
        names = [outcomes.classes[code] if outcomes.classes else code for code in codes]
        is_truncated = 1 < len(codes) < np.count_nonzero(counts)
        add_legend(plot, names, "most frequent classes" if is_truncated else None)
        if diagonal:
            axes.plot([0, 1], [0, 1], "--", color=MUTED_COLOR, linewidth=1)
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return plot


def _downsample_rows(table: pl.DataFrame) -> pl.DataFrame:
    """Return at most `_MAX_POINTS` evenly spaced rows, including the first and the last."""
    return table[np.linspace(0, table.height - 1, min(table.height, _MAX_POINTS)).astype(int)]


def _compute_height(table: pl.DataFrame) -> float:
    return 1.1 + 0.23 * table.height
