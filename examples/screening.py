"""Screens for a condition that 1 in 1,000 has. An accuracy of 99.9% is the baseline."""

import numpy as np
import polars as pl

import kodachi as kd

ROWS = 100_000

rng = np.random.default_rng(0)
is_ill = np.arange(ROWS) % 1000 == 0
markers = {f"marker_{n}": rng.standard_normal(ROWS) + 1.4 * is_ill for n in range(1, 5)}
study = kd.Study(pl.DataFrame(markers | {"ill": is_ill}), target="ill")

# Accuracy cannot separate the model from the baseline, whose recall is 0. Average precision can.
board = study.compare(["logistic"], metric=["average_precision", "accuracy", "recall"])
print(board, end="\n\n")

# 95% confidence in the recall on new rows needs a lower threshold than the point estimate.
print(board.threshold(kd.RecallAtLeast(0.9, confidence=None)), end="\n\n")
print(study.finalize(board.best(), threshold=kd.RecallAtLeast(0.9, confidence=0.95)))
