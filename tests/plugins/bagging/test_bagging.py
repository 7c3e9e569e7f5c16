from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import attrs
import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.data import Target
from kodachi.errors import ModelFileError, SettingError
from kodachi.protocols import Contributions, Explainable
from kodachi_bagging import Bagging, ExtraTrees, RandomForest
from kodachi_bagging.contributions import convert_to_output_scale
from support.third_party import are_trees_equal, build_dataset, make_mixed_frame

FRAME = make_mixed_frame(500)


@attrs.frozen(eq=False)
class SpyPredictor:
    data: kd.Dataset
    outputs: np.ndarray

    def predict(self, features, context):
        return np.tile(self.outputs, (features.n_rows, 1))


@attrs.frozen
class SpyModel:
    """A baseline model that records its training data."""

    tasks: ClassVar = ("classification", "regression")

    def fit(self, data, context):
        return SpyPredictor(data, kd.model("baseline").fit(data, context).outputs)


def fit_spy_ensemble(data, **params):
    predictor = Bagging(base=SpyModel(), **params).fit(data, kd.Context())
    return predictor, np.array([member.data.counts for member in predictor.members])


def test_bootstrap_shares_features_and_omits_36_8_percent():
    data = build_dataset(FRAME)
    predictor, counts = fit_spy_ensemble(data)
    assert all(member.data.features is data.features for member in predictor.members)
    assert (counts.sum(axis=1) == 500).all()
    assert (counts == 0).mean() == pytest.approx(0.368, abs=0.005)
    assert len(np.unique(counts, axis=0)) == 100


@pytest.mark.parametrize(("max_samples", "size"), [(0.2, 100), (7, 7)])
def test_sampling_without_replacement_has_requested_size(max_samples, size):
    predictor, counts = fit_spy_ensemble(
        build_dataset(FRAME), bootstrap=False, max_samples=max_samples
    )
    assert (counts.sum(axis=1) == size).all()
    assert counts.max() == 1
    assert predictor.oob.row_counts[0] == 500 - size


def test_nested_sample_excludes_zero_count_rows():
    outer_counts = np.tile(np.array([0, 1, 3, 0], np.int32), 125)
    predictor, counts = fit_spy_ensemble(attrs.evolve(build_dataset(FRAME), counts=outer_counts))
    assert [counts[:, outer_counts == n].mean() for n in (0, 1, 3)] == pytest.approx(
        [0, 1, 3], abs=0.05
    )
    assert np.isnan(predictor.oob.outputs[outer_counts == 0]).all()


@pytest.mark.parametrize("regression", [False, True])
def test_oob_curve_matches_naive_reference(regression):
    weights = np.random.default_rng(0).uniform(0.5, 1.5, 60)
    data = attrs.evolve(build_dataset(make_mixed_frame(60, regression=regression)), weights=weights)
    predictor, counts = fit_spy_ensemble(data, n_estimators=5)
    outputs = np.array([member.outputs for member in predictor.members])
    for size, error, n_rows in predictor.oob.curve.iter_rows():
        is_oob = (counts[:size] == 0).T
        rows = is_oob.any(axis=1)
        mean = is_oob[rows] @ outputs[:size] / is_oob[rows].sum(axis=1, keepdims=True)
        loss = (mean[:, 0] - data.y[rows]) ** 2 if regression else mean.argmax(1) != data.y[rows]
        assert (error, n_rows) == (
            pytest.approx(np.average(loss, weights=weights[rows])),
            rows.sum(),
        )
    np.testing.assert_allclose(predictor.oob.outputs[rows], mean)


def test_oob_predictions_are_null_for_always_sampled_rows():
    frame = make_mixed_frame(20)
    oob = kd.fit(RandomForest(n_estimators=2), frame, target="y").predictor.oob
    predicted = oob.predictions()
    assert predicted.dtype == pl.Boolean
    assert 0 < predicted.null_count() == 20 - oob.row_counts[-1] < 20
    assert oob.probabilities()["True"].is_null().equals(predicted.is_null())
    assert oob.error == pytest.approx((predicted != frame["y"]).mean())


