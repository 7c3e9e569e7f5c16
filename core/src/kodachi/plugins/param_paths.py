"""Nested parameters by path, as in scikit-learn: `model__l2`, or `transforms__0__k` in a tuple."""

from collections.abc import Iterator, Mapping
from typing import Any

from kodachi.data import Dataset
from kodachi.errors import SettingError
from kodachi.plugins.messages import format_unknown_parameter
from kodachi.plugins.spec import select_catalog
from kodachi.protocols import SearchSpace, Tunable
from kodachi.settings import get_params, replace_params

_SEPARATOR = "__"


def iter_param_paths(component: object) -> Iterator[tuple[str, Any]]:
    """Traverse a component's parameters, and those of the components that they hold.

    Args:
        component: An attrs or dataclass instance.

    Yields:
        Each parameter's path and value.

    Examples:
        >>> from kodachi.plugins import iter_param_paths
        >>> dict(iter_param_paths(kd.pipeline("impute", kd.model("knn"))))["model__n_neighbors"]
        5
    """
    for name, value in get_params(component).items():
        yield name, value
        for path, nested_value in iter_param_paths(value):
            yield f"{name}{_SEPARATOR}{path}", nested_value


def replace_param_paths[ComponentT](
    component: ComponentT, changes: Mapping[str, object]
) -> ComponentT:
    """Return a validated copy of a component with parameters replaced at any depth.

    Args:
        component: An attrs or dataclass instance.
        changes: The new values by path. A nested component may have been given by its name.

    Raises:
        SettingError: If a path is unknown or a value is invalid.

    Examples:
        >>> from kodachi.plugins import replace_param_paths
        >>> replace_param_paths(kd.pipeline("impute", "linear"), {"model__l2": 5}).model.l2
        5
    """
    replaced: ComponentT = _replace_paths(component, changes, type(component).__name__)
    return replaced


def get_nested_search_space(path: str, model: object, data: Dataset) -> SearchSpace:
    """Return the search space of a wrapped model, with `path` before each name.

    Args:
        path: The parameter that holds `model`.
        model: A model. One that is not `Tunable` has an empty search space.
        data: The training set.

    Examples:
        >>> from kodachi.plugins import get_nested_search_space
        >>> get_nested_search_space("model", kd.model("baseline"), None)
        {}
    """
    space = model.get_search_space(data) if isinstance(model, Tunable) else {}
    return {f"{path}{_SEPARATOR}{name}": dimension for name, dimension in space.items()}


def _replace_paths(owner: Any, changes: Mapping[str, object], owner_name: str) -> Any:
    is_sequence = isinstance(owner, tuple | list)
    if isinstance(owner, str):
        owner_name, owner = owner, select_catalog(owner_name, owner).make(owner)
    params = {str(i): item for i, item in enumerate(owner)} if is_sequence else get_params(owner)
    nested_changes: dict[str, dict[str, object]] = {}
    for path, value in changes.items():
        name, _, nested_path = path.partition(_SEPARATOR)
        if name not in params:
            raise SettingError(format_unknown_parameter(owner_name, name, params))
        if nested_path:
            nested_changes.setdefault(name, {})[nested_path] = value
        else:
            params[name] = value
    for name, child_changes in nested_changes.items():
        child_name = owner_name if is_sequence else name
        params[name] = _replace_paths(params[name], child_changes, child_name)
    return tuple(params.values()) if is_sequence else replace_params(owner, params)
