"""Error messages for unknown components and parameters, with hints for scikit-learn's names."""

import difflib
import inspect
from collections.abc import Collection

from kodachi.errors import format_names, format_unknown_name

# Other libraries' names, keyed by kodachi's. A key is suggested only where it is valid.
_COMPONENT_ALIASES = {
    "knn": ("neighbo",),
    "linear": ("ridge", "lasso", "elasticnet"),
    "boosting": ("boost", "gbm", "xgb"),
    "baseline": ("dummy",),
    "standardize": ("scale", "normali"),
    "select_top": ("select",),
}
_PARAMETER_ALIASES = {
    "l2": ("C", "alpha", "penalty", "l2_regularization", "reg_lambda"),
    "l1": ("l1_ratio", "reg_alpha"),
    "impurity": ("criterion",),
    "loss": ("objective",),
    "base": ("estimator",),
    "n_neighbors": ("k",),
    "metric": ("p",),
    "max_leaf_nodes": ("num_leaves",),
    "n_estimators": ("max_iter", "n_trees"),
}
_PARAMETER_HINTS = {
    "C": "`l2` is 1 / C.",
    "random_state": "Pass `seed` to `kodachi.fit` or the study.",
    "n_jobs": "All cores are used, unless KODACHI_THREADS is set.",
    "class_weight": "Put the sample weights in a column, and pass its name as `weight`.",
    "sample_weight": "Use `weight`.",
    "pos_label": "Use `positive`.",
    "zero_division": "An undefined score is NaN, with a warning.",
    "squared": "Choose the metric 'mse' or 'rmse'.",
}
_DECORATOR_NAMES = ("impurity", "loss", "metric")


def format_unknown_component(component_type: str, name: str, known: Collection[str]) -> str:
    """Return a message that, unlike `format_unknown_name`, lists every registered name."""
    suggestion = _suggest_name(name, known)
    hint = f" Did you mean {suggestion!r}?" if suggestion else ""
    if name.partition("(")[0] in known:
        hint = " Only a name is accepted here. Pass parameters as keywords, or pass an instance."
    names = ", ".join(map(repr, known)) or "none"
    return f"There is no {component_type} {name!r}.{hint} Known: {names}."


def _suggest_name(name: str, known: Collection[str]) -> str | None:
    """Return a close spelling, else the longest name within `name`, as in `RandomForest`."""
    normalized = name.casefold().replace("_", "")
    substring_matches = [
        candidate
        for candidate in sorted(known, key=len, reverse=True)
        if any(
            alias in normalized
            for alias in (candidate.replace("_", ""), *_COMPONENT_ALIASES.get(candidate, ()))
        )
    ]
    return next(
        iter(difflib.get_close_matches(name.casefold(), known, n=1) + substring_matches), None
    )


def format_unknown_parameter(owner: str, name: str, known: Collection[str]) -> str:
    """Return a message for the parameter `name` of `owner`, whose valid names are `known`."""
    hints = [f"Use {valid!r}." for valid in known if name in _PARAMETER_ALIASES.get(valid, ())]
    if name in _PARAMETER_HINTS:
        hints.append(_PARAMETER_HINTS[name])
    if hints:
        names = format_names(known) or "none"
        return f"There is no {owner} setting {name!r}. {' '.join(hints)} Known: {names}."
    return format_unknown_name(f"{owner} setting", name, known)


def get_protocol_members(protocol: type) -> list[str]:
    """Return the public methods and properties of `protocol`, in definition order."""
    return [name for name in vars(protocol) if not name.startswith("_")]


def find_missing_members(protocol: type, value: object) -> list[str]:
    """Return the members of `protocol` that `value` does not have."""
    return [name for name in get_protocol_members(protocol) if not hasattr(value, name)]


def describe_nonconforming_object(component_type: str, protocol: type, value: object) -> str:
    """Return a noun phrase for `value` that says why it does not implement `protocol`."""
    if inspect.isfunction(value) and component_type in _DECORATOR_NAMES:
        return (
            f"the plain function {value.__name__}. Decorate it with @kodachi.{component_type}(...)"
        )
    missing = format_names(find_missing_members(protocol, value))
    return f"an object of type {type(value).__name__}, which lacks {missing}"
