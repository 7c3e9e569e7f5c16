"""Any kodachi Model as a scikit-learn estimator."""

from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

import kodachi as kd
from kodachi.arrays import AnyArray, Floats
from kodachi.data import as_frame, build_frame
from kodachi.plugins import iter_param_paths, parse_spec, replace_param_paths

# The rows of a block and their transpose stay in the cache together.
_TRANSPOSE_BLOCK_CELLS = 2**16
_PREDICT_BLOCK_CELLS, _MIN_PREDICT_BLOCK_ROWS = 2**17, 1_024
_PREFIX = "model__"
_FLOAT_DTYPES = (np.float64, np.float32)


class _KodachiEstimator(BaseEstimator):  # type: ignore[misc]  # scikit-learn has no types
    _task: ClassVar[kd.Task]
    fitted_: kd.Fitted[Any]
    """The fitted kodachi model, with `save`, `explain` and `predictor`."""

    def __init__(self, model: kd.Model[Any] | str = "boosting", *, random_state: Any = 0) -> None:
        self.model = model
        self.random_state = random_state

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters by name.

        Args:
            deep: Whether to include the model's own, as in `model__max_depth`.
        """
        params: dict[str, Any] = super().get_params(deep=False)
        try:
            paths = iter_param_paths(self._resolve_model()) if deep else ()
            return params | {_PREFIX + path: value for path, value in paths}
        except kd.KodachiError:  # scikit-learn expects an invalid parameter to be reported by `fit`
            return params

    def set_params(self, **params: Any) -> Self:
        nested = {name: params.pop(name) for name in list(params) if name.startswith(_PREFIX)}
        super().set_params(**params)
        if nested:
            changes = {name.removeprefix(_PREFIX): value for name, value in nested.items()}
            self.model = replace_param_paths(self._resolve_model(), changes)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fitted_")

    def _resolve_model(self) -> kd.Model[Any]:
        models = kd.registry().models
        return (
            parse_spec(models, self.model)
            if isinstance(self.model, str)
            else models.resolve(self.model)
        )

    def _fit_model(self, table: Any, target: pl.Series, sample_weight: Any) -> None:
        frame = self._to_frame(table, reset=True)
        if frame.height != len(target):
            raise ValueError(f"X has {frame.height:,} rows, but y has {len(target):,}.")
        extra_columns, weight_name = [target.alias(_make_unique_name("y", frame.columns))], None
        if sample_weight is not None:
            weight_name = _make_unique_name("sample_weight", frame.columns)
            extra_columns.append(_validate_weights(sample_weight, len(target)).alias(weight_name))
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        self.fitted_ = kd.fit(
            self._resolve_model(),
            frame.hstack(extra_columns),
            extra_columns[0].name,
            task=self._task,
            weight=weight_name,
            seed=int(seed),
        )

    def _predict_outputs(self, table: Any) -> Floats:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        if _has_column_names(table) or hasattr(self, "feature_names_in_"):
            return self.fitted_.outputs(self._to_frame(table, reset=False))
        array, fitted, context = self._to_array(table, reset=False), self.fitted_, kd.Context()

        def predict_rows(start: int, stop: int) -> Any:
            features = kd.Features(fitted.schema.columns, array[start:stop].T)
            return fitted.predictor.predict(features, context)

        # An array is encoded already, so it needs no frame, and no copy of it all.
        block_rows = max(_MIN_PREDICT_BLOCK_ROWS, _PREDICT_BLOCK_CELLS // array.shape[1])
        return np.concatenate(context.map_blocks(predict_rows, len(array), block_rows))

    def _to_frame(self, table: Any, *, reset: bool) -> pl.DataFrame:
        """`table` with the names that it had at fit. An array's columns are x0, x1 and so on."""
        has_names = _has_column_names(table)
        if has_names and not reset and hasattr(self, "feature_names_in_"):
            return as_frame(table)  # by name, so the order and any extra columns do not matter
        if has_names:
            frame = as_frame(table).clone()
            validate_data(self, frame, reset=reset, skip_check_array=True)
            frame.columns = self._get_feature_names()
            return frame
        return build_frame(
            _to_column_major(self._to_array(table, reset=reset)).T, self._get_feature_names()
        )

    def _get_feature_names(self) -> list[str]:
        default_names = (f"x{index}" for index in range(self.n_features_in_))
        return list(getattr(self, "feature_names_in_", default_names))

    def _to_array(self, table: Any, *, reset: bool) -> AnyArray:
        # scikit-learn's checks take longer than a small prediction, and such an array passes them.
        is_valid = type(table) is np.ndarray and table.dtype in _FLOAT_DTYPES and table.size
        is_valid = is_valid and not reset and table.shape[1:] == (self.n_features_in_,)
        if not is_valid or hasattr(self, "feature_names_in_"):
            table = validate_data(
                self, table, reset=reset, dtype=_FLOAT_DTYPES, ensure_all_finite=False
            )
        return np.asarray(table)


