"""Selection bias: the best of many useless models leads the leaderboard, then tests at chance."""

import numpy as np
import polars as pl

import kodachi as kd

ROWS = 2_100

# The target is a coin toss, so nothing can predict it.
rng = np.random.default_rng(0)
noise = {f"x{n}": rng.standard_normal(ROWS) for n in range(20)}
frame = pl.DataFrame(noise | {"heads": rng.permutation(ROWS) % 2 == 0})

# A small training set makes selection bias large; a large test set measures it precisely.
study = kd.Study(frame, target="heads", test=0.95, cv=5)
trees = kd.grid(
    kd.model("tree", splitter="random"), max_depth=range(1, 11), max_features=range(1, 11)
)
board = study.compare(trees, metric="accuracy")
print(board.table.select("model", "mean", "std_error", "tied").head(3), *board.notes, sep="\n")
print()
print(study.finalize(board.best()))
