"""The hook specifications. Each hook returns a mapping from names to factories, such as classes.

A factory takes a component's parameters as keyword arguments and returns the component. A plugin
implements the hooks that it needs, marks each with `@kodachi.hookimpl`, and declares its module as
an entry point in the group `kodachi`.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import pluggy

from kodachi.protocols import (
    Exporter,
    Impurity,
    Loss,
    Metric,
    Model,
    Predictor,
    Resampler,
    Savable,
    Splitter,
    Transform,
)

ENTRY_POINT_GROUP = "kodachi"

hookspec = pluggy.HookspecMarker(ENTRY_POINT_GROUP)
hookimpl = pluggy.HookimplMarker(ENTRY_POINT_GROUP)


class HookSpecs(Protocol):
    """The hooks that a plugin may implement."""

    @hookspec
    def kodachi_models(self) -> Mapping[str, Callable[..., Model[Predictor]]]:
        """Models, for `kodachi.model`, `--model` and the default comparison."""

    @hookspec
    def kodachi_impurities(self) -> Mapping[str, Callable[..., Impurity]]:
        """Impurities, for a tree's `impurity` parameter."""

    @hookspec
    def kodachi_splitters(self) -> Mapping[str, Callable[..., Splitter]]:
        """Splitters, for a tree's `splitter` parameter."""

    @hookspec
    def kodachi_losses(self) -> Mapping[str, Callable[..., Loss]]:
        """Losses, for boosting's `loss` parameter."""

    @hookspec
    def kodachi_metrics(self) -> Mapping[str, Callable[..., Metric]]:
        """Metrics, for `kodachi.score` and a study's `metric`."""

    @hookspec
    def kodachi_resamplers(self) -> Mapping[str, Callable[..., Resampler]]:
        """Resamplers, for a study's `cv`."""

    @hookspec
    def kodachi_transforms(self) -> Mapping[str, Callable[..., Transform]]:
        """Transforms, for `kodachi.pipeline`."""

    @hookspec
    def kodachi_savables(self) -> Mapping[str, type[Savable]]:
        """The classes of predictors and transformers, by the `kind` that model files name."""

    @hookspec
    def kodachi_exporters(self) -> Mapping[str, Callable[..., Exporter]]:
        """Writers for `Fitted.export`, by file suffix without the dot."""

    @hookspec
    def kodachi_adapters(self) -> Mapping[str, Callable[[Any], Model[Predictor] | None]]:
        """Functions that wrap a third-party estimator as a model, or return None if unsupported."""
