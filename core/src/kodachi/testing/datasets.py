"""The synthetic datasets that conformance checks run on."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import polars as pl

from kodachi.data import Dataset, Task
from kodachi.data.roles import ColumnRoles
from kodachi.data.target import TASKS
from kodachi.errors import format_names
from kodachi.testing.check import require

N_ROWS = 240
_WORDS = [f"{stem}{suffix}" for stem in ("open", "Café", "森", "seal") for suffix in "abcdefgh"]


class Problem(NamedTuple):
    """A task and, for classification, its number of classes."""

    task: Task
    n_classes: int = 0

    def __str__(self) -> str:
        return f"{self.n_classes} classes" if self.n_classes else self.task


PROBLEMS = (Problem("classification", 2), Problem("classification", 3), Problem("regression"))


def make_dataset(
    problem: Problem,
    auxiliary: Collection[str] = (),
    *,
    n_rows: int = N_ROWS,
    seed: int = 0,
    all_kinds: bool = False,
) -> Dataset:
    """Return a dataset whose first feature is the most informative and whose fourth is noise.

    It has a categorical feature and missing values. A regression target is positive, and each
    `auxiliary` column is 0 or 1. `all_kinds` appends a noise column of each other `ColumnKind`.
    """
    rng = np.random.default_rng(seed)
    strong, weak, noise, error = rng.normal(size=(4, n_rows))
    categories = rng.permutation(n_rows) % 3
    signal = strong + 0.3 * weak + 0.3 * (categories == 1) + 0.05 * error
    if problem.n_classes:
        y = signal.argsort().argsort() * problem.n_classes // n_rows
    else:
        y = 3 + 2 * np.tanh(signal / 2)
    frame = pl.DataFrame(
        {
            "strong": strong,
            "weak": np.where(rng.random(n_rows) < 0.1, np.nan, weak),
            "kind": np.array(["ash", "elm", "oak"])[categories],
            "noise": noise,
            "outcome": y,
        }
        | {name: rng.integers(0, 2, n_rows) for name in auxiliary}
    )
    if all_kinds:
        frame = frame.hstack(_make_typed_columns(n_rows, rng))
    roles = ColumnRoles("outcome", problem.task)
    return roles.build_dataset(frame, roles.infer_target(frame), auxiliary)


def _make_typed_columns(n_rows: int, rng: np.random.Generator) -> pl.DataFrame:
    """Return random columns of each kind but number and category, with missing values."""
    seconds = pl.Series(rng.integers(1_600_000_000, 1_700_000_000, n_rows))
    timestamps = (seconds * 10**6).cast(pl.Datetime("us"))
    frame = pl.DataFrame(
        {
            "boolean": rng.random(n_rows) < 0.5,
            "date": timestamps.shuffle(seed=1).dt.date(),
            "datetime": timestamps,
            "zoned": timestamps.shuffle(seed=2).dt.convert_time_zone("Asia/Tokyo"),
            "time": timestamps.shuffle(seed=3).dt.time(),
            "duration": timestamps.shuffle(seed=4) - timestamps,
            "text": [" ".join(words) for words in rng.choice(_WORDS, (n_rows, 8))],
            "identifier": [f"row-{number}" for number in rng.choice(10**9, n_rows, replace=False)],
            "empty": pl.repeat(None, n_rows, eager=True),
        }
    )
    return frame.select(
        pl.when(pl.Series(rng.random(n_rows) > 0.05)).then(name) for name in frame.columns
    )


def get_problems(tasks: Collection[Task]) -> list[Problem]:
    """Validate a component's `tasks`, and return the problems that they cover."""
    require(
        len(tasks) and set(tasks) <= set(TASKS),
        f"`tasks` is {tasks!r}",
        f"Use a tuple of one or both of {format_names(TASKS)}",
    )
    return [problem for problem in PROBLEMS if problem.task in tasks]
