"""The Metric protocol."""

from typing import Literal, Protocol, runtime_checkable

import attrs
import numpy as np

from kodachi.arrays import AnyArray, Booleans, Floats, Indices, as_read_only
from kodachi.data import Label
from kodachi.errors import DataError

type Needs = Literal["labels", "probabilities", "values"]
type Better = Literal["higher", "lower"]


def _convert_weights(weights: Floats | None) -> Floats | None:
    return None if weights is None else as_read_only(np.asarray(weights, np.float64))


@attrs.frozen(eq=False)
class Outcomes:
    """The input of a metric: `y_true` and `y_pred` for one or more rows, without missing values.

    | `Metric.needs` | `truth` | `predicted` |
    |---|---|---|
    | labels | int32 class codes | int32 class codes |
    | probabilities | int32 class codes | float64, (n_rows, n_classes) |
    | values | float64 | float64 |

    Args:
        truth: The targets.
        predicted: The predictions.
        weights: Positive, relative sample weights, or None if all are equal.
        n_classes: The number of classes, or 0 for regression.
        positive: The code of the positive class, if there is one.
        classes: The label of each code, for messages and tables. If empty, codes are displayed.

    Examples:
        >>> from kodachi.protocols import Outcomes
        >>> outcomes = Outcomes(np.array([1.0, 2.0]), np.array([1.0, 4.0]))
        >>> kd.registry().metrics.make("mae").score(outcomes)
        1.0
    """

    truth: AnyArray
    predicted: AnyArray
    weights: Floats | None = attrs.field(default=None, converter=_convert_weights)
    n_classes: int = 0
    positive: int | None = None
    classes: tuple[Label, ...] = ()

    def __attrs_post_init__(self) -> None:
        # Kernels index all three arrays with one row index, without bounds checks.
        arrays = self.truth, self.predicted, self.weights
        lengths = [len(array) for array in arrays if array is not None]
        if len(set(lengths)) > 1:
            raise DataError(
                f"Outcomes need a truth, a prediction and any weight for each row; got {lengths}."
            )
        if lengths[0] == 0:
            raise DataError("Outcomes need at least one row.")

    def take(self, rows: Indices | Booleans) -> Outcomes:
        """Return a subset of the rows, such as a bootstrap sample, with the same classes.

        Args:
            rows: Row indices or a Boolean mask.
        """
        rows = np.flatnonzero(rows) if rows.dtype == np.bool_ else rows
        weights = None if self.weights is None else self.weights[rows]
        predicted = self.predicted.take(rows, axis=0)  # 10× faster than fancy indexing a matrix
        return attrs.evolve(self, truth=self.truth[rows], predicted=predicted, weights=weights)

    def format_value(self, code: int) -> str:
        """Return the name of a class for use in a message.

        Args:
            code: The class code.
        """
        return repr(self.classes[code]) if code < len(self.classes) else f"class {code}"


@runtime_checkable
class Metric(Protocol):
    """An evaluation metric. Scores are never negated; `better` gives the direction.

    A regression metric may set `spreads_nan = True` if any NaN or infinity in its input makes the
    score non-finite. `kodachi.score` then validates the input only after such a score, which saves
    a pass over the data.

    Examples:
        >>> metric = kd.registry().metrics.make("roc_auc")
        >>> metric.needs, metric.better
        ('probabilities', 'higher')
    """

    @property
    def needs(self) -> Needs:
        """The prediction type: "labels", "probabilities" or "values"."""
        ...

    @property
    def better(self) -> Better:
        """The direction of improvement: "higher" or "lower"."""
        ...

    def score(self, outcomes: Outcomes) -> float:
        """Return the score.

        Args:
            outcomes: The targets, predictions and sample weights.

        Raises:
            UndefinedScoreError: If the score is undefined. The message gives the reason.
        """
        ...


@runtime_checkable
class Proportion(Protocol):
    """A metric that is a binomial proportion, and therefore has a Wilson score interval.

    Examples:
        >>> from kodachi.protocols import Proportion
        >>> isinstance(kd.registry().metrics.make("accuracy"), Proportion)
        True
    """

    def trials(self, outcomes: Outcomes) -> int | None:
        """Return the unweighted row count in the denominator, or None if it is not a proportion.

        Args:
            outcomes: The targets and predictions.
        """
        ...
