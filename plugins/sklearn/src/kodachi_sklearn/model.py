"""A scikit-learn-style estimator as a kodachi Model."""

import importlib.util
import inspect
import sys
from typing import Any, ClassVar, Literal, get_args

import attrs
import numpy as np
lazy from sklearn import config_context
lazy from sklearn.base import clone
lazy from sklearn.utils import get_tags
lazy from sklearn.utils.extmath import softmax

from kodachi.arrays import Floats, Indices
from kodachi.data import Dataset, Features, Task
from kodachi.errors import PluginError, SettingError, warn
from kodachi.runtime import Context
from kodachi.settings import make_validator, one_of
from kodachi_sklearn.inputs import InputEncoder, MatrixEncoder, decode_to_frame
from kodachi_sklearn.weights import (
    encode_class_weights,
    find_weight_keyword,
    requests_routed_weights,
)

type InputStyle = Literal["auto", "one_hot", "codes", "frame"]

_SEED_MODULUS = 2**31 - 1


def require_sklearn() -> None:
    if importlib.util.find_spec("sklearn") is None:
        raise PluginError("This needs scikit-learn. Install kodachi's `sklearn` extra.")


def adapt_estimator(candidate: object) -> SklearnModel | None:
    """Return `candidate` as a model if it is an estimator, else None."""
    return SklearnModel(candidate) if _is_estimator(candidate) else None


def _is_estimator(candidate: object) -> bool:
    methods = ("get_params", "set_params", "fit", "predict")
    return not isinstance(candidate, type) and all(
        # An unfitted StackingClassifier hides `predict`, so look at the class too.
        hasattr(candidate, name) or hasattr(type(candidate), name)
        for name in methods
    )


@attrs.frozen(eq=False)
class SklearnPredictor:
    """A fitted estimator with its input encoding.

    Args:
        estimator: The fitted estimator. None if the training rows held only one class.
        inputs: Converts encoded features to the estimator's input.
        n_outputs: The number of classes, or 1 for regression.
        classes: The codes of the classes that had rows, which the estimator knows as 0, 1, ...

    Examples:
        >>> from sklearn.linear_model import Ridge
        >>> kd.fit(Ridge(), penguins, target="body_mass_g").predictor.estimator
        Ridge(random_state=0)
    """

    unsavable: ClassVar[str] = (
        "it is a scikit-learn estimator, which only pickle can store, and a model file holds no "
        "code. Use one of kodachi's models, or pickle the fitted model yourself"
    )

    estimator: Any
    inputs: InputEncoder
    n_outputs: int
    classes: Indices | None = None

    def predict(self, features: Features, context: Context) -> Floats:
        if self.classes is None:
            return np.array(self.estimator.predict(self.inputs(features)), float).reshape(-1, 1)
        outputs = np.zeros((features.n_rows, self.n_outputs))
        if self.estimator is None:
            outputs[:, self.classes] = 1
        elif hasattr(self.estimator, "predict_proba"):
            outputs[:, self.classes] = self.estimator.predict_proba(self.inputs(features))
            outputs /= outputs.sum(axis=1, keepdims=True)  # some compute in float32
        elif _has_class_scores(self.estimator):
            scores = self.estimator.decision_function(self.inputs(features))
            if scores.ndim == 1:
                scores = np.column_stack([np.zeros_like(scores), scores])
            outputs[:, self.classes] = softmax(scores.astype(np.float64))
        else:
            predicted = np.ravel(self.estimator.predict(self.inputs(features))).astype(np.int64)
            outputs[np.arange(features.n_rows), self.classes[predicted]] = 1
        return outputs


