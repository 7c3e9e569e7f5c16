"""Cross-validation within one fit, on the rows of its `Dataset`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from kodachi.arrays import Floats
from kodachi.data import Dataset, Features
from kodachi.errors import CancelledError, PluginError, capture_warnings
from kodachi.plugins import describe_component
from kodachi.protocols import Fold, Model
from kodachi.runtime import Context


class _FoldJob(NamedTuple):
    name: str
    model: Model[Any]
    fold_index: int


@attrs.define(eq=False)
class DatasetValidator:
    """The `CrossValidator` of a fit. It fits each model on each fold at most once."""

    data: Dataset
    folds: Sequence[Fold]
    context: Context
    errors: dict[str, Exception] = attrs.field(factory=dict)
    """By model name, the exception of the first requested fold on which it failed."""
    _results: dict[tuple[str, int], Floats | Exception] = attrs.field(factory=dict)

    def predict_folds(
        self, models: Mapping[str, Model[Any]], fold_indices: Sequence[int]
    ) -> dict[str, list[Floats]]:
        jobs = [
            _FoldJob(name, model, fold_index)
            for fold_index in fold_indices
            for name, model in models.items()
            if (name, fold_index) not in self._results
        ]
        self._run_jobs(jobs)
        outputs = {}
        for name in models:
            results = [self._results[name, fold_index] for fold_index in fold_indices]
            if errors := [result for result in results if isinstance(result, Exception)]:
                self.errors[name] = errors[0]
            else:
                outputs[name] = [result for result in results if isinstance(result, np.ndarray)]
        return outputs

    def compute_loss(self, fold_index: int, outputs: Floats) -> float:
        return math.nan  # a fit has no metric of its own

    def _run_jobs(self, jobs: Sequence[_FoldJob]) -> None:
        data = self.data
        fold_data = {
            index: (data.take(fold.train), data.features.take(fold.held_out))
            for index, fold in enumerate(self.folds)
            if any(job.fold_index == index for job in jobs)
        }
        with self.context.progress("Fits", len(jobs)) as advance:

            def save_result(job: _FoldJob, result: Floats | Exception) -> None:
                self._results[job.name, job.fold_index] = result
                advance(1)

            self.context.distribute(_run_fold_job, fold_data, jobs, save_result)


def _run_fold_job(
    fold_data: Mapping[int, tuple[Dataset, Features]], job: _FoldJob, context: Context
) -> Floats | Exception:
    train, validation = fold_data[job.fold_index]
    try:
        with capture_warnings(include_third_party=True):  # the refit emits those that matter
            outputs: Floats = job.model.fit(train, context).predict(validation, context)
        context.raise_if_cancelled()  # a cancelled kernel returns a partial result
        expected_shape = validation.n_rows, train.target.n_outputs
        if np.shape(outputs) != expected_shape or not np.isfinite(outputs).all():
            raise PluginError(
                f"The predictions of {describe_component(job.model)} must be finite, with shape "
                f"{expected_shape}."
            )
    except CancelledError:
        raise
    except Exception as error:  # noqa: BLE001 - the caller decides whether one failure is fatal
        context.raise_if_cancelled()
        return error
    return np.asarray(outputs, np.float64)
