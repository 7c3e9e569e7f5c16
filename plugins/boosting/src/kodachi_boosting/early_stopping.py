"""The training loop: chooses the number of rounds by early stopping, and refits on all rows."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import attrs
import numpy as np

from kodachi.arrays import Bytes, Floats, Indices
from kodachi.data import Dataset
from kodachi.errors import DataError
from kodachi.plugins import describe_component
from kodachi.protocols import Rows
from kodachi.resampling import Holdout
from kodachi.runtime import Context
from kodachi_boosting.config import BoostingConfig
from kodachi_boosting.objective import TRAIN, UNUSED, VALIDATION, BoostingObjective

# Each fold validates on one of this many disjoint subsets of the rows.
_N_VALIDATION_SUBSETS = 5
# Early-stopping tolerance: 2e-5 × total loss decrease + 1e-3 × current validation loss.
_DECREASE_TOLERANCE, _LOSS_TOLERANCE = 2e-5, 1e-3
_MAX_BATCHES_PER_CHECK = 4
# With more rows, one booster uses the threads as well, and a concurrent refit only adds memory.
_MAX_ROWS_FOR_CONCURRENT_REFIT = 500_000
_ROUNDS_WITHOUT_VALIDATION = 100


class Booster[PredictorT](Protocol):
    """The state of one boosting run, which can be continued."""

    @property
    def rounds_per_batch(self) -> int:
        """The number of rounds between progress updates."""
        ...

    def run_rounds(self, n_rounds: int, *, keep_estimators: bool) -> Floats:
        """Return the (train, validation) loss sums before the first new round and after each."""
        ...

    def build_predictor(self, losses: Floats) -> PredictorT:
        """Return the predictor of the rounds that ran with `keep_estimators`."""
        ...


def train_booster[PredictorT](
    make_booster: Callable[[Bytes, Context], Booster[PredictorT]],
    data: Dataset,
    objective: BoostingObjective,
    config: BoostingConfig,
    context: Context,
) -> PredictorT:
    """Train on all rows. `make_booster` creates a booster from an array of row roles.

    Without `config.n_rounds`, one booster per validation fold runs until early stopping. The best
    round so far can only increase, so the refit on all rows runs concurrently with them.
    """
    all_train = np.full(data.n_rows, TRAIN, np.uint8)
    folds = []
    if not config.n_rounds:
        folds = _make_validation_folds(data, objective.outlier_rows, config.n_folds, context.seed)
    refit, validation_loss = None, np.empty(0)
    n_rounds = config.n_rounds or _ROUNDS_WITHOUT_VALIDATION
    if folds:
        is_concurrent = data.n_rows <= _MAX_ROWS_FOR_CONCURRENT_REFIT
        n_runs = len(folds) + is_concurrent
        run_context = attrs.evolve(context, threads=max(1, context.threads // n_runs))

        def start_run(index: int) -> _TrainingRun[PredictorT]:
            if index == len(folds):
                return _TrainingRun(make_booster(all_train, run_context), objective, is_refit=True)
            booster = make_booster(folds[index], run_context.child(index))
            return _TrainingRun(booster, objective, is_refit=False)

        runs = context.map(start_run, range(n_runs))
        refit = runs.pop() if is_concurrent else None
        validation_loss = _run_early_stopping(runs, refit, config, context)
        n_rounds = _compute_refit_rounds(validation_loss, config)
        weights = objective.sample_weight
        validation_loss /= sum(weights[roles == VALIDATION].sum() for roles in folds)
        del runs

    refit = refit or _TrainingRun(make_booster(all_train, context), objective, is_refit=True)
    with context.progress("boosting rounds", n_rounds) as advance:
        advance(refit.n_rounds)
        while batch_size := min(refit.booster.rounds_per_batch, n_rounds - refit.n_rounds):
            refit.run_rounds(batch_size)
            advance(batch_size)
    losses = np.full((max(n_rounds + 1, len(validation_loss)), 2), np.nan)
    losses[: n_rounds + 1, TRAIN] = refit.losses[:, TRAIN] / objective.sample_weight.sum()
    losses[: len(validation_loss), VALIDATION] = validation_loss
    return refit.booster.build_predictor(losses)


def should_stop_early(validation_loss: Floats, early_stopping_rounds: int) -> bool:
    """Return whether the last `early_stopping_rounds` improved by no more than the tolerance."""
    if len(validation_loss) <= early_stopping_rounds:
        return False
    previous_best = validation_loss[:-early_stopping_rounds].min()
    recent_best = validation_loss[-early_stopping_rounds:].min()
    total_decrease = validation_loss[0] - recent_best
    tolerance = _DECREASE_TOLERANCE * total_decrease + _LOSS_TOLERANCE * abs(recent_best)
    return bool(previous_best - recent_best <= tolerance)


@attrs.define
class _TrainingRun[PredictorT]:
    """A booster and its loss history."""

    booster: Booster[PredictorT]
    objective: BoostingObjective
    is_refit: bool
    losses: Floats = attrs.field(factory=lambda: np.zeros((1, 2)))

    @property
    def n_rounds(self) -> int:
        return len(self.losses) - 1

    def run_rounds(self, n_rounds: int) -> None:
        losses = self.booster.run_rounds(n_rounds, keep_estimators=self.is_refit)
        if not np.isfinite(losses).all():
            raise DataError(
                f"The loss {describe_component(self.objective.loss)} is not finite. Lower "
                "`learning_rate`, rescale the target toward 1, or check the loss's derivatives."
            )
        self.losses = np.concatenate([self.losses, losses[1:]]) if self.n_rounds else losses


def _make_validation_folds(
    data: Dataset, outlier_rows: Indices, n_folds: int, seed: int
) -> list[Bytes]:
    """Return each fold's row roles. With `data.time`, the only fold validates on the last rows."""
    classes = data.y if data.task == "classification" else None
    is_eligible = np.ones(data.n_rows, np.bool_)
    is_eligible[outlier_rows] = False
    remaining, folds = np.flatnonzero(is_eligible), []
    for fold_index in range(n_folds if data.time is None else 1):
        metadata: list[Any] = [
            array if array is None else array[remaining]
            for array in (classes, data.groups, data.time)
        ]
        splitter = Holdout(1 / (_N_VALIDATION_SUBSETS - fold_index))
        try:
            (fold,) = splitter.split(Rows(len(remaining), *metadata), seed)
        except DataError:  # too few rows, groups or timestamps remain to split
            break
        roles = np.where(is_eligible, np.uint8(TRAIN), np.uint8(UNUSED))
        roles[remaining] = UNUSED
        roles[remaining[fold.held_out]] = VALIDATION
        remaining = remaining[fold.train]
        roles[remaining] = TRAIN
        folds.append(roles)
    return folds


