"""`datetime_features`, `text_features` and `interaction_features`."""

import calendar
import datetime as dt
import tracemalloc
import zoneinfo
from collections import Counter

import attrs
import numpy as np
import polars as pl
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge

import kodachi as kd
from kodachi.data.roles import ColumnRoles
from kodachi.testing.datasets import Problem, make_dataset
from kodachi_preprocess.ngrams import Vocabulary, compute_statistics, count_terms
from kodachi_preprocess.sparse_models import (
    compute_singular_vectors,
    cross_fit_ridge,
    split_for_cross_fitting,
)

NAMES = ["datetime_features", "text_features", "interaction_features"]
WORDS = [f"{first}{second}" for first in ("ka", "lo", "mi", "nu", "pe") for second in "bdfgrstz"]


def build_dataset(frame, **roles):
    roles = ColumnRoles("y", "regression", **roles)
    return roles.build_dataset(frame, roles.infer_target(frame))


def generate_features(name, frame, query=None):
    """Return the generated columns of `query`, or of `frame`, from a fit to `frame`."""
    fitted = kd.fit(kd.pipeline(name, "baseline"), frame, target="y", task="regression")
    outputs = fitted.predictor.transform(
        fitted.encode(frame if query is None else query), kd.Context()
    )
    return pl.DataFrame(map(outputs.get_raw_column, range(frame.width - 1, outputs.n_columns)))


def make_sentences(row_count, rng, words=WORDS, separator=" "):
    return pl.Series([separator.join(row) for row in rng.choice(words, (row_count, 10))])


def make_mixed_frame(row_count=400):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(
        {
            "a": rng.normal(size=row_count),
            "b": rng.normal(size=row_count),
            "left": rng.choice(["p", "q"], row_count),
            "right": rng.random(row_count) < 0.5,
            "note": make_sentences(row_count, rng),
            "when": pl.Series(rng.integers(0, 10**14, row_count)).cast(pl.Datetime("us", "UTC")),
        }
    )
    is_xor = (pl.col("left") == "p") ^ pl.col("right")
    return frame.with_columns(
        y=pl.col("a") * pl.col("b") + 2 * is_xor + pl.col("note").str.contains("kab")
    )


@pytest.mark.parametrize("name", NAMES)
def test_transform_without_applicable_columns_returns_its_input(name):
    data = build_dataset(pl.DataFrame({"x": np.arange(50.0), "y": np.arange(50.0)}))
    transformer, outputs = kd.transform(name).learn_and_apply(data, kd.Context())
    assert outputs is transformer.apply(data.features, kd.Context()) is data.features


@pytest.mark.parametrize("name", NAMES)
def test_fit_is_shared_only_for_equal_target_and_seed(name):
    data, transform = build_dataset(make_mixed_frame()), kd.transform(name)
    _, first = transform.learn_and_apply(data, kd.Context())
    assert kd.transform(name).learn_and_apply(data, kd.Context())[1] is first
    _, second = transform.learn_and_apply(attrs.evolve(data, y=data.y[::-1]), kd.Context())
    assert second is not first
    assert transform.learn_and_apply(data, kd.Context(seed=1))[1] not in (first, second)


@pytest.mark.parametrize("name", NAMES)
def test_training_features_ignore_out_of_bag_targets(name):
    data = make_dataset(Problem("regression"), all_kinds=True)
    counts = np.arange(data.n_rows, dtype=np.int32) % 3
    first, second = (
        kd.transform(name).learn_and_apply(
            attrs.evolve(data, counts=counts, y=np.where(counts, data.y, value)), kd.Context()
        )[1]
        for value in (0, 9)
    )
    assert first.n_rows == data.n_rows
    np.testing.assert_array_equal(first.matrix(), second.matrix())


def test_saved_pipeline_predicts_and_explains_original_columns(tmp_path):
    frame = make_mixed_frame()
    fitted = kd.fit(kd.pipeline("impute", *NAMES, "linear"), frame[:300], target="y")
    fitted.save(tmp_path / "model.kodachi")
    loaded, query = kd.load(tmp_path / "model.kodachi"), frame[300:]
    predicted, explained = loaded.predict(query), loaded.explain(query)

    assert predicted.equals(fitted.predict(query))
    assert (predicted - query["y"]).std() < 0.5 * query["y"].std()
    assert loaded.predict_row(query.row(0, named=True)) == pytest.approx(predicted[0], rel=1e-12)
    assert np.isfinite(loaded.predict_row(dict.fromkeys(query.columns)))
    assert loaded.predict(query.clear()).is_empty()
    assert explained.columns[:-1] == frame.columns[:-1]
    np.testing.assert_allclose(explained.sum_horizontal(), predicted, atol=1e-9)


