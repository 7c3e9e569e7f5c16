"""The default comparison, which the model "auto" conducts on the study's folds and run store."""

import itertools
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from kodachi.arrays import Floats, Indices
from kodachi.errors import SettingError
from kodachi.model_selection.candidates import (
    Candidate,
    ComponentCache,
    KeyedComponent,
    get_complexity,
    resolve_candidates,
)
from kodachi.model_selection.cross_validation import (
    TIMEOUT_MESSAGE,
    CandidateResult,
    TrainingSet,
    cross_validate,
    get_kodachi_version,
)
from kodachi.model_selection.ranking import is_ranked, rank_candidates, rank_results
from kodachi.model_selection.records import FoldResult, LeaderboardEntry, Ranking
from kodachi.model_selection.run_store import RunStore
from kodachi.plugins import registry, suggest_candidates
from kodachi.protocols import Blend, Fold, Metric, Model, SelectsModels
from kodachi.runtime import Context
from kodachi.scoring import score_outcomes

_SELECTOR_NAME, _ENSEMBLE_NAME = "auto", "ensemble"
# The highest `complexity()` family whose fits are always fast: linear models and trees.
_MAX_FAST_FAMILY = 2


def rank_default_candidates(
    training: TrainingSet,
    components: ComponentCache,
    metrics: Sequence[KeyedComponent[Metric]],
    store: RunStore,
    *,
    preset: str | None,
    executor: object | None,
    time_budget: float | None,
) -> Ranking:
    """Race the portfolio of `preset`. Without the model "auto", rank every suggested candidate."""
    data, catalog = training.build_dataset(), registry().models
    if preset is None and _SELECTOR_NAME not in catalog:
        models = itertools.chain.from_iterable(suggest_candidates(data).values())
        candidates = resolve_candidates(components, models)
        with components.preserve_hashes():
            return rank_candidates(
                training, candidates, metrics, store, executor=executor, time_budget=time_budget
            )
    selector = catalog.make(_SELECTOR_NAME, preset="default" if preset is None else preset)
    if not isinstance(selector, SelectsModels):
        raise SettingError(f"The model {_SELECTOR_NAME!r} does not implement SelectsModels.")
    race = Race(training, components, metrics, store, executor, time_budget)
    return race.build_ranking(selector.select_models(data, race, Context(training.seed)))


@attrs.frozen(eq=False)
class _RaceEntry:
    """A candidate, and its result on the folds that were last requested for it."""

    candidate: Candidate
    fold_indices: tuple[int, ...]
    result: CandidateResult


