"""A pipeline: a sequence of transforms followed by a model, usable as one model."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, ClassVar, cast

import attrs
import numpy as np

from kodachi.arrays import Floats
from kodachi.data import Column, Dataset, Features, Schema, Task
from kodachi.errors import PluginError, SettingError
from kodachi.graph import Expression
from kodachi.plugins import describe_component, dump, get_nested_search_space, registry, restore
from kodachi.protocols import (
    Contributions,
    CrossFits,
    Explainable,
    HasComplexity,
    Model,
    Predictor,
    SearchSpace,
    State,
    Transform,
    Transformer,
    build_graph,
    get_source_indices,
)
from kodachi.runtime import Context


@attrs.frozen(eq=False)
class PipelineFit:
    """A fitted `Pipeline`.

    Args:
        transformers: The fitted transforms, in order.
        predictor: The final step, fitted to the output of the last transformer.

    Examples:
        >>> fitted = kd.fit(kd.pipeline("impute", "linear"), penguins, target="body_mass_g")
        >>> [transformer.kind for transformer in fitted.predictor.transformers]
        ['impute']
        >>> fitted.predictor.predictor.kind
        'linear'
    """

    kind: ClassVar[str] = "pipeline"
    version: ClassVar[int] = 1

    transformers: tuple[Transformer, ...]
    predictor: Predictor

    @staticmethod
    def from_steps(transformers: Iterable[Transformer], predictor: Predictor) -> PipelineFit:
        """Return a fitted pipeline that is `Explainable` if and only if `predictor` is.

        Args:
            transformers: The fitted transforms, in order.
            predictor: The fitted final step.
        """
        pipeline_class = (
            ExplainablePipelineFit if isinstance(predictor, Explainable) else PipelineFit
        )
        return pipeline_class(tuple(transformers), predictor)

    def transform(self, features: Features, context: Context) -> Features:
        """Return the output of the last transformer, which is the input of `predictor`.

        Args:
            features: The encoded input columns.
            context: The thread pool and cancellation flag.
        """
        for transformer in self.transformers:
            features = _check_outputs(transformer, features, transformer.apply(features, context))
        return features

    def predict(self, features: Features, context: Context) -> Floats:
        return self.predictor.predict(self.transform(features, context), context)

    def to_graph(self, inputs: Expression, columns: Sequence[Column]) -> Expression:
        for transformer in self.transformers:
            inputs, columns = build_graph(transformer, inputs, columns), transformer.columns
        return build_graph(self.predictor, inputs, columns)

    def to_state(self) -> State:
        step_states = [dump(step) for step in (*self.transformers, self.predictor)]
        return State(self.kind, self.version, parts=step_states)

    @classmethod
    def from_state(cls, state: State, schema: Schema) -> PipelineFit:
        state.require(state.parts, "it has no predictor")
        transformers = []
        for step_state in state.parts[:-1]:
            transformers.append(restore(step_state, schema, Transformer))
            schema = attrs.evolve(schema, columns=transformers[-1].columns)
        return cls.from_steps(transformers, restore(state.parts[-1], schema, Predictor))

    def __str__(self) -> str:
        steps = [
            f"{getattr(step, 'kind', type(step).__name__)} outputs {len(step.columns):,} columns"
            for step in self.transformers
        ]
        return "\n".join([*steps, str(self.predictor)])


@attrs.frozen(eq=False)
class ExplainablePipelineFit(PipelineFit):
    """A fitted pipeline whose final step computes feature contributions."""

    def contributions(self, features: Features, context: Context) -> Contributions:
        """Divide each derived column's contribution equally among its source columns."""
        predictor = cast("Explainable", self.predictor)
        transformed = predictor.contributions(self.transform(features, context), context)
        widths = [features.n_columns, *(len(step.columns) for step in self.transformers)]
        values = transformed.values
        for index, transformer in reversed(list(enumerate(self.transformers))):
            input_values = np.zeros((*values.shape[:2], widths[index]))
            for output_index, sources in enumerate(get_source_indices(transformer)):
                for source in sources:
                    input_values[:, :, source] += values[:, :, output_index] / len(sources)
            values = input_values
        return transformed._replace(values=values)


def _as_steps(steps: Iterable[Transform | str] | Transform) -> tuple[Transform | str, ...]:
    return tuple(steps) if isinstance(steps, Iterable) and not isinstance(steps, str) else (steps,)