def test_product_contribution_is_divided_between_its_factors():
    frame = make_mixed_frame().select("a", "b", y=pl.col("a") * pl.col("b"))
    model = kd.pipeline(kd.transform("interaction_features", max_interactions=1), "linear")
    explained = kd.fit(model, frame, target="y").explain(pl.DataFrame({"a": [2.0], "b": [2.0]}))
    assert explained.row(0)[:2] == pytest.approx((2, 2), abs=0.3)


def test_generated_name_differs_from_existing_column():
    days = pl.date_range(dt.date(2025, 1, 1), dt.date(2025, 1, 20), eager=True)
    frame = pl.DataFrame({"d": days, "d weekday": 1.0, "y": 0.5})
    assert "d weekday_" in generate_features("datetime_features", frame).columns


@pytest.mark.parametrize("model", ["linear", "boosting"])
@pytest.mark.parametrize("day_count", [70, 400])
def test_weekend_sales_are_predicted_for_next_week(model, day_count):
    days = pl.Series(np.arange(day_count + 7) + 20_000).cast(pl.Date)
    expected = 100 + 50 * (days.dt.weekday() > 5).cast(pl.Float64)
    noise = np.random.default_rng(0).normal(0, 2, len(days))
    frame = pl.DataFrame({"date": days, "sales": expected + noise})
    fitted = kd.fit(kd.pipeline("datetime_features", model), frame[:-7], target="sales")
    np.testing.assert_allclose(fitted.predict(frame[-7:]), expected[-7:], atol=5)


@pytest.mark.parametrize("zone", [None, "America/New_York", "Asia/Kathmandu"])
def test_calendar_fields_match_standard_library(zone):
    seconds = np.random.default_rng(0).integers(-(10**9), 2 * 10**9, 300).tolist()
    times = [
        dt.datetime.fromtimestamp(value, zoneinfo.ZoneInfo(zone or "UTC")) for value in seconds
    ]
    column = pl.Series([*seconds, None]) * 10**6
    frame = pl.DataFrame({"t": column.cast(pl.Datetime("us", zone)), "y": 0.5})
    actual = generate_features("datetime_features", frame)
    expected = {
        "t minute": [time.minute for time in times],
        "t hour": [f"{time:%H}" for time in times],
        "t day of week": [time.isoweekday() for time in times],
        "t is weekend": [time.weekday() >= calendar.SATURDAY for time in times],
        "t day of month": [time.day for time in times],
        "t days to month end": [calendar.monthrange(t.year, t.month)[1] - t.day for t in times],
        "t day of year": [time.timetuple().tm_yday for time in times],
        "t month": [f"{time:%m}" for time in times],
    }
    assert actual[:-1].select(*expected).to_dict(as_series=False) == expected
    assert set(actual.row(-1)) == {None}


def test_time_column_and_elapsed_days():
    frame = pl.DataFrame(
        {
            "at": [dt.time(6), dt.time(18)],
            "start": [dt.date(2025, 1, 1)] * 2,
            "end": [dt.datetime(2025, 1, 2, 12), dt.datetime(2025, 1, 3, 12)],
            "y": 0.5,
        }
    )
    actual = generate_features("datetime_features", frame)
    assert actual["at time of day"].to_list() == [6, 18]
    assert actual["days from start to end"].to_list() == [1.5, 2.5]


def test_hash_buckets_are_stable():
    """Model files store buckets, so these values can never change."""
    buckets = count_terms(["Hi 森"]).buckets.tolist()
    assert buckets[:8] == [715130, 631116, 221702, 6892, 555235, 186659, 84707, 715131]
    assert buckets[8:] == [699187, 366315, 102515, 122377, 143687, 496169, 675685, 812581]


def test_term_counts_ignore_case_width_and_spacing():
    first, second = (count_terms([text]) for text in ("Straße  \uff11\uff12\n", "STRASSE 12"))
    assert first.buckets.tolist() == second.buckets.tolist()


