"""Stacks the candidates that finish a race, and cross-fits the stack's own predictions."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from kodachi.arrays import Floats, Indices
from kodachi.data import Dataset
from kodachi.protocols import Blend, Fold
from kodachi.runtime import Context
from kodachi_ensemble.combiner import build_stack
from kodachi_ensemble.ensemble import Ensemble
from kodachi_ensemble.out_of_fold import OutOfFold, compute_prior
from kodachi_ensemble.portfolio import Candidate
from kodachi_ensemble.racing import find_blendable
from kodachi_ensemble.weights import fit_stack_weights

# A member with less weight is not worth its refit.
_MIN_WEIGHT = 0.02
# Weights are part of the ensemble's spec, which should stay short.
_WEIGHT_DECIMALS = 3
_N_HOLDOUT_BLOCKS = 5


def blend_candidates(
    candidates: Mapping[str, Candidate],
    outputs: Mapping[str, Sequence[Floats]],
    data: Dataset,
    folds: Sequence[Fold],
    context: Context,
) -> Blend:
    """Return the stack of the candidates in `outputs`, which holds their predictions by fold."""
    row_indices = np.concatenate([fold.held_out for fold in folds])
    predictions = OutOfFold.from_folds(data, row_indices, outputs.values())
    is_blendable = find_blendable([candidates[name] for name in outputs], predictions)
    names = [name for name, keep in zip(outputs, is_blendable, strict=True) if keep]
    predictions = predictions._replace(outputs=predictions.outputs[is_blendable])
    prior = compute_prior(data)
    weights = _fit_sparse_weights(predictions, prior, context)
    # Without members, the first candidate stays with weight 0, and is not fitted.
    member_indices = np.flatnonzero(weights).tolist() or [0]
    member_weights = {names[index]: float(weights[index]) for index in member_indices}
    model = Ensemble(
        models=tuple(candidates[name].model for name in member_weights),
        method="stacking",
        weights=tuple(member_weights.values()),
    )

    def predict_out_of_fold() -> list[Floats]:
        combined = np.empty(predictions.outputs.shape[1:])
        for train, held_out, fold in _split_predictions(data, folds, row_indices):
            fold_prior, fold_weights = compute_prior(data, fold.train), np.eye(len(names))[0]
            if len(train):  # the first time-ordered fold has no earlier predictions
                fold_weights = _fit_sparse_weights(
                    predictions.take_rows(train), fold_prior, context
                )
            combiner = build_stack(fold_weights, fold_prior)
            combined[held_out] = combiner.combine_outputs(predictions.outputs[:, held_out])
        return np.split(combined, np.cumsum([len(fold.held_out) for fold in folds])[:-1])

    combiner = build_stack(weights[member_indices], prior)
    return Blend(model, member_weights, combiner.combine_outputs, predict_out_of_fold)


def _fit_sparse_weights(predictions: OutOfFold, prior: Floats, context: Context) -> Floats:
    weights = fit_stack_weights(predictions, prior, context).weights
    is_member = weights >= _MIN_WEIGHT
    if weights[~is_member].any():
        weights = np.zeros(len(weights))
        if is_member.any():
            members = predictions._replace(outputs=predictions.outputs[is_member])
            weights[is_member] = fit_stack_weights(members, prior, context).weights
    return weights.round(_WEIGHT_DECIMALS)


def _split_predictions(
    data: Dataset, folds: Sequence[Fold], row_indices: Indices
) -> Iterator[tuple[Indices, Indices, Fold]]:
    """Yield the indices into `row_indices` to fit weights on and to predict, and their fold.

    A fold's weights are fitted to the predictions for its own training rows. So they see no row,
    group or later time that it holds out, even if folds repeat.
    """
    if len(folds) == 1:  # no training row has a prediction, so the validation rows are split
        units = row_indices if data.groups is None else data.groups[row_indices]
        blocks = np.unique(units, return_inverse=True)[1] % _N_HOLDOUT_BLOCKS
        for block in np.unique(blocks):
            yield np.flatnonzero(blocks != block), np.flatnonzero(blocks == block), folds[0]
        return
    start = 0
    for fold in folds:
        stop = start + len(fold.held_out)
        train = np.flatnonzero(np.isin(row_indices, fold.train, kind="table"))
        yield train, np.arange(start, stop), fold
        start = stop
