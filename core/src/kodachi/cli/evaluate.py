"""`kodachi evaluate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
lazy import polars as pl

from kodachi.cli.model_input import get_feature_dtypes, read_model_batches
from kodachi.cli.options import BlockOption, JsonOption, PluginOption, add_read_options
from kodachi.cli.results import print_notes, print_scores
from kodachi.cli.runs import open_model
from kodachi.cli.terminal import print_json, print_stderr, print_stdout, print_table
from kodachi.errors import capture_warnings
from kodachi.text import format_count
lazy from kodachi.data.frames import is_text
lazy from kodachi.data.roles import ColumnRoles
lazy from kodachi.fitting.fitted_model import Fitted
lazy from kodachi.model_selection.evaluation import (
    predict_labeled_batches,
    resolve_evaluation_metrics,
    resolve_roles,
)
lazy from kodachi.model_selection.subgroups import format_keys
lazy from kodachi.plugins import configure
lazy from kodachi.reading import ReadOptions
lazy from kodachi.reading.column_names import normalize_name
lazy from kodachi.reading.reader import open_source
lazy from kodachi.runtime import Context


@add_read_options
def evaluate(
    model: Annotated[Path, Argument(help="A model file, or a finalized run directory.")],
    file: Annotated[Path, Argument(help="The rows to score, with their target.")],
    *,
    by: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Also score by its values. Repeatable.")
    ] = None,
    metric: Annotated[list[str] | None, Option(help="A metric to compute. Repeatable.")] = None,
    weight: Annotated[
        str | None, Option(metavar="COLUMN", help="The sample weights. Default: as in training.")
    ] = None,
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Resample its groups. Default: as in training.")
    ] = None,
    time: Annotated[
        str | None, Option(metavar="COLUMN", help="Resample time blocks. Default: as in training.")
    ] = None,
    plugin: PluginOption = None,
    block: BlockOption = None,
    as_json: JsonOption = False,
    read_options: dict[str, Any],
) -> None:
    """Score a saved model on a labeled file, and name the columns that have drifted."""
    configure(files=plugin or (), block=block or ())
    fitted, key_names, context = open_model(model), list(dict.fromkeys(by or ())), Context()
    metrics = resolve_evaluation_metrics(fitted, metric or None)
    read_notes: list[str] = []
    with capture_warnings() as messages:
        optional_names = _find_training_role_columns(fitted, file, read_options)
        roles = resolve_roles(fitted, optional_names, weight=weight, group=group, time=time)
        dtypes = _get_dtypes(fitted, roles, key_names)
        batches = read_model_batches(model, fitted, file, read_options, dtypes, [], read_notes)
        evaluation = predict_labeled_batches(fitted, batches, roles, key_names, context)
        keys = {name: _narrow_to_integers(values) for name, values in evaluation.keys.items()}
        evaluation = evaluation._replace(keys=keys)
        subgroups = evaluation.score_subgroups(metrics, context, "rows") if keys else None
        scores = evaluation.score_overall(metrics, context)
    row_count = len(evaluation.predictions.truth)
    print_stderr("\n  ".join([f"{file}: {format_count(row_count, 'usable row')}.", *read_notes]))
    notes = list(dict.fromkeys(messages))
    if as_json:
        print_json(
            {
                "model": fitted.description,
                "target": roles.target,
                "rows": row_count,
                "threshold": fitted.threshold,
                "scores": scores.to_dicts(),
                "subgroups": None if subgroups is None else subgroups.to_dicts(),
                "drift": [drift._asdict() for drift in evaluation.drifts],
                "notes": notes,
            }
        )
        return
    print_stdout(f"Scores of {fitted.description} for {roles.target}, with 95% intervals\n")
    print_scores(scores, notes, _describe_settings(fitted, roles))
    if subgroups is not None:
        print_stdout(f"\nBy {', '.join(keys)}\n")
        for index in range(len(keys)):
            subgroups.replace_column(index, format_keys(subgroups.to_series(index)))
        print_table(subgroups.drop("method"))
    print_notes([*notes])


def _describe_settings(fitted: Fitted[Any], roles: ColumnRoles) -> list[object]:
    return [
        fitted.threshold is not None and f"Threshold {fitted.threshold:.4g}.",
        roles.weight and f"Weighted by {roles.weight!r}.",
        roles.exposure and f"The exposure is {roles.exposure!r}.",
    ]


def _find_training_role_columns(
    fitted: Fitted[Any], file: Path, read_options: dict[str, Any]
) -> list[str]:
    """Return the model's weight, group and time columns that `file` has, in any case."""
    summary = fitted.training_summary.value if fitted.training_summary else None
    names = [*filter(None, (summary.weight, summary.group, summary.time))] if summary else []
    if not names:
        return []
    options = ReadOptions(**read_options, expected_columns=get_feature_dtypes(fitted))
    with capture_warnings(), open_source(file, options) as source:  # reading repeats the warnings
        header = set(map(normalize_name, source.header))
    return [name for name in names if normalize_name(name) in header]


def _get_dtypes(fitted: Fitted[Any], roles: ColumnRoles, key_names: list[str]) -> dict[str, Any]:
    """Return the dtype of each column to read. None infers it."""
    target = fitted.schema.target
    role_dtypes = (roles.group, pl.String()), (roles.time, None), (roles.weight, pl.Float64())
    dtypes: dict[str, Any] = dict.fromkeys(key_names, pl.String())
    dtypes |= {name: dtype for name, dtype in role_dtypes if name is not None}
    dtypes |= get_feature_dtypes(fitted)
    if is_text(target.dtype):
        dtypes[target.name] = pl.Enum(map(str, target.classes))
    else:
        dtypes[target.name] = pl.Int64() if target.dtype.is_integer() else target.dtype
    return dtypes


def _narrow_to_integers(values: pl.Series) -> pl.Series:
    """Return integers if that loses nothing, so that they sort and print as such."""
    if values.dtype not in (pl.String, pl.Float64):
        return values
    integers = values.cast(pl.Int64, strict=False)
    return integers if integers.cast(values.dtype).equals(values) else values
