"""`Study`: splits a table, compares models, and evaluates the selected one on the test set."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn, Self

import attrs
import numpy as np
import polars as pl

from kodachi.data import Dataset, Label, Target, Task
from kodachi.data.frames import FrameLike
from kodachi.data.roles import ColumnRoles
from kodachi.errors import SettingError, StudyError, capture_warnings, warn
from kodachi.fitting.baseline import Baseline
from kodachi.fitting.fitted_model import Fitted
from kodachi.fitting.summarization import compute_baseline_bounds, update_summary
from kodachi.model_selection.candidates import (
    Candidate,
    ComponentCache,
    KeyedComponent,
    MetricLike,
    ModelLike,
    ModelsLike,
    get_default_metrics,
    resolve_candidates,
    resolve_metrics,
)
from kodachi.model_selection.cross_validation import (
    TrainingSet,
    cross_validate,
    deduplicate_messages,
)
from kodachi.model_selection.data_checks import Finding
from kodachi.model_selection.final_result import Final
from kodachi.model_selection.holdout import (
    EvaluationRequest,
    HoldoutSet,
    RefitResult,
    compute_test_scores,
)
from kodachi.model_selection.leaderboard import Board
from kodachi.model_selection.prediction_intervals import (
    IntervalCalibration,
    make_interval_calibrator,
)
from kodachi.model_selection.racing import Race, rank_default_candidates
from kodachi.model_selection.ranking import rank_candidates
from kodachi.model_selection.records import HoldoutEvaluation, Ranking, Threshold
from kodachi.model_selection.run_store import DirectoryRunStore, RunStore
from kodachi.model_selection.source_record import get_data_name, get_model_read_options
from kodachi.model_selection.splitting import SplitData, StudyParams, create_split, restore_split
from kodachi.model_selection.structure import (
    GROUP_COLUMN,
    TIME_COLUMN,
    apply_structure,
    describe_structure,
    get_split_columns,
    resolve_detectors,
)
from kodachi.model_selection.thresholds import (
    OutOfFoldPredictions,
    ThresholdRule,
    check_binary_target,
    make_fixed_threshold,
)
from kodachi.model_selection.tuning import run_search
from kodachi.plugins import registry, resolve_component
from kodachi.protocols import Fold, Json, Metric, Model, Resampler
from kodachi.runtime import Context


class HoldoutAccessError(StudyError, AttributeError):
    """`Study.test` was accessed. As an `AttributeError`, it does not break introspection."""


class Study:
    """Splits a table once, compares models on the training set, and evaluates one on the test set.

    Splits are stratified by class, keep each `group` on one side, and hold out the latest rows by
    `time`. Structure that would inflate the scores is detected, and reported in `notes`.

    Args:
        frame: The table.
        target: The name of the target column.
        test: The test set's fraction of all rows, or a resampler that makes one split.
        cv: The number of cross-validation folds ("auto" is 10), a resampler, or None to finalize
            one model without a comparison.
        validation: The fraction of all rows in a single validation set, which replaces `cv`.
        task: "classification" or "regression". Inferred from the target by default.
        weight: The name of the sample weight column.
        exposure: A column of positive exposures, such as policy years, for a count or an amount.
            Predictions are proportional to it. Not a feature.
        positive: The label of the positive class of a binary target.
        ignore: The names of columns that are not features.
        group: The name of a column whose groups must not span a split.
        time: The name of the column that orders the rows in time.
        detect: The structure to detect: True for all, False for none, or any of "copies" and "key"
            (their rows stay on one side), "time" (the latest rows are held out) and "identifier"
            (the column is not a feature).
        seed: The random seed of the splits and the fits.
        folder: The run directory in which the study is persisted. If it already holds the same
            study, that study is resumed.
        source: Any JSON value to store in the run directory, such as the data's path.

    Raises:
        StudyError: `folder` holds a study with different parameters or data.

    Examples:
        >>> study = kd.Study(penguins, target="sex", cv=3)
        >>> study.procedure
        '266 training rows in 3 folds, and 67 test rows.'
        >>> board = study.compare(["logistic"], metric="accuracy")
        >>> study.finalize(board.best()).name
        'logistic'
    """

    def __init__(
        self,
        frame: FrameLike,
        target: str,
        *,
        test: float | Resampler | str = 0.2,
        cv: int | Resampler | str | None = "auto",
        validation: float | None = None,
        task: Task | None = None,
        weight: str | None = None,
        exposure: str | None = None,
        positive: Label | None = None,
        ignore: Iterable[str] = (),
        group: str | None = None,
        time: str | None = None,
        detect: bool | str | Iterable[str] = True,
        seed: int = 0,
        folder: str | os.PathLike[str] | None = None,
        source: Json = None,
    ) -> None:
        roles = ColumnRoles(target, task, positive, weight, ignore, group, time, exposure)
        detectors = resolve_detectors(detect)
        params = StudyParams(roles, test, cv, validation, detectors, Context(seed).seed, source)
        store = None if folder is None else DirectoryRunStore(folder)
        if store is not None and store.is_started:
            version = store.load_manifest().config.roles.encoding_version
            params = params._replace(roles=attrs.evolve(roles, encoding_version=version))
        table = params.roles.convert_table(frame)
        self._initialize(create_split(table, params, store), store or RunStore())
        for note in self.notes:
            warn(note)

    @classmethod
    def open(cls, folder: str | os.PathLike[str], frame: FrameLike) -> Self:
        """Return the study that is stored in a run directory.

        Args:
            folder: The run directory.
            frame: The table with which the study was created.

        Raises:
            StudyError: `folder` is not a valid run directory, or the data has changed.
        """
        study, store = cls.__new__(cls), DirectoryRunStore(folder)
        table = store.load_manifest().config.roles.convert_table(frame)
        study._initialize(restore_split(table, store), store)
        return study

    @staticmethod
    def source_of(folder: str | os.PathLike[str]) -> Any:
        """Return the `source` argument with which a stored study was created.

        Args:
            folder: The run directory.
        """
        return DirectoryRunStore(folder).load_manifest().source

    def _initialize(self, split_data: SplitData, store: RunStore) -> None:
        self._manifest, split, rows = split_data
        roles, seed = self._manifest.config.roles, self._manifest.config.seed
        rows, roles = apply_structure(rows, roles, self._manifest.structure, split.codes)
        train = rows[split.train]
        self._training = TrainingSet(train, roles, roles.infer_target(train), split.folds, seed)
        self._test_set = HoldoutSet(rows, split.test, roles, store)
        self._train_indices = split.train
        self._store = store
        self._components = ComponentCache()

    @property
    def train(self) -> pl.DataFrame:
        """A copy of the training set, for exploratory analysis."""
        return self._training.rows.drop(GROUP_COLUMN, TIME_COLUMN, strict=False)

    @property
    def test(self) -> NoReturn:
        """Always raises `StudyError`: only `finalize` can access the test set."""
        raise HoldoutAccessError(
            "The test set is not accessible. Explore `study.train`, and call `finalize` to "
            "evaluate a model on the test set."
        )

    @property
    def target(self) -> Target:
        """The target's name, task and classes."""
        return self._training.target

    @property
    def task(self) -> Task:
        """Either "classification" or "regression"."""
        return self.target.task

    @property
    def folds(self) -> tuple[Fold, ...]:
        """The cross-validation folds, as row indices into `train`."""
        return self._training.folds

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Row identifiers, target leakage, copies and sentinel targets in the training set."""
        return self._training.findings

    @property
    def notes(self) -> tuple[str, ...]:
        """The warnings that splitting emitted, with one for each detected structure."""
        return self._manifest.notes

    @property
    def folder(self) -> Path | None:
        """The run directory, if any."""
        return self._store.path if isinstance(self._store, DirectoryRunStore) else None

    @property
    def procedure(self) -> str:
        """A one-sentence description of the split."""
        folds = self.folds
        train_text = f"{self._training.rows.height:,} training rows"
        if len(folds) == 1:
            train_text = f"{len(folds[0].train):,} training, {len(folds[0].held_out):,} validation"
        elif folds:
            train_text += f" in {len(folds)} folds,"
        structure_text = describe_structure(self._manifest.config.roles, self._manifest.structure)
        return f"{train_text} and {self._test_set.n_rows:,} test rows{structure_text}."

    @property
    def board(self) -> Board | None:
        """The leaderboard of the latest comparison, if any."""
        rankings = self._store.load_rankings()
        return self._build_board(rankings[-1]) if rankings else None

    @property
    def final(self) -> Final | None:
        """The latest result of `finalize`, in this process or another, if any."""
        if (number := self._store.load_selected_number()) is None:
            return None
        return self._build_final(self._store.load_evaluations()[number - 1])

    def compare(
        self,
        models: ModelsLike | None = None,
        metric: MetricLike | Sequence[MetricLike] | None = None,
        *,
        preset: str | None = None,
        time_budget: float | None = None,
        executor: object | None = None,
    ) -> Board:
        """Cross-validate `models` and the baseline on the same folds, reusing earlier fits.

        Args:
            models: One or several models, as objects or specs, or a mapping from row names to
                models. By default, a portfolio that suits the table is raced over the folds, and
                the row `ensemble` combines those that finish.
            metric: One or several metrics, of which the first determines the ranking. Defaults to
                log loss, RMSE for regression, or Poisson deviance with `exposure`, and two others.
            preset: The size of the default portfolio: "fast", "default" or "best".
            time_budget: The time limit in seconds. Only candidates that complete every fold within
                it are ranked.
            executor: A `concurrent.futures.Executor` or a Dask client on which to run the fits.

        Returns:
            The leaderboard.

        Raises:
            StudyError: The study has no folds, or no candidate has a score.
        """
        self._require_folds("compare models")
        _check_time_budget(time_budget)
        training, store = self._training, self._store
        metrics = resolve_metrics(self._components, metric, self.target)
        options: dict[str, Any] = {"executor": executor, "time_budget": time_budget}
        if models is None:
            ranking = rank_default_candidates(
                training, self._components, metrics, store, preset=preset, **options
            )
        elif preset is not None:
            raise SettingError("`preset` chooses the models. Pass it or your own, not both.")
        else:
            candidates = resolve_candidates(self._components, models)
            with self._components.preserve_hashes():
                ranking = rank_candidates(training, candidates, metrics, store, **options)
        return self._save_board(ranking)

    def tune(
        self,
        model: ModelLike,
        metric: MetricLike | Sequence[MetricLike] | None = None,
        *,
        n_trials: int = 50,
        space: Mapping[str, object] | None = None,
        time_budget: float | None = None,
        executor: object | None = None,
    ) -> Board:
        """Search a model's hyperparameters with Optuna, pruning weak trials after a few folds.

        Args:
            model: A model or its spec. It also competes with its given parameters.
            metric: One or several metrics, of which the first is optimized.
            n_trials: The number of parameter sets to try. Earlier trials are not refitted.
            space: The values to search by parameter path, instead of the model's own search space:
                `(low, high)`, `(low, high, "log")`, a list of choices or an Optuna distribution.
            time_budget: The time limit in seconds.
            executor: A `concurrent.futures.Executor` or a Dask client on which to run the fits.

        Returns:
            The leaderboard, with a row for each distinct trial.
        """
        self._require_folds("tune a model")
        _check_time_budget(time_budget)
        training, base = self._training, resolve_component(registry().models, model)
        metrics = resolve_metrics(self._components, metric, self.target)
        race = Race(training, self._components, metrics, self._store, executor, time_budget)
        run_search(race, base, space, training.build_dataset(), n_trials, training.seed)
        return self._save_board(race.build_ranking(None))

    def finalize(
        self,
        model: ModelLike | None = None,
        *,
        threshold: ThresholdRule | float | None = None,
        coverage: float | None = None,
        metric: MetricLike | Sequence[MetricLike] | None = None,
        reopen: str | None = None,
    ) -> Final:
        """Refit a model on the whole training set and evaluate it on the test set, once.

        Calling it again with the same model and threshold returns the stored result.

        Args:
            model: A model, its spec or its name on the leaderboard. Defaults to the best model of
                the latest leaderboard.
            threshold: The decision threshold of a binary classifier: a probability, or a rule that
                selects one from the out-of-fold predictions.
            coverage: Adds prediction intervals to a regressor, calibrated on the out-of-fold
                predictions to contain this fraction of new rows. Changing it needs no `reopen`.
            metric: One or several metrics. Defaults to those of the leaderboard.
            reopen: The reason for evaluating another model or threshold after the first
                evaluation. It is recorded and shown in the report.

        Returns:
            The fitted model and its test scores.

        Raises:
            StudyError: Another model or threshold was already evaluated, and `reopen` is None.
        """
        if reopen is not None and not (isinstance(reopen, str) and reopen.strip()):
            raise SettingError(f"reopen must be a non-empty string with a reason; got {reopen!r}.")
        candidate, board_number = self._resolve_candidate(model)
        metrics = None if metric is None else resolve_metrics(self._components, metric, self.target)
        resolved_threshold = self._resolve_threshold(threshold, candidate)
        calibration = self._prepare_intervals(coverage, candidate)
        request = EvaluationRequest(
            candidate.key, resolved_threshold, reopen, board_number, coverage
        )
        context = Context(self._training.seed)
        refit = functools.partial(
            self._refit_model, candidate.component, request, calibration, metrics, context
        )

        def evaluate_on_test_set() -> tuple[HoldoutEvaluation, list[str]]:
            with capture_warnings() as messages, self._components.preserve_hashes():
                evaluation = self._test_set.evaluate_model(request, refit, context)
                self._store.select_evaluation(evaluation.number)
                if metrics is not None:  # a stored evaluation may have used other metrics
                    predictions = self._store.load_holdout_predictions(evaluation.number)
                    scores = compute_test_scores(evaluation, predictions, metrics, context)
                    evaluation = attrs.evolve(evaluation, scores=scores)
            return evaluation, messages

        evaluation, warning_messages = context.run_interruptibly(evaluate_on_test_set)
        for message in dict.fromkeys((*evaluation.notes, *warning_messages)):
            warn(message)
        return self._build_final(evaluation)

    def __repr__(self) -> str:
        return f"<Study: {self.task} of {self.target.name!r}. {self.procedure}>"

    def _require_folds(self, action: str) -> None:
        if not self.folds:
            raise StudyError(
                f"With cv=None only the test set is held out, and using it to {action} would bias "
                "the test score. Create the study with `cv` or `validation`."
            )

    def _save_board(self, ranking: Ranking) -> Board:
        ranking = attrs.evolve(ranking, notes=(*ranking.notes, *self.notes))
        self._store.save_ranking(ranking)
        return self._build_board(ranking)

    def _build_board(self, ranking: Ranking) -> Board:
        return Board(ranking, self._training, self._store, self._components)

    def _resolve_candidate(self, model: ModelLike | None) -> tuple[Candidate, int | None]:
        """Return the model with its key and the number of the latest leaderboard that lists it."""
        rankings = self._store.load_rankings()
        if model is None:
            if not rankings:
                raise StudyError("There is no leaderboard yet. Compare first, or pass a model.")
            model = self._build_board(rankings[-1]).best()
        elif rankings and any(model == entry.model.name for entry in rankings[-1].entries):
            model = self._build_board(rankings[-1]).model(str(model))
        (candidate,) = self._components.add_components(registry().models, [model])
        for number, ranking in reversed(list(enumerate(rankings, 1))):
            for entry in ranking.entries:
                if entry.model.component_hash == candidate.key.component_hash:
                    return KeyedComponent(candidate.component, entry.model), number
        return candidate, len(rankings) or None

    def _resolve_threshold(
        self, rule: ThresholdRule | float | None, candidate: Candidate
    ) -> Threshold | None:
        if rule is None:
            return None
        check_binary_target(self.target)
        if not isinstance(rule, ThresholdRule):
            fixed_threshold = make_fixed_threshold(rule, self.target)
            if not self.folds:
                return fixed_threshold
        self._require_folds("select a threshold")
        return self._predict_out_of_fold(candidate).resolve_threshold(rule)

    def _prepare_intervals(
        self, coverage: float | None, candidate: Candidate
    ) -> IntervalCalibration | None:
        if coverage is None:
            return None
        calibrator = make_interval_calibrator(coverage, self.target)
        self._require_folds("calibrate prediction intervals")
        predictions = self._predict_out_of_fold(candidate)
        # Repeated folds predict a row several times, but it is one calibration row.
        row_indices, first_indices = np.unique(predictions.row_indices, return_index=True)
        return IntervalCalibration(calibrator, row_indices, predictions.outputs[first_indices])

    def _predict_out_of_fold(self, candidate: Candidate) -> OutOfFoldPredictions:
        with self._components.preserve_hashes():
            (results,) = cross_validate(self._training, [candidate], self._store)
        if isinstance(results, str):
            raise StudyError(f"{candidate.key.name} failed on a fold. {results}")
        return OutOfFoldPredictions.from_fold_results(self._training, results)

    def _fit_model(
        self,
        training: TrainingSet,
        model: Model[Any],
        threshold: Threshold | None,
        calibration: IntervalCalibration | None,
        context: Context,
    ) -> tuple[Fitted[Any], Dataset]:
        fitted, data = training.fit_model(model, threshold, context)
        if calibration is not None:
            fitted = calibration.add_intervals(fitted, data, context)
        # The training set's roles may name generated columns, which no other table has.
        group, time = get_split_columns(self._manifest.config.roles, self._manifest.structure)
        fitted = update_summary(fitted, group=group, time=time)
        read_options = get_model_read_options(self._manifest.source)
        return attrs.evolve(fitted, read_options=read_options), data

    def _fit_evaluated_model(self, evaluation: HoldoutEvaluation, *, all_rows: bool) -> Fitted[Any]:
        """Fit the model of `evaluation` again, with its threshold and its prediction intervals."""
        model = self._components.load_component(registry().models, evaluation.model)
        candidate = KeyedComponent(model, evaluation.model)
        calibration = self._prepare_intervals(evaluation.coverage, candidate)
        training, context = self._training, Context(self._training.seed)
        if all_rows:
            training = self._test_set.extend_training_set(training)
        if all_rows and calibration is not None:
            row_indices = self._train_indices[calibration.row_indices]
            calibration = calibration._replace(row_indices=row_indices)
        with self._components.preserve_hashes():
            return context.run_interruptibly(
                lambda: self._fit_model(training, model, evaluation.threshold, calibration, context)
            )[0]

    def _refit_model(
        self,
        model: Model[Any],
        request: EvaluationRequest,
        calibration: IntervalCalibration | None,
        metrics: Sequence[KeyedComponent[Metric]] | None,
        context: Context,
    ) -> RefitResult:
        metrics = metrics or self._resolve_default_test_metrics(request)
        with capture_warnings() as messages:
            fitted, data = self._fit_model(
                self._training, model, request.threshold, calibration, context
            )
        baseline_outputs = Baseline().fit(data, context).outputs
        bounds = None if fitted.coverage is None else compute_baseline_bounds(data, fitted.coverage)
        notes = deduplicate_messages(messages)
        return RefitResult(fitted, baseline_outputs, metrics, notes, bounds)

    def _resolve_default_test_metrics(
        self, request: EvaluationRequest
    ) -> list[KeyedComponent[Metric]]:
        metrics: list[MetricLike] = [*get_default_metrics(self.target)]
        if request.board_number is not None:
            keys = self._store.load_rankings()[request.board_number - 1].metrics
            metrics = [self._components.load_component(registry().metrics, key) for key in keys]
        if request.threshold is not None:
            metrics += ["recall", "precision"]
        return resolve_metrics(self._components, metrics, self.target)

    def _build_final(self, evaluation: HoldoutEvaluation) -> Final:
        def load_model() -> Model[Any]:
            return self._components.load_component(registry().models, evaluation.model)

        def load_fitted() -> Fitted[Any]:
            if (fitted := self._store.load_fitted_model(evaluation.number)) is not None:
                return fitted
            # The model is not serializable. Fitting is deterministic, so a refit reproduces it.
            return self._fit_evaluated_model(evaluation, all_rows=False)

        def refit_model(scores: pl.DataFrame) -> Fitted[Any]:
            if evaluation.threshold is not None and len(evaluation.classes) > 2:
                raise StudyError(
                    "The test set has a third class, so the threshold cannot apply to a refit. "
                    "Use the model that was evaluated, or correct or drop that class's rows."
                )
            fitted = self._fit_evaluated_model(evaluation, all_rows=True)
            fitted = attrs.evolve(fitted, test_scores=scores)
            self._store.save_refitted_model(evaluation.number, fitted)
            return fitted

        def load_metric() -> Metric:
            if board_number is None:
                return resolve_component(registry().metrics, evaluation.scores[0].metric)
            key = rankings[board_number - 1].metrics[0]
            return self._components.load_component(registry().metrics, key)

        rankings, board_number = self._store.load_rankings(), evaluation.board_number
        first, *others = self._store.load_evaluations()
        return Final(
            opening=evaluation,
            openings=(first, *(each for each in others if each.reason is not None)),
            board=None if board_number is None else self._build_board(rankings[board_number - 1]),
            training=self._training,
            procedure=self.procedure,
            predictions=self._store.load_holdout_predictions(evaluation.number),
            load_model=load_model,
            load_fitted=load_fitted,
            load_metric=load_metric,
            load_test_column=self._test_set.get_evaluated_column,
            data_name=get_data_name(self._manifest.source),
            refit_model=refit_model,
        )


def _check_time_budget(time_budget: object) -> None:
    if time_budget is not None and not (isinstance(time_budget, Real) and float(time_budget) > 0):
        raise SettingError(
            f"time_budget must be a positive number of seconds; got {time_budget!r}."
        )
