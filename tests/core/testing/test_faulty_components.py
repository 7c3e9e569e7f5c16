"""For each conformance check, a component with the fault that the check must detect."""

import ctypes
import itertools
import math
import threading
from types import SimpleNamespace
from typing import ClassVar

import attrs
import numpy as np
import pytest

import kodachi as kd
from kodachi.data import Column
from kodachi.errors import SettingError
from kodachi.protocols import NO_SPLIT, Contributions, Criterion, Fold, Search
from kodachi.testing import ConformanceError, assert_conforms, checks_for
from kodachi.trees import read_values, try_threshold

CALL_COUNTER = itertools.count()


@attrs.frozen(eq=False)
class LinearPredictor:
    kind: ClassVar[str] = "test.line"
    version: ClassVar[int] = 1

    slopes: np.ndarray
    fault: str = ""
    extra: object = None

    def predict(self, features, context):
        outputs = self._predict_matrix(build_design_matrix(features.matrix(), self.fault))
        if self.fault == "reuses buffer":
            return self.extra.setdefault(features.n_rows, outputs)
        if self.fault == "centers on query rows":
            return outputs - outputs.mean()
        return outputs.ravel() if self.fault == "flat" else outputs

    def _predict_matrix(self, matrix):
        return (matrix * self.slopes).sum(axis=1, keepdims=True)

    def predict_row(self, values):
        error = 1e-12 * (self.fault == "inexact predict_row")
        return self._predict_matrix(build_design_matrix(values[np.newaxis], self.fault))[0] + error

    def contributions(self, features, context):
        terms = build_design_matrix(features.matrix(), self.fault) * self.slopes
        base = self.slopes[:1] * (self.fault != "no base")
        return Contributions(terms[:, np.newaxis, 1:], base, "value")

    def to_graph(self, inputs, columns):
        intercept = self.slopes[0] + (self.fault == "wrong graph")
        return (inputs.fill_missing(0) * self.slopes[1:]).sum() + intercept

    def to_state(self):
        slopes = self.slopes.round(3) if self.fault == "rounds" else self.slopes
        return kd.State(self.kind, self.version, {"fault": self.fault}, {"slopes": slopes})

    @classmethod
    def from_state(cls, state, schema):
        if (fault := state.value("fault", str)) == "unvalidated state":
            return cls(state.arrays["slopes"], fault)
        return cls(state.array("slopes", np.float64, len(schema.columns) + 1), fault)


def reject_timestamps(data):
    if any(column.kind == "datetime" for column in data.features.columns):
        raise TypeError("unsupported dtype")


def build_design_matrix(matrix, fault):
    filled = matrix.copy() if fault == "no missing" else np.nan_to_num(matrix)
    if fault == "no missing":
        filled[:, 1] = 0  # the only column with missing values in training
    if fault == "first column":
        filled[:, 1:] = 0
    return np.ascontiguousarray(np.column_stack([np.ones(len(matrix)), filled]))


@attrs.frozen
class LeastSquares:
    """A model that conforms unless `fault` is set."""

    fault: str = ""
    tasks: object = ("regression",)

    def fit(self, data, context):
        if self.fault == "no timestamps":
            reject_timestamps(data)
        if self.fault == "sorts":
            data.y.sort()
        if self.fault == "mutates target":
            ctypes.c_double.from_address(data.y.ctypes.data).value += 1e-3
        sample_weight = {
            "no weights": data.counts,
            "no counts": data.weights,
            "counts as flags": data.mass if data.counts is None else data.counts > 0,
        }.get(self.fault, data.mass)
        sqrt_weights = (
            np.ones(data.n_rows) if sample_weight is None else np.sqrt(sample_weight * 1.0)
        )
        matrix = np.nan_to_num(build_design_matrix(data.features.matrix(), self.fault))
        slopes = np.linalg.lstsq(matrix * sqrt_weights[:, np.newaxis], data.y * sqrt_weights)[0]
        slopes[0] += {"unseeded": next(CALL_COUNTER), "threads": context.threads}.get(
            self.fault, 0
        ) * 1e-9
        slopes[1:] *= -1 if self.fault == "wrong sign" else 1
        extra = {"lock": threading.Lock(), "reuses buffer": {}}.get(self.fault)
        return LinearPredictor(slopes, self.fault, extra)

    def work_key(self):
        return ()

    def predict_together(self, variants, data, queries, context):
        predictor = self.fit(data, context)
        shift = self.fault == "wrong predict_together"
        return [[predictor.predict(query, context) + shift for query in queries] for _ in variants]


