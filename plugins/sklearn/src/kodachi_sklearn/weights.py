"""Sample weights and class weights for a wrapped estimator."""

import inspect
from collections.abc import Mapping
from typing import Any

lazy from sklearn import get_config
lazy from sklearn.utils.metadata_routing import get_routing_for_object

from kodachi.arrays import Indices
from kodachi.data import Target

_CLASS_WEIGHT_PARAMS = ("class_weight", "class_weights")
_SEARCH_SPACE_PARAMS = ("param_grid", "param_distributions")


def requests_routed_weights(estimator: Any) -> bool:
    """Return whether metadata routing is on, and a part of `estimator` requests sample weights."""
    return bool(
        get_config()["enable_metadata_routing"]
        and get_routing_for_object(estimator).consumes("fit", ["sample_weight"])
    )


def find_weight_keyword(estimator: Any) -> str | None:
    """Return the keyword of `estimator.fit` for sample weights when metadata routing is off."""
    if steps := getattr(estimator, "steps", None):
        name, last = steps[-1]
        keyword = find_weight_keyword(last)
        return keyword and f"{name}__{keyword}"
    parameters = inspect.signature(estimator.fit).parameters
    if "sample_weight" in parameters:
        return "sample_weight"
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return None
    # A meta-estimator forwards its keywords, so all of its children must take the same one.
    params = estimator.get_params(deep=False)
    children = [child for _, child in params.get("estimators", ())]
    children += [params.get("estimator"), params.get("regressor")]
    keywords = {find_weight_keyword(child) for child in children if hasattr(child, "fit")}
    return keywords.pop() if len(keywords) == 1 else None


def encode_class_weights(estimator: Any, target: Target, class_codes: Indices) -> None:
    """Rekey each class weight mapping in `estimator` from labels to indices into `class_codes`."""
    index_by_code = {code: index for index, code in enumerate(class_codes.tolist())}

    def encode_param(path: str, value: Any) -> Any:
        name = path.rpartition("__")[2]
        if name not in (*_CLASS_WEIGHT_PARAMS, *_SEARCH_SPACE_PARAMS):
            return value
        if isinstance(value, list | tuple):
            return [encode_param(name, item) for item in value]
        if not isinstance(value, Mapping):
            return value
        if name in _SEARCH_SPACE_PARAMS:
            return {key: encode_param(key, options) for key, options in value.items()}
        by_code = {target.get_class_code(label): weight for label, weight in value.items()}
        return {index: by_code.get(code, 1.0) for code, index in index_by_code.items()}

    for path, value in estimator.get_params().items():
        if (encoded := encode_param(path, value)) is not value:
            estimator.set_params(**{path: encoded})
