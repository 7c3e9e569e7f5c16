"""`kodachi plugins list`, `check` and `new`."""

import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer

from kodachi.cli.options import BlockOption, JsonOption, PluginOption
from kodachi.cli.terminal import print_json, print_stdout
from kodachi.errors import SettingError, capture_warnings, format_unknown_name
lazy from kodachi.plugins import configure, load_file, parse_spec, registry
lazy from kodachi.scaffold import write_plugin
lazy from kodachi.testing import checks_for

app = typer.Typer(help="List, check and create plugins.", no_args_is_help=True)

_NON_COMPONENT_CATALOGS = ("savables", "exporters", "adapters")


@app.command("list")
def list_plugins(
    plugin: PluginOption = None, block: BlockOption = None, as_json: JsonOption = False
) -> None:
    """Show each plugin with its components, and the plugins that failed or are blocked."""
    with capture_warnings():  # the failures are printed below
        configure(files=plugin or (), block=block or ())
        plugin_registry = registry()
    plugins = {
        name: plugin_registry.list_components(name) for name in sorted(plugin_registry.origins)
    }
    if as_json:
        print_json(
            {
                "plugins": [
                    {"name": name, "origin": plugin_registry.origins[name], "parts": components}
                    for name, components in plugins.items()
                ],
                "failures": [failure._asdict() for failure in plugin_registry.failures],
                "blocked": plugin_registry.blocked,
            }
        )
        return
    width = shutil.get_terminal_size().columns
    for name, components in plugins.items():
        print_stdout(f"{name} ({plugin_registry.origins[name]})")
        for catalog_name in [key for key in components if key != "savables"]:
            line = f"  {catalog_name + ':':12}{', '.join(components[catalog_name])}"
            print_stdout(
                textwrap.fill(line, width, subsequent_indent=" " * 14, break_long_words=False)
            )
    for name, reason in plugin_registry.failures:
        print_stdout(f"Plugin {name!r} failed: {reason}.")
    if plugin_registry.blocked:
        print_stdout(f"Blocked: {', '.join(plugin_registry.blocked)}.")


@app.command("check")
def check_plugin(
    name_or_file: Annotated[
        str,
        typer.Argument(
            metavar="NAME_OR_FILE",
            help="A plugin, a FILE.py, or a component such as 'tsallis(q=2)'.",
        ),
    ],
    skip: Annotated[
        list[str] | None, typer.Option(metavar="CHECK", help="Skip this check. Repeatable.")
    ] = None,
    plugin: PluginOption = None,
    block: BlockOption = None,
) -> None:
    """Run the conformance suite. The exit status is 1 if any check fails."""
    with capture_warnings():
        configure(files=plugin or (), block=block or ())
        name = load_file(name_or_file) if name_or_file.endswith(".py") else name_or_file
        failures = [reason for failed, reason in registry().failures if failed == name]
    for reason in failures:
        print_stdout(f"failed   loading: {reason}.")
    outcome_counts = Counter(failed=len(failures))
    first_check_by_message: dict[tuple[str, str], str] = {}
    for check in checks_for(*_iter_components(name), skip=skip or ()):
        outcome, message = check.verdict()
        outcome_counts[outcome] += 1
        # One defect, such as a function that does not compile, can fail many checks.
        first_check = first_check_by_message.setdefault((check.part, message), check.name)
        details = message if first_check == check.name or not message else f"Same as {first_check}."
        print_stdout(
            f"{outcome:8} {check.part}: {check.name}" + (f". {details}" if details else "")
        )
    print_stdout(
        ", ".join(
            f"{outcome_counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped")
        )
    )
    if outcome_counts["failed"] or not outcome_counts["passed"]:
        raise typer.Exit(1)


def _iter_components(name: str) -> Iterator[object]:
    """Yield the components of the plugin `name`, and any component that `name` specifies."""
    plugin_registry = registry()
    catalogs = {
        catalog_name: catalog
        for catalog_name, catalog in plugin_registry.catalogs.items()
        if catalog_name not in _NON_COMPONENT_CATALOGS
    }
    plugin_components = [
        (catalog_name, component)
        for catalog_name, components in plugin_registry.list_components(name).items()
        for component in components
    ]
    component_name = name.partition("(")[0].strip()
    named_components = [
        (catalog_name, name)
        for catalog_name, catalog in catalogs.items()
        if component_name in catalog
    ]
    plugins = [*plugin_registry.origins, *(failure.plugin for failure in plugin_registry.failures)]
    if not named_components and name not in plugins:
        components = [component for catalog in catalogs.values() for component in catalog]
        raise SettingError(
            format_unknown_name("plugin or component", name, dict.fromkeys([*plugins, *components]))
        )
    for catalog_name, text in dict.fromkeys(plugin_components + named_components):
        try:
            if catalog_name in catalogs:
                yield parse_spec(catalogs[catalog_name], text)
        except SettingError as error:
            if not plugin_components:
                raise
            print_stdout(f"skipped  {text}: check it with parameters, as in '{text}(...)'. {error}")


@app.command("new")
def create_plugin(
    name: Annotated[str, typer.Argument(help="The name of the plugin, component and directory.")],
    kind: Annotated[
        Literal["impurity", "splitter", "loss", "metric", "model", "resampler", "transform"],
        typer.Option(help="The protocol that the component implements."),
    ] = "impurity",
) -> None:
    """Write a small typed plugin, with tests, into ./NAME."""
    component = write_plugin(Path(), name, kind)
    print_stdout(f"Wrote the {kind} {component!r} into {name}. Next:\n")
    print_stdout(f"  pip install -e ./{name}\n  kodachi plugins check {component}")
