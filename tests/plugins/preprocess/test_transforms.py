import attrs
import numpy as np
import polars as pl
import pytest
from sklearn import feature_selection, impute, preprocessing

import kodachi as kd
from kodachi.errors import ModelFileError, SettingError
from kodachi.plugins import dump, restore
from kodachi.protocols import Transformer
from support.encoded_datasets import encode_dataset

TRANSFORMS = [
    kd.transform("standardize"),
    kd.transform("impute"),
    kd.transform("impute", strategy="median", add_indicator=True),
    kd.transform("one_hot", max_categories=2),
    kd.transform("drop_correlated", threshold=0.6),
    kd.transform("select_top", k=3),
]


def fit_transform(name, frame, **params):
    data = encode_dataset(frame)
    transformer = kd.transform(name, **params).learn(data, kd.Context())
    features = transformer.apply(data.features, kd.Context())
    return pl.DataFrame(
        features.matrix(), [column.name for column in features.columns], orient="row"
    )


def make_frame(x, y):
    return pl.DataFrame(x, orient="row").with_columns(y=y)


@pytest.mark.parametrize(
    ("name", "params", "reference"),
    [
        ("standardize", {}, preprocessing.StandardScaler()),
        ("impute", {}, impute.SimpleImputer()),
        ("impute", {"strategy": "median"}, impute.SimpleImputer(strategy="median")),
        ("impute", {"add_indicator": True}, impute.SimpleImputer(add_indicator=True)),
    ],
)
def test_numeric_transforms_match_scikit_learn(name, params, reference):
    rng = np.random.default_rng(0)
    x = rng.exponential(3, (201, 6))
    x[:, 1:][rng.random((201, 5)) < 0.2] = np.nan
    actual = fit_transform(name, make_frame(x, rng.random(201)), **params)
    np.testing.assert_allclose(actual.to_numpy(), reference.fit_transform(x), atol=1e-12)


def test_standardize_detects_constant_despite_rounding():
    frame = pl.DataFrame({"x": [0.1] * 49 + [None], "y": np.arange(50.0)})
    assert fit_transform("standardize", frame)["x"].fill_nan(None).to_list() == [0] * 49 + [None]


def test_impute_fills_categories_and_booleans_with_mode():
    frame = pl.DataFrame(
        {"c": ["a", "b", "b", None], "b": [True, True, False, None], "y": [1.0, 2, 3, 4]}
    )
    assert fit_transform("impute", frame).row(3) == (1, 1)


def test_one_hot_names_indicators_and_passes_numeric_columns_through():
    frame = pl.DataFrame({"c": ["b", "a", None], "x": [1, 2, 3], "y": [1.0, 2, 3]})
    actual = fit_transform("one_hot", frame)
    assert actual.columns == ["c=a", "c=b", "c is missing", "x"]
    assert actual.rows() == [(0, 1, 0, 1), (1, 0, 0, 2), (0, 0, 1, 3)]
    assert fit_transform("one_hot", frame, drop_first=True).equals(actual.drop("c=a"))


def test_one_hot_groups_infrequent_categories():
    names = [f"c{index}" for index in range(2000)] * 2 + ["frequent"] * 900
    actual = fit_transform("one_hot", pl.DataFrame({"c": names, "y": np.arange(4900.0)}))
    assert actual.width == 100
    assert (actual["c=frequent"].sum(), actual["c is rare"].sum()) == (900, 4000 - 2 * 98)
    assert (actual.sum_horizontal() == 1).all()


def test_drop_correlated_matches_naive_reference():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(60, 4)) @ rng.normal(size=(4, 300)) + 0.2 * rng.normal(size=(60, 300))
    correlations, selected = np.abs(np.corrcoef(x.T)), []
    for index in range(300):
        if not (correlations[index, selected] >= 0.95).any():
            selected.append(index)
    actual = fit_transform("drop_correlated", make_frame(x, rng.random(60)))
    assert actual.columns == [f"column_{index}" for index in selected]


def test_drop_correlated_threshold_one_drops_only_duplicates():
    x = np.random.default_rng(2).normal(size=50)
    frame = pl.DataFrame({"a": x, "copy": -3e200 * x, "near": x + x**2 / 1e3, "y": x})
    assert fit_transform("drop_correlated", frame, threshold=1).columns == ["a", "near"]


