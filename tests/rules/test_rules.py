"""The eight rules of docs/architecture.md, as properties of every registered model."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import kodachi as kd
from support.rules import (
    MODEL_NAMES,
    call_without_warnings,
    draw_table,
    fit_predict_outputs,
    parametrize_models,
)

# Each table is generated from one seed, so shrinking would not simplify it.
few_examples = settings(max_examples=8, phases=[Phase.generate])
assert_identical = np.testing.assert_array_equal
# These compute the target's variance, so they reject a range whose square is not representable.
VARIANCE_MODELS = [
    "tree",
    "forest",
    "extra_trees",
    "bagging",
    "pipeline",
    "ensemble",
    "auto",
    "conformal",
]


@parametrize_models()
@few_examples
@given(data=st.data())
def test_rule1_prediction_is_independent_of_batch(model, task, data):
    frame = data.draw(draw_table(task))
    fitted = call_without_warnings(
        kd.fit, model, frame[1::2].vstack(frame[-2:]).vstack(frame), "y", task=task
    )
    batch_outputs = fitted.outputs(frame)
    assert_identical(fitted.outputs(frame[:2]), batch_outputs[:2])
    assert_identical(fitted.outputs(frame[0]), batch_outputs[:1])
    assert fitted.predict_row(frame.row(0, named=True)) == fitted.predict(frame)[0]


@parametrize_models()
@settings(few_examples, max_examples=3)
@given(data=st.data())
def test_rule1_final_model_is_independent_of_test_set(model, task, data):
    frame = data.draw(draw_table(task, min_rows=30)).with_row_index("row")
    options = {"target": "y", "task": task, "cv": None, "ignore": ["row"]}
    study = call_without_warnings(kd.Study, frame, **options)
    is_training = pl.col("row").is_in(study.train["row"].implode())
    masked = frame.with_columns(pl.when(is_training).then(pl.exclude("row", "y")))
    finals = [
        call_without_warnings(s.finalize, model)
        for s in (study, call_without_warnings(kd.Study, masked, **options))
    ]
    assert_identical(*(final.fitted.outputs(study.train) for final in finals))


@parametrize_models()
@few_examples
@given(data=st.data())
def test_rule2_columns_and_categories_match_by_name(model, task, data):
    frame = data.draw(draw_table(task))
    fitted = call_without_warnings(kd.fit, model, frame, "y", task=task)
    reversed_columns = [
        column.cast(pl.Enum(column.drop_nulls().unique().sort(descending=True)))
        if column.dtype == pl.String
        else column
        for column in reversed(frame.get_columns())
    ]
    rearranged = pl.DataFrame(reversed_columns).with_columns(extra=pl.lit([1, 2]))
    assert_identical(fitted.outputs(rearranged), fitted.outputs(frame))
    assert_identical(
        fit_predict_outputs(model, task, pl.DataFrame(reversed_columns[::-1])),
        fitted.outputs(frame),
    )
    with pytest.raises(kd.KodachiError, match="no column 'x0'"):
        fitted.predict(frame.drop("x0"))


@parametrize_models()
@few_examples
@given(data=st.data(), power=st.sampled_from([-900, -40, 40, 900]))
def test_rule3_prediction_is_invariant_to_feature_scale(model, task, data, power):
    # Scaling by a power of two is exact, so ties break the same way.
    frame = data.draw(draw_table(task, kinds=["float", "text"], scales=[1.0]))
    rescaled = frame.with_columns(pl.selectors.float().exclude("y") * 2.0**power)
    np.testing.assert_allclose(
        fit_predict_outputs(model, task, rescaled),
        fit_predict_outputs(model, task, frame),
        rtol=1e-7,
        atol=1e-9,
    )


@parametrize_models(tasks=["regression"])
@few_examples
@given(data=st.data(), power=st.sampled_from([-400, -40, 40, 400]))
def test_rule3_prediction_scales_with_target(model, task, data, power):
    frame = data.draw(draw_table(task))
    rescaled = fit_predict_outputs(model, task, frame.with_columns(pl.col("y") * 2.0**power))
    np.testing.assert_allclose(
        rescaled / 2.0**power, fit_predict_outputs(model, task, frame), rtol=1e-7, atol=1e-9
    )


@parametrize_models([name for name in MODEL_NAMES if name not in VARIANCE_MODELS], ["regression"])
@pytest.mark.parametrize("scale", [2.0**-900, 2.0**900])
def test_rule3_fit_supports_extreme_target_scale(model, task, scale):
    frame = pl.DataFrame({"x": np.arange(60) % 7, "y": np.arange(60) % 7 * 1.5})
    rescaled = frame.with_columns(pl.col("y") * scale)
    actual = fit_predict_outputs(model, task, rescaled) / scale
    np.testing.assert_allclose(
        actual, fit_predict_outputs(model, task, frame), rtol=1e-7, atol=1e-9
    )


@parametrize_models(VARIANCE_MODELS, ["regression"])
@pytest.mark.parametrize("scale", [2.0**-900, 2.0**900])
def test_rule3_variance_model_rejects_extreme_target_scale(model, task, scale):
    frame = pl.DataFrame({"x": np.arange(60) % 7, "y": np.arange(60) % 7 * 1.5 * scale})
    with pytest.raises(kd.KodachiError, match="target 'y'"):
        fit_predict_outputs(model, task, frame)


@parametrize_models()
@few_examples
@given(data=st.data())
def test_rule4_null_nan_and_unseen_category_are_missing(model, task, data):
    frame = data.draw(draw_table(task, kinds=["float", "text"]))
    fitted = call_without_warnings(kd.fit, model, frame, "y", task=task)
    with_nan = frame.with_columns(pl.selectors.float().fill_null(float("nan")))
    assert_identical(fit_predict_outputs(model, task, with_nan), fitted.outputs(frame))
    unseen = frame.with_columns(pl.selectors.string().fill_null("unseen"))
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        assert_identical(fitted.outputs(unseen), fitted.outputs(frame))
    # Strings that rarely repeat are identifiers, for which a new value is expected.
    names = [column.name for column in fitted.schema.columns if column.is_category]
    assert len(caught_warnings) == any(frame[name].has_nulls() for name in names)


@parametrize_models()
@few_examples
@given(data=st.data())
def test_rule4_fit_drops_missing_targets_with_warning(model, task, data):
    frame = data.draw(draw_table(task))
    padded = pl.concat([frame[:3].drop("y"), frame], how="diagonal")
    with pytest.warns(kd.KodachiWarning) as caught_warnings:
        fitted = kd.fit(model, padded, "y", task=task)
    assert "Left out 3 of" in str(caught_warnings[0].message)
    assert_identical(fitted.outputs(frame), fit_predict_outputs(model, task, frame))


@parametrize_models()
@few_examples
@given(data=st.data(), scale=st.sampled_from([2.0**-900, 2.0**-20, 2.0**900]))
def test_rule5_weights_are_relative_and_zero_drops_row(model, task, data, scale):
    frame = data.draw(draw_table(task))
    equal = frame.with_columns(w=pl.lit(1e-6))
    assert_identical(
        fit_predict_outputs(model, task, equal, weight="w"), fit_predict_outputs(model, task, frame)
    )
    weighted = frame.with_columns(w=pl.int_range(pl.len()) % 3 + 1.0)
    zero_weight = weighted.with_columns(pl.col("y").reverse(), w=0.0)
    rescaled = pl.concat([zero_weight, weighted]).with_columns(pl.col("w") * scale)
    assert_identical(
        fit_predict_outputs(model, task, rescaled, frame, weight="w"),
        fit_predict_outputs(model, task, weighted, weight="w"),
    )


@parametrize_models()
@settings(few_examples, max_examples=3)
@given(data=st.data(), copies=st.sampled_from([1, 300]))
def test_rule6_fit_is_deterministic_across_thread_counts(model, task, data, copies):
    table = data.draw(draw_table(task))
    frame = pl.concat([table] * copies)
    frame = frame.with_columns(noise=np.random.default_rng(0).random(frame.height))
    results = []
    for threads in ("1", "2", "8"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KODACHI_THREADS", threads)
            results.append(fit_predict_outputs(model, task, frame, frame[:300], seed=7))
    assert_identical(results[0], results[1])
    assert_identical(results[0], results[2])


@parametrize_models(tasks=["classification"])
@few_examples
@given(data=st.data())
def test_rule7_undefined_score_is_nan_with_warning(model, task, data):
    frame = data.draw(draw_table(task))
    fitted = call_without_warnings(kd.fit, model, frame, "y", task=task)
    one_class = frame.filter(y="class 0")
    with pytest.warns(kd.KodachiWarning, match="undefined"):
        assert np.isnan(kd.score("roc_auc", one_class["y"], fitted.predict_proba(one_class)))
    assert kd.score("log_loss", frame["y"].reverse(), fitted.predict_proba(frame)) <= 34.54


@parametrize_models()
@settings(few_examples, max_examples=20)
@given(data=st.data())
def test_rule8_concurrent_fits_give_valid_identical_outputs(model, task, data):
    frame = data.draw(draw_table(task))
    with warnings.catch_warnings(), ThreadPoolExecutor(3) as executor:
        warnings.simplefilter("ignore", kd.KodachiWarning)
        first, *others = executor.map(
            lambda _: kd.fit(model, frame, "y", task=task).outputs(frame), range(3)
        )
    assert np.isfinite(first).all()
    if task == "classification":
        assert first.min() >= 0
        np.testing.assert_allclose(first.sum(axis=1), 1)
    for other in others:
        assert_identical(other, first)
