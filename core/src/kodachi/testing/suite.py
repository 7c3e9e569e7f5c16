"""Selects a component's conformance checks by the protocol that it implements."""

import dataclasses
import functools
import inspect
import pickle
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import attrs

from kodachi.errors import (
    CompileError,
    KodachiError,
    SettingError,
    format_names,
    format_unknown_name,
)
from kodachi.plugins import describe_component
from kodachi.plugins.messages import find_missing_members, get_protocol_members
from kodachi.protocols import Impurity, Loss, Metric, Model, Resampler, Splitter, Transform
from kodachi.runtime.worker import serialize_payload
from kodachi.testing import (
    impurity_checks,
    loss_checks,
    metric_checks,
    model_checks,
    resampler_checks,
    splitter_checks,
    transform_checks,
)
from kodachi.testing.check import Check, ConformanceError, fail, require


class _Suite(NamedTuple):
    checks: Mapping[str, Callable[[Any], None]]
    """The check functions by public name, which `skip` and `--skip` take."""
    contract: str
    """A protocol summary, added to a component's unexpected errors and compile errors."""
    make_subject: Callable[[Any], object] = lambda component: component
    """Builds the argument that all the checks of one component share."""


_SUITES: dict[type, _Suite] = {
    Model: _Suite(
        model_checks.CHECKS,
        "A model's fit(data, context) returns an object with predict(features, context).",
        model_checks.ModelAdapter,
    ),
    Impurity: _Suite(
        impurity_checks.CHECKS,
        "An @impurity takes (shares), or (mean, variance) for regression, then parameters with "
        "defaults, and returns one number.",
    ),
    Splitter: _Suite(
        splitter_checks.CHECKS,
        "A splitter's prepare(data, context) returns a Search, whose find(state, node, columns) "
        "returns a Split.",
        splitter_checks.make_host_tree,
    ),
    Loss: _Suite(
        loss_checks.CHECKS,
        "A @loss of one score takes (y, score), then parameters with defaults, and returns "
        "(value, gradient, hessian).",
    ),
    Metric: _Suite(
        metric_checks.CHECKS,
        "A metric receives classes as codes, and probabilities as rows by classes.",
    ),
    Resampler: _Suite(
        resampler_checks.CHECKS, "A resampler's split(rows, seed) returns a list of Folds."
    ),
    Transform: _Suite(
        transform_checks.CHECKS,
        "A transform's learn(data, context) returns an object with apply(features, context).",
        transform_checks.TransformAdapter,
    ),
}


def checks_for(*components: object, skip: Collection[str] = ()) -> list[Check]:
    """Return the conformance checks of the components.

    Nothing is fitted or compiled until a check is called.

    Args:
        *components: Component instances, such as models, metrics or impurities.
        skip: The names of checks to omit.

    Raises:
        SettingError: An argument implements no protocol, or `skip` has an unknown name.

    Examples:
        >>> from kodachi.testing import checks_for
        >>> [check.name for check in checks_for(kd.model("baseline"), skip=["settings"])][:2]
        ['picklable', 'outputs']
    """
    checks = [check for component in components for check in _build_checks(component)]
    names = sorted({check.name for check in checks})
    for name in set(skip).difference(names):
        raise SettingError(format_unknown_name("check", name, names))
    return [check for check in checks if check.name not in skip]


def assert_conforms(*components: object, skip: Collection[str] = ()) -> None:
    """Run every conformance check of the components.

    Args:
        *components: Component instances, such as models, metrics or impurities.
        skip: The names of checks to omit.

    Raises:
        ConformanceError: At least one check failed. The message lists all failures.

    Examples:
        >>> from kodachi.testing import assert_conforms
        >>> assert_conforms(kd.registry().metrics.make("accuracy"))
    """
    verdicts = [(check, check.verdict()) for check in checks_for(*components, skip=skip)]
    if failures := [
        f"{check}: {message}" for check, (outcome, message) in verdicts if outcome == "failed"
    ]:
        raise ConformanceError("\n".join(failures))


def _build_checks(component: object) -> list[Check]:
    if isinstance(component, type):
        raise SettingError(
            f"Expected a component instance but got its class. Write {component.__name__}()."
        )
    suite = next(
        (suite for protocol, suite in _SUITES.items() if isinstance(component, protocol)), None
    )
    if suite is None:
        raise SettingError(_format_protocol_mismatch(component))
    subject = functools.cache(lambda: suite.make_subject(component))

    def run_check(check: Callable[[Any], None]) -> None:
        try:
            check(subject())
        except Exception as error:
            if isinstance(error, CompileError) or not isinstance(error, KodachiError):
                error.add_note(suite.contract)
            raise

    description = describe_component(component)
    return [
        Check(description, "picklable", functools.partial(_check_picklable, component)),
        Check(description, "settings", functools.partial(_check_parameter_fields, component)),
        *(
            Check(description, name, functools.partial(run_check, check))
            for name, check in suite.checks.items()
        ),
    ]


def _format_protocol_mismatch(component: object) -> str:
    protocol_names = format_names(protocol.__name__ for protocol in _SUITES)
    message = f"{component!r} implements none of {protocol_names}."
    if inspect.isfunction(component):
        return f"{message} Decorate it with @kodachi.impurity, @kodachi.loss or @kodachi.metric."
    for protocol in _SUITES:
        if len(missing := find_missing_members(protocol, component)) < len(
            get_protocol_members(protocol)
        ):
            message += f" To be a {protocol.__name__}, it needs {format_names(missing)}."
    return message


def _check_parameter_fields(component: object) -> None:
    public_attributes = {
        name for name in getattr(component, "__dict__", ()) if not name.startswith("_")
    }
    require(
        attrs.has(type(component)) or dataclasses.is_dataclass(component) or not public_attributes,
        f"Grids and leaderboards cannot access {format_names(sorted(public_attributes))}",
        "Make the component a frozen dataclass or attrs class",
    )


def _check_picklable(component: object) -> None:
    try:
        pickle.loads(serialize_payload(component))
    except (TypeError, pickle.PicklingError) as error:
        fail(
            f"The component cannot be pickled for a cluster: {error}", "Keep only parameters in it"
        )
