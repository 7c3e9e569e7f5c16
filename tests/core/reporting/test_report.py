import datetime as dt
import shutil
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import kodachi as kd
from kodachi.protocols import Outcomes
from kodachi.reporting import format_verdict
from kodachi.reporting.binning import compute_actual_and_expected

MARKUP_NAMES = ["<b>x</b>", "[red]", "$a$", "年齢"]


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(html)
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


def render_report(final, tmp_path):
    final.report(tmp_path / "report.html")
    return ParsedPage((tmp_path / "report.html").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def markup_frame():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 600))
    labels = np.where(x.sum(axis=0) + rng.normal(size=600) > 0, "_<script>", "<i>no")
    return pl.DataFrame({**dict(zip(MARKUP_NAMES, x, strict=True)), "</title><u>\x1b": labels})


def test_report_is_self_contained_and_escapes_text(markup_frame, tmp_path):
    study = kd.Study(markup_frame, markup_frame.columns[-1], cv=3)
    board = study.compare(["tree(min_samples_leaf=40)"])
    final = study.finalize(threshold=kd.RecallAtLeast(0.8))
    page = render_report(final, tmp_path)
    assert set(MARKUP_NAMES) | {"_<script>"} <= set(page.texts)
    assert all(link.startswith(("#", "data:")) for link in page.links)
    titles = [
        "clearly better",
        "tree(min_samples_leaf=40)",
        "Thresholds",
        "Test scores",
        "Confusion",
    ]
    titles += ["ROC curve", "Precision and recall", "Calibration", "Permutation importance"]
    titles += ["Dependence on"]
    offsets = [page.text.index(title) for title in titles]
    assert offsets == sorted(offsets)
    for html in (
        page,
        *(ParsedPage(result._repr_html_()) for result in (board, final, final.fitted)),
    ):
        assert not html.tags & {"script", "i", "u"}
        assert "\x1b" not in html.text


@pytest.mark.parametrize("model", ["forest(n_estimators=20)", "boosting"])
def test_report_shows_learning_curve_and_residuals(model, tmp_path):
    rng = np.random.default_rng(0)
    level = rng.integers(0, 50, 300)
    frame = pl.DataFrame(
        {
            "day": [dt.date(2024, 1, 1) + dt.timedelta(int(days)) for days in level],
            "wait": [dt.timedelta(hours=int(hours)) for hours in level[::-1]],
            "kind": (level % 3).astype(str),
            "y": level + level[::-1] + 20.0 * (level % 3),
        }
    )
    text = render_report(kd.Study(frame, "y", cv=None).finalize(model), tmp_path).text
    for title in ("Learning curve", "Residuals", "Dependence on day", "Dependence on wait"):
        assert title in text


def test_report_shows_test_set_reuse_and_reason(penguins, tmp_path):
    study = kd.Study(penguins, "species", cv=None)
    study.finalize("tree(max_depth=1)")
    final = study.finalize("tree(max_depth=2)", reopen="the first was too shallow")
    assert not format_verdict(final).is_conclusive
    text = render_report(final, tmp_path).text
    assert "evaluated 2 times" in text
    assert "the first was too shallow" in text


def test_verdict_reports_model_no_better_than_baseline(markup_frame):
    shuffled = markup_frame.with_columns(y=pl.last().shuffle(0)).drop(markup_frame.columns[-1])
    final = kd.Study(shuffled, "y", cv=None).finalize("tree")
    assert "no better than the baseline" in format_verdict(final).headline


def test_verdict_reports_undefined_baseline_score(penguins):
    frame = penguins.with_columns(pl.col("species") == "Adelie")
    final = kd.Study(frame, "species", cv=None).finalize("logistic", metric="precision")
    assert format_verdict(final).headline.startswith("The baseline's precision for species")