class StatefulModel:
    tasks = ("regression",)

    def fit(self, data, context):
        self.last = LeastSquares().fit(data, context)
        return self.last


class PlainClass(StatefulModel):
    def __init__(self):
        self.depth = 3


@attrs.frozen
class ClassCountModel:
    tasks: ClassVar = ("classification",)

    def fit(self, data, context):
        return ClassCountPredictor(np.bincount(data.y) * 1.0)


@attrs.frozen(eq=False)
class ClassCountPredictor:
    counts: np.ndarray

    def predict(self, features, context):
        return np.tile(self.counts, (features.n_rows, 1))


@attrs.frozen
class Centering:
    fault: str = ""

    def learn(self, data, context):
        if self.fault == "no timestamps":
            reject_timestamps(data)
        means = np.average(np.nan_to_num(data.features.matrix()), axis=0, weights=data.mass)
        columns = tuple(Column(column.name) for column in data.features.columns)
        return FittedCentering(
            columns, tuple(range(self.fault == "sources", len(columns))), means, self
        )


@attrs.frozen
class TargetLeakingCentering(Centering):
    def learn_and_apply(self, data, context):
        fitted = self.learn(data, context)
        return fitted, kd.Features(fitted.columns, data.features.matrix().T + data.y)


@attrs.frozen(eq=False)
class FittedCentering:
    columns: tuple
    sources: tuple
    means: np.ndarray
    transform: Centering

    def apply(self, features, context):
        matrix = features.matrix()
        means = (
            np.nan_to_num(matrix).mean(axis=0) if self.transform.fault == "leaks" else self.means
        )
        columns = features.columns if self.transform.fault == "columns" else self.columns
        return kd.Features(columns, (matrix - means).T)


@attrs.frozen
class RandomHoldout:
    fault: str = ""

    def split(self, rows, seed):
        if self.fault == "rejects all":
            raise SettingError("Never.")
        rng = np.random.default_rng(next(CALL_COUNTER) if self.fault == "unseeded" else seed)
        is_held_out = rng.random(rows.n_rows) < 0.5
        return [
            Fold(
                np.flatnonzero(~is_held_out | (self.fault == "overlap")),
                np.flatnonzero(is_held_out),
            )
        ]


@kd.metric("values", better="higher")
def wrong_direction_mae(truth, predicted):
    return float(abs(truth - predicted).mean())


@kd.metric("values", better="lower")
def unweighted_mae(truth, predicted, weights):
    return float(abs(truth - predicted).mean())


@kd.metric("values", better="lower")
def order_dependent_mae(truth, predicted):
    return float(abs(truth - predicted)[:50].mean())


@kd.metric("labels", better="higher")
def unguarded_precision(truth, predicted, positive):
    return int((truth[predicted == positive] == positive).sum()) / int(
        (predicted == positive).sum()
    )


@kd.metric("probabilities", better="lower")
def unclipped_log_loss(truth, predicted):
    return float(-np.log(predicted[np.arange(len(truth)), truth]).mean())


@attrs.frozen
class InvalidNeedsMetric:
    needs: object = "scores"
    better: str = "higher"

    def score(self, outcomes):
        return 0.0


@kd.impurity("classification")
def purity(shares):
    total = 0.0
    for fraction in shares:
        total += fraction * fraction
    return total


@kd.impurity("classification")
def unguarded_entropy(shares):
    total = 0.0
    for fraction in shares:
        total -= fraction * math.log(fraction)
    return total


@kd.impurity("regression")
def uncompilable(mean, variance):
    return variance.as_text()


def add_moments(sums, mass, target, auxiliary):
    sums[0] += mass * target
    sums[1] += mass * target * target


def add_unweighted(sums, mass, target, auxiliary):
    sums[0] += target
    sums[1] += target * target


def compute_variance(parameters, node):
    return node.sums[1] / node.mass - (node.sums[0] / node.mass) ** 2


def compute_mean(parameters, category, node):
    return category.sums[0] / category.mass


def write_mean(parameters, node, out):
    out[0] = node.sums[0] / node.mass


def reject_child(parameters, child):
    return False


@attrs.frozen(eq=False)
class Variance:
    overrides: dict = attrs.field(factory=dict)
    tasks: tuple = ("regression",)

    def criterion(self, data):
        valid = Criterion(
            width=2,
            add=add_moments,
            value=write_mean,
            order=compute_mean,
            impurity=compute_variance,
        )
        return attrs.evolve(valid, **self.overrides)


def find_shifted_split(shift, node, columns):
    """Split at the first row's value plus `shift`. If `shift` is 0, search only column 0."""
    best = NO_SPLIT
    for candidate in columns:
        column = candidate if shift != 0 else 0
        values = read_values(node, column)
        best = try_threshold(node, column, values, values[0] + shift, best)
    return best


