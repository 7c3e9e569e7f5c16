"""The optional protocols for prediction intervals."""

from typing import Protocol, runtime_checkable

from kodachi.arrays import Floats
from kodachi.data import Dataset, Features
from kodachi.protocols.model import Predictor
from kodachi.runtime import Context


@runtime_checkable
class IntervalPredictor(Predictor, Protocol):
    """A regression predictor that also predicts an interval for each row's target.

    Examples:
        >>> from kodachi.protocols import IntervalPredictor
        >>> isinstance(kd.fit("baseline", penguins, "body_mass_g").predictor, IntervalPredictor)
        False
    """

    @property
    def coverage(self) -> float:
        """The fraction of new rows whose target the intervals should contain."""
        ...

    def predict_interval(self, features: Features, context: Context) -> Floats:
        """Return a new (n_rows, 2) array of inclusive lower and upper bounds.

        Args:
            features: The encoded rows.
            context: The thread pool and cancellation flag.
        """
        ...


@runtime_checkable
class CalibratesIntervals(Protocol):
    """A model that adds intervals to any regressor. `finalize` uses the one named "conformal".

    Examples:
        >>> from kodachi.protocols import CalibratesIntervals
        >>> isinstance(kd.model("conformal", coverage=0.8), CalibratesIntervals)
        True
    """

    def calibrate_intervals(
        self, predictor: Predictor, data: Dataset, outputs: Floats, context: Context
    ) -> IntervalPredictor:
        """Return a predictor with intervals and with the predictions of `predictor`.

        Args:
            predictor: The fitted regressor. If it is `Explainable`, the result must be too.
            data: The calibration rows, with the schema of `predictor`.
            outputs: The predictions for `data` of fits that did not train on those rows.
            context: The execution context.
        """
        ...
