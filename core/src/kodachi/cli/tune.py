"""`kodachi tune`."""

import ast
from collections.abc import Iterable
from typing import Annotated, Any

from typer import Option

from kodachi.cli.study_options import add_study_options, load_plugins, run_study
from kodachi.errors import SettingError
lazy from kodachi.model_selection import Study
lazy from kodachi.model_selection.tuning import check_search_available
lazy from kodachi.plugins import parse_spec, registry


@add_study_options
def tune(
    *,
    model: Annotated[str, Option(metavar="TEXT", help="The model to tune, such as 'boosting'.")],
    n_trials: Annotated[int, Option(help="The number of parameter sets to try.")] = 50,
    space: Annotated[
        list[str] | None,
        Option(
            metavar="PATH=VALUES",
            help="A range, as in \"l2=(0.1, 10, 'log')\", or a list of choices. Repeatable. "
            "Default: the model's own search space.",
        ),
    ] = None,
    study_options: dict[str, Any],
) -> None:
    """Search a model's hyperparameters on a file's training rows.

    The test set is not used unless --finalize is given.
    """
    load_plugins(study_options)
    check_search_available(n_trials)
    arguments = {
        "model": parse_spec(registry().models, model),
        "n_trials": n_trials,
        "space": _parse_space(space) if space else None,
    }
    run_study(Study.tune, arguments, None, **study_options)


def _parse_space(texts: Iterable[str]) -> dict[str, object]:
    space = {}
    for text in texts:
        path, _, values = text.partition("=")
        try:
            space[path.strip()] = ast.literal_eval(values.strip())
        except SyntaxError, ValueError:
            raise SettingError(
                f"Cannot read --space {text!r}. Expected PATH=(low, high), "
                "PATH=(low, high, 'log') or PATH=[choice, ...]."
            ) from None
    return space
