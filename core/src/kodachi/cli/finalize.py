"""`kodachi finalize` and `kodachi report`, which continue from a run directory."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kodachi.cli.options import (
    BlockOption,
    DataOption,
    ForceOption,
    JsonOption,
    PluginOption,
    check_output_path,
)
from kodachi.cli.results import print_results
from kodachi.cli.runs import open_study
from kodachi.cli.terminal import print_json, print_stderr, print_stdout
from kodachi.errors import SettingError, StudyError
lazy from kodachi.model_selection import BestFBeta, LowestCost, PrecisionAtLeast, RecallAtLeast
lazy from kodachi.plugins import configure

RunDirectoryArgument = Annotated[
    Path, Argument(metavar="DIR", help="The run directory from compare --out.")
]


def finalize(
    run_directory: RunDirectoryArgument,
    *,
    model: Annotated[str | None, Option(help="The model to finalize. Default: the best.")] = None,
    simplest: Annotated[
        bool, Option("--simplest", help="Take the simplest within one standard error of the best.")
    ] = False,
    recall: Annotated[float | None, Option(help="Set the threshold for this recall.")] = None,
    confidence: Annotated[
        float | None, Option(help="The probability that new data reaches --recall. Default: 0.95.")
    ] = None,
    precision: Annotated[float | None, Option(help="Set the threshold for this precision.")] = None,
    fbeta: Annotated[float | None, Option(help="Set the threshold for the best F-beta.")] = None,
    miss_cost: Annotated[
        float | None, Option(help="Minimize cost: this per false negative, 1 per false positive.")
    ] = None,
    threshold: Annotated[float | None, Option(help="Use this decision threshold.")] = None,
    coverage: Annotated[
        float | None, Option(help="Add prediction intervals that contain this fraction of rows.")
    ] = None,
    refit: Annotated[
        bool, Option("--refit", help="Then train on all rows, for predict. The scores are kept.")
    ] = False,
    reopen: Annotated[
        str | None, Option(metavar="REASON", help="Score the test set again. It is recorded.")
    ] = None,
    data: DataOption = None,
    plugin: PluginOption = None,
    block: BlockOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fit the selected model on the training set and score it on the test set, once."""
    configure(files=plugin or (), block=block or ())
    if confidence is not None and recall is None:
        raise SettingError("Only --recall has a --confidence. Give both, or drop --confidence.")
    confidence_arguments = {} if confidence is None else {"confidence": confidence}
    rules = [
        None if recall is None else RecallAtLeast(recall, **confidence_arguments),
        None if precision is None else PrecisionAtLeast(precision),
        None if fbeta is None else BestFBeta(fbeta),
        None if miss_cost is None else LowestCost(miss=miss_cost),
        threshold,
    ]
    requested_rules = [rule for rule in rules if rule is not None]
    if len(requested_rules) > 1:
        raise SettingError("Give one of --recall, --precision, --fbeta, --miss-cost, --threshold.")
    if simplest and model:
        raise SettingError("Give either --simplest or --model.")
    study = open_study(run_directory, data)
    selected_model = study.board.best(simplest=True) if simplest and study.board else model
    rule = requested_rules[0] if requested_rules else None
    previous = study.final
    extends_previous = selected_model is None and rule is None and reopen is None
    if previous is not None and extends_previous and (refit or coverage is not None):
        selected_model = previous.model
        rule = None if previous.threshold is None else previous.threshold.value
    final = study.finalize(selected_model, threshold=rule, coverage=coverage, reopen=reopen)
    if refit:
        final.refit()
    print_results(study, None, final, as_json)
    if refit:
        print_stderr(f"Refitted {final.name} on all rows. The test scores are from before that.")


def report(
    run_directory: RunDirectoryArgument,
    *,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: report.html in the run directory.")
    ] = None,
    by: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Show its subgroups. Repeatable.")
    ] = None,
    force: ForceOption = False,
    data: DataOption = None,
    plugin: PluginOption = None,
    block: BlockOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write an HTML report of a finalized run."""
    configure(files=plugin or (), block=block or ())
    check_output_path(output, force)
    final = open_study(run_directory, data).final
    if final is None:
        raise StudyError(
            f"{run_directory} has no final model yet. Run: kodachi finalize {run_directory}"
        )
    path = output or run_directory / "report.html"
    final.report(path, by=by or None)
    if as_json:
        print_json({"report": str(path)})
    else:
        print_stdout(f"Wrote {path}")