def test_oob_error_is_nan_without_oob_rows():
    oob = kd.fit(
        RandomForest(n_estimators=2), pl.DataFrame({"x": [1], "y": [0.5]}), "y"
    ).predictor.oob
    with pytest.warns(kd.KodachiWarning, match="no row is out of bag"):
        assert np.isnan(oob.error)


@pytest.mark.filterwarnings("ignore:Categories that were unseen")
def test_oob_error_decreases_and_matches_test_error():
    fitted = kd.fit(RandomForest(), make_mixed_frame(4_000), target="y")
    errors, test_frame = fitted.predictor.oob.curve["error"], make_mixed_frame(4_000, seed=1)
    assert errors[0] > errors[9] > errors[99]
    assert errors[99] == pytest.approx(
        (fitted.predict(test_frame) != test_frame["y"]).mean(), abs=0.02
    )


@pytest.mark.parametrize("voting", ["soft", "hard"])
def test_forest_averages_tree_outputs_or_votes(voting):
    data, context = build_dataset(FRAME), kd.Context()
    soft = RandomForest(n_estimators=7, max_depth=2).fit(data, context)
    tree_outputs = np.array(
        [soft.trees.tree(index).predict(data.features, context) for index in range(7)]
    )
    expected = tree_outputs if voting == "soft" else np.eye(2)[tree_outputs.argmax(axis=2)]
    forest = RandomForest(n_estimators=7, max_depth=2, voting=voting).fit(data, context)
    np.testing.assert_allclose(forest.predict(data.features, context), expected.mean(axis=0))


def test_forests_equal_bagged_trees_with_feature_sampling():
    data, context = build_dataset(FRAME), kd.Context()
    forest = RandomForest(n_estimators=3, smoothing=0, category_penalty=0).fit(data, context)
    bagged = Bagging(base=kd.model("tree", max_features="sqrt"), n_estimators=3).fit(data, context)
    assert are_trees_equal(forest.trees, bagged.trees)
    extra = ExtraTrees(n_estimators=3).fit(data, context)
    assert extra.oob is None
    assert not are_trees_equal(extra.trees.tree(0), extra.trees.tree(1))


@pytest.mark.parametrize(
    "model",
    [RandomForest(n_estimators=9), ExtraTrees(n_estimators=9, bootstrap=True)],
    ids=["forest", "extra"],
)
def test_forest_is_deterministic_across_threads_and_executors(model):
    frame = make_mixed_frame(6_000, regression=True)
    with ThreadPoolExecutor(2) as executor:
        contexts = [*(kd.Context(5, n) for n in (1, 2, 8)), kd.Context(5, executor=executor)]
        one, *others = (model.fit(build_dataset(frame), context) for context in contexts)
    for other in others:
        assert are_trees_equal(one.trees, other.trees)
        assert np.array_equal(one.oob.errors, other.oob.errors)


def test_predict_together_matches_separate_fits():
    data, context = build_dataset(FRAME), kd.Context()
    variants = kd.grid(RandomForest(), n_estimators=[2, 5])
    assert variants[0].work_key() == variants[1].work_key()
    assert RandomForest(max_features=1).work_key() != RandomForest(max_features=1.0).work_key()
    shared_outputs = variants[0].predict_together(variants, data, [data.features], context)
    for variant, (outputs,) in zip(variants, shared_outputs, strict=True):
        assert np.array_equal(outputs, variant.fit(data, context).predict(data.features, context))


@pytest.mark.parametrize(
    ("base", "voting"), [("tree", "soft"), ("baseline", "soft"), ("baseline", "hard")]
)
def test_save_keeps_predictions_and_curve_but_no_oob_outputs(base, voting, tmp_path):
    fitted = kd.fit(Bagging(base=base, n_estimators=3, voting=voting), FRAME, target="y")
    fitted.save(tmp_path / "model.kodachi")
    loaded = kd.load(tmp_path / "model.kodachi")
    assert type(loaded.predictor) is type(fitted.predictor)
    assert loaded.predict_proba(FRAME).equals(fitted.predict_proba(FRAME))
    assert loaded.predictor.curve.equals(fitted.predictor.curve)
    with pytest.raises(ModelFileError, match="no prediction for a training row"):
        loaded.predictor.oob.predictions()


