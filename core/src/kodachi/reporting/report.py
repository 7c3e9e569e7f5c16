"""Assembles the HTML report."""

import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata

import polars as pl

from kodachi.arrays import Floats
from kodachi.data.frames import get_column
from kodachi.errors import KodachiError, StudyError, capture_warnings
from kodachi.html import render_template
from kodachi.model_selection import Final
from kodachi.model_selection.candidates import get_default_metrics
from kodachi.model_selection.subgroups import format_keys
from kodachi.plugins import describe_component, registry
from kodachi.protocols import Metric
from kodachi.reporting import plots
from kodachi.reporting.binning import MAX_LEVELS, has_single_response
from kodachi.reporting.figure import Plot
from kodachi.reporting.verdict import format_verdict
from kodachi.runtime import write_atomically

_MAX_PARTIAL_DEPENDENCE_PLOTS = 3
_MAX_ACTUAL_VS_EXPECTED_PLOTS = 4
_MAX_SUBGROUP_COLUMNS = 2
_MAX_IMPORTANCE_FIT_ROWS = 8_000  # so that a slow model does not make a slow report


def write_report(
    final: Final, path: str | os.PathLike[str], by: Sequence[str] | None = None
) -> None:
    """Write the self-contained HTML report of `final` to `path`, atomically."""
    with capture_warnings():  # an undefined curve is blank, and the score notes give the reason
        metric = _load_ranking_metric(final)
        # First, so that an invalid `by` fails before the importance refit.
        subgroups = None if by is None else _score_subgroups(final, by, metric)
        columns = [column.name for column in final.fitted.schema.columns]
        try:
            importance = final.importance(metric, max_fit_rows=_MAX_IMPORTANCE_FIT_ROWS)
            importance_error = None
            columns = importance["column"].to_list()
        except KodachiError as error:
            importance, importance_error = None, str(error)
        if subgroups is None:
            subgroups = _score_subgroups(final, _select_subgroup_columns(final, columns), metric)
        draw = getattr(final.fitted.predictor, "draw", None)
        html = render_template(
            "kodachi.reporting",
            "report.html",
            final=final,
            board=final.board,
            facts=_list_facts(final),
            metric_name=describe_component(metric),
            better=metric.better,
            verdict=format_verdict(final),
            test_plots=_build_test_plots(final),
            column_plots=_build_column_plots(final, columns),
            subgroups=subgroups,
            training_plots=_build_training_plots(final),
            importance_plots=[]
            if importance is None
            else _build_importance_plots(final, importance, metric),
            importance_error=importance_error,
            drawing=draw and draw(),
            version=metadata.version("kodachi"),
        )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(html, encoding="utf-8")


def _load_ranking_metric(final: Final) -> Metric:
    """Return the ranking metric, or the task's default if this process cannot rebuild it."""
    with suppress(KodachiError):
        return final.metric
    return registry().metrics.make(get_default_metrics(final.training.target)[0])


def _list_facts(final: Final) -> dict[str, object]:
    target = final.training.target
    facts = {
        "Data": final.data_name,
        "Target": target.name,
        "Positive class": None if target.positive is None else str(target.classes[target.positive]),
        "Weight": final.training.roles.weight,
        "Exposure": target.exposure,
        "Model": final.name,
    }
    return {label: value for label, value in facts.items() if value is not None}


def _load_test_exposure(final: Final) -> Floats | None:
    target = final.training.target
    if target.exposure is None:
        return None
    return target.get_exposure(final.load_test_column(target.exposure).to_frame())


def _build_test_plots(final: Final) -> list[Plot]:
    outcomes = final.outcomes
    if final.fitted.classes:
        curves = (plots.roc, plots.precision_recall, plots.calibration)
        test_plots = [plots.confusion(final.decisions), *(curve(outcomes) for curve in curves)]
    else:
        test_plots = [plots.residuals(outcomes)]
    if has_single_response(outcomes):
        test_plots.append(plots.lift(outcomes, _load_test_exposure(final)))
    if final.bounds is not None and (coverage := final.fitted.coverage) is not None:
        test_plots.append(plots.interval_coverage(outcomes, final.bounds, coverage))
    return test_plots


def _build_column_plots(final: Final, columns: Sequence[str]) -> list[Plot]:
    outcomes, exposure = final.outcomes, _load_test_exposure(final)
    if not has_single_response(outcomes):
        return []
    raw_names = {column.name for column in final.fitted.schema.columns if column.is_raw_only}
    test_columns = (final.load_test_column(name) for name in columns if name not in raw_names)
    varying_columns = (values for values in test_columns if values.alias("").n_unique() > 1)
    return [
        plots.actual_vs_expected(values, outcomes, exposure)
        for values in itertools.islice(varying_columns, _MAX_ACTUAL_VS_EXPECTED_PLOTS)
    ]


def _select_subgroup_columns(final: Final, columns: Sequence[str]) -> list[str]:
    """Return the first of `columns` that have few distinct values in the training set."""
    names = (
        name
        for name in columns
        if name not in (*final.scores.columns, "rows")
        and 1 < get_column(final.training.rows, name).n_unique() <= MAX_LEVELS
    )
    return list(itertools.islice(names, _MAX_SUBGROUP_COLUMNS))


def _score_subgroups(final: Final, columns: Sequence[str], metric: Metric) -> list[pl.DataFrame]:
    # With prediction intervals, each subgroup also has rows for their coverage and width.
    omitted = ["method", "metric"] if final.bounds is None else ["method"]
    tables = (final.score_subgroups(name, metric).drop(omitted) for name in columns)
    return [table.replace_column(0, format_keys(table.to_series())) for table in tables]


def _build_training_plots(final: Final) -> list[Plot]:
    training_plots = []
    if final.board is not None:
        training_plots.append(plots.leaderboard(final.board))
        if final.threshold is not None and final.name in final.board.table["model"]:
            with suppress(StudyError):  # the run directory's fold results may be deleted
                training_plots.append(plots.thresholds(final.board, final.name, final.threshold))
    if getattr(final.fitted.predictor, "curve", None) is not None:
        training_plots.append(plots.learning_curve(final.fitted))
    return training_plots


def _build_importance_plots(final: Final, importance: pl.DataFrame, metric: Metric) -> list[Plot]:
    top_columns = importance.filter(pl.col("importance") > 0)["column"][
        :_MAX_PARTIAL_DEPENDENCE_PLOTS
    ]
    dependence_plots = [
        plots.partial_dependence(final.partial_dependence(name)) for name in top_columns
    ]
    return [plots.importance(importance, describe_component(metric)), *dependence_plots]