class Race:
    """The study's `CrossValidator`. It records what it evaluates, for the leaderboard."""

    def __init__(
        self,
        training: TrainingSet,
        components: ComponentCache,
        metrics: Sequence[KeyedComponent[Metric]],
        store: RunStore,
        executor: object | None,
        time_budget: float | None,
    ) -> None:
        self._training = training
        self._components = components
        self._metrics = metrics
        self._store = store
        self._executor = executor
        self._deadline = None if time_budget is None else time.monotonic() + time_budget
        self._all_indices = tuple(range(len(training.folds)))
        self._entries: dict[str, _RaceEntry] = {}
        self._sign = 1 if metrics[0].component.better == "lower" else -1

    @property
    def folds(self) -> Sequence[Fold]:
        return self._training.folds

    @property
    def is_expired(self) -> bool:
        return self._deadline is not None and time.monotonic() >= self._deadline

    def predict_folds(
        self, models: Mapping[str, Model[Any]], fold_indices: Sequence[int]
    ) -> dict[str, list[Floats]]:
        candidates = [self._components.add_named_model(*item) for item in models.items()]
        if self._deadline is not None and not self._entries:
            # A race completes no candidate until its end, so a few are completed beforehand.
            fallbacks = [candidates[0], *filter(_is_fast, candidates[1:])]
            self._cross_validate(fallbacks, self._all_indices)
        outputs = {}
        results = self._cross_validate(candidates, fold_indices)
        for name, candidate, result in zip(models, candidates, results, strict=True):
            self._entries[name] = _RaceEntry(candidate, tuple(fold_indices), result)
            if not isinstance(result, str):
                outputs[name] = [fold_result.validation_outputs for fold_result in result]
        return outputs

    def compute_loss(self, fold_index: int, outputs: Floats) -> float:
        row_indices = self.folds[fold_index].held_out
        return self._sign * self._compute_score(self._metrics[0].component, row_indices, outputs)

    def build_ranking(self, blend: Blend | None) -> Ranking:
        """Rank the baseline, the completed candidates and `blend`, then insert the stopped ones."""
        baseline = self._components.add_named_model("baseline", "baseline")
        (baseline_result,) = cross_validate(self._training, [baseline], self._store)
        entries = [_RaceEntry(baseline, self._all_indices, baseline_result)]
        if any(entry.result == TIMEOUT_MESSAGE for entry in self._entries.values()):
            entries += map(self._load_all_folds, self._entries.values())
        else:
            entries += self._entries.values()
        notes = []
        if blend is not None:
            entries.append(self._save_blend(blend))
            notes.append(_describe_blend(blend))
        stopped = [entry for entry in entries if self._is_stopped(entry)]
        entries = [entry for entry in entries if not self._is_stopped(entry)]
        candidates, results = [e.candidate for e in entries], [e.result for e in entries]
        ranking = rank_results(self._training, candidates, results, self._metrics, self._store)
        best, *others = ranking.entries
        if stopped:
            others += [self._score_stopped(entry, best) for entry in stopped]
            others.sort(key=lambda entry: (entry.gap is None, entry.gap))
            notes.append(
                "The candidates with a `stopped_after` fell behind and were stopped after that "
                f"many of the {len(self.folds)} folds. Their scores are for those folds only, and "
                "they cannot be the best."
            )
        return attrs.evolve(ranking, entries=(best, *others), notes=(*notes, *ranking.notes))

    def _cross_validate(
        self, candidates: Sequence[Candidate], fold_indices: Sequence[int]
    ) -> list[CandidateResult]:
        remaining = None if self._deadline is None else self._deadline - time.monotonic()
        with self._components.preserve_hashes():
            return cross_validate(
                self._training,
                candidates,
                self._store,
                fold_indices=fold_indices,
                executor=self._executor,
                time_budget=remaining,
            )

    def _is_stopped(self, entry: _RaceEntry) -> bool:
        return not isinstance(entry.result, str) and len(entry.result) < len(self.folds)

    def _load_all_folds(self, entry: _RaceEntry) -> _RaceEntry:
        """After a timeout, a stopped candidate competes if the store has all of its folds."""
        if not self._is_stopped(entry):
            return entry
        (result,) = cross_validate(self._training, [entry.candidate], self._store, time_budget=0)
        is_complete = not isinstance(result, str)
        return _RaceEntry(entry.candidate, self._all_indices, result) if is_complete else entry

    def _save_blend(self, blend: Blend) -> _RaceEntry:
        """Store the cross-fitted predictions as the ensemble's fold results."""
        candidate = self._components.add_named_model(_ENSEMBLE_NAME, blend.model)
        members = [self._entries[name] for name in blend.weights]
        results = []
        for fold_index, outputs in enumerate(blend.predict_out_of_fold()):
            member_results = [_get_fold_results(member)[fold_index] for member in members]
            result = FoldResult(
                outputs,
                blend.combine_outputs([result.train_outputs for result in member_results]),
                sum(result.seconds for result in member_results),
                tuple(message for result in member_results for message in result.warnings),
                get_kodachi_version(),
            )
            self._store.save_fold_result(candidate.key.component_hash, fold_index, result)
            results.append(result)
        return _RaceEntry(candidate, self._all_indices, results)

    def _score_stopped(self, entry: _RaceEntry, best: LeaderboardEntry) -> LeaderboardEntry:
        """Return the scores on the folds that ran, and the gap to `best` on the same folds."""
        assert is_ranked(best)
        results, primary = _get_fold_results(entry), self._metrics[0].component
        scores, train_scores = [], []
        for fold_index, result in results.items():
            fold, outputs = self.folds[fold_index], result.validation_outputs
            scores.append(
                [self._compute_score(m.component, fold.held_out, outputs) for m in self._metrics]
            )
            sample = fold.train[self._training.sample_train_indices(fold)]
            train_scores.append(self._compute_score(primary, sample, result.train_outputs))
        mean_scores = tuple(np.mean(scores, axis=0).tolist())
        best_score = _compute_mean(best.fold_scores[index] for index in results)
        gap = self._sign * (mean_scores[0] - best_score)
        return LeaderboardEntry(
            entry.candidate.key,
            get_complexity(entry.candidate.component),
            mean_scores=mean_scores,
            train_score=_compute_mean(train_scores),
            gap=None if np.isnan(gap) else gap,
            seconds=sum(result.seconds for result in results.values()),
            stopped_after=len(results),
        )

    def _compute_score(self, metric: Metric, row_indices: Indices, outputs: Floats) -> float:
        outcomes = self._training.build_outcomes(row_indices, outputs, metric.needs)
        return score_outcomes(metric, outcomes, None)


def _get_fold_results(entry: _RaceEntry) -> dict[int, FoldResult]:
    assert not isinstance(entry.result, str)
    return dict(zip(entry.fold_indices, entry.result, strict=True))


def _compute_mean(values: Iterable[float]) -> float:
    return float(np.mean(list(values)))


def _is_fast(candidate: Candidate) -> bool:
    complexity = get_complexity(candidate.component)
    return bool(complexity and complexity[0] <= _MAX_FAST_FAMILY)


def _describe_blend(blend: Blend) -> str:
    weights = sorted(blend.weights.items(), key=lambda item: -item[1])
    terms = [f"{weight:.2f} × {name}" for name, weight in weights if weight]
    return (
        f"The {_ENSEMBLE_NAME} is {' + '.join(terms) or 'a constant'}. Each fold is scored with "
        "weights that were fitted without it."
    )
