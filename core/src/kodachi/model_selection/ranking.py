"""Ranks candidates by cross-validation score, with standard errors, paired tests and notes."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import attrs
import numpy as np

from kodachi.arrays import Floats
from kodachi.compiling import ParameterizedFunction
from kodachi.errors import StudyError, capture_warnings, warn
from kodachi.model_selection.candidates import (
    Candidate,
    KeyedComponent,
    get_complexity,
    make_complexity_key,
)
from kodachi.model_selection.confidence_intervals import (
    TAIL_PROBABILITY,
    build_clusterings,
    compute_jackknife_scores,
    compute_t_quantile,
)
from kodachi.model_selection.cross_validation import (
    TIMEOUT_MESSAGE,
    CandidateResult,
    TrainingSet,
    cross_validate,
    normalize_message,
)
from kodachi.model_selection.records import FoldResult, LeaderboardEntry, Ranking
from kodachi.model_selection.run_store import RunStore
from kodachi.model_selection.splitting import take_row_metadata
from kodachi.protocols import Better, Metric, Model
from kodachi.scoring import score_outcomes
from kodachi.settings import get_params

# With fewer folds, the variance of the fold scores is unreliable and a jackknife replaces it.
_MIN_FOLDS_FOR_VARIANCE = 5
_MAX_JACKKNIFE_BLOCKS = 20
_MIN_SCORE_LOSS = 0.05
_MAX_TIED_STANDARD_ERRORS = 3
_MAX_NAMES_PER_NOTE = 3
_MAX_WARNING_NOTES = 5
_MIN_GRID_VALUES = 3


def rank_candidates(
    training: TrainingSet,
    candidates: Sequence[Candidate],
    metrics: Sequence[KeyedComponent[Metric]],
    store: RunStore,
    *,
    executor: object | None,
    time_budget: float | None,
) -> Ranking:
    """Cross-validate and rank. `candidates[0]` is the baseline, which ignores `time_budget`."""
    results = cross_validate(
        training, candidates, store, executor=executor, time_budget=time_budget
    )
    if results[0] == TIMEOUT_MESSAGE:
        results[:1] = cross_validate(training, candidates[:1], store)
    return rank_results(training, candidates, results, metrics, store)


def rank_results(
    training: TrainingSet,
    candidates: Sequence[Candidate],
    results: Sequence[CandidateResult],
    metrics: Sequence[KeyedComponent[Metric]],
    store: RunStore,
) -> Ranking:
    """Rank `candidates` by their `results` on all folds. `candidates[0]` is the baseline."""
    scorer = _CandidateScorer(training, [metric.component for metric in metrics])
    scored_candidates = scorer.rank_results(candidates, results)
    entries = tuple(scored.entry for scored in scored_candidates)
    better = metrics[0].component.better
    notes = list(_describe_ranking(entries, candidates, better))
    if store.load_evaluations():
        notes.append("The test set had already been evaluated before this comparison.")
    undefined_scores = _group_names_by_message(
        (reason, scored.entry.model.name)
        for scored in scored_candidates
        for reason in scored.undefined_reasons
    )
    for reason, names in undefined_scores.items():
        notes.append(f"For {_format_model_names(names)}: {reason}")
        if names != [candidates[0].key.name]:  # expected for the baseline's constant prediction
            warn(notes[-1])
    notes += _describe_fit_warnings(candidates, results)
    if any(len(fold.train) > training.train_sample_size for fold in training.folds):
        notes.append(
            f"The training score uses a sample of {training.train_sample_size:,} rows per fold."
        )
    metric_keys = tuple(metric.key for metric in metrics)
    return Ranking(metric_keys, better, entries, tuple(notes))


def is_ranked(entry: LeaderboardEntry) -> bool:
    is_complete = bool(entry.mean_scores) and entry.stopped_after is None
    return is_complete and not math.isnan(entry.mean_scores[0])


def list_ties(entries: Sequence[LeaderboardEntry], better: Better) -> list[bool | None]:
    """Return whether each of the sorted `entries` is tied with the best, or None if it is unranked.

    The ties end at the first entry whose gap is significant or large, so they are a prefix.
    """
    ties: list[bool | None] = []
    is_tied = True
    for entry in entries:
        if entry.gap_low is not None:  # a NaN interval counts as not significant
            is_tied &= not (entry.gap_low > 0 or _has_large_gap(entry, entries[0], better))
        ties.append(None if entry.gap_low is None else is_tied)
    return ties


def _has_large_gap(entry: LeaderboardEntry, best: LeaderboardEntry, better: Better) -> bool:
    """Return whether the loss is twice the best's. Erratic fold scores hide that from a t-test."""
    gap, best_score = entry.gap or 0, best.mean_scores[0]
    # A higher-is-better metric is assumed to be perfect at 1, where one error doubles the loss.
    best_loss = abs(best_score) if better == "lower" else max(abs(1 - best_score), _MIN_SCORE_LOSS)
    return gap > best_loss and not gap <= _MAX_TIED_STANDARD_ERRORS * (best.std_error or 0)


