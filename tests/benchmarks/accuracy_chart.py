"""Draws test loss against CPU time from docs/accuracy.csv, on the tables with AutoGluon results.

With --measure-peers, it first adds default LightGBM and CatBoost on one thread to that file.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from benchmarks.cases.accuracy import RESULTS_PATH, save_row
from benchmarks.external_peers import ExternalPeer, prepare_catboost
from benchmarks.tables import load_table

OUR_COLOR, PEER_COLOR = "#1f6fb2", "#777777"
REFERENCE = "AutoGluon"
# By system and preset: the label, the marker and the color.
STYLES = {
    ("auto", "fast"): ("kodachi fast", "v", OUR_COLOR),
    ("auto", "default"): ("kodachi default", "o", OUR_COLOR),
    ("auto", "best"): ("kodachi best", "^", OUR_COLOR),
    ("autogluon", "medium_quality"): (REFERENCE, "D", "#b5482f"),
    ("catboost", "default"): ("CatBoost", "s", PEER_COLOR),
    ("lightgbm", "default"): ("LightGBM", "x", PEER_COLOR),
}


def fit_peers(table):
    """Yield each peer's name, test loss and CPU seconds. Text columns are passed as categories."""
    import lightgbm

    matrix, y = table.build_train_matrix(), table.train_y
    categorical_indices = [table.features.index(name) for name in table.categories]
    kind = lightgbm.LGBMRegressor if table.task == "regression" else lightgbm.LGBMClassifier
    start_time = time.process_time()
    model = kind(n_jobs=1, verbose=-1).fit(matrix, y, categorical_feature=categorical_indices)
    seconds = time.process_time() - start_time
    yield "lightgbm", table.score_peer(model), seconds
    peer = ExternalPeer(prepare_catboost, matrix, y, table.task, categorical_indices, 1).run()
    yield "catboost", table.score_outputs(peer.predict(table.build_test_matrix())), peer.cpu_seconds


def measure_peers(table_names):
    for name in table_names:
        for system, loss, seconds in fit_peers(load_table(name)):
            row = {"table": name, "system": system, "preset": "default"}
            measured = {"loss": float(f"{loss:.5g}"), "cpu_seconds": round(seconds, 2)}
            save_row(RESULTS_PATH, row | measured)


def draw_chart(results, reference):
    figure = Figure(figsize=(10, 4.2), dpi=110, layout="constrained")
    means, by_table = figure.subplots(1, 2, width_ratios=[1, 1.1])
    for (system, preset), (label, marker, color) in STYLES.items():
        rows = reference.join(
            results.filter(system=system, preset=preset),
            on="table",
            suffix="_system",
            maintain_order="left",
        )
        if rows.height < reference.height:
            raise SystemExit(f"{label} lacks results for some of {reference['table'].to_list()}.")
        ratios = (rows["loss_system"] / rows["loss"]).to_numpy()
        point = [np.exp(np.log(x).mean()) for x in (rows["cpu_seconds_system"].to_numpy(), ratios)]
        means.plot(*point, marker, color=color)
        offset = (0, -15) if preset == "best" else (0, 7)  # `best` is next to `default`
        means.annotate(label, point, xytext=offset, textcoords="offset points", ha="center")
        if label == REFERENCE:
            by_table.axvline(1, color=color, linewidth=1, label=label)
        else:
            by_table.plot(ratios, rows["table"], marker, color=color, fillstyle="none", label=label)
    means.set(xscale="log", xlabel="CPU seconds", ylabel=f"test loss over {REFERENCE}'s")
    means.set_title(f"Geometric mean of {reference.height} tables")
    means.margins(0.15)
    by_table.set(xscale="log", xlabel=f"test loss over {REFERENCE}'s", title="Each table")
    by_table.set_xticks([0.25, 0.5, 1, 2, 4, 8], ["0.25", "0.5", "1", "2", "4", "8"])
    by_table.minorticks_off()
    by_table.legend(fontsize=8, frameon=False)
    for axes in (means, by_table):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", type=Path, help="the image to write")
    parser.add_argument("--measure-peers", action="store_true")
    options = parser.parse_args()
    reference = pl.read_csv(RESULTS_PATH).filter(system="autogluon", preset="medium_quality")
    if options.measure_peers:
        measure_peers(reference["table"])
    figure = draw_chart(pl.read_csv(RESULTS_PATH), reference)
    figure.savefig(options.chart, metadata={"Software": None})


if __name__ == "__main__":
    main()
