"""Measures prediction intervals against MAPIE, and under drift, and the gain of calibration.

    PYTHONPATH=tests python -m benchmarks.intervals [coverage] [drift] [calibration] [--max-rows N]

It prints the tables of docs/uncertainty.md. `KODACHI_DATA` names the data directory.
"""

import argparse
import datetime as dt
import json
import logging
import warnings

import numpy as np
import polars as pl
from lightgbm import LGBMRegressor
from mapie.regression import ConformalizedQuantileRegressor

import kodachi as kd
from benchmarks.tables import find_data_directory, load_table

COVERAGE = 0.9
MIN_TABLE_ROWS = 1_000
# A small table is split several times, until its test rows add up to this.
MIN_TEST_ROWS = 1_800
CLASSIFICATION_TABLES = ("sonar", "soybean", "phoneme")


def predict_with_mapie(train, test, target):
    """Return conformalized quantile regression bounds, calibrated on a quarter of `train`."""
    frame = pl.concat([train, test]).drop(target)
    features = frame.with_columns(
        pl.selectors.temporal().to_physical(), pl.selectors.string().rank("dense") - 1
    ).cast(pl.Float64)
    categorical = [index for index, dtype in enumerate(frame.dtypes) if dtype == pl.String]
    x, y, fit_rows = features.to_numpy(), train[target].to_numpy(), 3 * train.height // 4
    estimator = LGBMRegressor(objective="quantile", alpha=0.5, verbose=-1, n_jobs=1)
    peer = ConformalizedQuantileRegressor(estimator, confidence_level=COVERAGE)
    peer.fit(x[:fit_rows], y[:fit_rows], fit_params={"categorical_feature": categorical})
    peer.conformalize(x[fit_rows : train.height], y[fit_rows:])
    return peer.predict_interval(x[train.height :])[1][:, :, 0]


def summarize_bounds(truth, bounds):
    """Return the coverage, the lowest coverage in a third of the widths, and the mean width."""
    is_covered, widths = (bounds[:, 0] <= truth) & (truth <= bounds[:, 1]), np.diff(bounds)[:, 0]
    thirds = np.array_split(is_covered[np.argsort(widths, kind="stable")], 3)
    return is_covered.mean(), min(third.mean() for third in thirds), widths.mean()


def measure_coverage(arguments):
    print("| table | training rows | coverage | worst third | width | MAPIE: coverage | width |")
    for entry in json.loads((find_data_directory() / "datasets.json").read_text()):
        is_selected = not arguments.tables or entry["name"] in arguments.tables
        if entry["task"] != "regression" or entry["rows"] <= MIN_TABLE_ROWS or not is_selected:
            continue
        results = []
        for seed in range(-(-MIN_TEST_ROWS // (entry["rows"] // 4))):
            table = load_table(entry["name"], seed)
            train, test = table.train[: arguments.max_rows], table.test
            model = kd.model("conformal", coverage=COVERAGE)
            fitted = kd.fit(model, train, table.target, task="regression")
            bounds = fitted.predict_interval(test).to_numpy()
            peer_bounds = predict_with_mapie(train, test, table.target)
            results.append(np.column_stack([test[table.target], bounds, peer_bounds]))
        truth, bounds, peer_bounds = np.split(np.concatenate(results), [1, 3], axis=1)
        coverage, worst_third, width = summarize_bounds(truth[:, 0], bounds)
        peer_coverage, _, peer_width = summarize_bounds(truth[:, 0], peer_bounds)
        print(
            f"| {entry['name']} | {train.height:,} | {coverage:.1%} | {worst_third:.1%} | "
            f"{width:.4g} | {peer_coverage:.1%} | {peer_width:.4g} |",
            flush=True,
        )


def measure_drift(arguments):
    frame = pl.read_parquet(find_data_directory() / "bike_sharing.parquet")
    model = kd.pipeline("datetime_features", "boosting")
    print("| forecast from | days | model | RMSE | coverage | width |")
    for start in (dt.datetime(2012, month, 1) for month in (4, 7, 10)):
        study = kd.Study(frame.filter(pl.col("date") < start), "cnt", time="date")
        final = study.finalize(model, coverage=COVERAGE)
        for name, fitted in {"final.fitted": final.fitted, "final.refit()": final.refit()}.items():
            for days in (7, 90):
                end = start + dt.timedelta(days)
                future = frame.filter(pl.col("date").is_between(start, end, closed="left"))
                coverage, _, width = summarize_bounds(
                    future["cnt"].to_numpy(), fitted.predict_interval(future).to_numpy()
                )
                rmse = kd.score("rmse", future["cnt"], fitted.predict(future))
                print(
                    f"| {start:%Y-%m-%d} | {days} | `{name}` | {rmse:.0f} | {coverage:.1%} | "
                    f"{width:.0f} |"
                )


def measure_calibration(arguments):
    print("| table | model | method | log loss | calibrated | standard error of the change |")
    for name in CLASSIFICATION_TABLES:
        table = load_table(name)
        for model in ("logistic", "knn", "forest", "boosting"):
            fitted = kd.fit(kd.model("calibrated", model=model), table.train, table.target)
            inner = kd.Fitted(fitted.predictor.predictor, fitted.schema, model)
            codes = fitted.schema.target.encode(table.test[table.target])
            before, after = (
                -np.log(each.outputs(table.test)[np.arange(len(codes)), codes].clip(1e-15))
                for each in (inner, fitted)
            )
            print(
                f"| {name} | {model} | {fitted.predictor.method} | {before.mean():.4f} | "
                f"{after.mean():.4f} | {(after - before).std() / np.sqrt(len(codes)):.4f} |"
            )


MEASUREMENTS = {
    "coverage": measure_coverage,
    "drift": measure_drift,
    "calibration": measure_calibration,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", nargs="*", choices=list(MEASUREMENTS))
    parser.add_argument("--max-rows", type=int, default=6_000, help="training rows per table")
    parser.add_argument("--tables", nargs="*", help="the tables of `coverage`; default: all")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # unseen categories
    logging.disable(logging.INFO)  # MAPIE reports each crossing of its quantiles
    for name in arguments.measurements or MEASUREMENTS:
        MEASUREMENTS[name](arguments)