class _ScoredCandidate(NamedTuple):
    entry: LeaderboardEntry
    replicates: Floats | None = None
    """Fold scores or jackknife scores for variance estimation, paired across candidates."""
    undefined_reasons: tuple[str, ...] = ()
    """One message for each metric whose mean is NaN."""


class _CandidateScorer:
    """Scores the fold results of candidates. `metrics[0]` is the primary metric."""

    def __init__(self, training: TrainingSet, metrics: Sequence[Metric]) -> None:
        folds = training.folds
        self._training = training
        self._metrics = metrics
        self._train_samples = [fold.train[training.sample_train_indices(fold)] for fold in folds]
        validation_size = np.mean([len(fold.held_out) for fold in folds])
        train_size = np.mean([len(fold.train) for fold in folds])
        validation_counts = np.bincount(np.concatenate([fold.held_out for fold in folds]))
        # 1/k for k-fold, and also for repeated k-fold, because repeats add no new rows.
        self._mean_variance_factor = float(validation_size / np.count_nonzero(validation_counts))
        # Nadeau and Bengio (2003): training sets overlap, so fold scores are correlated.
        self._gap_variance_factor = float(1 / len(folds) + validation_size / train_size)
        if len(folds) < _MIN_FOLDS_FOR_VARIANCE:
            fold_rows = [take_row_metadata(training.row_metadata, fold.held_out) for fold in folds]
            self._clusterings = [
                min(build_clusterings(rows), key=lambda clustering: clustering.n_clusters)
                for rows in fold_rows
            ]
            cluster_counts = [clustering.n_clusters for clustering in self._clusterings]
            self._n_blocks = min(_MAX_JACKKNIFE_BLOCKS, *cluster_counts)
            jackknife_factor = (self._n_blocks - 1) ** 2 / self._n_blocks
            self._gap_variance_factor *= len(folds) * jackknife_factor
            if len(folds) == 1:
                self._mean_variance_factor = jackknife_factor

    def rank_results(
        self, candidates: Sequence[Candidate], results: Sequence[CandidateResult]
    ) -> list[_ScoredCandidate]:
        """Sort best first, breaking ties by complexity; then NaN scores; then failures."""
        all_scored = list(map(self._score_candidate, candidates, results, strict=True))
        all_scored.sort(key=self._make_sort_key)
        ranked = [scored for scored in all_scored if is_ranked(scored.entry)]
        if not ranked:
            reasons = (reason for scored in all_scored for reason in scored.undefined_reasons)
            raise StudyError(
                f"No candidate has a score. {next(reasons, '') or all_scored[0].entry.error} "
                "Choose another metric, or fewer folds."
            )
        with_gaps = [self._add_gap(scored, ranked[0], len(ranked) - 1) for scored in ranked]
        return with_gaps + all_scored[len(ranked) :]

    def _make_sort_key(self, scored: _ScoredCandidate) -> tuple[object, ...]:
        entry = scored.entry
        sign = 1 if self._metrics[0].better == "lower" else -1
        loss = sign * entry.mean_scores[0] if is_ranked(entry) else 0
        has_failed = not entry.mean_scores
        return has_failed, not is_ranked(entry), loss, make_complexity_key(entry.complexity)

    def _score_candidate(self, candidate: Candidate, results: CandidateResult) -> _ScoredCandidate:
        complexity = get_complexity(candidate.component)
        if isinstance(results, str):
            return _ScoredCandidate(LeaderboardEntry(candidate.key, complexity, error=results))
        scores_by_metric, undefined_reasons = [], []
        for metric in self._metrics:
            with capture_warnings() as warning_messages:
                scores_by_metric.append(self._compute_fold_scores(metric, results))
            undefined_reasons += warning_messages[:1]
        fold_scores = replicates = scores_by_metric[0]
        if len(results) < _MIN_FOLDS_FOR_VARIANCE:
            replicates = self._compute_jackknife_replicates(results)
        entry = LeaderboardEntry(
            candidate.key,
            complexity,
            mean_scores=tuple(float(scores.mean()) for scores in scores_by_metric),
            fold_scores=tuple(fold_scores.tolist()),
            std_error=_compute_standard_error(
                fold_scores if len(results) > 1 else replicates, self._mean_variance_factor
            ),
            train_score=self._compute_train_score(results),
            seconds=sum(result.seconds for result in results),
        )
        return _ScoredCandidate(entry, replicates, tuple(undefined_reasons))

    def _compute_fold_scores(self, metric: Metric, results: Sequence[FoldResult]) -> Floats:
        scores = np.empty(len(results))
        for index, (fold, result) in enumerate(zip(self._training.folds, results, strict=True)):
            outputs = result.validation_outputs
            outcomes = self._training.build_outcomes(fold.held_out, outputs, metric.needs)
            scores[index] = score_outcomes(metric, outcomes, f"on fold {index + 1}")
        return scores

    def _compute_train_score(self, results: Sequence[FoldResult]) -> float:
        metric, scores = self._metrics[0], []
        for sample, result in zip(self._train_samples, results, strict=True):
            outcomes = self._training.build_outcomes(sample, result.train_outputs, metric.needs)
            scores.append(score_outcomes(metric, outcomes, None))
        return sum(scores) / len(scores)

    def _compute_jackknife_replicates(self, results: Sequence[FoldResult]) -> Floats:
        """Return, for each block, the mean fold score with that block deleted from every fold."""
        metric, score_sums = self._metrics[0], np.zeros(self._n_blocks)
        folds = self._training.folds
        for fold, result, clustering in zip(folds, results, self._clusterings, strict=True):
            outputs = result.validation_outputs
            outcomes = self._training.build_outcomes(fold.held_out, outputs, metric.needs)
            score_sums += compute_jackknife_scores(metric, outcomes, clustering, self._n_blocks)
        return score_sums / len(results)

    def _add_gap(
        self, scored: _ScoredCandidate, best: _ScoredCandidate, n_comparisons: int
    ) -> _ScoredCandidate:
        """Add the gap to `best`, with a Bonferroni-corrected paired t interval."""
        assert scored.replicates is not None
        assert best.replicates is not None
        gap = margin = 0.0
        if scored is not best:
            gap = abs(scored.entry.mean_scores[0] - best.entry.mean_scores[0])
            with np.errstate(invalid="ignore"):
                differences = scored.replicates - best.replicates
                std_error = _compute_standard_error(differences, self._gap_variance_factor)
            probability = 1 - TAIL_PROBABILITY / n_comparisons
            margin = std_error * compute_t_quantile(probability, len(differences) - 1)
        entry = attrs.evolve(scored.entry, gap=gap, gap_low=gap - margin, gap_high=gap + margin)
        return scored._replace(entry=entry)


