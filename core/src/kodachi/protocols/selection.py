"""The protocol through which a plugin conducts the default comparison."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from kodachi.arrays import Floats
from kodachi.data import Dataset
from kodachi.protocols.model import Model
from kodachi.protocols.resampler import Fold
from kodachi.runtime import Context


class CrossValidator(Protocol):
    """Fits models on folds on behalf of a `SelectsModels`, and caches their predictions.

    Examples:
        >>> from kodachi.protocols import CrossValidator
        >>> def predict_first_fold(validator: CrossValidator):
        ...     return validator.predict_folds({"tree": kd.model("tree")}, [0])
    """

    @property
    def folds(self) -> Sequence[Fold]:
        """The folds, as row indices into the training set."""
        ...

    def predict_folds(
        self, models: Mapping[str, Model[Any]], fold_indices: Sequence[int]
    ) -> dict[str, list[Floats]]:
        """Return each model's outputs for the held-out rows of some folds.

        Args:
            models: The models, by their names on the leaderboard.
            fold_indices: Indices into `folds`.

        Returns:
            One array per fold, by name. A model that failed or ran out of time is absent.
        """
        ...

    def compute_loss(self, fold_index: int, outputs: Floats) -> float:
        """Return the primary metric, negated if higher is better, or NaN if it is undefined.

        Args:
            fold_index: An index into `folds`.
            outputs: The outputs for that fold's held-out rows.
        """
        ...


class Blend(NamedTuple):
    """An ensemble of cross-validated models, which becomes the leaderboard's `ensemble` row.

    Args:
        model: The unfitted ensemble, with fixed weights.
        weights: The weight of each member, by its name on the leaderboard.
        combine_outputs: Maps the members' outputs, in the order of `weights`, to the ensemble's.
        predict_out_of_fold: Returns the ensemble's outputs for each fold's held-out rows. They
            must be cross-fitted: no row's target may influence the weights that predict it.

    Examples:
        >>> from kodachi.protocols import Blend
        >>> Blend._fields
        ('model', 'weights', 'combine_outputs', 'predict_out_of_fold')
    """

    model: Model[Any]
    weights: Mapping[str, float]
    combine_outputs: Callable[[Sequence[Floats]], Floats]
    predict_out_of_fold: Callable[[], Sequence[Floats]]


@runtime_checkable
class SelectsModels(Protocol):
    """A model that selects among others. The one named "auto" conducts the default comparison.

    Examples:
        >>> from kodachi.protocols import SelectsModels
        >>> isinstance(kd.model("auto"), SelectsModels)
        True
    """

    def select_models(
        self, data: Dataset, validator: CrossValidator, context: Context
    ) -> Blend | None:
        """Cross-validate candidates, and return an ensemble of those that complete every fold.

        Each model that is passed to `validator` gets a leaderboard row. One that is not requested
        on every fold is marked as stopped.

        Args:
            data: The training set.
            validator: Fits models on folds of `data`.
            context: The execution context.

        Returns:
            The ensemble, or None if no candidate completed every fold.
        """
        ...
