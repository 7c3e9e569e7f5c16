"""Binary, macro, micro and weighted averaging of per-class scores."""

from typing import ClassVar, Literal

import attrs
import numpy as np

from kodachi.arrays import Floats
from kodachi.errors import UndefinedScoreError
from kodachi.protocols import Better, Outcomes
from kodachi.settings import one_of

type Average = Literal["binary", "macro", "micro", "weighted"]


@attrs.frozen(kw_only=True)
class AveragedMetric:
    """Base class of one-vs-rest metrics.

    Args:
        average: "binary" scores the positive class, "macro" takes the unweighted mean over classes,
            "weighted" weights classes by support, and "micro" pools their counts. None means
            "binary" if there is a positive class, and otherwise "macro".
    """

    better: ClassVar[Better] = "higher"

    average: Average | None = attrs.field(
        default=None, validator=one_of("binary", "macro", "micro", "weighted", None)
    )

    def resolve_average(self, outcomes: Outcomes) -> Average:
        """Return the averaging method for `outcomes`, resolving `average=None`."""
        if self.average is None and outcomes.n_classes > 1:
            return "macro" if outcomes.positive is None else "binary"
        if self.average in (None, "binary") and outcomes.positive is None:
            raise UndefinedScoreError("there is no positive class; set `positive`")
        return self.average or "binary"

    def compute_class_weights(
        self, outcomes: Outcomes, support: Floats, occurrences: Floats
    ) -> Floats:
        """Return each class's weight in the average. Classes without `occurrences` get 0."""
        match self.resolve_average(outcomes):
            case "binary":
                return np.array(np.arange(len(support)) == outcomes.positive, np.float64)
            case "weighted":
                return support
            case _:
                return np.sign(occurrences)
