"""Converts predictors and transformers to and from `State`, by their registered `kind`."""

from typing import Any, cast

from kodachi.data import Schema
from kodachi.errors import ModelFileError
from kodachi.plugins.discovery import registry
from kodachi.protocols import Savable, State


def dump(component: object) -> State:
    """Return the `State` of a predictor or transformer, after checking that it can be restored.

    Args:
        component: The fitted object.

    Raises:
        ModelFileError: If it is not `Savable`, or its `kind` is not registered.

    Examples:
        >>> from kodachi.plugins import dump
        >>> dump(kd.fit("baseline", penguins, target="species").predictor).version
        1
    """
    if reason := getattr(component, "unsavable", None):
        raise ModelFileError(f"This model cannot be saved: {reason}.")
    if not isinstance(component, Savable):
        raise ModelFileError(
            f"{type(component).__name__} cannot be saved, because a model file holds no code. "
            "Implement `kind`, `version`, `to_state` and `from_state`, as in `kodachi.Savable`."
        )
    state = component.to_state()
    if state.kind not in registry().savables:
        raise ModelFileError(
            f"The kind {state.kind!r} is not registered, so its file could not be loaded. "
            "Return its class from the `kodachi_savables` hook."
        )
    return state


def restore(state: State, schema: Schema, protocol: type) -> Any:
    """Return the predictor or transformer that a `State` holds.

    Args:
        state: The result of `dump`, possibly read from an untrusted file.
        schema: The schema of the object's input.
        protocol: The expected protocol, `Predictor` or `Transformer`.

    Raises:
        ModelFileError: If the `kind` is unknown, the version is too new or the state is invalid.

    Examples:
        >>> from kodachi.plugins import dump, restore
        >>> fitted = kd.fit("baseline", penguins, target="species")
        >>> restored = restore(dump(fitted.predictor), fitted.schema, kd.Predictor)
        >>> type(restored) is type(fitted.predictor)
        True
    """
    if state.kind not in registry().savables:
        raise ModelFileError(
            f"This model contains a {state.kind!r}, which no installed plugin can load. "
            "Install the plugin that it was fitted with."
        )
    savable_class = cast("type[Savable]", registry().savables[state.kind])
    if state.version > savable_class.version:
        raise ModelFileError(
            f"This model contains version {state.version} of {state.kind!r}, and the installed "
            f"plugin reads up to version {savable_class.version}. Upgrade it."
        )
    state.require(state.version >= 1, f"version={state.version} must be at least 1")
    component = savable_class.from_state(state, schema)
    state.require(isinstance(component, protocol), f"expected a {protocol.__name__}")
    return component
