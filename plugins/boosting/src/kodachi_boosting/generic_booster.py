"""Gradient boosting of any regression model, which is fitted to the negative gradient."""

import attrs
import numpy as np

from kodachi.arrays import Bytes, Floats, Indices
from kodachi.data import Dataset
from kodachi.protocols import LossTile, Model, Predictor, evaluate_loss
from kodachi.runtime import Context
from kodachi_boosting.config import BoostingConfig
from kodachi_boosting.objective import (
    TRAIN,
    VALIDATION,
    BoostingObjective,
    compute_weighted_quantile,
)
from kodachi_boosting.predictors import RESIDUAL_TARGET, BoostedMembers, make_boosted_members


class GenericBooster:
    """A `Booster` of `base` models, trained on the rows whose role is `TRAIN`."""

    rounds_per_batch = 1

    def __init__(
        self,
        data: Dataset,
        objective: BoostingObjective,
        row_roles: Bytes,
        base: Model[Predictor],
        config: BoostingConfig,
        context: Context,
    ) -> None:
        self._data, self._objective, self._base = data, objective, base
        self._config, self._context = config, context
        self._train_rows = np.flatnonzero(row_roles == TRAIN)
        self._validation_rows = np.flatnonzero(row_roles == VALIDATION)
        # One copy for all rounds, so that they reuse its cached ranks or bins.
        uses_all_rows = len(self._train_rows) == data.n_rows
        self._train_data = data if uses_all_rows else data.take(self._train_rows)
        self._init_score = objective.compute_init_score(row_roles)
        self._scores = np.repeat(self._init_score[:, np.newaxis], data.n_rows, axis=1)
        self._members: list[Predictor] = []
        self._step_sizes: list[float] = []
        self._n_rounds = 0

    def run_rounds(self, n_rounds: int, *, keep_estimators: bool) -> Floats:
        losses, objective = np.empty((n_rounds + 1, 2)), self._objective
        for index in range(n_rounds + 1):
            tile = evaluate_loss(objective.loss, objective.parameters, objective.y, self._scores)
            weighted = tile.value * objective.sample_weight
            losses[index] = weighted[self._train_rows].sum(), weighted[self._validation_rows].sum()
            if index < n_rounds:
                self._add_round(tile, keep_estimators)
        return losses

    def build_predictor(self, losses: Floats) -> BoostedMembers:
        link, members = self._objective.loss.link, tuple(self._members)
        step_sizes = np.array(self._step_sizes, np.float64)
        return make_boosted_members(link, self._init_score, losses, members, step_sizes)

    def _add_round(self, tile: LossTile, keep_estimators: bool) -> None:
        context, train = self._context.child(self._n_rounds), self._train_data
        self._n_rounds += 1
        counts, in_bag_rows = train.counts, self._train_rows
        if self._config.subsample < 1:
            sample_size = max(1, int(self._config.subsample * train.n_rows))
            is_in_bag = context.rng().permutation(train.n_rows) < sample_size
            counts = (is_in_bag * (1 if counts is None else counts)).astype(np.int32)
            in_bag_rows = in_bag_rows[is_in_bag]

        def fit_member(output: int) -> tuple[Predictor, float]:
            residuals = -tile.gradient[output, self._train_rows]
            member = self._base.fit(
                attrs.evolve(train, target=RESIDUAL_TARGET, y=residuals, counts=counts),
                context.child(output),
            )
            context.raise_if_cancelled()
            direction = member.predict(self._data.features, context)[:, 0]
            step_size = self._compute_step_size(direction[in_bag_rows], tile, output, in_bag_rows)
            self._scores[output] += step_size * direction
            return member, step_size

        for member, step_size in context.map(fit_member, range(len(self._scores))):
            if keep_estimators:
                self._members.append(member)
                self._step_sizes.append(step_size)

    def _compute_step_size(
        self, direction: Floats, tile: LossTile, output: int, rows: Indices
    ) -> float:
        """Return the learning rate times the result of a line search along `direction`.

        For the squared loss and a least-squares member, the line search gives 1.
        """
        quantile, learning_rate = self._objective.loss.leaf_quantile, self._config.learning_rate
        sample_weight, is_nonzero = self._objective.sample_weight[rows], direction != 0
        if not is_nonzero.any():
            return 0.0
        if quantile is not None:
            # The loss is piecewise linear in the step, with a breakpoint where a residual is 0.
            breakpoints = (tile.y - tile.scores[output])[rows][is_nonzero] / direction[is_nonzero]
            weights = (sample_weight * np.abs(direction))[is_nonzero]
            row_quantiles = np.where(direction[is_nonzero] > 0, quantile, 1 - quantile)
            mean_quantile = float(np.average(row_quantiles, weights=weights))
            return learning_rate * compute_weighted_quantile(breakpoints, weights, mean_quantile)
        max_norm = np.abs(direction).max()
        unit_direction = direction / max_norm
        gradient = (sample_weight * unit_direction * tile.gradient[output, rows]).sum()
        hessian = (sample_weight * unit_direction**2 * tile.hessian[output, rows]).sum()
        step = -learning_rate * gradient / hessian if hessian > 0 else learning_rate * max_norm
        max_delta_step = self._objective.max_delta_step
        return float(np.clip(step, -max_delta_step, max_delta_step) / max_norm)
