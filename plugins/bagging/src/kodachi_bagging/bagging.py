"""Bootstrap aggregating (bagging). A sample is a vector of row counts, so no row is copied."""

from collections.abc import Collection
from numbers import Integral
from typing import Any, ClassVar, Literal, NamedTuple

import attrs
import numpy as np

import kodachi as kd
from kodachi.arrays import Bytes, Codes, Floats, Indices
from kodachi.errors import SettingError
from kodachi.limits import MAX_ESTIMATORS
from kodachi.plugins import get_nested_search_space
from kodachi.protocols import HasComplexity, SearchSpace
from kodachi.settings import count_or_fraction, flag, one_of, whole
from kodachi_bagging.out_of_bag import compute_oob_score
from kodachi_bagging.predictors import BaggedPredictor, EnsembleBuilder, ForestPredictor

COMPLEXITY_RANK = 4
"""The first element of `complexity()`, which orders the model families."""


@attrs.frozen(kw_only=True)
class BaseBagging:
    """The parameters and the training loop that `Bagging` and the forests have in common."""

    n_estimators: int = attrs.field(default=100, validator=whole(1, at_most=MAX_ESTIMATORS))
    bootstrap: bool = attrs.field(default=True, validator=flag)
    max_samples: int | float | None = attrs.field(default=None, validator=count_or_fraction())
    voting: Literal["soft", "hard"] = attrs.field(default="soft", validator=one_of("soft", "hard"))
    oob_score: bool = attrs.field(default=True, validator=flag)

    def _fit_ensemble(
        self, base: kd.Model[Any], data: kd.Dataset, context: kd.Context
    ) -> BaggedPredictor | ForestPredictor:
        """Fit `base` to each sample, combine the members, and compute the out-of-bag error."""
        if self.voting == "hard" and data.task == "regression":
            raise SettingError(
                "Hard voting requires a classification target. For regression, remove `voting`."
            )
        population = None if data.counts is None else np.repeat(np.arange(data.n_rows), data.counts)
        n_rows = data.n_rows if population is None else len(population)
        job = _BaggingJob(base, data, population, self._resolve_max_samples(n_rows), self.bootstrap)
        predictor, oob_masks = self._fit_members(job, context)
        if not self.oob_score or not (self.bootstrap or job.sample_size < n_rows):
            return predictor

        def predict_oob_rows(index: int) -> tuple[Indices, Floats]:
            rows = np.flatnonzero(np.unpackbits(oob_masks[index]).view(np.bool_))
            return rows, predictor.predict_member(index, data.features, rows, context)

        oob = compute_oob_score(predict_oob_rows, len(oob_masks), data, context)
        return attrs.evolve(predictor, oob=oob)

    def _resolve_max_samples(self, n_rows: int) -> int:
        if not isinstance(self.max_samples, Integral):
            return max(1, round((self.max_samples or 1.0) * n_rows))
        if self.max_samples > n_rows:
            raise SettingError(
                f"`max_samples` is {self.max_samples:,}, but there are {n_rows:,} training rows. "
                "Pass a smaller count, or a fraction such as 0.5."
            )
        return int(self.max_samples)

    def _fit_members(
        self, job: _BaggingJob, context: kd.Context
    ) -> tuple[BaggedPredictor | ForestPredictor, dict[int, Bytes]]:
        """Return the ensemble, and the out-of-bag mask of each member."""
        builder, oob_masks = EnsembleBuilder(job.data.schema, self.voting), {}
        with context.progress("Members", self.n_estimators) as advance:

            def add_member(index: int, member: _FittedMember) -> None:
                builder.add_member(index, member.predictor)
                oob_masks[index] = member.oob_mask
                advance(1)

            # The first member uses all threads to compute the ranks or bins that the others reuse.
            if context.executor is None:
                add_member(0, _fit_member(job, 0, context))
            remaining = [index for index in range(self.n_estimators) if index not in oob_masks]
            context.distribute(_fit_member_single_threaded, job, remaining, add_member)
        return builder.build_predictor(), oob_masks


