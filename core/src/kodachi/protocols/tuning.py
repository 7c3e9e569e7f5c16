"""The optional protocol through which a model states its hyperparameter search space."""

from collections.abc import Mapping
from typing import Literal, Protocol, runtime_checkable

from kodachi.data import Dataset

type Dimension = tuple[float, float] | tuple[float, float, Literal["log"]] | list[object]
"""`(low, high)`, `(low, high, "log")` or a list of choices. Integer bounds give integers."""

type SearchSpace = Mapping[str, Dimension]
"""The values to search, by parameter path."""


@runtime_checkable
class Tunable(Protocol):
    """A model with a default search space for `Study.tune`.

    Examples:
        >>> from kodachi.protocols import Tunable
        >>> isinstance(kd.model("knn"), Tunable)
        True
    """

    def get_search_space(self, data: Dataset) -> SearchSpace:
        """Return the range or the choices of each parameter that is worth tuning.

        Args:
            data: The training set, whose size the ranges should suit.
        """
        ...