@pytest.mark.parametrize("n_classes", [0, 2, 5])
def test_select_top_matches_f_test(n_classes):
    rng = np.random.default_rng(3)
    x = rng.normal(size=(150, 60)) * rng.exponential(size=60)
    y = rng.integers(n_classes, size=150) if n_classes else rng.normal(size=150)
    score_function = feature_selection.f_classif if n_classes else feature_selection.f_regression
    for k in (7, 50):
        expected = feature_selection.SelectKBest(score_function, k=k).fit_transform(x, y)
        assert (fit_transform("select_top", make_frame(x, y), k=k).to_numpy() == expected).all()


@pytest.mark.parametrize("as_target", [lambda score: score, lambda score: score > 0.5])
def test_select_top_ranks_informative_columns_above_id(as_target):
    rng = np.random.default_rng(4)
    x, group = rng.normal(size=400), rng.integers(2, size=400)
    frame = pl.DataFrame(
        {
            "id": np.arange(400).astype(str),
            "constant": np.ones(400),
            "x": x,
            "group": group.astype(str),
            "y": as_target(0.4 * x + group + rng.normal(size=400)),
        }
    )
    assert fit_transform("select_top", frame, k=2).columns == ["x", "group"]


@pytest.mark.parametrize("field", ["weights", "counts"])
@pytest.mark.parametrize("as_target", [lambda score: score, lambda score: score > 0])
def test_select_top_corrects_for_non_uniform_sample_weights(field, as_target):
    rng = np.random.default_rng(6)
    x, codes = rng.normal(size=4000), rng.integers(2000, size=4000).astype(str)
    y = as_target(0.15 * x + rng.normal(size=4000))
    sample_weight = (
        rng.exponential(size=4000) if field == "weights" else rng.poisson(1, 4000).astype("i4")
    )
    data = attrs.evolve(
        encode_dataset(pl.DataFrame({"code": codes, "x": x, "y": y})), **{field: sample_weight}
    )
    assert kd.transform("select_top", k=1).learn(data, kd.Context()).sources == (1,)


@pytest.mark.parametrize("transform", TRANSFORMS, ids=repr)
def test_transform_treats_counts_and_weights_as_repeated_rows(transform, penguins):
    data = encode_dataset(penguins, "species")
    counts = np.random.default_rng(5).poisson(1, data.n_rows).astype(np.int32)
    counts[data.features.column(0) == 1] = 0
    in_bag_counts = counts[counts > 0]
    variants = [
        data.take(np.repeat(np.arange(data.n_rows), counts)),
        attrs.evolve(data, counts=counts),
        attrs.evolve(
            data.take(np.flatnonzero(counts)), weights=in_bag_counts / in_bag_counts.mean()
        ),
    ]
    expected, *others = (
        transform.learn(variant, kd.Context()).apply(data.features, kd.Context())
        for variant in variants
    )
    for actual in others:
        assert actual.columns == expected.columns
        np.testing.assert_allclose(actual.matrix(), expected.matrix(), atol=1e-9)


@pytest.mark.parametrize("transform", TRANSFORMS, ids=repr)
@pytest.mark.parametrize("selector", [pl.all(), pl.selectors.numeric() | pl.selectors.first()])
def test_transformer_round_trips_and_rejects_oversized_arrays(transform, selector, penguins):
    data = encode_dataset(penguins.select(selector), "species")
    transformer = transform.learn(data, kd.Context())
    state = dump(transformer)
    restored = restore(state, data.schema, Transformer)
    assert (restored.columns, restored.sources) == (transformer.columns, transformer.sources)
    np.testing.assert_array_equal(
        restored.apply(data.features, kd.Context()).matrix(),
        transformer.apply(data.features, kd.Context()).matrix(),
    )
    oversized_arrays = {
        name: np.append(array, array.dtype.type(99)) for name, array in state.arrays.items()
    }
    with pytest.raises(ModelFileError):
        restore(attrs.evolve(state, arrays=oversized_arrays), data.schema, Transformer)


def test_transform_validates_parameters_on_construction():
    with pytest.raises(SettingError, match="k must be"):
        kd.transform("select_top", k=0)
