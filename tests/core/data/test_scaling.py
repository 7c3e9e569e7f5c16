import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kodachi.data import Column, Features, Scaling
from kodachi.errors import DataError, ModelFileError
from kodachi.protocols import State
from kodachi.runtime import Context


def make_features(*columns):
    arrays = [np.asarray(values, np.float64) for values in columns]
    return Features([Column(f"x{index}") for index in range(len(arrays))], arrays)


def fit_scaling(features, sample_weight=None, **params):
    sample_weight = None if sample_weight is None else np.asarray(sample_weight, np.float64)
    return Scaling.learn(features, sample_weight, Context(), **params)


@given(st.integers(0, 2**32), st.integers(3, 1500))
def test_scaling_matches_naive_weighted_standardization(seed, n_rows):
    rng = np.random.default_rng(seed)
    values, sample_weight = rng.normal(5, 3, (3, n_rows)), rng.integers(0, 4, n_rows) * 0.7
    values[:, 2:][rng.random((3, n_rows - 2)) < 0.2] = np.nan
    sample_weight[:2] = 1
    features = make_features(*values)
    scaling = fit_scaling(features, sample_weight)
    matrix = scaling.matrix(features, Context())
    for column, actual in zip(values, matrix.numbers.T, strict=True):
        present = ~np.isnan(column)
        mean = np.average(column[present], weights=sample_weight[present])
        deviation = np.average((column[present] - mean) ** 2, weights=sample_weight[present]) ** 0.5
        np.testing.assert_allclose(actual, np.nan_to_num((column - mean) / deviation), atol=1e-10)
    assert (scaling.transform_by_column(features, Context()) == matrix.numbers.T).all()
    assert (scaling.row(values[:, -1]).numbers == matrix.numbers[-1]).all()


@pytest.mark.parametrize(
    "pair",
    [(0, 1e-300), (1e300, 2e300), (-1.7e308, 1.7e308), (0, 1e-320), (1.7e9, 1.7e9 + 1), (0, 1e-8)],
)
def test_scaling_standardizes_at_any_magnitude(pair):
    features = make_features(pair * 50)
    matrix = fit_scaling(features).matrix(features, Context())
    np.testing.assert_allclose(matrix.numbers[:, 0], [-1, 1] * 50)


def test_scaling_defaults_to_unit_weights():
    rng = np.random.default_rng(0)
    columns = [Column("x"), Column("c", "category", ("a", "b"))]
    features = Features(columns, [rng.normal(size=2500), rng.choice([0, 1, np.nan], 2500)])
    for name, expected in fit_scaling(features, np.ones(2500)).arrays().items():
        np.testing.assert_allclose(fit_scaling(features).arrays()[name], expected)


def test_scaling_is_accurate_with_low_weight_outlier_as_pivot():
    scaling = fit_scaling(make_features([1e9, 0, 2]), [1e-30, 1, 1])
    assert (scaling.means[0], scaling.deviations[0]) == pytest.approx((1, 1), rel=1e-9)


def test_scaling_drops_constant_and_empty_columns():
    features = make_features([0.1] * 99 + [7], [np.nan] * 100, range(100))
    scaling = fit_scaling(features, [0.3] * 99 + [0])
    assert scaling.numeric.tolist() == [2]
    assert scaling.means[0] == 0.1


def test_scaling_without_standardize_only_imputes():
    features = make_features([1, np.nan, 3], [5, 5, 5])
    matrix = fit_scaling(features, standardize=False).matrix(features, Context())
    assert matrix.numbers.tolist() == [[1, 5], [2, 5], [3, 5]]


@pytest.mark.parametrize("values", [[np.inf, 1], [1, -np.inf], [np.inf, np.inf], [np.inf, -np.inf]])
def test_scaling_rejects_infinity(values):
    with pytest.raises(DataError, match="'x1' holds an infinity"):
        fit_scaling(make_features([0, 1], values))
    with pytest.raises(DataError, match="'x1' holds an infinity"):
        fit_scaling(make_features([0, 1], [0, 1])).matrix(make_features([0, 1], values), Context())


def test_scaling_rejects_overflowing_value():
    with pytest.raises(DataError, match="'x0' holds a value over"):
        fit_scaling(make_features([0, 1e-300])).row(np.array([1e300]))


def test_scaling_treats_zero_weight_category_as_missing():
    columns = [Column("c", "category", ("a", "b", "c")), Column("same", "category", ("a",))]
    features = Features(columns, [np.array([0, 1, 2, np.nan], np.float32), np.zeros(4)])
    scaling = fit_scaling(features, [2, 0, 1, 1])
    assert scaling.get_category_frequencies(0).tolist() == [0.5, 0, 0.25, 0.25]
    assert scaling.matrix(features, Context()).codes.tolist() == [[0], [3], [2], [3]]


def test_scaling_from_state_validates_arrays():
    features = make_features([1, 2, 4])
    arrays = fit_scaling(features).arrays()
    restored = Scaling.from_state(State("test", 1, arrays=arrays), features.columns)
    assert restored.means == pytest.approx([7 / 3])
    corrupt_state = State("test", 1, arrays=arrays | {"deviations": np.array([-1.0])})
    with pytest.raises(ModelFileError, match="deviation"):
        Scaling.from_state(corrupt_state, features.columns)
