"""Cross-validation: fits every candidate on every fold, on threads or on an executor."""

import functools
import itertools
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any, NamedTuple, cast

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Floats, Indices
from kodachi.data import Dataset, Features, Target
from kodachi.data.dataset import normalize_weights
from kodachi.data.encoding import encode_frame
from kodachi.data.exposure import apply_exposure
from kodachi.data.frames import get_column
from kodachi.data.roles import ColumnRoles
from kodachi.errors import CancelledError, KodachiError, LimitError, PluginError, capture_warnings
from kodachi.fitting.fit import check_task, fit_dataset, fit_predictor, get_auxiliary_columns
from kodachi.fitting.fitted_model import Fitted
from kodachi.fitting.outputs import as_outcomes, predict_outputs
from kodachi.limits import MAX_PREDICTION_BYTES
from kodachi.model_selection.candidates import Candidate, get_complexity, make_complexity_key
from kodachi.model_selection.data_checks import Finding, run_data_checks
from kodachi.model_selection.records import FoldResult, Threshold
from kodachi.model_selection.run_store import RunStore
from kodachi.protocols import Fold, Model, Needs, Outcomes, Rows, SharesWork
from kodachi.runtime import Context
from kodachi.text import format_count

type CandidateResult = list[FoldResult] | str
"""One result per requested fold, or an error message."""

TIMEOUT_MESSAGE = "The time budget expired before all folds were fitted."

# The training score is computed on a sample, whose size satisfies all three of these minimums.
_MIN_SAMPLE_ROWS_TOTAL = 10_000
_MIN_SAMPLE_ROWS_PER_FOLD = 1_000
_MIN_SAMPLE_MINORITY_ROWS = 50

# Memory budget (rows × columns) for the encoded folds and the fits that run concurrently.
_MAX_CONCURRENT_CELLS = 50_000_000
# From this table size on, a single fit uses several threads efficiently.
_MIN_CELLS_FOR_THREADED_FIT = 500_000
# With fewer jobs than this per thread, one job per thread balances the load poorly.
_MIN_JOBS_PER_THREAD = 4

_NUMBER_PATTERN = re.compile(r"\d[\d,.]*(e[+-]?\d+)?")