@attrs.frozen
class SklearnModel:
    """A scikit-learn-style estimator as a kodachi model.

    | `inputs` | the estimator is given |
    |---|---|
    | auto | `codes`, marked as categories, if it can take them so; else `one_hot` |
    | one_hot | a column for each category, and the training mean for NaN unless it takes NaN |
    | codes | each category's position in sorted order, and NaN for missing |
    | frame | a Polars frame with the columns' names: raw strings and times, all else as floats |

    Args:
        estimator: An unfitted estimator, cloned for each fit. A `random_state` of None gets
            the seed.
        inputs: The form of the estimator's input, from the table above.

    Examples:
        >>> from sklearn.linear_model import Ridge
        >>> from kodachi_sklearn import SklearnModel
        >>> SklearnModel(Ridge(alpha=2), inputs="codes").label
        'Ridge(alpha=2) on codes'
    """

    stored_name: ClassVar[str] = "kodachi_sklearn.SklearnModel"
    estimator: Any = attrs.field(
        validator=make_validator(
            _is_estimator, "an object with get_params, set_params, fit and predict"
        )
    )
    inputs: InputStyle = attrs.field(
        default="auto", kw_only=True, validator=one_of(*get_args(InputStyle.__value__))
    )

    def __attrs_post_init__(self) -> None:
        require_sklearn()

    @property
    def tasks(self) -> tuple[Task, ...]:
        tags = _get_tags(self.estimator)
        kind = tags and tags.estimator_type
        is_classifier = kind == "classifier" if kind else hasattr(self.estimator, "predict_proba")
        return ("classification",) if is_classifier else ("regression",)

    @property
    def label(self) -> str:
        """The estimator and its non-default parameters, as the leaderboard shows them."""
        inputs = "" if self.inputs == "auto" else f" on {self.inputs}"
        return _describe_estimator(self.estimator) + inputs

    def fit(self, data: Dataset, context: Context) -> SklearnPredictor:
        estimator = _clone_with_seed(self.estimator, context.seed)
        data = data.drawn()
        if data.sample_weight is None:
            return self._fit_estimator(estimator, data, {})
        if requests_routed_weights(estimator):
            return self._fit_estimator(estimator, data, {"sample_weight": data.mass.copy()})
        with config_context(enable_metadata_routing=False):  # it rejects unrequested weights
            return self._fit_estimator(estimator, *self._apply_weights(estimator, data))

    def _fit_estimator(
        self, estimator: Any, data: Dataset, keywords: dict[str, Any]
    ) -> SklearnPredictor:
        inputs = self._learn_input_encoder(estimator, data, keywords)
        if data.task == "regression":
            estimator.fit(inputs(data.features), data.y.copy(), **keywords)
            return SklearnPredictor(estimator, inputs, 1)
        classes = np.flatnonzero(np.bincount(data.y))
        if len(classes) == 1:
            return SklearnPredictor(None, inputs, data.target.n_outputs, classes)
        encode_class_weights(estimator, data.target, classes)
        estimator.fit(inputs(data.features), np.searchsorted(classes, data.y), **keywords)
        if not hasattr(estimator, "predict_proba"):
            substitute = "uncalibrated" if _has_class_scores(estimator) else "0 or 1"
            warn(
                f"{self.label} has no predict_proba, so its probabilities are {substitute}. "
                "For log loss or the Brier score, wrap it in CalibratedClassifierCV."
            )
        return SklearnPredictor(estimator, inputs, data.target.n_outputs, classes)

    def _apply_weights(self, estimator: Any, data: Dataset) -> tuple[Dataset, dict[str, Any]]:
        """Return the rows to fit, and the keywords that pass their weights to `fit`."""
        if keyword := find_weight_keyword(estimator):
            return data, {keyword: data.mass.copy()}
        if data.counts is None or data.weights is not None:
            raise SettingError(
                f"The rows have weights, and {self.label} takes no sample_weight. "
                "Choose another estimator, or drop `weight`."
            )
        repeated = data.take(np.repeat(np.arange(data.n_rows), data.counts))
        return attrs.evolve(repeated, counts=None), {}

    def _learn_input_encoder(
        self, estimator: Any, data: Dataset, keywords: dict[str, Any]
    ) -> InputEncoder:
        if self.inputs == "frame":
            return decode_to_frame
        if self.inputs == "codes":
            return MatrixEncoder()
        categories = [
            index for index, column in enumerate(data.features.columns) if column.is_category
        ]
        if self.inputs == "auto" and _mark_categories(estimator, data, categories, keywords):
            return MatrixEncoder()
        tags = _get_tags(estimator)
        return MatrixEncoder.learn(
            data, categories, impute=not (tags and tags.input_tags.allow_nan)
        )


def _mark_categories(
    estimator: Any, data: Dataset, categories: list[int], keywords: dict[str, Any]
) -> bool:
    """Declare the categorical columns to the estimator, and return whether it supports that."""
    params = estimator.get_params(deep=False)
    columns = data.features.columns
    if not categories:
        return False
    if "categorical_feature" in inspect.signature(estimator.fit).parameters:  # LightGBM
        keywords["categorical_feature"] = categories
    elif "enable_categorical" in params and params.get("booster") != "gblinear":  # XGBoost
        kinds = ["c" if column.is_category else "q" for column in columns]
        estimator.set_params(enable_categorical=True, feature_types=kinds)
    elif "categorical_features" in params and "max_bins" in params:  # HistGradientBoosting
        # It refuses more categories than bins, so those columns stay plain codes.
        supported = [
            index for index in categories if len(columns[index].categories) <= params["max_bins"]
        ]
        estimator.set_params(categorical_features=supported or None)
    else:
        return False
    return True


def _has_class_scores(estimator: Any) -> bool:
    """Return whether `decision_function` exists and scores classes, not pairs of them."""
    return hasattr(estimator, "decision_function") and not any(
        name.endswith("decision_function_shape") and value == "ovo"
        for name, value in estimator.get_params().items()
    )


def _get_tags(estimator: Any) -> Any:
    return get_tags(estimator) if hasattr(estimator, "__sklearn_tags__") else None


def _clone_with_seed(estimator: Any, seed: int) -> Any:
    copy = clone(estimator)
    unseeded = [
        name
        for name, value in copy.get_params().items()
        if value is None and name.rpartition("__")[2] == "random_state"
    ]
    copy.set_params(**dict.fromkeys(unseeded, seed % _SEED_MODULUS))
    return copy


def _describe_estimator(value: Any) -> str:
    """Like `repr`, but on one line and never truncated, because a study identifies models by it."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe_estimator, value))}]"
    if isinstance(value, type) or not hasattr(value, "get_params"):
        with np.printoptions(threshold=sys.maxsize):
            return " ".join(repr(value).split())
    defaults = {
        name: parameter.default
        for kind in reversed(type(value).__mro__)
        if "__init__" in vars(kind)
        for name, parameter in inspect.signature(vars(kind)["__init__"]).parameters.items()
    }
    changed = [
        f"{name}={_describe_estimator(param)}"
        for name, param in value.get_params(deep=False).items()
        if name not in defaults or repr(param) != repr(defaults[name])
    ]
    return f"{type(value).__name__}({', '.join(changed)})"
