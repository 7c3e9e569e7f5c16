"""`kodachi predict`."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
lazy import polars as pl

from kodachi.cli.model_input import get_feature_dtypes, read_model_batches
from kodachi.cli.options import (
    BlockOption,
    ForceOption,
    JsonOption,
    PluginOption,
    add_read_options,
    check_output_path,
)
from kodachi.cli.runs import open_model
from kodachi.cli.terminal import print_json, print_stderr, print_stdout
from kodachi.errors import SettingError
from kodachi.text import format_count
lazy from kodachi.data.encoding import encode_frame, get_unseen_examples, warn_unseen_categories
lazy from kodachi.data.exposure import apply_exposure, read_exposure
lazy from kodachi.fitting.fitted_model import Fitted
lazy from kodachi.fitting.outputs import BOUND_NAMES, predict_bounds, predict_outputs
lazy from kodachi.plugins import configure
lazy from kodachi.protocols import IntervalPredictor
lazy from kodachi.reading import kept_columns, write_batches
lazy from kodachi.runtime import Context


@add_read_options
def predict(
    model: Annotated[Path, Argument(help="A model file, or a finalized run directory.")],
    file: Annotated[Path, Argument(help="The rows to score.")],
    *,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Its suffix sets the format. Default: CSV, printed."),
    ] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Copy it to the output. Repeatable.")
    ] = None,
    force: ForceOption = False,
    plugin: PluginOption = None,
    block: BlockOption = None,
    as_json: JsonOption = False,
    read_options: dict[str, Any],
) -> None:
    """Predict the rows of a file, in batches."""
    configure(files=plugin or (), block=block or ())
    if as_json and output is None:
        raise SettingError("--json uses standard output, so the predictions need --output.")
    check_output_path(output, force)
    fitted = open_model(model)
    dtypes, kept_names = get_feature_dtypes(fitted), list(dict.fromkeys(keep or ()))
    notes: list[str] = []
    batches = read_model_batches(model, fitted, file, read_options, dtypes, kept_names, notes)
    row_count = write_batches(_predict_batches(fitted, batches, kept_names), output)
    print_stderr("\n  ".join([f"{file}: {format_count(row_count, 'row')}.", *notes]))
    if as_json:
        print_json({"rows": row_count, "output": str(output)})
    elif output is not None:
        print_stdout(f"Wrote {format_count(row_count, 'row')} to {output}")


def _predict_batches(
    fitted: Fitted[Any], batches: Iterator[pl.DataFrame], kept_names: list[str]
) -> Iterator[pl.DataFrame]:
    output_names = ["prediction", *(f"probability_{label}" for label in fitted.classes)]
    interval_predictor = (
        fitted.predictor if isinstance(fitted.predictor, IntervalPredictor) else None
    )
    if interval_predictor is not None:
        output_names += BOUND_NAMES
    for name in set(kept_names).intersection(output_names):
        raise SettingError(f"--keep {name!r} conflicts with an output column of that name.")
    context, unseen_counts = Context(), Counter[str]()
    unseen_examples: dict[str, list[str]] = {}
    first_row = 0
    with context.progress("rows scored") as advance:
        for batch in batches:
            encoded = encode_frame(batch, fitted.schema.columns)
            unseen_counts.update(encoded.unseen)
            unseen_examples = get_unseen_examples(encoded.features) | unseen_examples
            outputs = predict_outputs(
                fitted.predictor, encoded.features, fitted.schema.target, context
            )
            exposure = None
            if (exposure_name := fitted.schema.target.exposure) is not None:
                exposure = read_exposure(batch, exposure_name, first_row=first_row)
            first_row += batch.height
            details = outputs = apply_exposure(outputs, exposure)
            if interval_predictor is not None:
                details = predict_bounds(interval_predictor, encoded.features, exposure, context)
            results = dict(zip(output_names, [fitted.decide(outputs), *details.T], strict=False))
            yield pl.DataFrame(kept_columns(batch, kept_names).to_dict() | results)
            advance(batch.height)
    warn_unseen_categories(unseen_counts, unseen_examples)