@pytest.mark.parametrize("base", ["tree", "logistic"])
def test_contributions_sum_to_probabilities(base):
    fitted = kd.fit(Bagging(base=base, n_estimators=3), FRAME, target="y")
    values, base_values, scale = fitted.predictor.contributions(fitted.encode(FRAME), kd.Context())
    assert scale == "probability"
    np.testing.assert_allclose(base_values + values.sum(axis=2), fitted.outputs(FRAME), atol=1e-9)


def test_bagging_is_not_explainable_with_opaque_members():
    assert not isinstance(fit_spy_ensemble(build_dataset(FRAME), n_estimators=2)[0], Explainable)


@pytest.mark.parametrize("size", [0.0, 1.0, 500.0])
def test_softmax_contributions_convert_exactly(size):
    rng = np.random.default_rng(0)
    values, base = size * rng.normal(size=(20, 3, 4)), rng.normal(size=3)
    target = Target("y", "classification", ("a", "b", "c"))
    converted = convert_to_output_scale(Contributions(values, base, "softmax score"), target)
    scores = base + values.sum(axis=2)
    expected = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
    np.testing.assert_allclose(converted.base + converted.values.sum(axis=2), expected, atol=1e-12)


@pytest.mark.parametrize(
    "params",
    [
        {"n_estimators": 0},
        {"max_samples": 1.5},
        {"max_samples": 501},
        {"voting": "hard"},
        {"max_depth": 0},
    ],
    ids=str,
)
def test_invalid_param_error_names_param(params):
    with pytest.raises(SettingError, match=next(iter(params))):
        kd.fit(RandomForest(**params), make_mixed_frame(500, regression=True), target="y")


@pytest.mark.parametrize(
    ("name", "target", "n_train", "max_features", "published"),
    [
        ("letter", "lettr", 15_000, 5, 3.5),
        ("letter", "lettr", 15_000, 1, 4.7),
        ("satellite", "classes", 4_435, 6, 8.6),
        ("satellite", "classes", 4_435, 1, 10.5),
    ],
)
def test_forest_error_matches_breiman_2001(
    real_data, name, target, n_train, max_features, published
):
    train, test = real_data(name)[:n_train], real_data(name)[n_train:]
    fitted = kd.fit(RandomForest(max_features=max_features), train, target=target)
    assert 100 * (fitted.predict(test) != test[target]).mean() == pytest.approx(published, abs=0.8)


def test_default_forest_has_no_zero_probability(penguins):
    probabilities = kd.fit(RandomForest(), penguins, target="species").outputs(penguins)
    assert 0 < probabilities.min() < 0.01
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)


def test_category_penalty_reduces_error_from_noise_categories():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 3_000))
    codes = rng.integers(600, size=3_000).astype(str)
    frame = pl.DataFrame({"x": x, "code": codes, "y": np.sin(3 * x) + 0.3 * noise})

    def compute_oob_error(**params):
        return kd.fit(RandomForest(n_estimators=20, **params), frame, "y").predictor.oob.error

    assert compute_oob_error() < 0.75 * compute_oob_error(category_penalty=0)


@attrs.frozen
class TreeOrBaseline:
    tasks: ClassVar = ("classification",)
    wrapped: bool = False

    def fit(self, data, context):
        predictor = kd.model("baseline" if data.counts[0] else "tree").fit(data, context)
        return OpaquePredictor(predictor.predict) if self.wrapped else predictor


@attrs.frozen
class OpaquePredictor:
    predict: object


@pytest.mark.parametrize("voting", ["soft", "hard"])
def test_bagging_accepts_mixed_member_types(voting):
    mixed, opaque = (
        kd.fit(Bagging(base=TreeOrBaseline(wrapped), n_estimators=8, voting=voting), FRAME, "y")
        for wrapped in (False, True)
    )
    assert {"forest", "constant", "tree"} == {member.kind for member in mixed.predictor.members}
    np.testing.assert_array_equal(mixed.outputs(FRAME), opaque.outputs(FRAME))
    np.testing.assert_array_equal(mixed.predictor.oob.errors, opaque.predictor.oob.errors)