def _validate_model(instance: object, field: object, value: str | kd.Model[Any]) -> None:
    kd.registry().models.resolve(value)


@attrs.frozen(kw_only=True)
class Bagging(BaseBagging):
    """Bagging: the average of `base` models, each fitted to a random sample of the rows.

    Args:
        n_estimators: The number of members.
        bootstrap: Whether rows are sampled with replacement.
        max_samples: The number or fraction of rows sampled per member. By default, all.
        voting: "soft" averages probabilities, and "hard" gives each class's fraction of the votes.
        oob_score: Whether to compute the out-of-bag error.
        base: The base estimator, or its name.

    Examples:
        >>> from kodachi_bagging import Bagging
        >>> fitted = kd.fit(Bagging(base="logistic", n_estimators=3), penguins, target="species")
        >>> fitted.predict(penguins)[0]
        'Adelie'
    """

    stored_name: ClassVar[str] = "kodachi_bagging.Bagging"
    base: str | kd.Model[Any] = attrs.field(default="tree", validator=_validate_model)

    @property
    def tasks(self) -> Collection[kd.Task]:
        return kd.registry().models.resolve(self.base).tasks

    def fit(self, data: kd.Dataset, context: kd.Context) -> BaggedPredictor | ForestPredictor:
        return self._fit_ensemble(kd.registry().models.resolve(self.base), data, context)

    def get_search_space(self, data: kd.Dataset) -> SearchSpace:
        base = kd.registry().models.resolve(self.base)
        return {"max_samples": (0.3, 1.0), **get_nested_search_space("base", base, data)}

    def complexity(self) -> tuple[float, ...]:
        base = kd.registry().models.resolve(self.base)
        base_rank, *details = base.complexity() if isinstance(base, HasComplexity) else (0,)
        return (max(COMPLEXITY_RANK, base_rank), base_rank, *details, self.n_estimators)

    def candidates(self, data: kd.Dataset) -> list[Bagging]:
        """Return no candidates: the forest represents bagged trees in the default comparison."""
        return []


class _BaggingJob(NamedTuple):
    """The inputs that are the same for every member."""

    base: kd.Model[Any]
    data: kd.Dataset
    population: Indices | None
    """If `data` is itself a sample, each row index repeated by its count."""
    sample_size: int
    with_replacement: bool

    def sample_counts(self, rng: np.random.Generator) -> Codes | None:
        n_rows = self.data.n_rows if self.population is None else len(self.population)
        if self.with_replacement:
            indices = rng.integers(n_rows, size=self.sample_size)
        elif self.sample_size < n_rows:
            indices = rng.choice(n_rows, self.sample_size, replace=False, shuffle=False)
        else:
            return self.data.counts
        rows = indices if self.population is None else self.population[indices]
        counts = np.zeros(self.data.n_rows, np.int32)  # half the memory of np.bincount's result
        np.add.at(counts, rows, np.int32(1))
        return counts


class _FittedMember(NamedTuple):
    predictor: kd.Predictor
    oob_mask: Bytes
    """One bit per row, set if the row is out of bag."""


def _fit_member(job: _BaggingJob, index: int, context: kd.Context) -> _FittedMember:
    member_context = attrs.evolve(context.child(index), executor=None)
    # This stream is independent of `member_context.rng()`, which the base model uses.
    rng = np.random.default_rng([member_context.seed, 1])
    sample = attrs.evolve(job.data, counts=job.sample_counts(rng))
    predictor = job.base.fit(sample, member_context)
    member_context.raise_if_cancelled()
    return _FittedMember(predictor, np.packbits((sample.mass == 0) & (job.data.mass > 0)))


def _fit_member_single_threaded(job: _BaggingJob, index: int, context: kd.Context) -> _FittedMember:
    return _fit_member(job, index, attrs.evolve(context, threads=1))
