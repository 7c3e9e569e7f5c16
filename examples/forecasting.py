"""Forecasts the next week of hourly demand, with 90% prediction intervals."""

import datetime as dt

import numpy as np
import polars as pl

import kodachi as kd

hours = pl.datetime_range(dt.date(2025, 1, 1), dt.date(2025, 4, 1), "1h", eager=True)
rate = 60 + 50 * np.sin(hours.dt.hour().to_numpy() * np.pi / 12)
table = pl.DataFrame({"hour": hours, "demand": np.random.default_rng(0).poisson(rate)})
history, next_week = table[:-168], table[-168:]

study = kd.Study(history, target="demand", time="hour", cv=5)
final = study.finalize(kd.pipeline("datetime_features", "boosting"), coverage=0.9)
print(final, end="\n\n")  # the test scores include the coverage and the mean width

model = final.refit()  # also trains on the newest rows, which were the test set
print(next_week.with_columns(*model.predict_interval(next_week), forecast=model.predict(next_week)))
