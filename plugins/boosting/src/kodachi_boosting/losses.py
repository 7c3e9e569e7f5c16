"""The built-in losses."""

from typing import ClassVar

import attrs
import numpy as np

import kodachi
from kodachi.arrays import Floats
from kodachi.compiling import evaluate_tweedie, exp, log, use_widest_vectors
from kodachi.errors import DataError
from kodachi.protocols import Evaluator, Link, LossTile
from kodachi.settings import real
from kodachi_boosting.objective import compute_weighted_quantile

# Targets in this range can be squared in float64. Below the last, the reciprocal would overflow.
_MIN_UNSCALED_TARGET, _MAX_UNSCALED_TARGET, _MIN_SCALABLE_TARGET = 1e-100, 1e100, 1e-300


@attrs.frozen
class Squared:
    """Half the squared error, which is minimized by the mean.

    Examples:
        >>> from kodachi_boosting import Squared
        >>> model = kd.model("boosting", loss=Squared(), n_estimators=5)
        >>> kd.fit(model, penguins, target="body_mass_g").predictor.link
        'identity'
    """

    stored_name: ClassVar[str] = "kodachi_boosting.Squared"
    link: ClassVar[Link] = "identity"
    leaf_quantile: ClassVar[None] = None

    def parameters_for(self, y: Floats, mass: Floats) -> Floats:
        return np.array([_compute_loss_scale(y)])

    def evaluator(self) -> Evaluator:
        return _evaluate_squared.evaluator()


@kodachi.loss("regression")
def _evaluate_squared(y: float, score: float, scale: float = 1.0) -> tuple[float, float, float]:
    error = (score - y) * scale
    return error * error / 2, score - y, 1.0


def _compute_loss_scale(y: Floats) -> float:
    """Return 1 / max(|y|) if the squares of `y` would overflow or underflow, and otherwise 1."""
    max_abs = float(max(y.max(), -y.min()))
    if max_abs < _MIN_SCALABLE_TARGET or _MIN_UNSCALED_TARGET < max_abs < _MAX_UNSCALED_TARGET:
        return 1.0
    return 1 / max_abs


@kodachi.loss("regression", leaf_quantile=0.5)
def absolute(y: float, score: float) -> tuple[float, float, float]:
    """The absolute error, which is minimized by the median."""
    return abs(score - y), np.sign(score - y), 1.0


@kodachi.loss("classification")
def log_loss(y: float, score: float) -> tuple[float, float, float]:
    """Binary cross-entropy, for a `score` in log odds."""
    odds = exp(-abs(score))
    max_probability = 1 / (1 + odds)
    probability = max_probability if score >= 0 else odds * max_probability
    value = max(score, 0.0) - y * score + log(1 + odds)
    return value, probability - y, odds * max_probability * max_probability


@attrs.frozen(kw_only=True)
class Quantile:
    """The pinball loss, for quantile regression.

    Args:
        quantile: The quantile to predict, strictly between 0 and 1.

    Examples:
        >>> from kodachi_boosting import Quantile
        >>> model = kd.model("boosting", loss=Quantile(quantile=0.9), n_estimators=5)
        >>> kd.fit(model, penguins, target="body_mass_g").predictor.link
        'identity'
    """

    stored_name: ClassVar[str] = "kodachi_boosting.Quantile"
    link: ClassVar[Link] = "identity"
    quantile: float = attrs.field(default=0.5, validator=real(above=0, below=1))

    @property
    def leaf_quantile(self) -> float:
        return self.quantile

    def parameters_for(self, y: Floats, mass: Floats) -> Floats:
        return np.array([self.quantile], np.float64)

    def evaluator(self) -> Evaluator:
        return _evaluate_pinball.evaluator()


@kodachi.loss("regression")
def _evaluate_pinball(y: float, score: float, quantile: float = 0.5) -> tuple[float, float, float]:
    gradient = (score > y) * (1 - quantile) - (score < y) * quantile
    return gradient * (score - y), gradient, 1.0


@attrs.frozen(kw_only=True)
class Huber:
    """The Huber loss: quadratic for errors up to `delta` and linear beyond, so robust to outliers.

    Args:
        delta: The threshold in the target's units. By default, the target's median absolute
            deviation, not counting rows that equal the median.

    Examples:
        >>> from kodachi_boosting import Huber
        >>> model = kd.model("boosting", loss=Huber(delta=200.0), n_estimators=5)
        >>> kd.fit(model, penguins, target="body_mass_g").predictor.link
        'identity'
    """

    stored_name: ClassVar[str] = "kodachi_boosting.Huber"
    link: ClassVar[Link] = "identity"
    leaf_quantile: ClassVar[None] = None
    delta: float | None = attrs.field(default=None, validator=real(above=0, or_none=True))

    def parameters_for(self, y: Floats, mass: Floats) -> Floats:
        delta = self.delta or _compute_median_deviation(y, mass)
        return np.array([delta, _compute_loss_scale(y)], np.float64)

    def evaluator(self) -> Evaluator:
        return _evaluate_huber.evaluator()


@kodachi.loss("regression")
def _evaluate_huber(
    y: float, score: float, delta: float = 1.0, scale: float = 1.0
) -> tuple[float, float, float]:
    gradient = min(max(score - y, -delta), delta)
    value = (gradient * scale) * ((score - y - gradient / 2) * scale)
    # The Hessian is that of the loss's quadratic majorizer, so no step overshoots.
    return value, gradient, delta / max(abs(score - y), delta)