def _compute_standard_error(replicates: Floats, variance_factor: float) -> float:
    """Return sqrt(`variance_factor` × sample variance). `hypot` avoids overflow and underflow."""
    if len(replicates) < 2 or not np.isfinite(replicates).all():
        return math.nan
    norm = math.hypot(*(replicates - replicates.mean()))
    return norm * math.sqrt(variance_factor / (len(replicates) - 1))


# The notes below a leaderboard.


def _describe_ranking(
    entries: Sequence[LeaderboardEntry], candidates: Sequence[Candidate], better: Better
) -> Iterator[str]:
    """Yield notes on the baseline (`candidates[0]`), ties, selection bias, grids and failures."""
    best, baseline = entries[0].model, candidates[0].key
    ranked = [entry for entry in entries if is_ranked(entry)]
    tied = [entry.model for entry in itertools.compress(entries, list_ties(entries, better))][1:]
    if len(ranked) > 1 and best == baseline:
        yield "No model beats the baseline, which ignores every feature."
    elif baseline in tied:
        yield f"{best.name} does not significantly beat the baseline, which ignores every feature."
    if tied:
        tied_names = _format_model_names([model.name for model in tied])
        yield f"Not significantly different from the best: {tied_names}."
    if len(ranked) > 1:
        yield (
            f"The best of {len(ranked)} scores is optimistic because of selection bias. "
            "Report the test score from finalizing instead."
        )
    models = {candidate.key: candidate.component for candidate in candidates}
    yield from _describe_grid_boundaries(models[best], [models[entry.model] for entry in ranked])
    failures = ((entry.error, entry.model.name) for entry in entries if entry.error)
    for error, names in _group_names_by_message(failures).items():
        yield f"No score for {_format_model_names(names)}. {error}"


