"""Measures the coverage of a study's confidence intervals and of its recall rule.

    PYTHONPATH=tests python -m benchmarks.coverage [intervals] [recall] [ties] [--trials N]

It prints the tables of docs/choosing.md. Every draw is seeded. A true score is the score on so many
fresh rows that its own error does not count.
"""

import argparse

import attrs
import numpy as np
import polars as pl
from scipy.signal import lfilter
from scipy.special import expit

import kodachi as kd
from kodachi.errors import capture_warnings
from kodachi.model_selection.confidence_intervals import compute_confidence_interval
from kodachi.protocols import Outcomes, Rows
from kodachi.scoring import score_outcomes

POPULATION = 1_000_000
METRICS = ("accuracy", "recall", "roc_auc", "log_loss", "rmse")


@attrs.frozen
class Scenario:
    """Test rows for a fixed model. With groups or time, a third of the noise is shared."""

    rows: int
    prevalence: float = 0.5
    group_size: int | None = None
    autocorrelation: float | None = None
    """The correlation of the shared noise from one row to the next."""
    weighted: bool = False
    log_normal: bool = False

    def draw(self, rng, needs, n_rows):
        noise = self._draw_noise(rng, n_rows)
        weights = rng.lognormal(0, 0.7, n_rows) if self.weighted else None
        if needs == "values":
            if self.log_normal:
                return Outcomes(np.exp(noise), np.full(n_rows, np.exp(0.5)), weights)
            return Outcomes(noise, np.zeros(n_rows), weights)
        truth = (rng.random(n_rows) < self.prevalence).astype(np.int32)
        log_odds = 1.8 * (truth - 0.5) * 1.8 + 1.8 * noise * np.where(truth, 1, -1)
        if needs == "labels":
            return Outcomes(truth, (log_odds > 0).astype(np.int32), weights, 2, 1)
        probabilities = expit(log_odds + np.log(self.prevalence / (1 - self.prevalence)))
        return Outcomes(truth, np.column_stack([1 - probabilities, probabilities]), weights, 2, 1)

    def build_rows(self):
        numbers = np.arange(self.rows)
        groups = numbers // self.group_size if self.group_size else None
        return Rows(self.rows, None, groups, numbers if self.autocorrelation else None)

    def _draw_noise(self, rng, n_rows):
        independent, shared = rng.standard_normal((2, n_rows))
        if self.group_size:
            shared = shared[np.arange(n_rows) // self.group_size]
        elif self.autocorrelation:
            scale = np.sqrt(1 - self.autocorrelation**2)
            shared[0] /= scale
            shared = lfilter([scale], [1, -self.autocorrelation], shared)
        return np.sqrt(2 / 3) * independent + np.sqrt(1 / 3) * shared


SCENARIOS = {
    "60 rows, balanced": Scenario(60),
    "500 rows, about 50 positives": Scenario(500, 0.1),
    "1,500 rows, about 15 positives": Scenario(1500, 0.01),
    "200 rows, weighted": Scenario(200, weighted=True),
    "200 rows, log-normal target": Scenario(200, log_normal=True),
    "200 rows in 40 groups": Scenario(200, group_size=5),
    "500 rows in 10 groups": Scenario(500, group_size=50),
    "1,000 rows in time": Scenario(1000, autocorrelation=0.9),
}


def measure_interval_coverage(scenario, name, trials):
    """Return the fraction of intervals that contain the true score, and their count."""
    metric, rng = kd.registry().metrics.make(name), np.random.default_rng(0)
    true_score = metric.score(scenario.draw(rng, metric.needs, POPULATION))
    covered = []
    for trial in range(trials):
        outcomes = scenario.draw(rng, metric.needs, scenario.rows)
        if np.isfinite(value := score_outcomes(metric, outcomes, None)):
            low, high, *_ = compute_confidence_interval(
                metric, outcomes, value, scenario.build_rows(), kd.Context(trial)
            )
            if low is not None:
                covered.append(low <= true_score <= high)
    return np.mean(covered), len(covered)


def generate_screening_table(rng, positives, negatives):
    """Positives are shifted in three of six columns, and spread more widely in a fourth."""
    y = np.arange(positives + negatives) < positives
    x = rng.standard_normal((6, len(y)))
    x[:3] += y
    x[3] *= 1 + y
    return pl.DataFrame({f"x{index}": column for index, column in enumerate(x)} | {"y": y})


def measure_recall_guarantee(model, positives, negatives, trials):
    """How often the refitted model has a true recall of 0.9: by the rule, and just meeting it.

    The counts are those of the training rows.
    """
    rng = np.random.default_rng(0)
    fresh = generate_screening_table(rng, 10_000, 0)
    is_met = []
    for trial in range(trials):
        frame = generate_screening_table(rng, positives * 5 // 4, negatives * 5 // 4)
        study = kd.Study(frame, "y", seed=trial)
        board = study.compare([model], "log_loss")
        final = study.finalize(model, threshold=kd.RecallAtLeast(0.9), metric="accuracy")
        bare = board.threshold(kd.RecallAtLeast(0.9, confidence=None), model)
        probabilities = final.fitted.outputs(fresh)[:, 1]
        is_met.append(
            [
                np.mean(probabilities >= threshold.value) >= 0.9
                for threshold in (final.threshold, bare)
            ]
        )
    return np.mean(is_met, axis=0)


@attrs.frozen
class SingleColumnRegression:
    """Least squares on one column, so that candidates can be made exactly as good as each other."""

    tasks = ("regression",)
    column: int

    def fit(self, data, context):
        return LinePredictor(self.column, np.polyfit(data.features.column(self.column), data.y, 1))


@attrs.frozen
class LinePredictor:
    column: int
    coefficients: np.ndarray

    def predict(self, features, context):
        return np.polyval(self.coefficients, features.column(self.column))[:, np.newaxis]


def measure_tie_rate(n_models, trials, **procedure):
    """Return how often the leaderboard marks all of several equally good models as tied."""
    rng = np.random.default_rng(0)
    all_tied = []
    for trial in range(trials):
        signal = rng.standard_normal(500)
        columns = {f"x{index}": signal + rng.standard_normal(500) for index in range(n_models)}
        frame = pl.DataFrame(columns | {"y": signal + rng.standard_normal(500)})
        board = kd.Study(frame, "y", seed=trial, **procedure).compare(
            [SingleColumnRegression(index) for index in range(n_models)], "mse"
        )
        all_tied.append(board.table.filter(pl.col("model") != "baseline")["tied"].all())
    return np.mean(all_tied)


def print_table(heading, rows):
    print("| " + " | ".join(heading) + " |\n" + "|---" * len(heading) + "|")
    for row in rows:
        cells = [cell if isinstance(cell, str) else f"{100 * cell:.1f}" for cell in row]
        print("| " + " | ".join(cells) + " |", flush=True)
    print()


def print_interval_table(trials):
    def compute_cell(scenario, name):
        if scenario.prevalence != 0.5 if name == "rmse" else scenario.log_normal:
            return ""
        return measure_interval_coverage(scenario, name, trials)[0]

    rows = (
        [name, *(compute_cell(s, metric) for metric in METRICS)] for name, s in SCENARIOS.items()
    )
    print_table(["test rows", *METRICS], rows)


def print_recall_table(trials):
    models = [
        "logistic",
        "tree(min_samples_leaf=20)",
        "knn(n_neighbors=45)",
        "forest(n_estimators=20, min_samples_leaf=5)",
        "boosting(n_estimators=50)",
    ]
    sizes = [(32, 800), (200, 400)]

    def format_cells(model):
        rates = (measure_recall_guarantee(model, *size, trials) for size in sizes)
        return [f"{100 * by_rule:.1f} ({100 * bare:.0f})" for by_rule, bare in rates]

    heading = [f"{positives} positives, {negatives:,} negatives" for positives, negatives in sizes]
    print_table(["model", *heading], ([f"`{model}`", *format_cells(model)] for model in models))


def print_tie_table(trials):
    procedures = {
        "10 folds": {},
        "3 folds": {"cv": 3},
        "3 × 10 folds": {"cv": "repeated"},
        "validation split": {"validation": 0.1},
    }
    counts = (2, 5, 20)
    rows = (
        [name, *(measure_tie_rate(count, trials, **params) for count in counts)]
        for name, params in procedures.items()
    )
    print_table(["procedure", *(f"{count} models" for count in counts)], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    tables = {
        "intervals": print_interval_table,
        "recall": print_recall_table,
        "ties": print_tie_table,
    }
    parser.add_argument("tables", nargs="*", default=list(tables))
    parser.add_argument("--trials", type=int, default=200)
    arguments = parser.parse_args()
    with capture_warnings():
        for name in arguments.tables:
            tables[name](arguments.trials)