class KodachiClassifier(ClassifierMixin, _KodachiEstimator):  # type: ignore[misc]  # as above
    """Any kodachi model as a scikit-learn classifier.

    `X` is a dense numeric array, or a raw pandas or Polars frame.

    Args:
        model: A model, or a specification such as `"forest(max_depth=8)"`.
        random_state: The seed. None draws a new one for each fit.

    Examples:
        >>> from kodachi_sklearn import KodachiClassifier
        >>> X, y = penguins.drop("species"), penguins["species"]
        >>> KodachiClassifier("tree").fit(X, y).score(X, y)
        1.0
    """

    _task = "classification"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        labels = y
        if not (
            type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "iub"
        ):  # skips slow validation
            labels = _validate_target(self, y, None)
            check_classification_targets(labels)
        target = pl.Series(labels.tolist() if labels.dtype == object else labels)
        self._fit_model(X, target, sample_weight)
        self.classes_ = np.unique(labels)
        return self

    def predict_proba(self, X: Any) -> Floats:
        """Return the probability of each of `classes_`, as rows by classes.

        Args:
            X: The rows to predict.
        """
        outputs = self._predict_outputs(X)
        if outputs.shape[1] == len(self.classes_):
            return outputs
        # A class whose rows all have weight 0 was absent from the fit, but keeps its column.
        probabilities = np.zeros((len(outputs), len(self.classes_)))
        probabilities[:, np.searchsorted(self.classes_, self.fitted_.classes)] = outputs
        return probabilities

    def predict(self, X: Any) -> AnyArray:
        codes = self.predict_proba(X).argmax(axis=1)
        labels: AnyArray = self.classes_[codes]
        return labels


class KodachiRegressor(RegressorMixin, _KodachiEstimator):  # type: ignore[misc]  # as above
    """Any kodachi model as a scikit-learn regressor.

    `X` is a dense numeric array, or a raw pandas or Polars frame.

    Args:
        model: A model, or a specification such as `"forest(max_depth=8)"`.
        random_state: The seed. None draws a new one for each fit.

    Examples:
        >>> from kodachi_sklearn import KodachiRegressor
        >>> X, y = penguins.drop("body_mass_g"), penguins["body_mass_g"]
        >>> KodachiRegressor("tree").fit(X, y).score(X, y)
        1.0
    """

    _task = "regression"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        self._fit_model(X, pl.Series(_validate_target(self, y, np.float64)), sample_weight)
        return self

    def predict(self, X: Any) -> Floats:
        return self._predict_outputs(X)[:, 0]


def _has_column_names(table: Any) -> bool:
    names = getattr(table, "columns", ())
    return len(names) > 0 and all(isinstance(name, str) for name in names)


def _to_column_major(array: AnyArray) -> AnyArray:
    """`array` with contiguous columns, which Polars and the models then use without a copy."""
    if array.flags.f_contiguous or array.size <= _TRANSPOSE_BLOCK_CELLS:
        return np.asfortranarray(array)
    result = np.empty_like(array, order="F")

    def copy_rows(start: int, stop: int) -> None:
        result[start:stop] = array[start:stop]

    kd.Context().map_blocks(
        copy_rows, len(array), max(64, _TRANSPOSE_BLOCK_CELLS // array.shape[1])
    )
    return result


def _validate_target(estimator: object, y: Any, dtype: type | None) -> AnyArray:
    if y is None:
        name = type(estimator).__name__
        raise ValueError(f"{name} requires y to be passed, but the target y is None.")
    target: AnyArray = column_or_1d(
        check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True
    )
    return target


def _validate_weights(sample_weight: Any, n_rows: int) -> pl.Series:
    weights = np.asarray(sample_weight, np.float64)
    if weights.shape not in ((), (n_rows,)):
        raise ValueError(f"sample_weight has shape {weights.shape}; expected ({n_rows},).")
    if not weights.any():
        raise ValueError("Every sample weight is zero. Give at least one row a positive weight.")
    return pl.Series(np.broadcast_to(weights, n_rows))


def _make_unique_name(name: str, existing_names: list[str]) -> str:
    while name in existing_names:
        name += "_"
    return name