def test_verdict_does_not_round_to_100_percent():
    frame = pl.DataFrame({"x": np.arange(25_000) % 7, "y": np.arange(25_000) < 5})
    final = kd.Study(frame, "y", cv=None).finalize("baseline", metric="accuracy")
    assert "correct on 99.98% of the rows" in format_verdict(final).metric_summary


def test_report_tolerates_deleted_fold_results(markup_frame, tmp_path):
    study = kd.Study(markup_frame, markup_frame.columns[-1], cv=2, folder=tmp_path / "run")
    study.compare(["baseline"])
    study.finalize(threshold=0.4)
    shutil.rmtree(tmp_path / "run" / "fits")
    assert (
        "Threshold 0.4"
        in render_report(kd.Study.open(tmp_path / "run", markup_frame).final, tmp_path).text
    )


def test_plot_draws_curve_and_saves_by_suffix(tmp_path):
    truth, scores = pl.Series([1, 0, 1, 0]), pl.Series([0.5, 0.5, 0.9, 0.1])
    plot = kd.plots.roc(truth, scores)
    assert plot.figure.axes[0].lines[0].get_xydata().tolist() == [
        [0, 0],
        [0, 0.5],
        [0.5, 1],
        [1, 1],
    ]
    plot.save(tmp_path / "roc.png")
    assert (tmp_path / "roc.png").read_bytes().startswith(b"\x89PNG")


def test_partial_dependence_plot_selects_classes_by_range():
    flat = {f"P({n})": [0.05, 0.05] for n in range(9)}
    plot = kd.plots.partial_dependence(pl.DataFrame({"x": [0, 1], **flat, "P(z)": [0.1, 0.5]}))
    assert {"P(z)", "classes with the largest range"} <= set(ParsedPage(plot.svg).texts)


def test_calibration_plot_uses_top_label_for_multiclass():
    probabilities = pl.DataFrame({"a": [0.8] * 4, "b": [0.1] * 4, "c": [0.1] * 4})
    plot = kd.plots.calibration(pl.Series(["a", "a", "b", "c"]), probabilities)
    assert plot.figure.axes[0].lines[0].get_xydata().tolist() == [[0.8, 0.5]]


def test_plot_rejects_wrong_prediction_type(penguins):
    final = kd.Study(penguins, "species", cv=None).finalize("baseline", metric="accuracy")
    for plot, outcomes in (kd.plots.roc, final.decisions), (kd.plots.residuals, final.outcomes):
        with pytest.raises(kd.KodachiError, match="This plot requires outcomes with predicted"):
            plot(outcomes)


@pytest.fixture(scope="module")
def policies():
    rng = np.random.default_rng(0)
    age, years = rng.uniform(18, 80, 1_500), rng.uniform(0.2, 2, 1_500)
    region = rng.choice(["<u>north", "south"], 1_500)
    claims = rng.poisson(years * np.exp(1 - age / 50 + (region == "south")))
    columns = {"age": age, "region": region, "<i>years": years, "claims": claims}
    return pl.DataFrame(
        {**columns, "<s>w": rng.uniform(1, 2, 1_500), "agent": np.arange(1_500) % 2}
    )


def test_report_shows_roles_subgroups_and_intervals(policies, tmp_path):
    roles = {"exposure": "<i>years", "weight": "<s>w", "ignore": "agent"}
    study = kd.Study(policies, "claims", cv=3, source="<script>.csv", **roles)
    study.compare(["glm"], metric="mae")
    final = study.finalize(coverage=0.8)
    page = render_report(final, tmp_path)
    assert not page.tags & {"script", "i", "u", "s"}
    assert "Data <script>.csv Target claims Weight <s>w Exposure <i>years" in page.text
    for text in (
        "Lift",
        "By age",
        "Interval coverage",
        "their 80% prediction",
        "how much worse mae",
    ):
        assert text in page.text
    assert "<u>north" in page.text.partition("Subgroups")[2]
    with pytest.raises(kd.KodachiError, match="'agent'"):
        final.report(tmp_path / "other.html", by="agnet")