@attrs.frozen
class FirstRowSplitter:
    fault: str = ""

    def prepare(self, data, context):
        if self.fault == "needs values" and np.isnan(data.features.matrix()).all(axis=0).any():
            raise ValueError("An empty column.")
        if self.fault == "sorts":
            data.features.get_stored_column(0).sort()
        shift = {
            "first column": 0.0,
            "no split": 1e300,
            "unseeded": 0.01 * (next(CALL_COUNTER) % 7 + 1),
            "threads": 0.01 * context.threads,
            "reads all targets": 0.1 * data.y.mean(),
        }
        return Search(find_shifted_split, float(shift.get(self.fault, 1e-9)))


@kd.loss("regression")
def scaled_squared_loss(y, score, value=1.0, gradient=1.0, hessian=1.0):
    return value * (score - y) ** 2 / 2, gradient * (score - y), hessian


@kd.loss("regression")
def no_hessian(y, score):
    return (score - y) ** 2 / 2, score - y


@kd.loss("classification")
def unguarded_log_loss(y, score):
    p = 1 / (1 + math.exp(-score))
    return -y * math.log(p) - (1 - y) * math.log(1 - p), p - y, p * (1 - p)


@kd.loss("regression", leaf_quantile=0.9)
def wrong_quantile_loss(y, score):
    return abs(score - y), 1.0 if score > y else -1.0, 1.0


FAULTY_COMPONENTS = [
    (InvalidNeedsMetric(threading.Lock()), "picklable", "cannot be pickled for a cluster"),
    (PlainClass(), "settings", "cannot access 'depth'"),
    (LeastSquares(tasks="regression"), "outputs", "Use a tuple"),
    (LeastSquares("flat"), "outputs", "rows by outputs"),
    (LeastSquares("reuses buffer"), "outputs", "Return a new array"),
    (ClassCountModel(), "outputs", "not probabilities"),
    (LeastSquares("sorts"), "keeps_input", r"test_faulty_components.py, line \d+.*work on a copy"),
    (LeastSquares("mutates target"), "keeps_input", "mutates the input data"),
    (StatefulModel(), "keeps_input", "the component's parameters"),
    (LeastSquares("unseeded"), "repeatable", "context.rng"),
    (LeastSquares("threads"), "threads", "map_blocks"),
    (LeastSquares("centers on query rows"), "rows_apart", "depends on the other rows"),
    (LeastSquares("no counts"), "undrawn_rows", "count of 0"),
    (LeastSquares("no missing"), "awkward_data", "not all finite.*missing values unseen"),
    (LeastSquares("lock"), "travels", "cannot be pickled"),
    (LeastSquares("rounds"), "saving", "full precision"),
    (LeastSquares("unvalidated state"), "damaged_file", "'slopes' of the wrong shape"),
    (LeastSquares("wrong sign"), "learns", "Check the signs"),
    (LeastSquares("no weights"), "weights", "ignores `data.weights`"),
    (LeastSquares("counts as flags"), "counts", "ignores `data.counts`"),
    (LeastSquares("first column"), "column_order", "depend on the column order"),
    (LeastSquares("inexact predict_row"), "one_row", "not bit-identical"),
    (LeastSquares("wrong graph"), "export", "describes other outputs"),
    (LeastSquares("no base"), "contributions", "do not sum"),
    (LeastSquares("wrong predict_together"), "shared_work", "differs from a separate fit"),
    (LeastSquares("no timestamps"), "column_types", "unsupported dtype.*`Column.kind`"),
    (Centering("no timestamps"), "outputs", "unsupported dtype"),
    (TargetLeakingCentering(), "cross_fitting", "predict a shuffled target"),
    (Centering("sources"), "outputs", "`sources` is"),
    (Centering("columns"), "outputs", "declared `columns`"),
    (Centering("leaks"), "rows_apart", "from the training rows"),
    (RandomHoldout("overlap"), "folds", "trains on a row that it holds out"),
    (RandomHoldout("rejects all"), "folds", "splits no test input"),
    (RandomHoldout(), "groups", "one group on both sides.*Respect `rows.groups`"),
    (RandomHoldout(), "time", "no later than.*Respect `rows.time`"),
    (RandomHoldout("unseeded"), "repeatable", "the same seed"),
    (InvalidNeedsMetric(), "declarations", "`needs` is 'scores'"),
    (wrong_direction_mae, "direction", "Declare better='lower'"),
    (order_dependent_mae, "row_order", "order of the rows"),
    (unweighted_mae, "weights", "Weight every sum"),
    (unguarded_precision, "edge_cases", "divides by zero"),
    (unclipped_log_loss, "edge_cases", "exactly 0 and 1 the metric returns inf"),
    (unguarded_entropy, "finite", "fraction is 0"),
    (uncompilable, "finite", r"line \d+:\n +return variance.as_text"),
    (Variance({"width": 1}), "finite", "Increase `width`|out of bounds"),  # with bounds checks
    (Variance({"auxiliary": ("dose",)}), "finite", "auxiliary_columns"),
    (purity, "prefers_purity", "negative gain"),
    (Variance({"add": add_unweighted}), "weights", "Multiply each statistic by `mass`"),
    (Variance(tasks=("classification",)), "leaf_values", "class probabilities"),
    (Variance({"admits": reject_child}), "grows", "makes no split"),
    (FirstRowSplitter("no split"), "learns", "On an easy problem"),
    (FirstRowSplitter("sorts"), "keeps_input", "work on a copy"),
    (FirstRowSplitter("unseeded"), "repeatable", "the same seed"),
    (FirstRowSplitter("threads"), "threads", "not bit-identical"),
    (FirstRowSplitter("reads all targets"), "undrawn_rows", "count of 0"),
    (FirstRowSplitter("needs values"), "awkward_data", "an empty column"),
    (FirstRowSplitter("first column"), "column_order", "depend on the column order"),
    (FirstRowSplitter("first column"), "given_columns", "Search only `columns`"),
    (no_hessian, "finite", r"returns \(value, gradient, hessian\)"),
    (unguarded_log_loss, "finite", "value is not finite"),
    (scaled_squared_loss(gradient=-1.0), "gradient", "finite difference of the value is"),
    (scaled_squared_loss(gradient=2.0), "gradient", "finite difference of the value is"),
    (scaled_squared_loss(hessian=0.5), "hessian", "overshoot"),
    (scaled_squared_loss(hessian=0.0), "hessian", "leaf_quantile"),
    (scaled_squared_loss(value=-1.0), "direction", "smallest at the truth"),
    (wrong_quantile_loss, "leaf_quantile", "0.9 quantile"),
    (scaled_squared_loss(gradient=-1.0), "boosts", "On an easy problem"),
]


