"""Resolves the candidate models and the metrics of a comparison, and gives each a unique key."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import attrs

from kodachi.data import Target
from kodachi.errors import LimitError, SettingError, StudyError
from kodachi.limits import MAX_CANDIDATES
from kodachi.model_selection.hashing import hash_component
from kodachi.model_selection.records import ComponentKey
from kodachi.plugins import Catalog, describe_component, parse_spec, registry, resolve_component
from kodachi.protocols import HasComplexity, Metric, Model

type ModelLike = Model[Any] | str
type ModelsLike = ModelLike | Iterable[ModelLike] | Mapping[str, ModelLike]
type MetricLike = Metric | str
type Candidate = KeyedComponent[Model[Any]]

# Each secondary metric adds a leaderboard column, whose name must differ from these.
_RESERVED_COLUMN_NAMES = (
    *("model", "mean", "std_error", "train", "gap", "gap_low", "gap_high", "tied"),
    *("seconds", "error", "stopped_after"),
)


@attrs.frozen(eq=False)
class KeyedComponent[Component]:
    component: Component
    key: ComponentKey


class ComponentCache:
    """The models and metrics that a study has used, by component hash."""

    def __init__(self) -> None:
        self._components: dict[str, Any] = {}
        # Maps the hash of a component after a fit mutated it to its hash before the fit.
        self._original_hashes: dict[str, str] = {}

    def add_components[Component](
        self,
        catalog: Catalog[Component],
        specs: Iterable[Component | str],
        reserved_names: Iterable[str] = (),
    ) -> list[KeyedComponent[Component]]:
        """Resolve, cache and deduplicate `specs`. Equal descriptions get numbered names."""
        by_hash: dict[str, KeyedComponent[Component]] = {}
        used_names = set(reserved_names)
        for spec in specs:
            component = resolve_component(catalog, spec)
            if (component_hash := self._compute_original_hash(component)) not in by_hash:
                description = describe_component(component)
                name = _make_unique_name(description, used_names)
                used_names.add(name)
                key = ComponentKey(name, description, component_hash)
                by_hash[component_hash] = KeyedComponent(component, key)
                self._components[component_hash] = component
        return list(by_hash.values())

    def add_named_model(self, name: str, spec: ModelLike) -> Candidate:
        """Resolve and cache `spec`, as the candidate whose leaderboard row is `name`."""
        (candidate,) = self.add_components(registry().models, [spec])
        return KeyedComponent(candidate.component, attrs.evolve(candidate.key, name=name))

    def load_component[Component](
        self, catalog: Catalog[Component], key: ComponentKey
    ) -> Component:
        """Return the cached component, or rebuild it from `key` if another process used it."""
        component_type = catalog.component_type
        if key.component_hash not in self._components:
            try:
                self.add_components(catalog, [parse_spec(catalog, key.description)])
            except SettingError as error:
                raise StudyError(
                    f"Cannot rebuild the {component_type} {key.name!r} from its description. "
                    f"Load its plugin, or pass the object itself. {error}"
                ) from None
        if key.component_hash not in self._components:
            raise StudyError(
                f"The {component_type} {key.description!r} differs from the one that was compared: "
                "its code has changed, or two components have that name. Compare again, or pass "
                "the object itself."
            )
        component: Component = self._components[key.component_hash]
        return component

    @contextmanager
    def preserve_hashes(self) -> Iterator[None]:
        """Keep each component's hash if the block mutates it, as appending to a log does."""
        snapshot = [
            (component, self._compute_original_hash(component))
            for component in list(self._components.values())
        ]
        try:
            yield
        finally:
            for component, original_hash in snapshot:
                if (current_hash := hash_component(component)) not in self._components:
                    self._original_hashes[current_hash] = original_hash

    def _compute_original_hash(self, component: object) -> str:
        current_hash = hash_component(component)
        return self._original_hashes.get(current_hash, current_hash)


def _make_unique_name(description: str, used_names: set[str]) -> str:
    numbered_names = (f"{description} #{number}" for number in itertools.count(2))
    names = itertools.chain([description], numbered_names)
    return next(name for name in names if name not in used_names)


def resolve_candidates(cache: ComponentCache, models: ModelsLike) -> list[Candidate]:
    """Return the baseline followed by `models`. The keys of a mapping name its models."""
    iterable = (
        models if isinstance(models, Iterable) and not isinstance(models, str | Model) else [models]
    )
    specs: list[Any] = list(itertools.islice(iterable, MAX_CANDIDATES + 1))
    if len(specs) > MAX_CANDIDATES:
        raise LimitError(f"A comparison takes at most {MAX_CANDIDATES:,} models.")
    if not specs:
        raise SettingError("`models` is empty. Pass at least one, or omit it for the defaults.")
    if not isinstance(models, Mapping):
        return cache.add_components(registry().models, ["baseline", *specs])
    baseline = cache.add_named_model("baseline", "baseline")
    candidates = {baseline.key.name: baseline}
    for name, spec in models.items():
        if not (isinstance(name, str) and name.strip()):
            raise SettingError(f"Each key of `models` must be a non-empty string; got {name!r}.")
        candidate = cache.add_named_model(name, spec)
        if candidates.setdefault(name, candidate).key != candidate.key:
            raise SettingError(f"The name {name!r} is reserved for the baseline. Choose another.")
    return list(candidates.values())


def resolve_metrics(
    cache: ComponentCache, metric: MetricLike | Sequence[MetricLike] | None, target: Target
) -> list[KeyedComponent[Metric]]:
    """Return the metrics that `metric` specifies, or the task's defaults if it is None."""
    requested = get_default_metrics(target) if metric is None else metric
    specs: list[Any] = list(requested) if isinstance(requested, list | tuple) else [requested]
    metrics = cache.add_components(registry().metrics, specs, _RESERVED_COLUMN_NAMES)
    if not metrics:
        raise SettingError("`metric` is empty. Pass at least one, or omit it for the defaults.")
    for keyed_metric in metrics:
        if (keyed_metric.component.needs == "values") != (target.task == "regression"):
            raise SettingError(
                f"The metric {keyed_metric.key.name} does not score {target.task}, which is the "
                f"task for {target.name!r}. Choose another metric, or set `task`."
            )
    return metrics


def get_default_metrics(target: Target) -> list[str]:
    """Log loss is primary: it penalizes ignoring a rare class and is defined on every fold."""
    if target.exposure is not None:
        return ["poisson_deviance", "rmse", "mae"]
    if target.task == "regression":
        return ["rmse", "mae", "r2"]
    if len(target.classes) == 2:
        return ["log_loss", "roc_auc", "accuracy"]
    return ["log_loss", "balanced_accuracy", "accuracy"]


def get_complexity(model: Model[Any]) -> tuple[float, ...] | None:
    return tuple(map(float, model.complexity())) if isinstance(model, HasComplexity) else None


def make_complexity_key(complexity: tuple[float, ...] | None) -> tuple[bool, tuple[float, ...]]:
    """Return a sort key for ascending complexity, with unknown complexity last."""
    return complexity is None, complexity or ()
