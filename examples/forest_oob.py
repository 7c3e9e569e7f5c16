"""A forest's out-of-bag error as it gains trees: an estimate for which no row is held out."""

from pathlib import Path

import polars as pl

import kodachi as kd
from kodachi_bagging import RandomForest

penguins = kd.read(Path(__file__).parent / "data" / "penguins.csv").drop_nulls("sex")

final = kd.Study(penguins, target="sex", cv=None).finalize(RandomForest(n_estimators=500))

curve = final.fitted.predictor.oob.curve
print(curve.filter(pl.col("n_estimators").is_in([1, 2, 5, 10, 20, 50, 100, 200, 500])))
print(final)
