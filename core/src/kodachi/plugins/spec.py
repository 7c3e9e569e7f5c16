"""Converts between components and specs: strings such as `forest(max_depth=8)`.

A spec is parsed, never evaluated. It can contain only literals and registered names.
"""

import ast
from typing import Any

import numpy as np

from kodachi.errors import SettingError
from kodachi.plugins.catalog import Catalog
from kodachi.plugins.discovery import registry
from kodachi.settings import get_default_params, get_params

_LOWERCASE_CONSTANTS = {"true": True, "false": False, "none": None}


def describe_component(component: object) -> str:
    """Return the spec of a component: its registered name and its non-default parameters.

    Args:
        component: Any component. A `label` attribute that is not a parameter overrides the spec.

    Examples:
        >>> from kodachi.plugins import describe_component
        >>> describe_component(kd.model("forest", max_depth=8))
        'forest(max_depth=8)'
    """
    defaults = get_default_params(component)
    if isinstance(label := getattr(component, "label", None), str) and "label" not in defaults:
        return label
    arguments = [
        f"{name}={_format_value(value)}"
        for name, value in get_params(component).items()
        if repr(value) != repr(defaults[name])
    ]
    name = _find_registered_name(component) or type(component).__name__
    return f"{name}({', '.join(arguments)})" if arguments else name


def _find_registered_name(component: object) -> str | None:
    for catalog in registry().catalogs.values():
        for name, factory in catalog.items():
            if factory is type(component):
                return name
    return None


def _format_value(value: object) -> str:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, str):  # `str.split` would satisfy the Resampler protocol
        return repr(str(value))
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_format_value, value))}]"
    if any(isinstance(value, catalog.protocol) for catalog in registry().catalogs.values()):
        spec = describe_component(value)
        return spec if spec.endswith(")") else f"{spec}()"
    return repr(value)


def parse_spec[ComponentT](catalog: Catalog[ComponentT], text: str) -> ComponentT:
    """Return the component that a spec describes. This is the inverse of `describe_component`.

    Args:
        catalog: The catalog in which to look up the name.
        text: The spec. Parameter values may be nested specs.

    Raises:
        SettingError: If `text` is malformed, or has an unknown name or parameter.

    Examples:
        >>> from kodachi.plugins import parse_spec
        >>> parse_spec(kd.registry().models, "forest(max_depth=8)").max_depth
        8
    """
    if text in catalog:
        return catalog.make(text)
    try:
        return _build_component(catalog, _parse_expression(text))
    except SyntaxError, RecursionError:
        raise SettingError(
            f"Cannot read the {catalog.component_type} {text!r:.200}. "
            "Expected name or name(parameter=value, ...)."
        ) from None


def resolve_component[ComponentT](
    catalog: Catalog[ComponentT], component: ComponentT | str
) -> ComponentT:
    """Return the component that an argument denotes. Unlike `Catalog.resolve`, this parses specs.

    Args:
        catalog: The catalog of the expected component type.
        component: A component, a spec, or an object that an adapter accepts.

    Examples:
        >>> from kodachi.plugins import resolve_component
        >>> tree = resolve_component(kd.registry().models, "tree(max_depth=2)")
        >>> resolve_component(kd.registry().models, tree) is tree
        True
    """
    if isinstance(component, str):
        return parse_spec(catalog, component)
    return catalog.resolve(component)


def _parse_expression(text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except MemoryError, ValueError:  # raised for deep nesting and for a null byte
        raise SyntaxError from None


def _build_component[ComponentT](catalog: Catalog[ComponentT], node: ast.expr) -> ComponentT:
    match node:
        case ast.Name(id=name):
            return catalog.make(name)
        case ast.Call(func=ast.Name(id=name), args=[], keywords=keywords):
            params = {
                str(keyword.arg): _build_value(str(keyword.arg), keyword.value)
                for keyword in keywords
            }
            return catalog.make(name, **params)
    raise SyntaxError


def _build_value(parameter: str, node: ast.expr) -> Any:
    match node:
        case ast.Name(id=name):
            return _LOWERCASE_CONSTANTS.get(name, name)
        case ast.Call(func=ast.Name(id=name)):
            return _build_component(select_catalog(parameter, name), node)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return tuple(_build_value(parameter, item) for item in items)
    try:
        return ast.literal_eval(node)
    except ValueError, TypeError:
        raise SyntaxError from None


def select_catalog(parameter: str, name: str) -> Catalog[Any]:
    """Prefer the catalog that `parameter` is named after: `mse` and `poisson` are in several."""
    catalogs = registry().catalogs.values()
    by_parameter = [catalog for catalog in catalogs if parameter.startswith(catalog.component_type)]
    by_name = [catalog for catalog in catalogs if name in catalog]
    return (by_parameter or by_name or [registry().models])[0]
