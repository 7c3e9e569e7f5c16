"""Validators and accessors for the parameters of components (frozen attrs classes, dataclasses)."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any, Literal

import attrs

from kodachi.errors import SettingError, format_names, format_unknown_name

_MAX_INT64 = 2**63 - 1

type Validator = Callable[[Any, attrs.Attribute[Any], Any], None]
type MaxFeatures = int | float | Literal["sqrt", "log2"] | None


def make_validator(
    accepts: Callable[[Any], bool], expected: str, *, or_none: bool = False
) -> Validator:
    """Return an attrs validator that raises `SettingError` for a rejected value.

    Args:
        accepts: A predicate that is true for valid values.
        expected: The end of the message "<parameter> must be ...".
        or_none: Whether None is valid too.

    Examples:
        >>> from kodachi.settings import make_validator
        >>> is_even = make_validator(lambda value: value % 2 == 0, "an even integer")
    """

    def validate(instance: object, field: attrs.Attribute[Any], value: object) -> None:
        if not ((or_none and value is None) or accepts(value)):
            alternative = ", or None" if or_none else ""
            raise SettingError(f"{field.name} must be {expected}{alternative}; got {value!r}.")

    return validate


def whole(at_least: int, *, at_most: int = _MAX_INT64, or_none: bool = False) -> Validator:
    """Return an attrs validator for an integer in a range. Booleans are rejected.

    Args:
        at_least: The inclusive lower bound.
        at_most: The inclusive upper bound.
        or_none: Whether None is valid too.

    Examples:
        >>> import attrs
        >>> from kodachi.settings import whole
        >>> max_depth = attrs.field(default=None, validator=whole(1, or_none=True))
    """
    upper_bound = f" and at most {at_most:,}" if at_most < _MAX_INT64 else ""
    return make_validator(
        lambda value: _is_number(value, Integral) and at_least <= value <= at_most,
        f"an integer of at least {at_least}{upper_bound}",
        or_none=or_none,
    )


def real(
    *,
    at_least: float = -math.inf,
    above: float = -math.inf,
    at_most: float = math.inf,
    below: float = math.inf,
    or_none: bool = False,
) -> Validator:
    """Return an attrs validator for a finite number in a range. Booleans are rejected.

    Args:
        at_least: The inclusive lower bound.
        above: The exclusive lower bound.
        at_most: The inclusive upper bound.
        below: The exclusive upper bound.
        or_none: Whether None is valid too.

    Examples:
        >>> import attrs
        >>> from kodachi.settings import real
        >>> learning_rate = attrs.field(default=0.1, validator=real(above=0, at_most=1))
    """
    bounds = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    limits = [f"{relation} {bound:g}" for relation, bound in bounds.items() if math.isfinite(bound)]
    return make_validator(
        lambda value: (
            _is_number(value, Real) and at_least <= value <= at_most and above < value < below
        ),
        "a finite number" + (", " + " and ".join(limits) if limits else ""),
        or_none=or_none,
    )


def count_or_fraction(*keywords: str) -> Validator:
    """Return a validator for a count of at least 1, a fraction in (0, 1], a keyword, or None.

    Args:
        *keywords: The strings that are valid too.

    Examples:
        >>> import attrs
        >>> from kodachi.settings import count_or_fraction
        >>> max_features = attrs.field(default="sqrt", validator=count_or_fraction("sqrt"))
    """

    def is_valid(value: Any) -> bool:
        if _is_number(value, Integral):
            return bool(value >= 1)
        return bool(0 < value <= 1) if _is_number(value, Real) else value in keywords

    choices = ["an integer of at least 1", "a fraction in (0, 1]", *map(repr, keywords)]
    return make_validator(is_valid, ", ".join(choices), or_none=True)


def validate_max_features(instance: object, field: attrs.Attribute[Any], value: object) -> None:
    """Validate a value for `resolve_max_features`. This is an attrs validator.

    Args:
        instance: The component that is being constructed.
        field: The parameter's attrs field.
        value: A count, a fraction in (0, 1], "sqrt", "log2" or None.

    Raises:
        SettingError: If `value` is none of these.

    Examples:
        >>> import attrs
        >>> from kodachi.settings import validate_max_features
        >>> max_features = attrs.field(default="sqrt", validator=validate_max_features)
    """
    count_or_fraction("sqrt", "log2")(instance, field, value)


def resolve_max_features(max_features: MaxFeatures, n_columns: int) -> int:
    """Return the number of columns to search per node: rounded down, but at least 1.

    Args:
        max_features: A count, a fraction of `n_columns`, "sqrt", "log2", or None for all.
        n_columns: The number of available columns, which is the upper bound of the result.

    Examples:
        >>> from kodachi.settings import resolve_max_features
        >>> resolve_max_features(0.5, 3), resolve_max_features("sqrt", 10)
        (1, 3)
    """
    match max_features:
        case None:
            count = n_columns
        case "sqrt":
            count = math.isqrt(n_columns)
        case "log2":
            count = n_columns.bit_length() - 1
        case number:
            count = int(number if isinstance(number, Integral) else number * n_columns)
    return min(max(count, 1), n_columns)


def one_of(*choices: object) -> Validator:
    """Return an attrs validator for a fixed set of values.

    Args:
        *choices: The valid values.

    Examples:
        >>> import attrs
        >>> from kodachi.settings import one_of
        >>> weights = attrs.field(default="uniform", validator=one_of("uniform", "distance"))
    """
    return make_validator(lambda value: value in choices, f"one of {format_names(choices)}")


def flag(instance: object, field: attrs.Attribute[Any], value: object) -> None:
    """Validate a Boolean parameter. This is an attrs validator.

    Args:
        instance: The component that is being constructed.
        field: The parameter's attrs field.
        value: The value to validate.

    Examples:
        >>> import attrs
        >>> from kodachi.settings import flag
        >>> bootstrap = attrs.field(default=True, validator=flag)
    """
    if not isinstance(value, bool):
        raise SettingError(f"{field.name} must be True or False; got {value!r}.")


def _is_number(value: object, number_type: type) -> bool:
    return isinstance(value, number_type) and not isinstance(value, bool)


def get_default_params(component: object) -> dict[str, object]:
    """Return each parameter's default, or a sentinel for a required parameter.

    Args:
        component: An attrs or dataclass instance. Any other object has no parameters.

    Examples:
        >>> from kodachi.settings import get_default_params
        >>> get_default_params(kd.model("tree", max_depth=3))["max_depth"] is None
        True
    """
    component_type = type(component)
    if attrs.has(component_type):
        return {field.name: field.default for field in attrs.fields(component_type) if field.init}
    if dataclasses.is_dataclass(component_type):
        return {
            field.name: field.default for field in dataclasses.fields(component_type) if field.init
        }
    return {}


def get_params(component: object) -> dict[str, Any]:
    """Return each parameter's value, by name.

    Args:
        component: An attrs or dataclass instance. Any other object has no parameters.

    Examples:
        >>> from kodachi.settings import get_params
        >>> get_params(kd.model("tree", max_depth=3))["max_depth"]
        3
    """
    return {name: getattr(component, name) for name in get_default_params(component)}


def replace_params[ComponentT](component: ComponentT, changes: Mapping[str, object]) -> ComponentT:
    """Return a validated copy of a component with some parameters replaced.

    Args:
        component: An attrs or dataclass instance.
        changes: The new values, by parameter name.

    Raises:
        SettingError: If a name is unknown or a value is invalid.

    Examples:
        >>> from kodachi.settings import replace_params
        >>> replace_params(kd.model("tree"), {"max_depth": 3}).max_depth
        3
    """
    params = get_params(component)
    for name in changes.keys() - params.keys():
        raise SettingError(format_unknown_name(f"{type(component).__name__} setting", name, params))
    return type(component)(**(params | dict(changes)))


def iter_nested_params(component: object) -> Iterator[object]:
    """Traverse a component's parameters depth first.

    Args:
        component: The root of the traversal. Tuples and lists are traversed too.

    Yields:
        `component`, and then every parameter value at any depth.

    Examples:
        >>> from kodachi.settings import iter_nested_params
        >>> list(iter_nested_params([1, (2,)]))
        [[1, (2,)], 1, (2,), 2]
    """
    yield component
    for value in (
        component if isinstance(component, tuple | list) else get_params(component).values()
    ):
        yield from iter_nested_params(value)
