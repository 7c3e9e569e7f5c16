"""Checks that every public name has a complete docstring, and runs the docstrings' examples."""

import doctest
import inspect
import re
import shutil
from annotationlib import Format
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi import protocols
from support.public_api import collect_public_objects

ROOT = Path(__file__).parents[2]
PUBLIC_OBJECTS = collect_public_objects()
PROTOCOL_MEMBERS = {
    member
    for protocol in vars(protocols).values()
    if getattr(protocol, "_is_protocol", False)
    for member in protocol.__protocol_attrs__
}


def find_omissions(value, *, needs_example):
    """Return what the docstring of the class or function `value` lacks."""
    docstring = (vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__) or ""
    if not docstring:
        return ["a docstring"]
    omissions = [
        f"parameter {name!r}"
        for name in list_parameters(value)
        if not re.search(rf"^\s+\**{name}:", inspect.getdoc(value), re.MULTILINE)
    ]
    return_type = inspect.isfunction(value) and inspect.get_annotations(value, format=Format.STRING)
    has_result = return_type and return_type.get("return") not in (None, "None", "NoReturn")
    if has_result and not re.search(r"^Return\b|Returns:|Yields:", docstring):
        omissions.append("the result")
    if needs_example and ">>>" not in docstring:
        omissions.append("an example")
    return omissions


def list_parameters(value):
    if inspect.isclass(value) and (
        issubclass(value, Exception) or getattr(value, "_is_protocol", False)
    ):
        return []
    parameters = inspect.signature(value, annotation_format=Format.STRING).parameters
    return [name for name in parameters if name not in ("self", "cls", "typing_context")]


def iter_public_methods(owner):
    """Yield the public methods and properties of `owner` that no protocol documents."""
    is_protocol = getattr(owner, "_is_protocol", False)
    for name, member in vars(owner).items():
        if not name.startswith("_") and (is_protocol or name not in PROTOCOL_MEMBERS):
            yield name, member


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_docstring_is_complete(name):
    value = PUBLIC_OBJECTS[name]
    omissions = {name: find_omissions(value, needs_example=True)}
    for member_name, member in iter_public_methods(value) if inspect.isclass(value) else ():
        function = getattr(member, "__func__", member)
        if inspect.isfunction(function):
            omissions[member_name] = find_omissions(function, needs_example=False)
        elif isinstance(member, property) and not member.__doc__:
            omissions[member_name] = ["a docstring"]
    assert {key: missing for key, missing in omissions.items() if missing} == {}


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_docstring_examples_run(name, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples" / "data", tmp_path / "examples" / "data")
    monkeypatch.chdir(tmp_path)
    value = PUBLIC_OBJECTS[name]
    penguins = kd.read("examples/data/penguins.csv").drop_nulls()
    namespace = {"kd": kd, "np": np, "pl": pl, "penguins": penguins}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for example in doctest.DocTestFinder().find(value, name, module=False, globs=namespace):
        runner.run(example)
    assert runner.failures == 0


def test_find_omissions_reports_each_missing_section():
    def scale_values(values, factor) -> float:
        """Scale values.

        Args:
            values: The input.
        """

    expected = ["parameter 'factor'", "the result", "an example"]
    assert find_omissions(scale_values, needs_example=True) == expected