def test_tf_idf_similarities_match_scikit_learn():
    documents = make_sentences(30, np.random.default_rng(0), WORDS[:8]).to_list()
    counts = count_terms(documents)
    actual = Vocabulary.from_counts([counts]).vectorize(counts)

    def list_word_ngrams(document):
        words = document.split()
        return [*words, *map(" ".join, zip(["^", *words], words, strict=False))]

    options = {"sublinear_tf": True, "min_df": 2}
    expected = sparse.hstack(
        [
            TfidfVectorizer(analyzer=list_word_ngrams, **options).fit_transform(documents),
            TfidfVectorizer(analyzer="char", ngram_range=(2, 4), **options).fit_transform(
                [f" {document} " for document in documents]
            ),
        ]
    )
    np.testing.assert_allclose(
        (actual @ actual.T).toarray(), (expected @ expected.T).toarray() / 2, atol=1e-5
    )


def test_text_statistics():
    np.testing.assert_allclose(
        compute_statistics(["Ab 1", "", "É"]),
        [[np.log(5), 0.25, 0.25, 0.5, 0.25], [0] * 5, [np.log(2), 0, 1, 1, 0]],
        rtol=1e-6,
    )


def test_cross_fitted_ridge_matches_scikit_learn():
    rng = np.random.default_rng(0)
    matrix = sparse.random_array((40, 12), density=0.3, rng=rng, dtype=np.float32).tocsr()
    documents, responses = rng.integers(0, 40, 100), rng.normal(size=(6, 100))
    weights, is_train = rng.uniform(0.5, 2, 100), np.arange(100) < 70
    coefficients, predictions = cross_fit_ridge(
        matrix, documents, responses, weights, [(is_train, ~is_train)], kd.Context()
    )
    rows = matrix.toarray()[documents]

    def fit_reference(mask):
        centered = responses.T[mask] - np.average(responses.T[mask], 0, weights[mask])
        return Ridge(fit_intercept=False).fit(rows[mask], centered, weights[mask])

    np.testing.assert_allclose(coefficients, fit_reference(slice(None)).coef_.T, atol=1e-4)
    expected = fit_reference(is_train).predict(rows[70:])
    np.testing.assert_allclose(predictions.T[70:], expected, atol=1e-4)


def test_singular_vectors_match_dense_svd():
    rng = np.random.default_rng(0)
    dense = (rng.normal(size=(50, 3)) * [9, 3, 1]) @ rng.normal(size=(3, 30))
    actual = compute_singular_vectors(sparse.csr_array(dense, dtype=np.float32), 5, kd.Context())
    np.testing.assert_allclose(abs(np.linalg.svd(dense).Vh[:3] @ actual), np.eye(3), atol=1e-3)


@pytest.mark.parametrize("roles", [{}, {"group": "g"}, {"time": "t"}, {"group": "g", "time": "t"}])
def test_text_score_excludes_own_row_group_and_future(roles):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(
        {
            "note": make_sentences(200, rng),
            "g": rng.integers(0, 20, 200),
            "t": rng.permutation(200) // 2,
            "y": rng.uniform(-0.9, 0.9, 200),
        }
    )
    data, row = build_dataset(frame, **roles), frame["t"].index_of(60)
    is_excluded = np.arange(200) == row
    if "group" in roles:
        is_excluded |= data.groups == data.groups[row]
    if "time" in roles:
        is_excluded |= data.time >= data.time[row]

    def compute_score(y):
        changed = attrs.evolve(data, y=y)
        _, features = kd.transform("text_features").learn_and_apply(changed, kd.Context())
        return features.column(features.index("note score 0"))[row]

    assert compute_score(np.where(is_excluded, -data.y, data.y)) == compute_score(data.y)
    assert compute_score(np.where(is_excluded, data.y, -data.y)) != compute_score(data.y)
    assert (sum(mask for _, mask in split_for_cross_fitting(data, rng)) == 1).all()


