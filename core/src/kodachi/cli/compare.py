"""`kodachi compare`."""

from collections.abc import Iterable
from typing import Annotated, Any

from typer import Option

from kodachi.cli.study_options import add_study_options, load_plugins, run_study
from kodachi.errors import SettingError
lazy from kodachi.model_selection import Study
lazy from kodachi.plugins import describe_component, parse_spec, registry


@add_study_options
def compare(
    *,
    model: Annotated[
        list[str] | None,
        Option(
            metavar="TEXT",
            help="A candidate, such as 'forest(max_depth=8)' or 'NAME=forest'. Repeatable. "
            "Default: the portfolio of --preset.",
        ),
    ] = None,
    preset: Annotated[
        str | None, Option(help="The default portfolio's size: fast, default or best.")
    ] = None,
    study_options: dict[str, Any],
) -> None:
    """Rank models on a file's training rows.

    The test set is not used unless --finalize is given.
    """
    load_plugins(study_options)
    models = _parse_models(model or ())
    if preset is not None:
        if models:
            raise SettingError("Give --preset or --model, not both.")
        registry().models.make("auto", preset=preset)
    only_model = next(iter(models.values())) if len(models) == 1 else None
    arguments = {"models": models or None, "preset": preset}
    run_study(Study.compare, arguments, only_model, **study_options)


def _parse_models(texts: Iterable[str]) -> dict[str, Any]:
    """Return the model of each `[NAME=]SPEC` by its name, which defaults to its description."""
    models: dict[str, Any] = {}
    for text in texts:
        name, _, spec = text.partition("=") if "=" in text.partition("(")[0] else ("", "", text)
        model = parse_spec(registry().models, spec.strip())
        name = name.strip() or describe_component(model)
        if describe_component(models.setdefault(name, model)) != describe_component(model):
            raise SettingError(f"Two models have the name {name!r}. Give each its own name.")
    return models
