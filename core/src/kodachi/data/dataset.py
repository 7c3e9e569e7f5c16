"""The training data that a model's `fit` receives."""

import functools

import attrs
import numpy as np

from kodachi.arrays import AnyArray, Codes, Floats, Indices, as_read_only
from kodachi.data.columns import Column
from kodachi.data.features import Features
from kodachi.data.target import Target, Task


@attrs.frozen
class Schema:
    """The input columns and the target of a predictor.

    Args:
        columns: The feature columns, in the order in which the predictor reads them.
        target: The target.

    Examples:
        >>> kd.fit("baseline", penguins, "species").schema.target.name
        'species'
    """

    columns: tuple[Column, ...]
    target: Target


def _freeze_array(array: AnyArray) -> AnyArray:
    # Not generic, unlike `as_read_only`, so that mypy accepts it as an attrs converter.
    return as_read_only(array)


def _freeze_optional_array(array: AnyArray | None) -> AnyArray | None:
    return None if array is None else as_read_only(array)


@attrs.frozen(eq=False, slots=False)
class Dataset:
    """The encoded training rows. Every array is read-only; use `attrs.evolve` for a modified copy.

    Args:
        features: The feature columns.
        target: The target's task and classes.
        y: int32 class codes, or float64 values. A class may have no rows.
        weights: Positive sample weights with mean 1, or None if all are equal.
        counts: Each row's bootstrap count. A model must not train on a row whose count is 0.
        groups: Group codes. A model's internal split must keep each group on one side.
        time: Each row's rank in time. A model's internal split must hold out the latest rows.
        auxiliary: The columns in a component's `auxiliary_columns`, which are never features.
        row_indices: Each row's index in the input frame, if known and if rows were dropped.
        exposure: Each row's exposure, if any. `y` is then the target per unit of exposure, and
            `weights` include the exposure, so only standard errors and the like need this field.

    Examples:
        >>> from kodachi.data import Column, Target
        >>> features = kd.Features([Column("x")], [np.arange(2.0)])
        >>> kd.Dataset(features, Target("y"), np.zeros(2), counts=np.int32([2, 0])).mass
        array([2., 0.])
    """

    features: Features
    target: Target
    y: AnyArray = attrs.field(converter=_freeze_array)
    weights: Floats | None = attrs.field(default=None, converter=_freeze_optional_array)
    counts: Codes | None = attrs.field(default=None, converter=_freeze_optional_array)
    groups: Indices | None = attrs.field(default=None, converter=_freeze_optional_array)
    time: Indices | None = attrs.field(default=None, converter=_freeze_optional_array)
    auxiliary: Features | None = None
    row_indices: Indices | None = attrs.field(default=None, converter=_freeze_optional_array)
    exposure: Floats | None = attrs.field(default=None, converter=_freeze_optional_array)

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return self.features.n_rows

    @property
    def task(self) -> Task:
        """The target's task: classification or regression."""
        return self.target.task

    @property
    def schema(self) -> Schema:
        """The feature columns and the target."""
        return Schema(self.features.columns, self.target)

    @functools.cached_property
    def mass(self) -> Floats:
        """Each row's effective sample weight: `weights` times `counts`."""
        weights = np.ones(self.n_rows) if self.weights is None else self.weights
        return as_read_only(weights if self.counts is None else weights * self.counts)

    @property
    def sample_weight(self) -> Floats | None:
        """The same as `mass`, but None if there are neither weights nor counts."""
        return None if self.weights is None and self.counts is None else self.mass

    def take(self, rows: Indices) -> Dataset:
        """Return a copy of some rows, with weights renormalized to mean 1.

        Args:
            rows: The row indices.
        """

        def take_rows(array: AnyArray | None) -> AnyArray | None:
            return None if array is None else array[rows]

        return Dataset(
            self.features.take(rows),
            self.target,
            self.y[rows],
            normalize_weights(take_rows(self.weights)),
            take_rows(self.counts),
            take_rows(self.groups),
            take_rows(self.time),
            self.auxiliary and self.auxiliary.take(rows),
            take_rows(self.row_indices),
            take_rows(self.exposure),
        )

    def drawn(self) -> Dataset:
        """Return the in-bag rows, for a model that cannot skip rows whose count is 0."""
        if self.counts is None or self.counts.all():
            return self
        return self.take(np.flatnonzero(self.counts))


def normalize_weights(weights: Floats | None) -> Floats | None:
    """Return `weights` scaled to mean 1, or None if all are equal."""
    if weights is None or (weights == weights[:1]).all():
        return None
    scaled: Floats = weights / weights.max()  # first, so that the sum cannot overflow
    return scaled / float(scaled.mean())
