"""The `Conformal` model: any regressor, with prediction intervals from its out-of-fold errors."""

from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from kodachi.arrays import Floats, Indices
from kodachi.data import Dataset, Task
from kodachi.errors import capture_warnings
from kodachi.limits import MAX_FOLDS
from kodachi.plugins import get_nested_search_space
from kodachi.protocols import Model, Predictor, SearchSpace
from kodachi.resampling import make_folds
from kodachi.runtime import Context
from kodachi.settings import real, whole
from kodachi_calibration.conformal_predictor import (
    DISPERSION_TARGET,
    ConformalPredictor,
    append_predictions,
    build_predictor,
)
from kodachi_calibration.interval_rule import (
    check_row_count,
    count_effective_rows,
    count_required_rows,
    fit_interval_rule,
)
from kodachi_calibration.out_of_fold import (
    get_held_out_rows,
    predict_out_of_fold,
    resolve_model,
    select_folds,
    supports_task,
)

_DISPERSION_FOLDS = 4
_MAX_SMALL_TABLE_ROWS = 2_500
# Below this, a dispersion model learns mostly noise, so every interval gets the same width.
_MIN_DISPERSION_ROWS = 100


@attrs.frozen(kw_only=True)
class Conformal:
    """A regressor with prediction intervals, which `Fitted.predict_interval` returns.

    A second model predicts the size of the regressor's out-of-fold errors, so that widths adapt to
    the row. A conformal quantile of the errors, relative to that size, sets the coverage. The folds
    respect groups and time.

    Args:
        model: The regressor, as an object or a spec.
        coverage: The fraction of new rows whose target the intervals should contain.
        dispersion_model: The regressor that predicts the size of the errors. "baseline" gives
            every row the same width.
        cv: The number of cross-validation folds: by default 10, or 20 for a small table. A large
            table uses only some of them.

    Raises:
        SettingError: If `model` or `dispersion_model` is not a regressor.

    Examples:
        >>> model = kd.model("conformal", model="linear", coverage=0.8)
        >>> kd.fit(model, penguins, target="body_mass_g").predict_interval(penguins).columns
        ['lower', 'upper']
    """

    stored_name: ClassVar[str] = "kodachi_calibration.Conformal"
    model: Model[Any] | str = attrs.field(default="boosting", validator=supports_task("regression"))
    coverage: float = attrs.field(default=0.9, validator=real(above=0, below=1))
    dispersion_model: Model[Any] | str = attrs.field(
        default="boosting", validator=supports_task("regression")
    )
    cv: int | None = attrs.field(default=None, validator=whole(2, at_most=MAX_FOLDS, or_none=True))

    @property
    def tasks(self) -> tuple[Task, ...]:
        return ("regression",)

    def fit(self, data: Dataset, context: Context) -> ConformalPredictor:
        data, model = data.drawn(), resolve_model(self.model)
        folds = select_folds(data, self.cv or _choose_fold_count(data), context.seed)
        held_out = data.take(get_held_out_rows(folds) if folds else np.arange(0))
        check_row_count(_get_row_weights(held_out), self.coverage)  # before the fits
        outputs = predict_out_of_fold(model, data, folds, context)
        return self.calibrate_intervals(model.fit(data, context), held_out, outputs, context)

    def calibrate_intervals(
        self, predictor: Predictor, data: Dataset, outputs: Floats, context: Context
    ) -> ConformalPredictor:
        """Return `predictor` with prediction intervals.

        Args:
            predictor: The fitted regressor.
            data: The calibration rows.
            outputs: The predictions for `data` of fits that did not train on those rows.
            context: The execution context.

        Raises:
            DataError: If the rows are too few for `coverage`.
        """
        sample_weight, predictions = _get_row_weights(data), outputs[:, 0]
        check_row_count(sample_weight, self.coverage)
        # The square root keeps a few large errors from dominating the fit.
        root_errors = np.sqrt(np.abs(data.y - predictions))
        dispersion_data = Dataset(
            append_predictions(data.features, predictions),
            DISPERSION_TARGET,
            root_errors / (root_errors.mean() or 1),
            data.weights,
            data.counts,
            data.groups,
            data.time,
            data.auxiliary,
        )
        dispersion_predictor, rows, dispersions = self._fit_dispersion(
            dispersion_data, sample_weight, context
        )
        rule = fit_interval_rule(
            data.y[rows], predictions[rows], dispersions, sample_weight[rows], self.coverage
        )
        if isinstance(predictor, ConformalPredictor):
            predictor = predictor.predictor
        return build_predictor(predictor, dispersion_predictor, rule, float(self.coverage))

    def get_search_space(self, data: Dataset) -> SearchSpace:
        return get_nested_search_space("model", resolve_model(self.model), data)

    def candidates(self, data: Dataset) -> Sequence[Model[Predictor]]:
        """Return no candidates: a wrapper stays out of the default comparison."""
        return ()

    def _fit_dispersion(
        self, data: Dataset, sample_weight: Floats, context: Context
    ) -> tuple[Predictor, Indices, Floats]:
        """Return the dispersion predictor, and some rows with their out-of-fold dispersions."""
        folds = make_folds(data, _DISPERSION_FOLDS, context.seed)
        min_rows = max(_MIN_DISPERSION_ROWS, count_required_rows(self.coverage))
        if not folds or count_effective_rows(sample_weight[get_held_out_rows(folds)]) < min_rows:
            constant = resolve_model("baseline").fit(data, context)
            return constant, np.arange(data.n_rows), constant.predict(data.features, context)[:, 0]
        model = resolve_model(self.dispersion_model)
        dispersions = predict_out_of_fold(model, data, folds, context)[:, 0]
        # A fit on all rows would beat the folds' fits and so overcover. Under drift, it helps.
        train = data.take(folds[-1].train) if data.time is None else data
        with capture_warnings():  # they would be about a target that the caller never sees
            return model.fit(train, context), get_held_out_rows(folds), dispersions


def _choose_fold_count(data: Dataset) -> int:
    """On a small table, fits that lack a tenth of the rows overstate the final fit's errors."""
    return 20 if data.n_rows <= _MAX_SMALL_TABLE_ROWS else 10


def _get_row_weights(data: Dataset) -> Floats:
    """Return the sample weights without the exposure, because coverage is a fraction of rows."""
    if data.exposure is None or not data.n_rows:
        return data.mass
    weights = data.mass / data.exposure
    return weights / float(weights.max())