@attrs.frozen(kw_only=True)
class Pipeline:
    """A sequence of transforms followed by a model. `kd.pipeline` is the shorthand.

    Every fit refits the transforms on its own training rows, so no validation row leaks into them.

    Args:
        transforms: The transforms, in order, as objects or registered names.
        model: The final step, as an object or a registered name.

    Examples:
        >>> from kodachi_preprocess import Pipeline
        >>> model = Pipeline(transforms=["impute", "one_hot"], model="logistic")
        >>> kd.fit(model, penguins, target="species").predict(penguins.head(1)).to_list()
        ['Adelie']
    """

    stored_name: ClassVar[str] = "kodachi_preprocess.Pipeline"
    transforms: tuple[Transform | str, ...] = attrs.field(default=(), converter=_as_steps)
    model: Model[Any] | str = "tree"

    def __attrs_post_init__(self) -> None:
        if isinstance(self.model, list | tuple):
            raise SettingError(
                "Pass the pipeline steps as separate arguments, without a list or step names: "
                "pipeline('standardize', 'knn')."
            )
        for step in self.transforms:
            if step in registry().models if isinstance(step, str) else isinstance(step, Model):
                raise SettingError("A pipeline must have exactly one model, as its last step.")
            registry().transforms.resolve(step)
        self._resolve_model()

    def _resolve_model(self) -> Model[Any]:
        return registry().models.resolve(self.model)

    @property
    def tasks(self) -> Collection[Task]:
        return self._resolve_model().tasks

    def fit(self, data: Dataset, context: Context) -> PipelineFit:
        # Drop out-of-bag rows here, in case a transform ignores the bootstrap counts.
        data = data.drawn()
        transformers = []
        for index, step in enumerate(self.transforms):
            transform = registry().transforms.resolve(step)
            transformer, features = _fit_transform(transform, data, context.child(index))
            data = attrs.evolve(data, features=features)
            transformers.append(transformer)
        return PipelineFit.from_steps(transformers, self._resolve_model().fit(data, context))

    def get_search_space(self, data: Dataset) -> SearchSpace:
        return get_nested_search_space("model", self._resolve_model(), data)

    def complexity(self) -> tuple[float, ...]:
        model = self._resolve_model()
        model_complexity = model.complexity() if isinstance(model, HasComplexity) else (math.inf,)
        return (*model_complexity, len(self.transforms))

    def candidates(self, data: Dataset) -> Sequence[Model[Predictor]]:
        return ()


def _fit_transform(
    transform: Transform, data: Dataset, context: Context
) -> tuple[Transformer, Features]:
    """Return the fitted transformer and the features on which the next step trains."""
    if isinstance(transform, CrossFits):
        transformer, outputs = transform.learn_and_apply(data, context)
        _validate_transformer(transform, transformer, data.features.n_columns)
    else:
        transformer = transform.learn(data, context)
        _validate_transformer(transform, transformer, data.features.n_columns)
        outputs = transformer.apply(data.features, context)
    return transformer, _check_outputs(transformer, data.features, outputs)


def _validate_transformer(transform: Transform, transformer: object, n_inputs: int) -> None:
    if not isinstance(transformer, Transformer):
        raise PluginError(
            f"{describe_component(transform)}.learn returned {transformer!r}. "
            "A transformer must have `columns`, `sources` and `apply`."
        )
    sources = get_source_indices(transformer)
    if len(sources) != len(transformer.columns):
        raise PluginError(
            f"{describe_component(transform)}: `sources` has length {len(sources):,}, but "
            f"`columns` has length {len(transformer.columns):,}. They must be equal."
        )
    if not all(indices and min(indices) >= 0 and max(indices) < n_inputs for indices in sources):
        raise PluginError(
            f"{describe_component(transform)}: each entry of `sources` must be an input column "
            f"index from 0 to {n_inputs - 1:,}, or a non-empty tuple of them."
        )
    if not sources:
        raise PluginError(
            f"{describe_component(transform)} has no output column. It must have at least one."
        )


def _check_outputs(transformer: Transformer, features: Features, result: object) -> Features:
    """Return `result`, the transformed `features`, validated and with their raw columns."""
    expected = features.n_rows, tuple(transformer.columns)
    if not isinstance(result, Features) or (result.n_rows, result.columns) != expected:
        raise PluginError(
            f"{type(transformer).__name__}.apply must return Features with the transformer's "
            f"`columns` and the {features.n_rows:,} rows of its input."
        )
    return _restore_raw_columns(result, features, transformer)


def _restore_raw_columns(outputs: Features, inputs: Features, transformer: Transformer) -> Features:
    """Return `outputs` with the raw strings of each input column that was passed through."""
    if not inputs.raw_columns:
        return outputs
    raw_columns = {
        index: inputs.raw_columns[source]
        for index, source in enumerate(transformer.sources)
        if not isinstance(source, tuple)
        and source in inputs.raw_columns
        and outputs.columns[index] == inputs.columns[source]
    }
    if raw_columns.keys() <= outputs.raw_columns.keys():
        return outputs  # the same object, so that its `shared` cache is reused
    values = [outputs.get_stored_column(index) for index in range(outputs.n_columns)]
    return Features(outputs.columns, values, outputs.n_rows, {**raw_columns, **outputs.raw_columns})
