"""The out-of-bag (OOB) error: each row is predicted by the members that did not sample it."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Self

import attrs
import numpy as np
import polars as pl

import kodachi as kd
from kodachi.arrays import AnyArray, Floats, Indices, as_read_only
from kodachi.compiling import kernel
from kodachi.data import Target
from kodachi.errors import ModelFileError, warn

# Small, because the outputs of every member in a batch are in memory together.
_BATCH_MEMBERS_PER_THREAD, _MAX_BATCH_CELLS = 4, 2**25


@attrs.frozen(eq=False, repr=False)
class OutOfBag:
    """The out-of-bag estimate of the generalization error.

    Args:
        target: The target that the ensemble predicts.
        errors: The error of the first member, of the first two, and so on.
        row_counts: The number of rows that each of `errors` is computed on.
        outputs: The out-of-bag outputs of each training row, or NaN if it was in every sample.
            They are not saved in model files.

    Examples:
        >>> oob = kd.fit(kd.model("forest", n_estimators=20), penguins, "species").predictor.oob
        >>> oob.metric, oob.error < 0.1
        ('error_rate', True)
    """

    target: Target
    errors: Floats
    row_counts: Indices
    outputs: Floats | None = None

    @property
    def metric(self) -> Literal["error_rate", "mse"]:
        """The name of the error metric."""
        return "error_rate" if self.target.classes else "mse"

    @property
    def error(self) -> float:
        """The weighted `metric` of the whole ensemble."""
        if self.row_counts[-1] == 0:
            warn(
                "The out-of-bag error is undefined: no row is out of bag. Increase `n_estimators`."
            )
        return float(self.errors[-1])

    @property
    def curve(self) -> pl.DataFrame:
        """The `error` by `n_estimators`, with the number of `rows` that it is computed on."""
        counts = np.arange(1, len(self.errors) + 1)
        return pl.DataFrame({"n_estimators": counts, "error": self.errors, "rows": self.row_counts})

    @property
    def error_curve(self) -> pl.DataFrame:
        """`curve` for plotting: without `rows`, and with the error named after `metric`."""
        return self.curve.select("n_estimators", pl.col("error").alias(f"oob_{self.metric}"))

    def predictions(self) -> pl.Series:
        """Return the label or value of each training row, or null if it was in every sample."""
        outputs = self._get_outputs()
        if not self.target.classes:
            return pl.Series(self.target.name, outputs[:, 0], nan_to_null=True)
        labels = self.target.decode(outputs.argmax(axis=1).astype(np.int32))
        return labels.zip_with(pl.Series(~np.isnan(outputs[:, 0])), labels.clear(len(labels)))

    def probabilities(self) -> pl.DataFrame:
        """Return each training row's class probabilities, or nulls if it was in every sample."""
        columns = zip(map(str, self.target.classes), self._get_outputs().T, strict=False)
        return pl.DataFrame(dict(columns), nan_to_null=True)

    def to_arrays(self) -> dict[str, AnyArray]:
        """Return the arrays that a model file stores."""
        return {"oob_errors": self.errors, "oob_rows": self.row_counts}

    @classmethod
    def from_state(cls, state: kd.State, target: Target, n_members: int) -> Self | None:
        """Return the estimate stored in `state`, or None if it has none.

        Args:
            state: The saved state of the ensemble.
            target: The target that the ensemble predicts.
            n_members: The number of members, which is the expected length of the arrays.
        """
        if "oob_errors" not in state.arrays:
            return None
        errors = state.array("oob_errors", np.float64, n_members)
        return cls(target, errors, state.array("oob_rows", np.int64, n_members))

    def __repr__(self) -> str:
        return f"<Out-of-bag {self.metric} {self.errors[-1]:.4g} on {self.row_counts[-1]:,} rows>"

    def _get_outputs(self) -> Floats:
        if self.outputs is None:
            raise ModelFileError(
                "A model file holds the out-of-bag error, but no prediction for a training row. "
                "Get the out-of-bag predictions from the model before saving it."
            )
        return self.outputs


class _Accumulator(NamedTuple):
    """Running totals, with one entry per training row."""

    y: Floats
    sample_weight: Floats
    sums: Floats
    n_members: Floats
    loss: Floats


def compute_oob_score(
    predict_oob_rows: Callable[[int], tuple[Indices, Floats]],
    n_members: int,
    data: kd.Dataset,
    context: kd.Context,
) -> OutOfBag:
    """Return the OOB estimate. `predict_oob_rows(member)` gives its OOB rows and outputs."""
    sums = np.zeros((data.n_rows, data.target.n_outputs))
    y = np.array(data.y, np.float64)
    totals = _Accumulator(y, data.mass, sums, np.zeros(data.n_rows), np.zeros(data.n_rows))
    errors, n_scored = np.empty(n_members), np.empty(n_members, np.int64)
    batch_size = min(
        context.threads * _BATCH_MEMBERS_PER_THREAD, _MAX_BATCH_CELLS // sums.size or 1
    )
    for start in range(0, n_members, batch_size):
        members = range(start, min(start + batch_size, n_members))
        results = context.map(predict_oob_rows, members)
        for member, (rows, outputs) in zip(members, results, strict=True):
            errors[member], n_scored[member] = _add_member(totals, rows, outputs)
    sums /= np.where(totals.n_members > 0, totals.n_members, np.nan)[:, np.newaxis]
    return OutOfBag(data.target, as_read_only(errors), as_read_only(n_scored), as_read_only(sums))


@kernel(allocates=False, fastmath=("reassoc",))
def _add_member(totals: _Accumulator, rows: Indices, outputs: Floats) -> tuple[float, int]:
    """Add one member's outputs. Return the current error and the number of scored rows."""
    sums = totals.sums
    for index in range(len(rows)):
        row = np.uint64(rows[index])
        totals.n_members[row] += 1.0
        predicted_class, max_total = 0, -np.inf
        for output in range(sums.shape[1]):
            total = sums[row, output] + outputs[index, output]
            sums[row, output] = total
            predicted_class = output if total > max_total else predicted_class
            max_total = max(max_total, total)
        if sums.shape[1] == 1:
            totals.loss[row] = (sums[row, 0] / totals.n_members[row] - totals.y[row]) ** 2
        else:
            totals.loss[row] = predicted_class != totals.y[row]
    loss_sum, weight_sum, n_scored = 0.0, 0.0, 0
    for position in range(len(sums)):
        is_scored = totals.n_members[position] > 0.0
        loss_sum += totals.sample_weight[position] * totals.loss[position]
        weight_sum += totals.sample_weight[position] * is_scored
        n_scored += is_scored
    return loss_sum / weight_sum, n_scored