def test_score_subgroups_matches_test_predictions(policies):
    final = kd.Study(policies, "claims", ignore="agent", cv=None).finalize("linear", metric="mae")
    errors = np.abs(final.outcomes.truth - final.outcomes.predicted)
    agents = final.load_test_column("agent").to_numpy()
    expected = [(a, np.sum(agents == a), pytest.approx(errors[agents == a].mean())) for a in (0, 1)]
    assert final.score_subgroups("agent").select("agent", "rows", "value").rows() == expected


def test_lift_plot_shows_rates_in_bins_of_equal_exposure():
    exposure = np.array([1.0, 1, 2, 0.5, 1.5])
    rates, claims = np.array([0.1, 0.2, 0.3, 0.4, 0.6]), np.array([0.0, 1, 0, 1, 2])
    axes = kd.plots.lift(Outcomes(claims, rates * exposure), exposure).figure.axes[0]
    assert [bar.get_height() for bar in axes.patches] == pytest.approx([0.5, 0, 1.5])
    assert axes.lines[0].get_ydata() == pytest.approx([0.15, 0.3, 0.55])


@pytest.mark.parametrize("values", [[2, 1, None, 2], ["b", "a", None, "b"], [2, 1, np.nan, 2]])
def test_actual_and_expected_are_weighted_means_by_value(values):
    probabilities = np.array([[0.5, 0.5], [0.8, 0.2], [0, 1], [0.1, 0.9]])
    outcomes = Outcomes(np.int32([1, 0, 1, 0]), probabilities, np.array([3.0, 1, 1, 1]), 2, 1)
    table = compute_actual_and_expected(pl.Series(values, strict=False), outcomes, None)
    assert table["value"].to_list() == [values[1], values[0]]
    expected = [[0, 0.2, 1, 0.2], [0.75, 0.6, 4, np.hypot(3 * 0.5, 0.9) / 4]]
    np.testing.assert_allclose(table.drop("value").to_numpy(), expected)


def test_interval_coverage_plot_separates_widths():
    upper = np.repeat([1.0, 2, 3], 10)
    bounds = pl.DataFrame({"lower": np.zeros(30), "upper": upper})
    plot = kd.plots.interval_coverage(Outcomes(np.tile([1.0, 3], 15), upper), bounds, 0.9)
    assert plot.figure.axes[0].lines[0].get_xydata().tolist() == [[1, 0.5], [2, 0.5], [3, 1]]


def test_leaderboard_plot_marks_stopped_rows_and_fits_its_label():
    table = {"model": ["W" * 20, "b"], "mean": [1.0, 2], "std_error": [0.1, None]}
    table = pl.DataFrame({**table, "stopped_after": [None, 1]})
    board = SimpleNamespace(table=table, metric="balanced_accuracy", better="higher")
    plot = kd.plots.leaderboard(board)
    assert "stopped early" in ParsedPage(plot.svg).texts
    plot.figure.draw_without_rendering()
    extent = plot.figure.axes[0].xaxis.label.get_window_extent()
    assert 0 <= extent.x0 < extent.x1 <= plot.figure.bbox.x1


@pytest.mark.parametrize(("period", "expected_rows"), [(2, 8_000), (20, 10_000), (100, 12_000)])
def test_report_refits_on_a_sample_with_enough_rare_rows(period, expected_rows, tmp_path):
    row_counts = []

    class Recorder:
        tasks = ("classification",)

        def fit(self, data, context):
            row_counts.append(data.n_rows)
            return kd.model("baseline").fit(data, context)

    frame = pl.DataFrame({"x": np.zeros(20_000), "y": np.arange(20_000) % period == 0})
    final = kd.Study(frame, "y", cv=None, detect=False).finalize(Recorder(), metric="accuracy")
    render_report(final, tmp_path)
    assert row_counts == [16_000, expected_rows]