def _run_early_stopping(
    runs: Sequence[_TrainingRun[Any]],
    refit: _TrainingRun[Any] | None,
    config: BoostingConfig,
    context: Context,
) -> Floats:
    """Continue `runs` until early stopping, and return their summed validation loss per round."""
    max_interval = runs[0].booster.rounds_per_batch * _MAX_BATCHES_PER_CHECK
    check_interval = max(1, min(max_interval, config.early_stopping_rounds // 2))
    validation_loss = np.empty(0)
    with context.progress("boosting rounds tried") as advance:
        while len(validation_loss) <= config.max_rounds and not should_stop_early(
            validation_loss, config.early_stopping_rounds
        ):
            jobs = [(run, check_interval) for run in runs]
            if refit and len(validation_loss):
                n_pending = _compute_refit_rounds(validation_loss, config) - refit.n_rounds
                if n_pending > 0:
                    jobs.append((refit, min(n_pending, check_interval)))
            context.map(lambda job: job[0].run_rounds(job[1]), jobs)
            validation_loss = np.sum([run.losses[:, VALIDATION] for run in runs], axis=0)
            advance(check_interval)
    return validation_loss


def _compute_refit_rounds(validation_loss: Floats, config: BoostingConfig) -> int:
    return max(1, round(int(validation_loss.argmin()) * config.refit_factor))
