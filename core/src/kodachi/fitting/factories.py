"""Factories for models, transforms, pipelines and parameter grids."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, overload

from kodachi.errors import LimitError, SettingError
from kodachi.limits import MAX_CANDIDATES
from kodachi.plugins import registry, replace_param_paths, resolve_component
from kodachi.protocols import Model, Transform


def model(name: str, /, **params: object) -> Model[Any]:
    """Return an unfitted model from the registry.

    Args:
        name: The registered name, such as "forest".
        **params: The model's hyperparameters.

    Raises:
        SettingError: If the name or a parameter is unknown, or a value is invalid.

    Examples:
        >>> kd.model("tree", max_depth=3).max_depth
        3
    """
    return registry().models.make(name, **params)


def transform(name: str, /, **params: object) -> Transform:
    """Return an unfitted transform from the registry.

    Args:
        name: The registered name, such as "standardize".
        **params: The transform's parameters.

    Examples:
        >>> model = kd.pipeline(kd.transform("standardize"), "knn")
    """
    return registry().transforms.make(name, **params)


def pipeline(*steps: Transform | Model[Any] | str) -> Model[Any]:
    """Return a model that applies transforms before a final model. Each fit refits them all.

    Args:
        *steps: The transforms followed by the model, as objects or registered names.

    Examples:
        >>> model = kd.pipeline("impute", "standardize", "logistic")
    """
    if not steps:
        raise SettingError("A pipeline needs at least its last step, the model.")
    return model("pipeline", transforms=steps[:-1], model=steps[-1])


@overload
def grid(base: str, /, **axes: Iterable[object]) -> list[Model[Any]]: ...
@overload
def grid[ModelT: Model[Any]](base: ModelT, /, **axes: Iterable[object]) -> list[ModelT]: ...
def grid(base: Model[Any] | str, /, **axes: Iterable[object]) -> list[Any]:
    """Return a copy of a model for each combination of hyperparameter values, for grid search.

    Args:
        base: A model, or its registered name.
        **axes: The values to try for each hyperparameter. A nested one goes by its path, such
            as `model__l2` in a pipeline.

    Raises:
        LimitError: If there are more than `MAX_CANDIDATES` combinations.

    Examples:
        >>> [tree.max_depth for tree in kd.grid("tree", max_depth=[2, 4])]
        [2, 4]
    """
    resolved = resolve_component(registry().models, base)
    base = resolved if isinstance(base, str) else base
    values = {name: _validate_axis(name, axis) for name, axis in axes.items()}
    if (size := math.prod(map(len, values.values()))) > MAX_CANDIDATES:
        raise LimitError(f"This grid has {size:,} models; the limit is {MAX_CANDIDATES:,}.")
    return [
        replace_param_paths(base, dict(zip(values, combination, strict=True)))
        for combination in itertools.product(*values.values())
    ]


def _validate_axis(name: str, axis: Iterable[object]) -> list[object]:
    is_collection = isinstance(axis, Iterable) and not isinstance(axis, str)
    if is_collection and (values := list(itertools.islice(axis, MAX_CANDIDATES + 1))):
        return values
    raise SettingError(f"A grid needs a list of one or more values for {name}; got {axis!r}.")