@attrs.frozen(eq=False, slots=False)
class TrainingSet:
    """The training rows and their folds: the only data that model selection can access."""

    rows: pl.DataFrame
    roles: ColumnRoles
    target: Target
    folds: tuple[Fold, ...]
    seed: int

    def __reduce__(self) -> tuple[Any, ...]:
        # Recomputing the cached properties is faster than sending them to a worker.
        return TrainingSet, attrs.astuple(self, recurse=False)

    @functools.cached_property
    def truth(self) -> AnyArray:
        return self.target.encode(get_column(self.rows, self.target.name))

    @functools.cached_property
    def weights(self) -> Floats | None:
        return normalize_weights(self.roles.get_weights(self.rows))

    @functools.cached_property
    def exposure(self) -> Floats | None:
        return self.target.get_exposure(self.rows)

    @functools.cached_property
    def row_metadata(self) -> Rows:
        classes = self.truth if self.target.classes else None
        groups, times = self.roles.get_groups(self.rows), self.roles.get_times(self.rows)
        return Rows(self.rows.height, classes, groups, times)

    @functools.cached_property
    def findings(self) -> tuple[Finding, ...]:
        return run_data_checks(self.rows, attrs.evolve(self.build_dataset(), y=self.truth))

    @functools.cached_property
    def train_sample_size(self) -> int:
        """Rows per fold for the training score, which is biased if it has only a few positives."""
        size = max(_MIN_SAMPLE_ROWS_PER_FOLD, _MIN_SAMPLE_ROWS_TOTAL // len(self.folds))
        return max(size, self.count_rows_for_minority(_MIN_SAMPLE_MINORITY_ROWS))

    def count_rows_for_minority(self, minority_count: int) -> int:
        """Return the sample size that has `minority_count` rows outside any majority class."""
        if not self.target.classes:
            return 0
        n_minority_rows = self.rows.height - int(np.bincount(self.truth).max())
        return minority_count * self.rows.height // n_minority_rows

    def sample_train_indices(self, fold: Fold) -> Indices:
        """Return the indices into `fold.train` on which the training score is computed.

        This is a systematic sample in target order, so it preserves the target's distribution.
        """
        n_rows, size = len(fold.train), self.train_sample_size
        if n_rows <= size:
            return np.arange(n_rows)
        order = np.argsort(self.truth[fold.train], kind="stable")
        return np.sort(order[(2 * np.arange(size) + 1) * n_rows // (2 * size)])

    def build_dataset(self, auxiliary_columns: tuple[str, ...] = ()) -> Dataset:
        return self.roles.build_dataset(self.rows, self.target, auxiliary_columns)

    def build_outcomes(
        self, row_indices: Indices, outputs: Floats, needs: Needs | None = None
    ) -> Outcomes:
        """Pair a predictor's `outputs`, scaled by any exposure, with the targets.

        `needs` defaults to probabilities, or to values.
        """
        if self.exposure is not None:
            outputs = apply_exposure(outputs, self.exposure[row_indices])
        weights = None if self.weights is None else normalize_weights(self.weights[row_indices])
        default: Needs = "probabilities" if self.target.classes else "values"
        return as_outcomes(self.target, self.truth[row_indices], outputs, weights, needs or default)

    def fit_model(
        self, model: Model[Any], threshold: Threshold | None, context: Context
    ) -> tuple[Fitted[Any], Dataset]:
        """Fit `model` on all rows. Return the fitted model and the encoded dataset."""
        data = self.build_dataset(get_auxiliary_columns(model))
        fitted = fit_dataset(model, data, context, self.roles)
        return fitted.with_threshold(threshold.value if threshold else None), data


def cross_validate(
    training: TrainingSet,
    candidates: Sequence[Candidate],
    store: RunStore,
    *,
    fold_indices: Sequence[int] | None = None,
    executor: object | None = None,
    time_budget: float | None = None,
) -> list[CandidateResult]:
    """Return each candidate's result on `fold_indices`, or on all folds, reusing those in `store`.

    With a `time_budget` of 0 or less, nothing is fitted.
    """
    _check_prediction_memory(training, len(candidates))
    context = Context(training.seed, executor=executor)
    fold_indices = range(len(training.folds)) if fold_indices is None else fold_indices
    scheduler = _FoldScheduler(training, candidates, store, fold_indices)
    if time_budget is None:
        context.run_interruptibly(lambda: scheduler.run_jobs(context, simplest_first=False))
        return scheduler.collect_results()
    if time_budget <= 0:
        return scheduler.collect_results()
    timer = threading.Timer(min(time_budget, threading.TIMEOUT_MAX), context.cancel)
    timer.start()
    try:
        with suppress(CancelledError):
            context.run_interruptibly(lambda: scheduler.run_jobs(context, simplest_first=True))
    finally:
        timer.cancel()
    return scheduler.collect_results()


def normalize_message(message: str) -> str:
    """Return a warning message without its numbers, which vary between folds."""
    return _NUMBER_PATTERN.sub("", message)


def deduplicate_messages(messages: Iterable[str]) -> tuple[str, ...]:
    """Return the first of each group of messages that differ only in their numbers."""
    first_messages: dict[str, str] = {}
    for message in messages:
        first_messages.setdefault(normalize_message(message), message)
    return tuple(first_messages.values())


@functools.cache
def get_kodachi_version() -> str:
    return metadata.version("kodachi")


def _check_prediction_memory(training: TrainingSet, n_candidates: int) -> None:
    n_rows = sum(len(fold.held_out) for fold in training.folds)
    n_bytes = np.dtype(np.float64).itemsize * n_rows * training.target.n_outputs * n_candidates
    if n_bytes > MAX_PREDICTION_BYTES:
        raise LimitError(
            f"The out-of-fold predictions would take {n_bytes / 2**30:,.0f} GiB; the limit is "
            f"{MAX_PREDICTION_BYTES // 2**30} GiB. Compare fewer models, or use `validation`."
        )


# Scheduling, which runs in the calling process.


class _CandidateGroup(NamedTuple):
    """Candidates that one `predict_together` call fits, or a single candidate."""

    candidate_indices: tuple[int, ...]
    auxiliary_columns: tuple[str, ...]


class _FoldJob(NamedTuple):
    fold_index: int
    candidate_indices: tuple[int, ...]
    auxiliary_columns: tuple[str, ...]
    n_threads: int | None = None
    """None uses the thread count of the context."""


class _FoldScheduler:
    """Runs the fold jobs whose results are not in the store, and saves their results."""

    def __init__(
        self,
        training: TrainingSet,
        candidates: Sequence[Candidate],
        store: RunStore,
        fold_indices: Sequence[int],
    ) -> None:
        self._training = training
        self._candidates = candidates
        self._store = store
        self._errors: dict[int, dict[int, str]] = {}  # by candidate index, then by fold index
        self._fold_indices = fold_indices

    def run_jobs(self, context: Context, *, simplest_first: bool) -> None:
        """Process the folds in batches, so that threads rarely wait for one fold's encoding.

        By default the most complex models run first, and the short jobs balance the load at the
        end. With `simplest_first`, each model runs on all folds before the next, more complex one,
        so that as many as possible finish within a time budget.
        """
        n_cells = self._training.rows.height * self._training.rows.width
        capacity = max(1, _MAX_CONCURRENT_CELLS // n_cells)
        n_folds = len(self._fold_indices)
        batch_size = n_folds if simplest_first else min(context.threads, capacity)
        groups = _group_candidates(self._candidates)[:: 1 if simplest_first else -1]
        jobs = [
            job
            for batch in itertools.batched(sorted(self._fold_indices), batch_size, strict=False)
            for group in groups
            for fold_index in batch
            if (job := self._build_job(group, fold_index)).candidate_indices
        ]
        if context.executor is None:
            is_sequential = (
                n_cells >= _MIN_CELLS_FOR_THREADED_FIT
                and n_folds < context.threads
                and len(jobs) < _MIN_JOBS_PER_THREAD * context.threads
            )
            max_concurrency = 1 if is_sequential else capacity
            jobs = _assign_threads(jobs, context.threads, max_concurrency, len(groups) * batch_size)
            context = attrs.evolve(context, threads=min(max_concurrency, context.threads))
        models = [candidate.component for candidate in self._candidates]
        cache = _FoldCache(self._training, models, min(batch_size, capacity))
        with context.progress("Fits", sum(len(job.candidate_indices) for job in jobs)) as advance:

            def handle_results(job: _FoldJob, results: Mapping[int, FoldResult | str]) -> None:
                self._save_results(job.fold_index, results)
                advance(len(results))

            context.distribute(_run_fold_job, cache, jobs, handle_results)

    def collect_results(self) -> list[CandidateResult]:
        return [self._collect_result(index) for index in range(len(self._candidates))]

    def _collect_result(self, candidate_index: int) -> CandidateResult:
        if errors := self._errors.get(candidate_index):
            return errors[min(errors)]
        results = [
            result
            for fold_index in self._fold_indices
            if (result := self._load_result(candidate_index, fold_index))
        ]
        return results if len(results) == len(self._fold_indices) else TIMEOUT_MESSAGE

    def _build_job(self, group: _CandidateGroup, fold_index: int) -> _FoldJob:
        pending_indices = tuple(
            index for index in group.candidate_indices if not self._load_result(index, fold_index)
        )
        return _FoldJob(fold_index, pending_indices, group.auxiliary_columns)

    def _load_result(self, candidate_index: int, fold_index: int) -> FoldResult | None:
        """Return the stored result, unless another kodachi version computed it."""
        component_hash = self._candidates[candidate_index].key.component_hash
        result = self._store.load_fold_result(component_hash, fold_index)
        return result if result and result.kodachi_version == get_kodachi_version() else None

    def _save_results(self, fold_index: int, results: Mapping[int, FoldResult | str]) -> None:
        for candidate_index, result in results.items():
            if isinstance(result, str):
                self._errors.setdefault(candidate_index, {})[fold_index] = result
            else:
                component_hash = self._candidates[candidate_index].key.component_hash
                self._store.save_fold_result(component_hash, fold_index, result)


def _group_candidates(candidates: Sequence[Candidate]) -> list[_CandidateGroup]:
    """Group the candidates that can be fitted together, in ascending order of complexity."""
    sort_keys = [make_complexity_key(get_complexity(each.component)) for each in candidates]
    groups: dict[tuple[object, tuple[str, ...]], list[int]] = {}
    for index in sorted(range(len(candidates)), key=sort_keys.__getitem__):
        model = candidates[index].component
        group_key: object = index
        if _can_fit_together(model):
            group_key = type(model), cast(SharesWork, model).work_key()
        groups.setdefault((group_key, get_auxiliary_columns(model)), []).append(index)
    return [_CandidateGroup(tuple(indices), columns) for (_, columns), indices in groups.items()]


def _can_fit_together(model: Model[Any]) -> bool:
    """Return False if a subclass overrides `fit` but inherits a now stale `predict_together`."""
    for cls in type(model).__mro__:
        if "predict_together" in vars(cls):
            return isinstance(model, SharesWork)
        if "fit" in vars(cls):
            break
    return False


def _assign_threads(
    jobs: Sequence[_FoldJob], n_threads: int, max_concurrency: int, n_last_batch_jobs: int
) -> list[_FoldJob]:
    """Make jobs single-threaded while they occupy every thread, which is until the last batch."""
    n_single_threaded = len(jobs) - n_last_batch_jobs if max_concurrency >= n_threads else 0
    return [
        job._replace(n_threads=1 if index < n_single_threaded else n_threads)
        for index, job in enumerate(jobs)
    ]


# Job execution, which may run on a remote worker.


class _EncodedFold(NamedTuple):
    data: Dataset
    queries: tuple[Features, Features]
    """The validation rows, and the sample of the training rows."""
    warnings: tuple[str, ...]


@attrs.define(eq=False)
class _FoldCacheEntry:
    lock: threading.Lock = attrs.field(factory=threading.Lock)
    encodings: dict[tuple[str, ...], _EncodedFold] = attrs.field(factory=dict)
    """By auxiliary columns."""


class _FoldCache:
    """The state that jobs have in common: the models, and an LRU cache of encoded folds."""

    def __init__(self, training: TrainingSet, models: Sequence[Model[Any]], capacity: int) -> None:
        self.training = training
        self.models = models
        self.failures: dict[int, tuple[int, str]] = {}
        """The fold index and error of each failed candidate, whose later folds are skipped."""
        self._capacity = capacity
        self._entries: OrderedDict[int, _FoldCacheEntry] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _FoldCache, (self.training, self.models, self._capacity)

    def get_fold(self, fold_index: int, auxiliary_columns: tuple[str, ...]) -> _EncodedFold:
        with self._lock:
            entry = self._entries.setdefault(fold_index, _FoldCacheEntry())
            self._entries.move_to_end(fold_index)
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
        with entry.lock:
            if auxiliary_columns not in entry.encodings:
                encoded_fold = _encode_fold(self.training, fold_index, auxiliary_columns)
                entry.encodings[auxiliary_columns] = encoded_fold
            return entry.encodings[auxiliary_columns]


def _encode_fold(
    training: TrainingSet, fold_index: int, auxiliary_columns: tuple[str, ...]
) -> _EncodedFold:
    fold = training.folds[fold_index]
    data = training.roles.build_dataset(
        training.rows[fold.train], training.target, auxiliary_columns
    )
    validation, unseen_counts = encode_frame(training.rows[fold.held_out], data.features.columns)
    indices = training.sample_train_indices(fold)
    train_sample = data.features if len(indices) == data.n_rows else data.features.take(indices)
    warning_messages = tuple(
        f"{format_count(count, 'validation row')} had a category of {name!r} that is not in the "
        "fold's training rows. It is treated as a missing value."
        for name, count in unseen_counts.items()
    )
    return _EncodedFold(data, (validation, train_sample), warning_messages)


def _run_fold_job(
    cache: _FoldCache, job: _FoldJob, context: Context
) -> dict[int, FoldResult | str]:
    """Return the result or the error message of each candidate, by candidate index."""
    context = attrs.evolve(context, threads=job.n_threads or context.threads, executor=None)
    results: dict[int, FoldResult | str] = {}
    for index in job.candidate_indices:
        if index in cache.failures and cache.failures[index][0] < job.fold_index:
            results[index] = cache.failures[index][1]
    if pending_indices := [index for index in job.candidate_indices if index not in results]:
        new_results = _try_fit_candidates(cache, pending_indices, job, context)
        for index, result in zip(pending_indices, new_results, strict=True):
            results[index] = result
            if isinstance(result, str):
                cache.failures[index] = job.fold_index, result
    return results


def _try_fit_candidates(
    cache: _FoldCache, indices: Sequence[int], job: _FoldJob, context: Context
) -> list[FoldResult | str]:
    # An encoding error fails the study, unless a model's auxiliary columns may have caused it.
    fold = None if job.auxiliary_columns else cache.get_fold(job.fold_index, ())
    try:
        fold = fold or cache.get_fold(job.fold_index, job.auxiliary_columns)
        return [*_fit_and_predict([cache.models[index] for index in indices], fold, context)]
    except CancelledError:
        raise
    except Exception as error:  # noqa: BLE001 - reported on the leaderboard; the others continue
        context.raise_if_cancelled()
        if len(indices) > 1:  # retry separately, so that one invalid candidate fails alone
            return [_try_fit_candidates(cache, [index], job, context)[0] for index in indices]
        is_kodachi_error = isinstance(error, KodachiError)
        return [str(error) if is_kodachi_error else f"{type(error).__name__}: {error}"]


def _fit_and_predict(
    models: Sequence[Model[Any]], fold: _EncodedFold, context: Context
) -> list[FoldResult]:
    start_time = time.perf_counter()
    data, queries = fold.data, fold.queries
    predictions: Sequence[Sequence[Floats]]
    with capture_warnings(include_third_party=True) as fit_warnings:
        if _can_fit_together(models[0]):
            for model in models:
                check_task(model, data.target)
            variants = cast(Sequence[SharesWork], models)
            predictions = variants[0].predict_together(variants, data, queries, context)
        else:
            predictor = fit_predictor(models[0], data, context)
            predictions = [
                [predict_outputs(predictor, query, data.target, context) for query in queries]
            ]
    context.raise_if_cancelled()  # a canceled kernel returns a partial result
    seconds = (time.perf_counter() - start_time) / len(models)
    warning_messages = (*fold.warnings, *deduplicate_messages(fit_warnings))
    return [
        FoldResult(
            _validate_outputs(validation_outputs, queries[0], data.target),
            _validate_outputs(train_outputs, queries[1], data.target),
            seconds,
            warning_messages,
            get_kodachi_version(),
        )
        for _, (validation_outputs, train_outputs) in zip(models, predictions, strict=True)
    ]


def _validate_outputs(outputs: Floats, features: Features, target: Target) -> Floats:
    expected_shape = features.n_rows, target.n_outputs
    if outputs.shape != expected_shape:
        raise PluginError(f"The predictions have shape {outputs.shape}; expected {expected_shape}.")
    if not np.isfinite(outputs).all():
        raise PluginError("The predictions contain NaN or infinity.")
    return np.asarray(outputs, np.float64)