def _describe_fit_warnings(
    candidates: Sequence[Candidate], results: Sequence[CandidateResult]
) -> Iterator[str]:
    """Yield each distinct warning once, however many fits emitted it."""
    completed = {
        candidate.key.name: fold_results
        for candidate, fold_results in zip(candidates, results, strict=True)
        if not isinstance(fold_results, str)
    }
    names_by_message = _group_names_by_message(
        (message, name)
        for name, fold_results in completed.items()
        for result in fold_results
        for message in result.warnings
    )
    for message, names in list(names_by_message.items())[:_MAX_WARNING_NOTES]:
        scope = "" if len(names) == len(completed) else f", for {_format_model_names(names)}"
        yield f"In at least one fold{scope}: {message}"
    if (n_omitted := len(names_by_message) - _MAX_WARNING_NOTES) > 0:
        yield f"The fits emitted {n_omitted:,} more distinct warnings."


def _group_names_by_message(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Group (message, model name) pairs by normalized message, under each group's first message."""
    groups: dict[str, tuple[str, dict[str, None]]] = {}
    for message, name in pairs:
        _, names = groups.setdefault(normalize_message(message), (message, {}))
        names[name] = None
    return {message: list(names) for message, names in groups.values()}


def _format_model_names(names: Sequence[str]) -> str:
    if len(names) > _MAX_NAMES_PER_NOTE:
        n_listed = _MAX_NAMES_PER_NOTE - 1
        names = [*names[:n_listed], f"{len(names) - n_listed:,} others"]
    *leading_names, last_name = names
    return f"{', '.join(leading_names)} and {last_name}" if leading_names else last_name


def _describe_grid_boundaries(best: Model[Any], models: Sequence[Model[Any]]) -> Iterator[str]:
    """Yield a note for each parameter of `best` that is at a boundary of the search grid."""
    best_params = _flatten_params(best)
    other_values: dict[str, list[object]] = {}
    for params in (_flatten_params(model) for model in models if type(model) is type(best)):
        changed = [
            path for path in best_params if repr(params.get(path)) != repr(best_params[path])
        ]
        if len(changed) == 1 and params.keys() == best_params.keys():
            other_values.setdefault(changed[0], []).append(params[changed[0]])
    for path, values in other_values.items():
        boundary = _find_grid_boundary(best_params[path], values)
        if boundary and len(values) + 1 >= _MIN_GRID_VALUES:
            yield (
                f"The best {path.rpartition('.')[2]}, {best_params[path]!r}, is the {boundary} "
                "value tried, so the optimum may be outside the grid."
            )


def _find_grid_boundary(value: Any, other_values: Sequence[Any]) -> str | None:
    numbers = [other for other in other_values if isinstance(other, Real)]
    if not (isinstance(value, Real) and numbers):
        return None
    if value > max(numbers) and None not in other_values:  # None means unlimited
        return "largest"
    # A penalty of 0 and a count of 1 cannot decrease.
    is_lower_limit = value == 0 or (value == 1 and isinstance(value, int))
    return "smallest" if value < min(numbers) and not is_lower_limit else None


def _flatten_params(value: object, path: str = "") -> Mapping[str, object]:
    """Return the parameters and the type of each nested component, by dotted path."""
    params: Mapping[Any, object] = get_params(value)
    if isinstance(value, tuple | list):
        params = dict(enumerate(value))
    elif isinstance(value, ParameterizedFunction):
        params = value.keywords
    if not params:
        return {path: value}
    flattened: dict[str, object] = {
        path: value.name if isinstance(value, ParameterizedFunction) else type(value)
    }
    for name, param_value in params.items():
        flattened |= _flatten_params(param_value, f"{path}.{name}")
    return flattened
