"""The Model and Predictor protocols, and the optional protocols that extend them."""

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple, Protocol, Self, runtime_checkable

from kodachi.arrays import Floats
from kodachi.data import Dataset, Features, Task
from kodachi.runtime import Context


@runtime_checkable
class Predictor(Protocol):
    """The result of a fit. It is immutable, and therefore thread-safe.

    Examples:
        >>> isinstance(kd.fit("baseline", penguins, target="species").predictor, kd.Predictor)
        True
    """

    def predict(self, features: Features, context: Context) -> Floats:
        """Return a new (n_rows, n_outputs) array of class probabilities, or of one value per row.

        Args:
            features: The encoded rows.
            context: The thread pool and cancellation flag.
        """
        ...


@runtime_checkable
class Model[PredictorT: Predictor](Protocol):
    """An unfitted estimator: a frozen attrs class or dataclass that validates its parameters.

    Examples:
        >>> isinstance(kd.model("forest"), kd.Model)
        True
    """

    @property
    def tasks(self) -> Collection[Task]:
        """The supported tasks: "classification", "regression" or both."""
        ...

    def fit(self, data: Dataset, context: Context) -> PredictorT:
        """Return a new predictor, leaving the model unchanged.

        Args:
            data: The training set. `data.mass` holds the sample weights.
            context: The execution context. `context.seed` must be the only source of randomness.
        """
        ...


@runtime_checkable
class RowPredictor(Protocol):
    """A predictor with a low-latency path for a single row.

    Examples:
        >>> from kodachi.protocols import RowPredictor
        >>> class FirstValue:
        ...     def predict_row(self, values):
        ...         return values[:1]
        >>> isinstance(FirstValue(), RowPredictor)
        True
    """

    def predict_row(self, values: Floats) -> Floats:
        """Return the outputs for one row, bit for bit equal to those of `predict`.

        Args:
            values: The encoded feature values of the row.
        """
        ...


class Contributions(NamedTuple):
    """Additive feature attributions (SHAP values): `base` plus their sum is the prediction.

    Args:
        values: Shape (n_rows, n_outputs, n_columns). Binary classification may have a single
            output, for class 1.
        base: The expected value of each output.
        scale: The scale of the sum: "value", "probability", "log odds", "log value" or
            "softmax score".

    Examples:
        >>> from kodachi.protocols import Contributions
        >>> shap = Contributions(np.array([[[0.5, -2.0]]]), np.array([10.0]), "value")
        >>> shap.base + shap.values.sum(axis=2)
        array([[8.5]])
    """

    values: Floats
    base: Floats
    scale: str


@runtime_checkable
class Explainable(Protocol):
    """A predictor that computes exact additive feature attributions.

    Examples:
        >>> from kodachi.protocols import Contributions, Explainable
        >>> class Constant:
        ...     def contributions(self, features, context):
        ...         values = np.zeros((features.n_rows, 1, features.n_columns))
        ...         return Contributions(values, np.ones(1), "value")
        >>> isinstance(Constant(), Explainable)
        True
    """

    def contributions(self, features: Features, context: Context) -> Contributions:
        """Return the attribution of each column to each prediction.

        Args:
            features: The encoded rows.
            context: The thread pool and cancellation flag.
        """
        ...


@runtime_checkable
class SharesWork(Protocol):
    """A model whose variants are cheaper to evaluate together, such as kNN over `n_neighbors`.

    Examples:
        >>> few, many = (kd.model("knn", n_neighbors=k) for k in (3, 9))
        >>> few.work_key() == many.work_key()
        True
    """

    def work_key(self) -> Hashable:
        """Return a key that is equal for variants that can share computation."""
        ...

    def predict_together(
        self, variants: Sequence[Self], data: Dataset, queries: Sequence[Features], context: Context
    ) -> Sequence[Sequence[Floats]]:
        """Fit several variants at once and predict with each.

        Args:
            variants: Models with the same `work_key`.
            data: The training set.
            queries: The sets of rows to predict.
            context: The execution context.

        Returns:
            For each variant and query, the prediction that a separate fit would give.
        """
        ...


@runtime_checkable
class HasComplexity(Protocol):
    """A model that can be ordered by complexity, to choose the simplest among tied models.

    Examples:
        >>> kd.model("tree").complexity() < kd.model("boosting").complexity()
        True
    """

    def complexity(self) -> tuple[float, ...]:
        """Return a sort key, lower for simpler models, whose first element is the model family.

        The families are baseline 0, linear 1, tree 2, kNN 3, bagging 4, boosting 5 and MLP 6.
        """
        ...


@runtime_checkable
class SuggestsCandidates(Protocol):
    """A model that supplies its own grid for the default comparison. Others enter unchanged.

    Examples:
        >>> from kodachi.protocols import SuggestsCandidates
        >>> isinstance(kd.model("knn"), SuggestsCandidates)
        True
    """

    def candidates(self, data: Dataset) -> Sequence[Model[Predictor]]:
        """Return a small hyperparameter grid, or an empty sequence to opt out.

        Args:
            data: The training set, whose size the grid should suit.
        """
        ...


@runtime_checkable
class ReadsAuxiliary(Protocol):
    """A model, or a component nested in one, that reads non-feature columns during a fit.

    Examples:
        >>> from kodachi.protocols import ReadsAuxiliary
        >>> class Uplift:
        ...     auxiliary_columns = ("treatment",)
        >>> isinstance(Uplift(), ReadsAuxiliary)
        True
    """

    @property
    def auxiliary_columns(self) -> Collection[str]:
        """The names of the columns to exclude from the features and pass as `data.auxiliary`."""
        ...
