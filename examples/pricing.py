"""Prices motor policies: claim counts per policy year, on generated data."""

import numpy as np
import polars as pl

import kodachi as kd

rng, n_rows = np.random.default_rng(0), 10_000
age, years = rng.integers(18, 80, n_rows), rng.uniform(0.1, 1, n_rows)
area = rng.choice(["city", "rural", "town"], n_rows)
claims = rng.poisson(years * 0.9 * 0.98**age * np.where(area == "rural", 0.6, 1))
policies = pl.DataFrame({"age": age, "area": area, "years": years, "claims": claims})

study = kd.Study(policies, target="claims", exposure="years", cv=5)
print(study.compare(["glm", "boosting"]), end="\n\n")
tariff = study.finalize("glm").fitted
print(tariff.predictor.relativities)
print("Expected claims:", tariff.predict_row({"age": 30, "area": "city", "years": 0.5}))
