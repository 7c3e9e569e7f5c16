"""Draws the chart of speed ratios from the results file."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import read_results

# The main case for each kind of work, and some of the worst.
CHARTED = {
    "trees: tree fit, 100k × 28": "tree fit, 100k × 28",
    "trees: tree fit, adult": "tree fit, adult",
    "trees: forest fit, 100k × 28, 20 trees": "forest fit, 100k × 28",
    "trees: forest fit, adult, 30 trees": "forest fit, adult",
    "trees: forest fit, mnist_5k, 30 trees": "forest fit, mnist_5k",
    "boosting: fit, 1M × 28": "boosting fit, 1M × 28",
    "boosting: predict, 100k rows": "boosting predict, 100k rows",
    "boosting: predict_row": "boosting predict, one row",
    "knn: 100k × 28": "kNN, 100k × 28",
    "knn: 10k × 3": "kNN, 10k × 3",
    "linear: glm fit, poisson, 1M × 28": "Poisson GLM fit, 1M × 28",
    "linear: linear predict, 100k, mostly categories": "linear predict, 100k rows of text",
    "shipping: explain 5k × 28": "explaining 5k rows",
    "shipping: explain 1 row of 28 columns": "explaining one row",
    "metrics: roc_auc, 1M rows": "ROC AUC, 1M rows",
    "comparison: comparison, 10k × 28": "comparison of five models, 10k × 28",
    "reading: 100 MB CSV, floats": "reading a 100 MB CSV",
}
FASTER, SLOWER = "#2f7d4f", "#b5482f"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the CSV file that --save wrote")
    parser.add_argument("chart", type=Path, help="the image to write")
    options = parser.parse_args()
    draw_chart(read_results(options.results)).savefig(options.chart, metadata={"Software": None})


def draw_chart(rows):
    bars = [
        min(
            (float(row["ratio"]), label, row["peer"])
            for row in rows
            if f"{row['area']}: {row['case']}" == case
        )
        for case, label in CHARTED.items()
    ]
    figure = Figure(figsize=(8, 5), dpi=110, layout="constrained")
    axes = figure.add_subplot(xscale="log", xlim=(0.1, 150))
    for index, (ratio, _, peer) in enumerate(sorted(bars)):
        axes.barh(index, ratio - 1, left=1, color=FASTER if ratio >= 1 else SLOWER)
        axes.text(max(ratio, 1) * 1.05, index, f"{ratio:.1f}× {peer}", va="center", fontsize=9)
    axes.set_yticks(range(len(bars)), [label for _, label, _ in sorted(bars)], fontsize=9)
    axes.set_xticks([0.125, 0.25, 0.5, 1, 2, 5, 10, 25], ["⅛", "¼", "½", "1", "2", "5", "10", "25"])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("the fastest peer's time over kodachi's, on 2 cores of a Zen 3 EPYC")
    axes.spines[["top", "right", "left"]].set_visible(False)
    return figure


if __name__ == "__main__":
    main()
