"""The options and the steps that `kodachi compare` and `kodachi tune` have in common."""

import inspect
import shlex
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kodachi.cli.options import (
    BlockOption,
    JsonOption,
    PluginOption,
    add_option_group,
    add_read_options,
    read_and_describe_table,
)
from kodachi.cli.results import print_results
from kodachi.cli.runs import build_source_record
from kodachi.cli.terminal import print_stderr
from kodachi.errors import SettingError
lazy from kodachi.model_selection import Study
lazy from kodachi.plugins import configure, parse_spec, registry
lazy from kodachi.reading import find_column
lazy from kodachi.runtime import connect_cluster


def _make_column_option(help_text: str) -> Any:
    return Option(metavar="COLUMN", help=help_text)


def run_study(
    rank_models: Callable[..., Any],  # naming `Board` would import it with this signature
    arguments: Mapping[str, object],
    only_model: Any,
    /,
    file: Annotated[Path, Argument(help="CSV, TSV, Parquet, Arrow, JSON Lines or xlsx.")],
    *,
    target: Annotated[str, _make_column_option("The column to predict.")],
    metric: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Repeatable; the first ranks.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Save the run in this directory, or resume it.")
    ] = None,
    finalize: Annotated[
        bool, Option("--finalize", help="Refit the best model and score the test set.")
    ] = False,
    task: Annotated[str | None, Option(help="classification or regression.")] = None,
    positive: Annotated[str | None, Option(help="The positive class.")] = None,
    ignore: Annotated[
        list[str] | None, _make_column_option("Exclude from features. Repeatable.")
    ] = None,
    weight: Annotated[str | None, _make_column_option("The sample weights.")] = None,
    exposure: Annotated[
        str | None, _make_column_option("The exposure of a count or an amount, such as years.")
    ] = None,
    group: Annotated[str | None, _make_column_option("Group labels. No group is split.")] = None,
    time: Annotated[
        str | None, _make_column_option("Timestamps. The latest rows are held out.")
    ] = None,
    detect: Annotated[
        list[str] | None,
        Option(
            metavar="KIND",
            help="Detect only copies, key, time or identifier (repeatable), or none. Default: all.",
        ),
    ] = None,
    test: Annotated[float, Option(help="The fraction of rows in the test set.")] = 0.2,
    cv: Annotated[
        str, Option(help="A number of folds, a resampler, or 'none' to finalize one --model.")
    ] = "auto",
    validation: Annotated[
        float | None, Option(help="The fraction of rows in a validation set, instead of folds.")
    ] = None,
    time_budget: Annotated[
        float | None, Option(metavar="SECONDS", help="Rank the candidates finished by then.")
    ] = None,
    seed: int = 0,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Fit on this Dask scheduler's workers.")
    ] = None,
    plugin: PluginOption = None,
    block: BlockOption = None,
    as_json: JsonOption = False,
    read_options: dict[str, Any],
) -> None:
    """Read the file, split it, call `rank_models(study, **arguments)` and print the results.

    Without folds, `only_model` is finalized instead. The other parameters are the shared options.
    """
    # Validate the arguments before reading the file or creating a run directory.
    metrics = [parse_spec(registry().metrics, text) for text in metric or ()]
    resampler = _parse_cv(cv)
    is_holdout = resampler is None and validation is None
    if is_holdout and not (finalize and only_model):
        raise SettingError("With --cv none nothing is compared. Give one --model and --finalize.")
    table = read_and_describe_table(file, read_options)

    def resolve_column(name: str | None) -> Any:
        return None if name is None else find_column(name, table.frame.columns)

    study = Study(
        table.frame,
        resolve_column(target),
        test=test,
        cv=resampler,
        validation=validation,
        task=task,  # type: ignore[arg-type]  # Study checks it
        weight=resolve_column(weight),
        exposure=resolve_column(exposure),
        positive=positive,
        ignore=[resolve_column(name) for name in ignore or ()],
        group=resolve_column(group),
        time=resolve_column(time),
        detect=detect != ["none"] and (detect or True),
        seed=seed,
        folder=out,
        source=build_source_record(file, read_options, table),
    )
    if is_holdout:
        print_results(study, None, study.finalize(only_model, metric=metrics or None), as_json)
        return
    with connect_cluster(scheduler) if scheduler else nullcontext() as executor:
        board = rank_models(
            study, metric=metrics or None, time_budget=time_budget, executor=executor, **arguments
        )
    final = None
    try:
        best = board.best()  # raises if only the baseline finished
        final = study.finalize(best) if finalize else None
    finally:  # print the leaderboard even if finalizing fails
        print_results(study, board, final, as_json)
    print_stderr(_format_next_step(out, finalize))


def add_study_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options of `run_study`, which reach `command` as `study_options`."""
    parameters = inspect.signature(run_study).parameters.values()
    options = [each for each in parameters if each.kind is not each.POSITIONAL_ONLY]
    return add_read_options(add_option_group(command, "study_options", options))


def load_plugins(study_options: Mapping[str, Any]) -> None:
    configure(files=study_options["plugin"] or (), block=study_options["block"] or ())


def _parse_cv(text: str) -> Any:
    if text.lower() in ("none", "0"):
        return None
    if text.isdecimal():
        return int(text)
    return text if text == "auto" else parse_spec(registry().resamplers, text)


def _format_next_step(out: Path | None, is_final: bool) -> str:
    if out is None:
        return "\nNothing was saved. Pass --out DIR to save the run for predict and report."
    run_directory = shlex.quote(str(out))
    if is_final:
        return (
            f"\nNext: kodachi predict {run_directory} NEW_FILE, or kodachi report {run_directory}"
        )
    return f"\nNext: kodachi finalize {run_directory}"
