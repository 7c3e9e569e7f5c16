"""The export protocols: a component lowers itself to a graph, which an exporter writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from kodachi.data import Column, Target
from kodachi.errors import ExportError, PluginError
from kodachi.graph import Expression


@runtime_checkable
class Exportable(Protocol):
    """A predictor or transformer that can describe its computation as a `kodachi.graph`.

    Examples:
        >>> from kodachi.protocols import Exportable
        >>> class RowSum:
        ...     def to_graph(self, inputs, columns):
        ...         return inputs.fill_missing(0).sum()
        >>> isinstance(RowSum(), Exportable)
        True
    """

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        """Return the symbolic result of a predictor's `predict` or a transformer's `apply`.

        Args:
            inputs: The encoded features, one per entry of `columns`.
            columns: The input columns.

        Raises:
            ExportError: If this instance cannot be exported. The message names a replacement.
        """
        ...


@runtime_checkable
class ExportableInterval(Protocol):
    """An `Exportable` predictor that also exports its prediction intervals.

    Examples:
        >>> from kodachi.protocols import ExportableInterval
        >>> class FixedMargin:
        ...     def interval_to_graph(self, inputs, columns, prediction):
        ...         return prediction + [-1.0, 1.0]
        >>> isinstance(FixedMargin(), ExportableInterval)
        True
    """

    def interval_to_graph(
        self, inputs: Expression, columns: Sequence[Column], prediction: Expression
    ) -> Expression:
        """Return the symbolic result of `predict_interval`: the lower and upper bound.

        Args:
            inputs: The encoded features, one per entry of `columns`.
            columns: The input columns.
            prediction: The result of `to_graph`.
        """
        ...


def build_graph(component: object, inputs: Expression, columns: Sequence[Column]) -> Expression:
    """Return the graph of a predictor or transformer. A composite calls this for each member.

    Args:
        component: The fitted object.
        inputs: The encoded features, one per entry of `columns`.
        columns: The input columns.

    Raises:
        ExportError: If the component is not `Exportable`.

    Examples:
        >>> from kodachi.graph import make_inputs
        >>> from kodachi.protocols import build_graph
        >>> fitted = kd.fit("tree", penguins, target="species")
        >>> columns = fitted.schema.columns
        >>> build_graph(fitted.predictor, make_inputs(len(columns)), columns)
        <Expression: trees of width 3>
    """
    name = getattr(component, "kind", type(component).__name__)
    if not isinstance(component, Exportable):
        replacement = (
            "Use 'boosting', 'forest', 'tree' or a linear model in its place"
            if hasattr(component, "predict")
            else "Remove it from the pipeline"
        )
        raise ExportError(
            f"The component {name!r} cannot be exported. {replacement}, "
            "or implement kodachi.protocols.Exportable."
        )
    result = component.to_graph(inputs, columns)
    if not isinstance(result, Expression):
        raise PluginError(f"to_graph of {name!r} must return an Expression; got {result!r}.")
    return result


class ModelGraph(NamedTuple):
    """A whole fitted model, from encoded columns to the results of `kodachi predict`.

    Args:
        columns: By the index in an `input` node, each column that the caller supplies.
        target: The target column and its classes.
        prediction: The predicted value, or the index of the predicted class.
        probabilities: One column per class, or None for regression.
        bounds: The lower and upper bound of the prediction interval, or None.
        description: The model and its non-default hyperparameters.

    Examples:
        >>> from kodachi.data import Column, Target
        >>> from kodachi.graph import make_inputs
        >>> from kodachi.protocols import ModelGraph
        >>> ModelGraph((Column("x"),), Target("y"), 2 * make_inputs(1)).prediction.width
        1
    """

    columns: tuple[Column, ...]
    target: Target
    prediction: Expression
    probabilities: Expression | None = None
    bounds: Expression | None = None
    description: str = ""


@runtime_checkable
class Exporter(Protocol):
    """A writer of one file format. It is registered under the file suffix, without the dot.

    Examples:
        >>> from kodachi.protocols import Exporter
        >>> class DescriptionExporter:
        ...     def write_graph(self, graph, path):
        ...         path.write_text(graph.description)
        >>> isinstance(DescriptionExporter(), Exporter)
        True
    """

    def write_graph(self, graph: ModelGraph, path: Path) -> None:
        """Write the model.

        Args:
            graph: The model.
            path: A temporary file, which the caller renames if this method returns.

        Raises:
            ExportError: If the format cannot represent the model.
        """
        ...