@pytest.fixture(autouse=True)
def register_linear_predictor():
    class Plugin:
        @kd.hookimpl
        def kodachi_savables(self):
            return {LinearPredictor.kind: LinearPredictor}

    kd.registry().register(Plugin(), "lines")
    yield
    kd.registry().unregister("lines")


@pytest.mark.parametrize(
    ("component", "name", "message"), FAULTY_COMPONENTS, ids=[row[1] for row in FAULTY_COMPONENTS]
)
def test_check_detects_and_explains_fault(component, name, message):
    (check,) = [check for check in checks_for(component) if check.name == name]
    with pytest.raises(ConformanceError, match=message):
        check()


def test_every_check_has_faulty_component():
    def get_check_names(components):
        return {check.name for check in checks_for(*components)}

    for protocol in (kd.Model, kd.Impurity, kd.Splitter, kd.Loss, kd.Metric, kd.Resampler):
        rows = [row for row in FAULTY_COMPONENTS if isinstance(row[0], protocol)]
        assert get_check_names([rows[0][0]]) - {"picklable", "settings"} <= {
            name for _, name, _ in rows
        }
    assert get_check_names([Centering()]) - {"cross_fitting"} <= get_check_names([LeastSquares()])


@pytest.mark.parametrize(
    "component",
    [LeastSquares(), Centering(), Variance(), FirstRowSplitter(), scaled_squared_loss],
    ids=str,
)
def test_component_without_fault_conforms(component):
    assert_conforms(component)


def test_assert_conforms_lists_unskipped_failures():
    with pytest.raises(AssertionError, match=r"(?s)RandomHoldout-groups.*RandomHoldout-time"):
        assert_conforms(RandomHoldout())
    assert_conforms(RandomHoldout(), skip=["groups", "time"])


@pytest.mark.parametrize(
    ("component", "skip", "message"),
    [
        (RandomHoldout, [], r"Write RandomHoldout\(\)"),
        (3, [], "none of 'Model'"),
        (RandomHoldout(), ["tiem"], "'time'"),
        (build_design_matrix, [], "Decorate it"),
        (SimpleNamespace(fit=build_design_matrix), [], "To be a Model, it needs 'tasks'"),
    ],
)
def test_checks_for_rejects_invalid_arguments(component, skip, message):
    with pytest.raises(SettingError, match=message):
        checks_for(component, skip=skip)
