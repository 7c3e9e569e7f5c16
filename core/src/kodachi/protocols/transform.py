"""The Transform protocol."""

from typing import Protocol, runtime_checkable

from kodachi.data import Column, Dataset, Features
from kodachi.runtime import Context


@runtime_checkable
class Transformer(Protocol):
    """A fitted transform. It is immutable.

    Examples:
        >>> from kodachi.protocols import Transformer
        >>> class Identity:
        ...     def __init__(self, columns):
        ...         self.columns, self.sources = columns, tuple(range(len(columns)))
        ...     def apply(self, features, context):
        ...         return features
        >>> isinstance(Identity(()), Transformer)
        True
    """

    @property
    def columns(self) -> tuple[Column, ...]:
        """The output columns of `apply`."""
        ...

    @property
    def sources(self) -> tuple[int | tuple[int, ...], ...]:
        """For each output column, the index of its input column, or a tuple of several indices."""
        ...

    def apply(self, features: Features, context: Context) -> Features:
        """Return the transformed rows in the same order. Each row is transformed independently.

        Args:
            features: The input rows.
            context: The thread pool and cancellation flag.
        """
        ...


@runtime_checkable
class Transform(Protocol):
    """An unfitted, immutable preprocessing step. It is fitted on training rows only.

    Examples:
        >>> isinstance(kd.registry().transforms.make("standardize"), kd.Transform)
        True
    """

    def learn(self, data: Dataset, context: Context) -> Transformer:
        """Return the fitted transformer. This is scikit-learn's `fit`.

        Args:
            data: The training set.
            context: The execution context.
        """
        ...


@runtime_checkable
class CrossFits(Protocol):
    """A transform that computes the features of its own training rows, typically out of fold.

    A feature that is fitted to the target looks more predictive on the training rows than it is on
    new rows. A pipeline therefore trains its next step on the result of `learn_and_apply`.

    Examples:
        >>> from kodachi.protocols import CrossFits
        >>> isinstance(kd.transform("text_features"), CrossFits)
        True
    """

    def learn_and_apply(self, data: Dataset, context: Context) -> tuple[Transformer, Features]:
        """Return the result of `learn` and the transformed training rows, like `fit_transform`.

        Args:
            data: The training set. Its internal folds must respect `groups` and `time`.
            context: The execution context.
        """
        ...


def get_source_indices(transformer: Transformer) -> list[tuple[int, ...]]:
    """Return `transformer.sources` with every entry as a tuple.

    Args:
        transformer: A fitted transform.

    Examples:
        >>> from kodachi.protocols import get_source_indices
        >>> fitted = kd.fit(kd.pipeline("impute", "linear"), penguins, target="body_mass_g")
        >>> get_source_indices(fitted.predictor.transformers[0])[:2]
        [(0,), (1,)]
    """
    return [source if isinstance(source, tuple) else (source,) for source in transformer.sources]
