"""Boosting at several learning rates: a lower one needs more rounds, and overfits later."""

from pathlib import Path

import kodachi as kd
from kodachi_boosting import GradientBoosting

penguins = kd.read(Path(__file__).parent / "data" / "penguins.csv").drop_nulls("body_mass_g")

study = kd.Study(penguins, target="body_mass_g")
models = kd.grid(
    GradientBoosting(max_depth=2), learning_rate=[1.0, 0.1, 0.01], n_estimators=[10, 100, 1000]
)
board = study.compare(models, metric="rmse")
print(board, end="\n\n")
print(study.finalize(board.best(simplest=True)))