def _compute_median_deviation(y: Floats, sample_weight: Floats) -> float:
    """Return the median of the nonzero absolute deviations from the median, or 1 if none."""
    deviations = np.abs(y - compute_weighted_quantile(y, sample_weight, 0.5))
    is_nonzero = deviations > 0
    if not is_nonzero.any():
        return 1.0
    return compute_weighted_quantile(deviations[is_nonzero], sample_weight[is_nonzero], 0.5)


@attrs.frozen
class Poisson:
    """Half the Poisson deviance with a log link, for non-negative counts and rates.

    Examples:
        >>> from kodachi_boosting import Poisson
        >>> model = kd.model("boosting", loss=Poisson(), n_estimators=5)
        >>> kd.fit(model, penguins, target="body_mass_g").predictor.link
        'log'
    """

    stored_name: ClassVar[str] = "kodachi_boosting.Poisson"
    link: ClassVar[Link] = "log"
    leaf_quantile: ClassVar[None] = None

    def parameters_for(self, y: Floats, mass: Floats) -> Floats:
        _check_target_sign(y, "Poisson", allows_zero=True)
        return np.empty(0)

    def evaluator(self) -> Evaluator:
        return _evaluate_poisson.evaluator()


@kodachi.loss("regression", link="log")
def _evaluate_poisson(y: float, score: float) -> tuple[float, float, float]:
    return evaluate_tweedie(y, score, 1.0)


@attrs.frozen
class Gamma:
    """Half the Gamma deviance with a log link, for positive amounts.

    Examples:
        >>> from kodachi_boosting import Gamma
        >>> model = kd.model("boosting", loss=Gamma(), n_estimators=5)
        >>> kd.fit(model, penguins, target="body_mass_g").predictor.link
        'log'
    """

    stored_name: ClassVar[str] = "kodachi_boosting.Gamma"
    link: ClassVar[Link] = "log"
    leaf_quantile: ClassVar[None] = None

    def parameters_for(self, y: Floats, mass: Floats) -> Floats:
        _check_target_sign(y, "Gamma", allows_zero=False)
        return np.array([2.0])

    def evaluator(self) -> Evaluator:
        return _evaluate_tweedie.evaluator()


@attrs.frozen(kw_only=True)
class Tweedie:
    """Half the Tweedie deviance with a log link, for amounts that can be 0.

    Args:
        power: The variance power, strictly between 1 (Poisson) and 2 (Gamma).

    Examples:
        >>> from kodachi_boosting import Tweedie
        >>> model = kd.model("boosting", loss=Tweedie(power=1.7), n_estimators=5)
        >>> kd.fit(model, penguins, target="body_mass_g").predictor.link
        'log'
    """

    stored_name: ClassVar[str] = "kodachi_boosting.Tweedie"
    link: ClassVar[Link] = "log"
    leaf_quantile: ClassVar[None] = None
    power: float = attrs.field(default=1.5, validator=real(above=1, below=2))

    def parameters_for(self, y: Floats, mass: Floats) -> Floats:
        _check_target_sign(y, "Tweedie", allows_zero=True)
        return np.array([self.power], np.float64)

    def evaluator(self) -> Evaluator:
        return _evaluate_tweedie.evaluator()


@kodachi.loss("regression", link="log")
def _evaluate_tweedie(y: float, score: float, power: float = 1.5) -> tuple[float, float, float]:
    return evaluate_tweedie(y, score, power)


def _check_target_sign(y: Floats, loss_name: str, *, allows_zero: bool) -> None:
    if (minimum := y.min()) < 0 or (minimum == 0 and not allows_zero):
        raise DataError(
            f"The {loss_name} loss requires a {'non-negative' if allows_zero else 'positive'} "
            f"target, but its minimum is {minimum:g}. Choose another `loss`."
        )


@attrs.frozen
class Softmax:
    """Multiclass cross-entropy, with one score per class.

    Examples:
        >>> from kodachi_boosting import Softmax
        >>> model = kd.model("boosting", loss=Softmax(), n_estimators=5)
        >>> kd.fit(model, penguins, target="species").predict_proba(penguins).width
        3
    """

    stored_name: ClassVar[str] = "kodachi_boosting.Softmax"
    link: ClassVar[Link] = "softmax"
    leaf_quantile: ClassVar[None] = None

    def parameters_for(self, y: Floats, mass: Floats) -> Floats:
        return np.empty(0)

    def evaluator(self) -> Evaluator:
        return _evaluate_softmax


def _evaluate_softmax(parameters: Floats, tile: LossTile, n_rows: int) -> None:
    # Rows are the inner loop, so that it vectorizes. The outputs are also scratch buffers.
    use_widest_vectors()
    max_score, total = tile.value, tile.hessian[0]
    for row in range(n_rows):
        max_score[row], total[row] = -np.inf, 0.0
    for label in range(len(tile.scores)):
        for row in range(n_rows):
            # Without the addition LLVM emits a masked store, which is slow on AMD processors.
            max_score[row] = max(max_score[row], tile.scores[label, row]) + 0.0
    for label in range(len(tile.scores)):
        for row in range(n_rows):
            tile.gradient[label, row] = exp_score = exp(tile.scores[label, row] - max_score[row])
            total[row] += exp_score
    for row in range(n_rows):
        tile.value[row] -= tile.scores[int(tile.y[row]), row]
    for row in range(n_rows):
        tile.value[row] += log(total[row])
        total[row] = 1 / total[row]
    for label in range(len(tile.scores)):
        for row in range(n_rows):
            tile.gradient[label, row] *= total[row]
    for label in range(len(tile.scores)):
        for row in range(n_rows):
            probability = tile.gradient[label, row]
            tile.gradient[label, row] = probability - (tile.y[row] == label)
            tile.hessian[label, row] = probability * (1 - probability)
