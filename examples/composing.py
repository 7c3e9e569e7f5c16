"""Builds one model out of several plugins and a function of our own, and compares it fairly."""

from pathlib import Path

import kodachi as kd

penguins = kd.read(Path(__file__).parent / "data" / "penguins.csv").drop_nulls("sex")


@kd.impurity("classification")
def tsallis(shares, q=1.5):
    total = 0.0
    for share in shares:
        total += share**q
    return (1.0 - total) / (q - 1.0)


tree = kd.model("tree", impurity=tsallis(q=1.2), splitter="random", min_samples_leaf=2)
composed = kd.pipeline("impute", kd.model("bagging", base=tree, n_estimators=50))

study = kd.Study(penguins, target="sex")
board = study.compare([composed, tree, "forest", "logistic"], metric=["roc_auc", "accuracy"])
print(board, end="\n\n")
print(study.finalize(board.best(simplest=True)))
