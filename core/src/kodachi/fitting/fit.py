"""Fitting a model to a frame."""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from kodachi.data import Dataset, Label, Target, Task
from kodachi.data.frames import FrameLike, get_column
from kodachi.data.label_inference import suits_both_tasks
from kodachi.data.roles import ColumnRoles
from kodachi.errors import PluginError, SettingError
from kodachi.fitting.fitted_model import Fitted
from kodachi.fitting.shap_values import compute_quantiles
from kodachi.fitting.summarization import add_baseline_bounds, summarize_lazily
from kodachi.plugins import describe_component, registry, resolve_component
from kodachi.protocols import Explainable, Json, Model, Predictor, ReadsAuxiliary
from kodachi.runtime import Context
from kodachi.settings import get_params, iter_nested_params

# Below this bound, even a tree of depth n_rows finishes too quickly to delay Ctrl-C, and moving
# the fit to an interruptible thread can take longer than the fit itself.
_MAX_INLINE_FIT_OPERATIONS = 2**27


def fit[PredictorT: Predictor](
    model: Model[PredictorT] | str,
    frame: FrameLike,
    target: str,
    *,
    task: Task | None = None,
    weight: str | None = None,
    exposure: str | None = None,
    positive: Label | None = None,
    ignore: Iterable[str] = (),
    group: str | None = None,
    time: str | None = None,
    seed: int = 0,
    executor: object | None = None,
) -> Fitted[PredictorT]:
    """Fit a model to predict one column of a table from the others.

    Args:
        model: A model, or a specification such as "tree(max_depth=3)".
        frame: A Polars DataFrame or LazyFrame, or a pandas or Arrow table.
        target: The target column. Rows with a missing target are dropped, with a warning.
        task: "classification" or "regression". Inferred from the target by default.
        weight: A column of relative sample weights. Not a feature.
        exposure: A column of positive exposures, such as policy years, for a count or an amount.
            Predictions are proportional to it. Not a feature.
        positive: The positive class. Defaults to the rarer of two classes, unless they are a
            conventional pair such as 0 and 1, or no and yes.
        ignore: Columns to exclude from the features.
        group: A column of groups that the model's internal splits keep intact. Not a feature.
        time: A column that orders the model's internal splits. Also a feature, unless in `ignore`.
        seed: The random seed.
        executor: An executor or Dask client on which bagging fits its estimators.

    Returns:
        The fitted model.

    Raises:
        DataError: If the target, the weights, the exposure or a feature column is invalid.

    Examples:
        >>> kd.fit("baseline", penguins, target="species").predict(penguins)[0]
        'Adelie'
    """
    resolved: Model[Any] = resolve_component(registry().models, model)
    roles = ColumnRoles(target, task, positive, weight, ignore, group, time, exposure)
    rows, row_indices = roles.select_indexed_rows(roles.convert_table(frame))
    is_task_open = task is None and exposure is None
    if is_task_open and len(resolved.tasks) == 1 and suits_both_tasks(get_column(rows, target)):
        roles = attrs.evolve(roles, task=next(iter(resolved.tasks)))
    context = Context(seed, executor=executor)
    data = roles.build_dataset(
        rows, roles.infer_target(rows), get_auxiliary_columns(resolved), context
    )
    if row_indices is not None:
        data = attrs.evolve(data, row_indices=row_indices)
    if (
        data.n_rows**2 * data.features.n_columns * data.target.n_outputs
        <= _MAX_INLINE_FIT_OPERATIONS
    ):
        return fit_dataset(resolved, data, context, roles)
    return context.run_interruptibly(lambda: fit_dataset(resolved, data, context, roles))


def fit_predictor[PredictorT: Predictor](
    model: Model[PredictorT], data: Dataset, context: Context
) -> PredictorT:
    check_task(model, data.target)
    predictor = model.fit(data, context)
    context.raise_if_cancelled()  # a cancelled kernel returns an incomplete result
    if not isinstance(predictor, Predictor):
        raise PluginError(
            f"{describe_component(model)}'s fit returned {predictor!r}, which has no `predict`."
        )
    return predictor


def fit_dataset[PredictorT: Predictor](
    model: Model[PredictorT], data: Dataset, context: Context, roles: ColumnRoles
) -> Fitted[PredictorT]:
    predictor = fit_predictor(model, data, context)
    quantiles = None if isinstance(predictor, Explainable) else compute_quantiles(data, context)
    fitted = Fitted(
        predictor,
        data.schema,
        describe_component(model),
        settings=serialize_params(model),
        quantiles=quantiles,
        training_summary=summarize_lazily(data, roles),
    )
    return add_baseline_bounds(fitted, data)


def serialize_params(component: object) -> dict[str, Json]:
    """Return the parameters as JSON. A nested component becomes its description and parameters."""
    return {name: _serialize_value(value) for name, value in get_params(component).items()}


def _serialize_value(value: object) -> Json:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, tuple | list):
        return [_serialize_value(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _serialize_value(item) for key, item in value.items()}
    return {"description": describe_component(value), "settings": serialize_params(value)}


def check_task(model: Model[Any], target: Target) -> None:
    if target.task not in model.tasks:
        raise SettingError(
            f"{describe_component(model)} does not do {target.task}, "
            f"which is the task for {target.name!r}. Choose another model, or set `task`."
        )


def get_auxiliary_columns(model: Model[Any]) -> tuple[str, ...]:
    """Return the non-feature columns that any component of `model` reads."""
    components: list[object] = []
    for component in iter_nested_params(model):
        components.append(component)
        if isinstance(component, str):
            components += _make_components_named(component)
    # A runtime protocol check is slow, so filter by attribute first.
    candidates = [component for component in components if hasattr(component, "auxiliary_columns")]
    readers = [component for component in candidates if isinstance(component, ReadsAuxiliary)]
    return tuple(sorted({name for reader in readers for name in reader.auxiliary_columns}))


def _make_components_named(name: str) -> list[object]:
    plugin_registry = registry()
    catalogs = (
        plugin_registry.impurities,
        plugin_registry.splitters,
        plugin_registry.losses,
        plugin_registry.transforms,
        plugin_registry.models,
    )
    return [catalog.make(name) for catalog in catalogs if name in catalog]
