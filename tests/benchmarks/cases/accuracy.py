"""Test loss and CPU time of `auto` and the default comparison, against stored reference results.

docs/accuracy.csv holds the results and the references. This measures and updates some of its rows:

    KODACHI_THREADS=1 PYTHONPATH=tests python -m benchmarks.cases.accuracy auto fast adult iris
"""

import argparse
import functools
import json
import time
import warnings
from pathlib import Path

import numpy as np
import polars as pl

import kodachi as kd
from benchmarks.harness import Case, Contender
from benchmarks.tables import find_data_directory, load_table

RESULTS_PATH = Path(__file__).parents[3] / "docs" / "accuracy.csv"
KEY_COLUMNS = ["table", "system", "preset"]
PRESETS = ["fast", "default", "best"]
WARM_UP_TABLES = ["penguins", "hitters", "ucla_admissions"]


def fit_auto(table, preset):
    return kd.fit(kd.model("auto", preset=preset), table.train, table.target, task=table.task)


def fit_comparison_winner(table, preset):
    board = kd.Study(table.train, table.target, task=table.task).compare(preset=preset)
    return kd.fit(board.best(), table.train, table.target, task=table.task)


SYSTEMS = {"auto": fit_auto, "compare": fit_comparison_winner}


@functools.cache
def load_kernels():
    for name in WARM_UP_TABLES:
        fit_auto(load_table(name), "default")


def measure_table(name, system, preset):
    """Return one row of the results."""
    load_kernels()
    table, start_time = load_table(name), time.process_time()
    fitted = SYSTEMS[system](table, preset)
    seconds = time.process_time() - start_time
    loss = float(f"{table.score_fitted(fitted):.5g}")
    print(f"    {name:<24}{system:<8}{preset:<8}{loss:>12g}{seconds:8.1f} CPU s", flush=True)
    return dict(zip(KEY_COLUMNS, (name, system, preset), strict=True)) | {
        "loss": loss,
        "cpu_seconds": round(seconds, 2),
    }


def save_row(path, row):
    """Add `row` to the CSV file, in place of any row with the same key."""
    frames = [pl.read_csv(path)] if path.exists() else []
    rows = pl.concat([*frames, pl.DataFrame([row])], how="vertical_relaxed")
    rows.unique(KEY_COLUMNS, keep="last").sort(KEY_COLUMNS).write_csv(path)


def build_mean_contender(system, preset, reference_system, reference_preset):
    """The contender's `loss` is the geometric mean of our loss over the reference's."""
    find_data_directory()  # skips the case if the data is absent
    references = pl.read_csv(RESULTS_PATH).filter(system=reference_system, preset=reference_preset)

    @functools.cache  # the harness runs ours twice, first to warm up
    def compute_mean():
        ratios = [
            measure_table(name, system, preset)["loss"] / loss
            for name, loss in references.select("table", "loss").iter_rows()
        ]
        return np.exp(np.mean(np.log(ratios)))

    return {"kodachi": Contender(compute_mean, float)}


def list_cases():
    for system in SYSTEMS:
        for preset, reference in (
            ("fast", ("kodachi 0.1", "default")),
            ("default", ("kodachi 0.1", "default")),
            ("default", ("autogluon", "medium_quality")),
            ("best", ("autogluon", "best_quality_v150")),
        ):
            name = f"{system}, {preset}: loss over {' '.join(reference)}"
            build = functools.partial(build_mean_contender, system, preset, *reference)
            yield Case(name, build, long=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("preset", choices=PRESETS)
    parser.add_argument("tables", nargs="*", help="by default, all in datasets.json")
    parser.add_argument("--save", type=Path, default=RESULTS_PATH, help="the CSV file to update")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    listing = json.loads((find_data_directory() / "datasets.json").read_text())
    for name in options.tables or [entry["name"] for entry in listing]:
        save_row(options.save, measure_table(name, options.system, options.preset))


if __name__ == "__main__":
    main()