@pytest.mark.parametrize(
    ("words", "separator"),
    [(WORDS, " "), ([a + b for a in "山川森海空" for b in "春夏秋冬"], "")],
    ids=["spaced", "unspaced"],
)
def test_keyword_is_learned_from_unseen_sentences(words, separator):
    notes = make_sentences(800, np.random.default_rng(0), words, separator)
    frame = pl.DataFrame({"note": notes, "y": notes.str.contains(words[0])})
    fitted = kd.fit(kd.pipeline("text_features", "logistic"), frame[:600], target="y")
    assert (fitted.predict(frame[600:]) == frame["y"][600:]).mean() > 0.97


@pytest.mark.filterwarnings("ignore:.*(unseen|not seen)")
def test_unseen_spelling_of_dirty_category_is_recognized():
    titles = [f"{job} {word}" for job in ("engineer", "cashier") for word in WORDS] * 3
    frame = pl.DataFrame({"title": titles, "y": [9.0 * ("eng" in title) for title in titles]})
    clean = pl.DataFrame({"title": ["engineer kab", "cashier lot", None]})
    misspelled = pl.DataFrame({"title": ["Enginer kab", "cashiers lot", None]})
    expected, actual = (
        generate_features("text_features", frame, query)["title score 0"]
        for query in (clean, misspelled)
    )
    assert expected[0] > 0 > expected[1]
    assert expected[2] is actual[2] is None
    # A misspelled word keeps most character n-grams, which are half of the vector.
    assert (actual[:2] / expected[:2]).is_between(0.3, 0.7).all()


@pytest.mark.parametrize(
    "values",
    [[f"N{index % 100}" for index in range(400)], [f"region {word}" for word in WORDS] * 30],
    ids=["codes", "frequent categories"],
)
def test_clean_categories_get_no_text_features(values):
    assert generate_features("text_features", pl.DataFrame({"c": values, "y": 0.5})).is_empty()


def test_text_without_shared_terms_gets_statistics_only():
    frame = pl.DataFrame({"c": [chr(0x4E00 + index) for index in range(40)], "y": 0.5})
    assert generate_features("text_features", frame).shape == (40, 5)


def test_text_memory_does_not_scale_with_longest_document():
    notes = make_sentences(1_000, np.random.default_rng(0)).to_list()
    generate_features("text_features", pl.DataFrame({"note": notes[:50], "y": 0.5}))  # compile
    frame = pl.DataFrame({"note": [*notes, "kab lot " * 25_000], "y": 0.5})
    tracemalloc.start()
    try:
        generate_features("text_features", frame)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 50 * 2**20  # padding each row to the longest would take 800 MB


def test_product_is_found_among_noise_columns():
    values = np.random.default_rng(0).normal(size=(2_000, 40))
    frame = pl.DataFrame(values).with_columns(y=pl.col("column_17") * pl.col("column_31"))
    assert "column_17 * column_31" in generate_features("interaction_features", frame).columns


def test_noise_target_selects_few_interactions():
    frame = pl.DataFrame(np.random.default_rng(0).normal(size=(2_000, 10)))
    assert generate_features("interaction_features", frame.rename({"column_9": "y"})).width < 6


@pytest.mark.parametrize(("scale", "shift"), [(1e-200, 0), (1e200, 0), (3, 1e4)])
def test_interactions_are_invariant_to_units(scale, shift):
    frame = make_mixed_frame().select("a", "b", "y")
    expected = generate_features("interaction_features", frame)
    actual = generate_features(
        "interaction_features", frame.with_columns(pl.col("a", "y") * scale + shift)
    )
    assert actual.columns == expected.columns != []
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_interactions_of_out_of_range_values_are_finite():
    frame = make_mixed_frame().select("a", "b", "y")
    query = pl.DataFrame({"a": [-1e308, np.inf, -50], "b": [1e308, np.inf, 0]})
    assert np.isfinite(generate_features("interaction_features", frame, query).to_numpy()).all()


def test_cross_has_one_category_per_pair():
    frame = make_mixed_frame().select("left", "right", "y")
    actual = generate_features("interaction_features", frame)["left & right"]
    assert actual.str.slice(5).to_list() == [f"{left} & {right}" for left, right, _ in frame.rows()]


def test_category_counts_match_counter():
    values = [f"c{code}" for code in np.random.default_rng(0).integers(0, 50, 300)]
    actual = generate_features("interaction_features", pl.DataFrame({"c": values, "y": 0.5}))
    counts = Counter(values)
    np.testing.assert_allclose(actual["log count of c"].exp(), [counts[value] for value in values])
